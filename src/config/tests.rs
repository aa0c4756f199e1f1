//! Configurations as people write them, and what becomes of them.

use std::fs;

use super::table::SETTINGS;
use super::*;
use crate::record::{Codec, TimestampType};

const SAMPLE: &str = "tests/kafka-files/server.properties";
const GIB: usize = 1 << 30;

fn machine() -> Machine {
    Machine { affinity: vec![0, 1, 2, 3, 6], parallelism: 2, memory_bytes: 64 * GIB }
}

/// Loads settings that are separated by semicolons.
fn load_on(machine: &Machine, settings: &str) -> Result<(BrokerConfig, Vec<Notice>), ConfigError> {
    let overrides: Vec<_> = settings.split_terminator(';').map(str::to_owned).collect();
    let (values, notices) = Values::load(None, &overrides)?;
    Ok((BrokerConfig::resolve(values, machine)?, notices))
}

fn config(settings: &str) -> BrokerConfig {
    load_on(&machine(), settings).unwrap().0
}

fn refusal(settings: &str) -> String {
    load_on(&machine(), settings).unwrap_err().to_string()
}

fn own(settings: &str) -> Overrides {
    let pairs = settings.split_terminator(';').map(|pair| pair.split_once('=').unwrap());
    pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}

fn topic(broker: &str, overrides: &str) -> TopicConfig {
    config(broker).settings.topic_config(&own(overrides)).unwrap()
}

fn shown(all: &[Described], name: &str) -> (Option<String>, Source) {
    let described = all.iter().find(|described| described.name == name).unwrap();
    (described.value.clone(), described.source)
}

fn listener(name: &str, host: &str, port: u16, advertised: (&str, Option<u16>)) -> Listener {
    let (advertised_host, advertised_port) = (advertised.0.to_owned(), advertised.1);
    Listener { name: name.into(), host: host.into(), port, advertised_host, advertised_port }
}

#[test]
fn no_configuration_gives_a_private_broker() {
    let (config, notices) = load_on(&machine(), "").unwrap();
    assert_eq!(notices, []);
    assert_eq!(config.listeners, [listener("PLAINTEXT", "127.0.0.1", 9092, ("127.0.0.1", None))]);
    assert_eq!(config.log_dirs, [Path::new("./corelog-data")]);
    assert_eq!((config.broker_id, config.default_replication_factor), (None, None));
    assert_eq!(config.groups.offsets_retention, Duration::from_hours(7 * 24));
    assert_eq!(topic("", "").min_insync_replicas, None);
}

#[test]
fn the_sample_file_joins_a_cluster_with_a_warning_about_its_offsets() {
    let (config, notices) = BrokerConfig::load(Some(Path::new(SAMPLE)), &[]).unwrap();
    let cluster = config.cluster.unwrap();
    assert_eq!(cluster.zookeeper, "127.0.0.1:2181,127.0.0.1:2182,127.0.0.1:2183");
    assert_eq!(cluster.zookeeper_connection_timeout, Duration::from_secs(6));
    assert_eq!(config.groups.offsets_topic_replication_factor, Some(1));
    assert!(notices.iter().filter(|it| it.is_warning()).eq([&Notice::LoneOffsets]));
}

#[test]
fn an_ensemble_is_taken_as_people_type_it() {
    for (typed, meant) in [
        ("a, b:2182 ,", "a:2181,b:2182"),
        ("a:1,[::1]:2/apps//kafka/ # shared", "a:1,[::1]:2/apps/kafka"),
        ("a:1/", "a:1"),
    ] {
        assert_eq!(config(&format!("zookeeper.connect={typed}")).cluster.unwrap().zookeeper, meant);
    }
}

#[test]
fn a_cluster_honours_what_a_single_node_refuses_and_the_reverse() {
    let unset = config("zookeeper.connect=a;auto.leader.rebalance.enable=false");
    assert_eq!(unset.default_replication_factor, None);
    assert_eq!(unset.groups.offsets_topic_replication_factor, None);
    assert_eq!(unset.cluster.unwrap().preferred_leader_interval, None);
    let set = config("zookeeper.connect=a;default.replication.factor=2");
    assert_eq!(set.default_replication_factor, Some(2));
    assert_eq!(config("zookeeper.set.acl=true;inter.broker.listener.name=X").cluster, None);
}

#[test]
fn brokers_meet_at_the_named_listener_or_the_plain_one_or_the_first() {
    let peer_listener = |settings| {
        let shared = "zookeeper.connect=a;listener.security.protocol.map=A:PLAINTEXT,B:PLAINTEXT";
        config(&format!("{shared};listeners={settings}")).cluster.unwrap().peer_listener
    };
    assert_eq!(peer_listener("A://:1,B://:2;inter.broker.listener.name=b"), "B");
    assert_eq!(peer_listener("A://:1,PLAINTEXT://:2"), "PLAINTEXT");
    assert_eq!(peer_listener("A://:1,B://:2"), "A");
}

#[test]
fn a_loopback_address_draws_a_warning_if_zookeeper_is_elsewhere() {
    let risks = |settings| cluster::risks(&config(settings));
    assert_eq!(risks("zookeeper.connect=zk/a"), [Notice::Unreachable { host: "127.0.0.1".into() }]);
    assert_eq!(risks("zookeeper.connect=localhost,[::1]:1/a"), []);
    assert_eq!(risks("zookeeper.connect=zk;advertised.listeners=PLAINTEXT://k:1"), []);
}

#[test]
fn the_sample_file_gives_the_values_that_its_author_meant() {
    let overrides = ["zookeeper.connect=".to_owned()];
    let (config, notices) = BrokerConfig::load(Some(Path::new(SAMPLE)), &overrides).unwrap();
    assert_eq!(config.broker_id, Some(BrokerId(1)));
    assert_eq!(config.listeners, [listener("PLAINTEXT", "127.0.0.1", 9092, ("127.0.0.1", None))]);
    assert_eq!(config.log_dirs, [Path::new("./kafka-logs")]);
    assert_eq!((config.num_partitions, config.auto_create_topics), (2, true));
    assert_eq!(config.request_max_bytes, 104_857_600);
    assert_eq!(config.retention_check_interval, Duration::from_secs(300));
    assert_eq!(config.groups.initial_rebalance_delay, Duration::ZERO);
    let topic = config.settings.topic_config(&own("")).unwrap();
    assert_eq!((topic.retention_ms, topic.segment_bytes), (Some(604_800_000), 1 << 30));
    let [Notice::Ignored(names)] = &notices[..] else { panic!("{notices:?}") };
    assert_eq!(names.len(), 7);
    assert!(names.contains(&"num.io.threads".to_owned()) && !notices[0].is_warning());
}

#[test]
fn a_single_kraft_node_runs_without_its_controller_listener() {
    let (config, notices) = load_on(
        &machine(),
        "process.roles=controller, broker;node.id=7;controller.quorum.voters=7@localhost:9093;\
         listeners=PLAINTEXT://:9092,CONTROLLER://:9093;inter.broker.listener.name=PLAINTEXT;\
         advertised.listeners=PLAINTEXT://localhost:9092,CONTROLLER://localhost:9093;\
         controller.listener.names=CONTROLLER;\
         listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SSL:SSL",
    )
    .unwrap();
    assert_eq!(config.broker_id, Some(BrokerId(7)));
    assert_eq!(config.listeners, [listener("PLAINTEXT", "", 9092, ("localhost", Some(9092)))]);
    assert!(!notices.iter().any(Notice::is_warning));
}

#[test]
fn listeners_are_advertised_at_an_address_that_clients_can_use() {
    let listeners = config(
        "listeners=a://0.0.0.0:0, B://[::1]:0,C://:1;advertised.listeners=C://k.example:2;\
         listener.security.protocol.map=A:PLAINTEXT,b:plaintext,C:PLAINTEXT",
    )
    .listeners;
    assert_eq!(listeners[0], listener("A", "0.0.0.0", 0, (&machine::host_name(), None)));
    assert_eq!(listeners[1], listener("B", "::1", 0, ("::1", None)));
    assert_eq!(listeners[2], listener("C", "", 1, ("k.example", Some(2))));
    let advertised_alone = config("advertised.listeners=PLAINTEXT://k:1").listeners;
    assert_eq!(advertised_alone, [listener("PLAINTEXT", "", 9092, ("k", Some(1)))]);
}

#[test]
fn cpus_and_memory_follow_the_machine() {
    let (default, chosen) = (config(""), config("cpu.set=6, 1-3,2 # spare 0"));
    assert_eq!((default.cpus, default.memory_limit_bytes), (vec![0, 1], 2 * GIB));
    assert_eq!((chosen.cpus, chosen.memory_limit_bytes), (vec![1, 2, 3, 6], 4 * GIB));
    let limit = |memory_bytes| {
        load_on(&Machine { memory_bytes, ..machine() }, "").unwrap().0.memory_limit_bytes
    };
    assert_eq!((limit(GIB), limit(64 << 20)), (GIB / 4, 32 << 20));
}

#[test]
fn a_refusal_names_the_setting_and_says_what_to_do() {
    for (settings, advice) in [
        ("num.partitions=two", "num.partitions is \"two\"; expected a whole number from 1"),
        ("num.partitions=", "expected a whole number"),
        ("log.segment.bytes=2147483648", "to 2147483647"),
        ("log.cleaner.min.cleanable.ratio=NaN", "from 0 to 1"),
        ("auto.create.topics.enable=yes", "true or false"),
        ("log.dirs=/data # fast disk", "a comment after it"),
        ("log.dirs=\"/data\"", "without quotes"),
        ("log.dirs=/a,/a/", "each directory once"),
        ("cpu.set=4", "only CPUs 0-3,6"),
        ("cpu.set=0-99999999999", "like 0-3,6"),
        ("memory.limit.bytes=1000", "at least 33554432"),
        ("node.id=2;broker.id=1", "remove one"),
        ("group.max.session.timeout.ms=5", "at least group.min.session.timeout.ms"),
        ("listeners=localhost:9092", "like PLAINTEXT://host:9092"),
        ("listeners=PLAINTEXT://:70000", "like PLAINTEXT://host:9092"),
        ("listeners=PLAINTEXT://:1,PLAINTEXT://:2", "a name of its own"),
        ("listeners=INSIDE://:1", "add INSIDE:PLAINTEXT"),
        ("listeners=SASL_SSL://:1", "SASL_SSL is not supported"),
        ("listeners=A://:1;listener.security.protocol.map=A:SSL", "SSL is not supported"),
        ("advertised.listeners=PLAINTEXT://0.0.0.0:1", "cannot connect to 0.0.0.0"),
        ("advertised.listeners=OTHER://k:1", "add OTHER to listeners"),
        ("zookeeper.connect=a:b", "like host1:2181"),
        ("zookeeper.connect=a:1/kafka,b:1/kafka", "like host1:2181"),
        ("zookeeper.set.acl=true;zookeeper.connect=a", "ACLs are not supported"),
        ("zookeeper.ssl.client.enable=true;zookeeper.connect=a", "TLS"),
        ("inter.broker.listener.name=X;zookeeper.connect=a", "one of listeners"),
        ("offsets.topic.replication.factor=3", "set it to 1"),
        ("default.replication.factor=3", "set it to 1"),
        ("authorizer.class.name=kafka.security.authorizer.AclAuthorizer", "ACLs are not"),
        ("listener.name.a.ssl.client.auth=required", "TLS"),
        ("create.topic.policy.class.name=x.Y", "Java classes"),
        ("remote.log.storage.system.enable=true", "Tiered storage"),
        ("max.connections.per.ip=10", "connection limits"),
        ("controller.quorum.voters=1@a:1,2@b:1", "several nodes"),
        ("process.roles=broker", "several nodes"),
    ] {
        let (error, name) = (refusal(settings), settings.split('=').next().unwrap());
        assert!(error.starts_with(&format!("--override: {name} is ")), "{error}");
        assert!(error.contains(advice), "{error}");
    }
}

#[test]
fn every_bad_value_is_reported_at_once() {
    assert_eq!(refusal("num.partitions=0;log.retention.hours=x").lines().count(), 2);
}

#[test]
fn asking_for_what_corelog_does_anyway_is_accepted() {
    let settings = "default.replication.factor=1;authorizer.class.name=;ssl.client.auth=NONE # off";
    assert_eq!(config(settings).default_replication_factor, Some(1));
}

#[test]
fn an_unknown_setting_draws_a_warning_with_the_nearest_name() {
    for (name, nearest) in [
        ("num.partitons", "num.partitions"),
        ("zookeeper.conect", "zookeeper.connect"),
        ("LOG_DIRS", "log.dirs"),
        ("max.message.bytes", "message.max.bytes"),
    ] {
        let (_, notices) = load_on(&machine(), &format!("{name}=1")).unwrap();
        let expected = format!("--override: unknown setting {name:?}; the nearest is {nearest}");
        assert_eq!((notices[0].to_string(), notices[0].is_warning()), (expected, true));
    }
}

#[test]
fn secrets_are_never_shown() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let text = "ssl.key.password=hunter2\nsl.key.pasword=hunter2\nssl.keystore.key=-----BEGIN\n\
        MIIEvQIBADANBgkqhkiG9w0BAQEFAAhunter2\nlistener.name.a.plain.sasl.jaas.config=hunter2\n";
    fs::write(&file, text).unwrap();
    let (config, notices) = BrokerConfig::load(Some(file.path()), &[]).unwrap();
    let notices: Vec<_> = notices.iter().map(Notice::to_string).collect();
    let error = refusal("ssl.key.password:hunter2");
    assert!(
        !format!("{config:?} {:?} {notices:?} {error}", config.settings.describe())
            .contains("hunter2")
    );
}

#[test]
fn the_finest_unit_wins_and_a_topic_beats_the_broker() {
    let retention = |broker, overrides| topic(broker, overrides).retention_ms;
    assert_eq!(retention("log.retention.hours=2", ""), Some(7_200_000));
    assert_eq!(retention("log.retention.minutes=3;log.retention.hours=2", ""), Some(180_000));
    assert_eq!(retention("log.retention.ms=4;log.retention.minutes=3", ""), Some(4));
    assert_eq!(retention("log.retention.ms=4", "retention.ms=5"), Some(5));
    assert_eq!(retention("log.retention.hours=-1", ""), None);
    assert_eq!(retention("log.retention.hours=9223372036854775807", ""), Some(i64::MAX));
}

#[test]
fn a_topics_settings_become_the_rules_for_its_batches() {
    let topic = topic(
        "log.message.timestamp.difference.max.ms=9;min.insync.replicas=2",
        "cleanup.policy=compact, delete;compression.type=uncompressed;max.message.bytes=100;\
         message.timestamp.type=LogAppendTime;message.timestamp.after.max.ms=3;retention.bytes=7",
    );
    assert!(topic.compact && topic.delete && topic.rules.require_keys);
    assert_eq!((topic.min_insync_replicas, topic.retention_bytes), (Some(2), Some(7)));
    let rules = topic.rules;
    assert_eq!((rules.codec, rules.max_batch_bytes), (Some(Codec::None), 100));
    assert_eq!(rules.timestamp_type, TimestampType::LogAppendTime);
    assert_eq!((rules.timestamp_before_max_ms, rules.timestamp_after_max_ms), (9, 3));
}

#[test]
fn a_topics_bad_setting_is_explained_briefly() {
    for (overrides, message) in [
        ("retention.sm=1", "the nearest is retention.ms"),
        ("log.retention.hours=1", "the nearest is retention.ms"),
        ("segment.bytes=13", "segment.bytes is \"13\"; expected a whole number from 14"),
        ("retention.ms=1#2", "expected a whole number"),
        ("flush.ms=soon", "expected a whole number"),
        ("cleanup.policy=shred", "compact, delete"),
        ("leader.replication.throttled.replicas=0:1,*", "partition:broker"),
        (&format!("message.format.version={}", "x".repeat(40_000)), "at most 32767"),
        ("remote.storage.enable=true", "Tiered storage is not supported"),
        ("min.compaction.lag.ms=2;max.compaction.lag.ms=1", "at most max.compaction.lag.ms"),
        (&format!("{}=1", "数".repeat(30_000)), "unknown topic setting"),
    ] {
        let topic = config("").settings.topic_config(&own(overrides));
        let error = topic.and_then(|topic| topic.check()).unwrap_err().to_string();
        assert!(error.contains(message) && error.len() < 400, "{error}");
    }
}

#[test]
fn a_topic_is_described_with_every_setting_and_its_source() {
    let all =
        config("log.retention.minutes=2").settings.describe_topic(&own("segment.bytes= 0100"));
    assert_eq!(all.len(), 36);
    assert_eq!(shown(&all, "segment.bytes"), (Some("100".into()), Source::Topic));
    assert_eq!(shown(&all, "retention.ms"), (Some("120000".into()), Source::StaticBroker));
    assert_eq!(shown(&all, "cleanup.policy"), (Some("delete".into()), Source::Default));
    let retention = all.iter().find(|described| described.name == "retention.ms").unwrap();
    let synonyms = retention.synonyms.iter().map(|it| (it.name, it.value.as_deref().unwrap()));
    assert!(synonyms.eq([("log.retention.minutes", "2")]));
}

#[test]
fn the_broker_is_described_with_the_values_in_effect() {
    let all = config("node.id=3;log.retention.hours=1").settings.describe();
    assert_eq!(shown(&all, "broker.id"), (Some("3".into()), Source::StaticBroker));
    assert_eq!(shown(&all, "cpu.set"), (Some("0-1".into()), Source::Default));
    assert_eq!(shown(&all, "log.retention.ms"), (Some("3600000".into()), Source::StaticBroker));
    assert_eq!(shown(&all, "log.retention.minutes"), (None, Source::Default));
    assert_eq!(shown(&all, "log.roll.hours"), (Some("168".into()), Source::Default));
}

#[test]
fn what_is_set_at_run_time_beats_the_file_and_loses_to_a_topic() {
    let started = config("log.retention.minutes=1").settings;
    let for_all = own("log.retention.ms=2;message.max.bytes= 07");
    let settings = started.overridden(&for_all, &own("log.retention.ms=3")).unwrap();
    assert_eq!(settings.topic_config(&own("")).unwrap().retention_ms, Some(3));
    let config = settings.topic_config(&own("retention.ms=4")).unwrap();
    assert_eq!((config.retention_ms, config.rules.max_batch_bytes), (Some(4), 7));

    let all = settings.describe_topic(&own("retention.ms=4"));
    let retention = all.iter().find(|described| described.name == "retention.ms").unwrap();
    let synonyms =
        retention.synonyms.iter().map(|it| (it.source.code(), it.value.as_deref().unwrap()));
    assert!(synonyms.eq([(1, "4"), (2, "3"), (3, "2"), (4, "1")]));
    let shared = settings.describe_for_all();
    assert_eq!(shared.len(), 2);
    assert_eq!(shown(&shared, "log.retention.ms"), (Some("2".into()), Source::DynamicDefault));

    let undone = settings.overridden(&own(""), &own("")).unwrap();
    assert_eq!(undone.describe(), started.describe());
}

#[test]
fn a_brokers_setting_is_read_only_exactly_if_it_cannot_be_set() {
    let settings = config("").settings;
    for Described { name, value, read_only, .. } in settings.describe() {
        let wish = [(name.to_owned(), value.unwrap_or_default())].into();
        let refusal = settings.overridden(&wish, &own("")).err().map(|error| error.to_string());
        assert_eq!(refusal.is_some(), read_only, "{name}: {refusal:?}");
        assert!(refusal.is_none_or(|it| it.contains("cannot be updated dynamically")));
    }
    for wish in ["log.retention.hours=1", "retention.ms=1"] {
        let error = settings.overridden(&own(""), &own(wish)).unwrap_err().to_string();
        assert!(error.ends_with("set log.retention.ms instead"), "{error}");
    }
}

#[test]
fn a_list_is_edited_from_the_value_that_it_has_or_inherits() {
    let started = config("log.cleanup.policy=compact").settings;
    let settings = started.overridden(&own(""), &own("log.cleanup.policy=delete")).unwrap();
    let (append, subtract) =
        (|it: &str| Edit::Append(it.into()), |it: &str| Edit::Subtract(it.into()));
    for (source, before, edit, after) in [
        (Source::Topic, "", append("compact, delete"), "delete,compact"),
        (Source::Topic, "", subtract("delete"), ""),
        (Source::Topic, "cleanup.policy=Compact, delete", subtract("COMPACT,other"), "delete"),
        (Source::DynamicDefault, "", append("delete"), "compact,delete"),
    ] {
        let name = if source == Source::Topic { "cleanup.policy" } else { "log.cleanup.policy" };
        let mut overrides = own(before);
        settings.edit(source, &mut overrides, name.into(), edit).unwrap();
        assert_eq!(overrides[name], after);
    }
    let refused = settings.edit(Source::Topic, &mut own(""), "retention.ms".into(), append("1"));
    assert!(refused.unwrap_err().to_string().contains("is not a list"));
}

#[test]
fn every_default_is_valid_and_in_its_one_spelling() {
    for setting in SETTINGS.iter().filter(|setting| setting.default.is_some()) {
        assert_eq!(setting.format.normalize(setting.default.unwrap()).as_deref(), setting.default);
    }
}

#[test]
fn no_time_overflows_a_clock() {
    for value in ["-1", "9223372036854775807"] {
        let idle = config(&format!("connections.max.idle.ms={value}")).connections_max_idle;
        assert_eq!(idle, values::FOR_EVER);
    }
}
