//! Kafka's other broker settings: those that are harmless to ignore, and those that ask for
//! something that corelog does not do.

use super::format::{before_comment, items};

/// Settings that are accepted with any value. The value is never looked at, and so never shown.
pub(super) struct Ignored {
    #[cfg_attr(not(test), expect(dead_code, reason = "only the reference page reads it"))]
    pub reason: &'static str,
    /// Separated by spaces. A `*` at the end stands for any rest.
    pub names: &'static str,
}

/// Settings that stop the start, unless they are empty or ask for what corelog does anyway.
pub(super) struct Unsupported {
    pub advice: &'static str,
    pub settings: &'static [(&'static str, Accepts)],
}

pub(super) enum Accepts {
    Nothing,
    /// A list of exactly these entries, in any order.
    Only(&'static str),
    OneEntry,
}

use Accepts::{Nothing, OneEntry, Only};

impl Accepts {
    pub fn allows(&self, value: &str) -> bool {
        let sorted = |list| {
            let mut entries: Vec<_> = items(list).map(str::to_lowercase).collect();
            entries.sort();
            entries
        };
        let entries = sorted(before_comment(value));
        entries.is_empty()
            || match self {
                Nothing => false,
                Only(list) => entries == sorted(list),
                OneEntry => entries.len() == 1,
            }
    }
}

pub(super) fn is_ignored(name: &str) -> bool {
    unsupported(name).is_some()
        || ignored_names().any(|known| match known.strip_suffix('*') {
            Some(prefix) => name.starts_with(prefix),
            None => name == known,
        })
}

/// The values that `name` may have, and the advice for any other.
pub(super) fn unsupported(name: &str) -> Option<(&'static Accepts, &'static str)> {
    // `listener.name.<listener>.<setting>` is that setting for one listener.
    let for_listener = name.strip_prefix("listener.name.").and_then(|rest| rest.split_once('.'));
    let name = for_listener.map_or(name, |(_listener, setting)| setting);
    UNSUPPORTED.iter().find_map(|group| {
        let (_, accepts) = group.settings.iter().find(|(known, _)| *known == name)?;
        Some((accepts, group.advice))
    })
}

/// Every name that is spelled out here.
pub(super) fn names() -> impl Iterator<Item = &'static str> {
    let unsupported = UNSUPPORTED.iter().flat_map(|group| group.settings).map(|(name, _)| *name);
    ignored_names().filter(|name| !name.ends_with('*')).chain(unsupported)
}

fn ignored_names() -> impl Iterator<Item = &'static str> {
    IGNORED.iter().flat_map(|group| group.names.split_whitespace())
}

pub(super) static IGNORED: &[Ignored] = &[
    Ignored {
        reason: "Threads, queues and buffers follow from `cpu.set` and `memory.limit.bytes`",
        names: "num.network.threads num.io.threads background.threads queued.max.requests \
            num.recovery.threads.per.data.dir queued.max.request.bytes log.cleaner.threads \
            log.cleaner.io.* offsets.load.buffer.size max.incremental.fetch.session.cache.slots \
            fetch.purgatory.* producer.purgatory.* delete.records.purgatory.* \
            group.coordinator.*",
    },
    Ignored {
        reason: "The kernel sizes socket buffers, and the broker its backlog",
        names: "socket.send.buffer.bytes socket.receive.buffer.bytes socket.listen.backlog.size",
    },
    Ignored {
        reason: "The broker times its own flushes, checkpoints and housekeeping",
        names: "log.flush.offset.checkpoint.interval.ms log.initial.task.delay.ms \
            log.flush.start.offset.checkpoint.interval.ms log.dir.failure.timeout.ms \
            producer.id.expiration.check.interval.ms offsets.commit.* \
            offsets.topic.compression.codec server.max.startup.time.ms",
    },
    Ignored {
        reason: "They tune Kafka's own replication, ZooKeeper client or KRaft controller",
        names: "replica.* num.replica.* leader.* follower.* unclean.leader.election.interval.ms \
            eligible.leader.replicas.enable inter.broker.* controlled.shutdown.* controller.* \
            control.plane.listener.name metadata.* early.start.listeners \
            broker.id.generation.enable reserved.broker.max.id broker.heartbeat.interval.ms \
            request.timeout.ms initial.broker.registration.timeout.ms socket.connection.setup.* \
            zookeeper.sync.time.ms zookeeper.max.in.flight.requests zookeeper.clientCnxnSocket \
            zookeeper.ssl.* zookeeper.metadata.migration.*",
    },
    Ignored {
        reason: "They matter only with TLS, SASL or an authorizer",
        names: "ssl.* sasl.* listener.name.* delegation.token.* password.encoder.* super.users \
            allow.everyone.if.no.acl.found connections.max.reauth.ms \
            connection.failed.authentication.delay.ms",
    },
    Ignored {
        reason: "They tune features that clients are not offered",
        names: "transaction.* transactional.id.expiration.ms group.consumer.* group.share.* \
            remote.* rsm.config.* rlmm.config.* quota.window.* replication.quota.* \
            alter.log.dirs.replication.quota.* telemetry.max.bytes unstable.*",
    },
    Ignored {
        reason: "They tune the JVM's metrics",
        names: "metrics.* kafka.metrics.* auto.include.jmx.reporter",
    },
];

const UNLIMITED: Accepts = Only("2147483647");

pub(super) static UNSUPPORTED: &[Unsupported] = &[
    Unsupported {
        advice: "TLS, SASL and ACLs are not supported; remove the setting only if everyone who \
            can reach the listeners may have full access.",
        settings: &[
            ("authorizer.class.name", Nothing),
            ("security.inter.broker.protocol", Only("PLAINTEXT")),
            ("ssl.client.auth", Only("none")),
            ("sasl.enabled.mechanisms", Only("GSSAPI")),
        ],
    },
    Unsupported {
        advice: "Java classes cannot be loaded; remove the setting.",
        settings: &[
            ("create.topic.policy.class.name", Nothing),
            ("alter.config.policy.class.name", Nothing),
            ("client.quota.callback.class", Nothing),
            ("replica.selector.class", Nothing),
            ("security.providers", Nothing),
            ("config.providers", Nothing),
            ("kafka.metrics.reporters", Nothing),
            ("metric.reporters", Only("org.apache.kafka.common.metrics.JmxReporter")),
            (
                "principal.builder.class",
                Only("org.apache.kafka.common.security.authenticator.DefaultKafkaPrincipalBuilder"),
            ),
        ],
    },
    Unsupported {
        advice: "Tiered storage is not supported; remove the setting.",
        settings: &[("remote.log.storage.system.enable", Only("false"))],
    },
    Unsupported {
        advice: "Quotas and connection limits are not supported; remove the setting, and limit \
            clients in a firewall or proxy.",
        settings: &[
            ("max.connections", UNLIMITED),
            ("max.connections.per.ip", UNLIMITED),
            ("max.connections.per.ip.overrides", Nothing),
            ("max.connection.creation.rate", UNLIMITED),
            ("quota.producer.default", Only("9223372036854775807")),
            ("quota.consumer.default", Only("9223372036854775807")),
        ],
    },
    Unsupported {
        advice: "A KRaft quorum of several nodes is not supported; remove the setting, and set \
            `zookeeper.connect` for a cluster.",
        settings: &[
            ("process.roles", Only("broker,controller")),
            ("controller.quorum.voters", OneEntry),
            ("controller.quorum.bootstrap.servers", OneEntry),
            ("zookeeper.metadata.migration.enable", Only("false")),
        ],
    },
    Unsupported {
        advice: "Only the classic group protocol is supported; remove the setting.",
        settings: &[
            ("group.coordinator.rebalance.protocols", Only("classic")),
            ("group.share.enable", Only("false")),
        ],
    },
];
