//! The table of settings. It drives parsing, validation, DescribeConfigs and the reference page.

use super::format::Format::{self, *};

pub(super) struct Setting {
    /// What a topic calls it, if a topic may set it.
    pub topic_name: Option<&'static str>,
    /// What the broker's file calls it. The first name that is set wins.
    pub broker_names: &'static [&'static str],
    pub format: Format,
    pub default: Option<&'static str>,
    pub treatment: Treatment,
    pub documentation: &'static str,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Treatment {
    Honoured,
    /// Checked and reported, but without effect.
    Ignored,
    /// Refused unless it has its default. The documentation says what to do.
    DefaultOnly,
}

impl Setting {
    /// The name that code asks for.
    pub fn name(&self) -> &'static str {
        self.topic_name.unwrap_or_else(|| self.broker_names[0])
    }

    /// The one name under which a broker's value can be set at run time, if it can.
    pub fn dynamic_name(&self) -> Option<&'static str> {
        self.topic_name.and(self.broker_names.first().copied())
    }

    /// How many of the setting's own units make one unit of its synonym `name`.
    pub fn scale(&self, name: &str) -> i64 {
        match name.rsplit('.').next() {
            Some("hours") if self.name().ends_with(".ms") => 3_600_000,
            Some("minutes") if self.name().ends_with(".ms") => 60_000,
            _ => 1,
        }
    }

    const fn ignored(self) -> Self {
        Self { treatment: Treatment::Ignored, ..self }
    }

    const fn default_only(self) -> Self {
        Self { treatment: Treatment::DefaultOnly, ..self }
    }
}

pub(super) fn broker_setting(name: &str) -> Option<&'static Setting> {
    SETTINGS.iter().find(|setting| setting.broker_names.contains(&name))
}

pub(super) fn topic_setting(name: &str) -> Option<&'static Setting> {
    SETTINGS.iter().find(|setting| setting.topic_name == Some(name))
}

const fn broker(
    broker_names: &'static [&'static str],
    format: Format,
    default: Option<&'static str>,
    documentation: &'static str,
) -> Setting {
    let treatment = Treatment::Honoured;
    Setting { topic_name: None, broker_names, format, default, treatment, documentation }
}

const fn topic(
    name: &'static str,
    broker_names: &'static [&'static str],
    format: Format,
    default: &'static str,
    documentation: &'static str,
) -> Setting {
    Setting { topic_name: Some(name), ..broker(broker_names, format, Some(default), documentation) }
}

const fn int(min: i32) -> Format {
    Int(min, i32::MAX)
}

const INT_MAX: &str = "2147483647";
const LONG_MAX: &str = "9223372036854775807";
const WEEK_MS: &str = "604800000";
const ALWAYS_FLUSHED: &str = "Every write is flushed before it is acknowledged.";
const DEFAULT_LEVEL: &str = "The broker compresses at the codec's default level.";
const NO_THROTTLE: &str = "Replication is not throttled.";
const NO_TIERS: &str = "It matters only with tiered storage.";
const PLAIN_ZOOKEEPER: &str = "Not supported: a cluster refuses `true`.";

#[rustfmt::skip]
pub(super) static SETTINGS: &[Setting] = &[
    broker(&["broker.id", "node.id"], int(-1), Some("-1"),
        "This broker's id. With -1, its directories' id; for new ones 1, or in a cluster the lowest free from 1001."),
    broker(&["broker.rack"], Text, None,
        "The broker's rack. A partition's replicas are spread over racks."),
    broker(&["listeners"], Listeners, Some("PLAINTEXT://127.0.0.1:9092"),
        "Where to accept connections. An empty host means every interface, and port 0 any free port."),
    broker(&["advertised.listeners"], Listeners, None,
        "Where clients are told to connect, if that differs from `listeners`."),
    broker(&["listener.security.protocol.map"], ProtocolMap, None,
        "The protocol of each listener that is not named after its protocol."),
    broker(&["controller.listener.names"], Names, None,
        "The KRaft controller's listeners, which are not opened."),
    broker(&["log.dirs", "log.dir"], Paths, Some("./corelog-data"),
        "The data directories."),
    broker(&["cpu.set"], Cpus, None,
        "The CPUs that run one shard each. By default, those that affinity and the cgroup's quota allow."),
    broker(&["memory.limit.bytes"], Long(1), None,
        "Memory for log tails, cache and requests in flight, at least 16 MiB a CPU. By default, \
         a quarter of the RAM or of the cgroup's limit, up to 1 GiB a CPU."),
    broker(&["num.partitions"], int(1), Some("1"),
        "Partitions of a topic that is created without a count."),
    broker(&["auto.create.topics.enable"], Bool, Some("true"),
        "Whether a client's metadata request may create a topic."),
    broker(&["delete.topic.enable"], Bool, Some("true"),
        "Whether topics can be deleted."),
    broker(&["socket.request.max.bytes"], int(1), Some("104857600"),
        "The largest request. A larger one closes its connection."),
    broker(&["fetch.max.bytes"], int(1024), Some("57671680"),
        "The most record bytes in a fetch reply, unless its first batch is larger."),
    broker(&["max.request.partition.size.limit"], int(1), Some("2000"),
        "The most partitions in one reply to DescribeTopicPartitions."),
    broker(&["connections.max.idle.ms"], Long(-1), Some("600000"),
        "How long an idle connection stays open; -1 for ever."),
    broker(&["producer.id.expiration.ms"], int(1), Some("86400000"),
        "How long a partition remembers an idempotent producer that has stopped writing."),
    broker(&["log.retention.check.interval.ms"], Long(1), Some("1000"),
        "How often retention is applied."),
    broker(&["log.cleaner.backoff.ms"], Long(0), Some("15000"),
        "How long compaction rests between two looks at the logs."),
    broker(&["log.cleaner.dedupe.buffer.size"], Long(1), Some("134217728"),
        "Bytes of memory for the keys of logs under compaction."),
    broker(&["log.scrub.bytes.per.second"], Long(0), Some("4194304"),
        "How fast the broker reads its segments in the background to find damage. 0 turns that off."),
    broker(&["offsets.topic.num.partitions"], int(1), Some("50"),
        "Partitions of `__consumer_offsets`, when it is created."),
    broker(&["offsets.topic.segment.bytes"], int(14), Some("104857600"),
        "The segment size of `__consumer_offsets`."),
    broker(&["offsets.retention.minutes"], int(1), Some("10080"),
        "How long a group's commits outlive its last member."),
    broker(&["offsets.retention.check.interval.ms"], Long(1), Some("600000"),
        "How often expired commits are removed."),
    broker(&["offset.metadata.max.bytes"], int(0), Some("4096"),
        "The longest metadata of a commit."),
    broker(&["group.min.session.timeout.ms"], int(0), Some("6000"),
        "The shortest session timeout that a member may ask for."),
    broker(&["group.max.session.timeout.ms"], int(0), Some("1800000"),
        "The longest session timeout that a member may ask for."),
    broker(&["group.initial.rebalance.delay.ms"], int(0), Some("0"),
        "How long a new group waits for more members."),
    broker(&["group.max.size"], int(1), Some(INT_MAX),
        "The most members of one group."),
    broker(&["log.cleaner.enable"], Bool, Some("true"),
        "Compaction cannot be turned off; remove the setting, and use `cleanup.policy=delete`.").default_only(),
    broker(&["zookeeper.connect"], Ensemble, None,
        "ZooKeeper's servers, and a path below which to keep the cluster. Without it the broker is a single node."),
    broker(&["zookeeper.session.timeout.ms"], int(1), Some("6000"),
        "How long ZooKeeper keeps the id of a broker that it does not hear from. Failovers do not wait for it."),
    broker(&["zookeeper.connection.timeout.ms"], int(1), Some("18000"),
        "How long a starting broker waits for ZooKeeper."),
    broker(&["zookeeper.ssl.client.enable"], Bool, None, PLAIN_ZOOKEEPER),
    broker(&["zookeeper.set.acl"], Bool, None, PLAIN_ZOOKEEPER),
    broker(&["inter.broker.listener.name"], Names, None,
        "The listener at which brokers reach each other. By default `PLAINTEXT`, or else the first."),
    broker(&["default.replication.factor"], Int(1, i16::MAX as i32), Some("1"),
        "Replicas of a topic that is created without a count. Unless set, as many as there are brokers, \
         up to 3, and the topic gains them as brokers join. A single node refuses more than 1."),
    broker(&["offsets.topic.replication.factor"], Int(1, i16::MAX as i32), Some("1"),
        "Replicas of `__consumer_offsets`, which gains them as brokers join. Unless set, up to 3. \
         A single node refuses more than 1."),
    broker(&["broker.session.timeout.ms"], int(500), Some("2500"),
        "The silence after which a broker or the controller is given up."),
    broker(&["replica.lag.time.max.ms"], Long(1), Some("4000"),
        "How long a follower may lag before it leaves the in-sync replicas."),
    broker(&["auto.leader.rebalance.enable"], Bool, Some("true"),
        "Whether a partition goes back to its preferred leader once that is in sync."),
    broker(&["leader.imbalance.check.interval.seconds"], Long(1), Some("5"),
        "How often the controller looks for such partitions."),
    broker(&["controlled.shutdown.enable"], Bool, Some("true"),
        "Whether a stopping broker first hands its partitions to other leaders."),

    topic("cleanup.policy", &["log.cleanup.policy"], AnyOf(&["compact", "delete"]), "delete",
        "Whether old segments are deleted, compacted to each key's last value, or both. Empty keeps everything."),
    topic("compression.type", &["compression.type"],
        OneOf(&["producer", "uncompressed", "gzip", "snappy", "lz4", "zstd"]), "producer",
        "The codec of stored batches; `producer` keeps the one that they came in."),
    topic("max.message.bytes", &["message.max.bytes"], int(0), "1048588",
        "The largest batch, after compression."),
    topic("message.timestamp.type", &["log.message.timestamp.type"],
        OneOf(&["CreateTime", "LogAppendTime"]), "CreateTime",
        "Whether records carry the producer's time or the broker's."),
    topic("message.timestamp.before.max.ms", &["log.message.timestamp.before.max.ms"], Long(0), LONG_MAX,
        "How far a producer's timestamp may lie behind the broker's clock."),
    topic("message.timestamp.after.max.ms", &["log.message.timestamp.after.max.ms"], Long(0), LONG_MAX,
        "How far a producer's timestamp may lie ahead of the broker's clock."),
    topic("message.timestamp.difference.max.ms", &["log.message.timestamp.difference.max.ms"], Long(0), LONG_MAX,
        "Stands in for the limit behind or ahead, where that has its default."),
    topic("min.insync.replicas", &["min.insync.replicas"], int(1), "1",
        "In-sync replicas that a write with `acks=all` needs. Unless set, half the replicas, rounded up."),
    topic("unclean.leader.election.enable", &["unclean.leader.election.enable"], Bool, "false",
        "Whether a replica that may lack acknowledged records leads when no other can. Those records are then lost."),
    topic("segment.bytes", &["log.segment.bytes"], int(14), "1073741824",
        "The size at which a segment rolls."),
    topic("segment.ms", &["log.roll.ms", "log.roll.hours"], Long(1), WEEK_MS,
        "The age at which a segment rolls."),
    topic("index.interval.bytes", &["log.index.interval.bytes"], int(0), "32768",
        "Bytes of log between two index entries."),
    topic("retention.ms", &["log.retention.ms", "log.retention.minutes", "log.retention.hours"], Long(-1), WEEK_MS,
        "How long records are kept after they were appended; -1 for ever."),
    topic("retention.bytes", &["log.retention.bytes"], Long(-1), "-1",
        "The size beyond which a partition's oldest segments are deleted; -1 for none."),
    topic("delete.retention.ms", &["log.cleaner.delete.retention.ms"], Long(0), "86400000",
        "How long compaction keeps a tombstone."),
    topic("min.compaction.lag.ms", &["log.cleaner.min.compaction.lag.ms"], Long(0), "0",
        "How long a record is safe from compaction."),
    topic("max.compaction.lag.ms", &["log.cleaner.max.compaction.lag.ms"], Long(1), LONG_MAX,
        "The age at which a record makes its log due for compaction."),
    topic("min.cleanable.dirty.ratio", &["log.cleaner.min.cleanable.ratio"], Ratio, "0.5",
        "The uncompacted share that makes a log due for compaction."),
    topic("remote.storage.enable", &[], Bool, "false",
        "Tiered storage is not supported; remove the setting.").default_only(),
    topic("flush.messages", &["log.flush.interval.messages"], Long(1), LONG_MAX, ALWAYS_FLUSHED).ignored(),
    topic("flush.ms", &["log.flush.interval.ms", "log.flush.scheduler.interval.ms"], Long(0), LONG_MAX,
        ALWAYS_FLUSHED).ignored(),
    topic("compression.gzip.level", &["compression.gzip.level"], Int(-1, 9), "-1", DEFAULT_LEVEL).ignored(),
    topic("compression.lz4.level", &["compression.lz4.level"], Int(1, 17), "9", DEFAULT_LEVEL).ignored(),
    topic("compression.zstd.level", &["compression.zstd.level"], Int(-131_072, 22), "3", DEFAULT_LEVEL).ignored(),
    topic("segment.jitter.ms", &["log.roll.jitter.ms", "log.roll.jitter.hours"], Long(0), "0",
        "Segments roll without jitter.").ignored(),
    topic("segment.index.bytes", &["log.index.size.max.bytes"], int(4), "10485760",
        "An index grows with its segment.").ignored(),
    topic("preallocate", &["log.preallocate"], Bool, "false",
        "The broker decides how files grow.").ignored(),
    topic("file.delete.delay.ms", &["log.segment.delete.delay.ms"], Long(0), "60000",
        "Files are deleted without a delay.").ignored(),
    topic("message.format.version", &["log.message.format.version"], Text, "3.0-IV1",
        "Records are always in format v2.").ignored(),
    topic("message.downconversion.enable", &["log.message.downconversion.enable"], Bool, "true",
        "Every supported client reads format v2.").ignored(),
    topic("leader.replication.throttled.replicas", &[], Replicas, "", NO_THROTTLE).ignored(),
    topic("follower.replication.throttled.replicas", &[], Replicas, "", NO_THROTTLE).ignored(),
    topic("local.retention.ms", &["log.local.retention.ms"], Long(-2), "-2", NO_TIERS).ignored(),
    topic("local.retention.bytes", &["log.local.retention.bytes"], Long(-2), "-2", NO_TIERS).ignored(),
    topic("remote.log.copy.disable", &[], Bool, "false", NO_TIERS).ignored(),
    topic("remote.log.delete.on.disable", &[], Bool, "false", NO_TIERS).ignored(),
];
