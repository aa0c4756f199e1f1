//! The settings that make a broker one of a cluster.

use std::net::IpAddr;
use std::time::Duration;

use super::format::items;
use super::listeners::{is_host_name, parse_address};
use super::values::{FOR_EVER, Values};
use super::{BrokerConfig, ConfigError, Listener, Notice};

const ZOOKEEPER_PORT: u16 = 2181;
const REPLICATION_FACTORS: [&str; 2] =
    ["default.replication.factor", "offsets.topic.replication.factor"];

#[derive(Clone, Debug, PartialEq)]
pub struct ClusterConfig {
    /// `host:port,host:port/chroot`, in which only the chroot may be missing.
    pub zookeeper: String,
    pub zookeeper_session_timeout: Duration,
    /// How long a starting broker waits for ZooKeeper.
    pub zookeeper_connection_timeout: Duration,
    /// The name of the listener at which brokers reach each other.
    pub peer_listener: String,
    /// The silence after which a broker or the controller is given up.
    pub broker_session_timeout: Duration,
    pub replica_max_lag: Duration,
    /// `None` if leaders stay where failures have put them.
    pub preferred_leader_interval: Option<Duration>,
    pub controlled_shutdown: bool,
}

impl ClusterConfig {
    /// `None` for a single node.
    pub(super) fn resolve(
        values: &mut Values,
        listeners: &[Listener],
    ) -> Result<Option<Self>, ConfigError> {
        let Some(zookeeper) = values.given("zookeeper.connect").map(str::to_owned) else {
            let advice =
                "a single node keeps one replica, so set it to 1, or set zookeeper.connect";
            let above_one = REPLICATION_FACTORS.into_iter().find(|it| values.get::<i16>(it) > 1);
            return above_one.map_or(Ok(None), |name| Err(values.refuse(name, advice)));
        };
        for name in ["zookeeper.ssl.client.enable", "zookeeper.set.acl"] {
            if values.given(name) == Some("true") {
                let advice = "ZooKeeper's TLS and ACLs are not supported, so remove the setting \
                              only if everyone who can reach ZooKeeper may control the cluster";
                return Err(values.refuse(name, advice));
            }
        }
        for name in REPLICATION_FACTORS {
            values.derive_default(name, "3".to_owned());
        }
        let interval = Duration::from_secs(values.get("leader.imbalance.check.interval.seconds"));
        Ok(Some(Self {
            zookeeper,
            zookeeper_session_timeout: values.millis("zookeeper.session.timeout.ms"),
            zookeeper_connection_timeout: values.millis("zookeeper.connection.timeout.ms"),
            peer_listener: peer_listener(values, listeners)?,
            broker_session_timeout: values.millis("broker.session.timeout.ms"),
            replica_max_lag: values.millis("replica.lag.time.max.ms"),
            preferred_leader_interval: values
                .get::<bool>("auto.leader.rebalance.enable")
                .then_some(interval.min(FOR_EVER)),
            controlled_shutdown: values.get("controlled.shutdown.enable"),
        }))
    }
}

fn peer_listener(values: &Values, listeners: &[Listener]) -> Result<String, ConfigError> {
    const SETTING: &str = "inter.broker.listener.name";
    let named = |name| listeners.iter().find(|listener| listener.name == name);
    let listener = match values.given(SETTING) {
        Some(name) => named(name).ok_or_else(|| values.refuse(SETTING, "name one of listeners"))?,
        None => named("PLAINTEXT").unwrap_or(&listeners[0]),
    };
    Ok(listener.name.clone())
}

/// `zookeeper.connect` in its one spelling, or `None` if `text` is no such value.
pub fn parse_ensemble(text: &str) -> Option<String> {
    let (servers, chroot) = text.trim().split_once('/').unwrap_or((text, ""));
    let with_port = |server| match parse_address(server) {
        Some(("", _) | (_, 0)) => None,
        Some((host, port)) if host.contains(':') => Some(format!("[{host}]:{port}")),
        Some((host, port)) => Some(format!("{host}:{port}")),
        None => is_host_name(server).then(|| format!("{server}:{ZOOKEEPER_PORT}")),
    };
    let servers: Vec<_> = items(servers).map(with_port).collect::<Option<_>>()?;
    let mut ensemble = Some(servers.join(",")).filter(|servers| !servers.is_empty())?;
    for name in chroot.split('/').filter(|name| !name.is_empty()) {
        // A comma means that each server has been given a chroot, though all share the last one.
        let is_odd = |c: char| c == ',' || c.is_whitespace() || c.is_control();
        if matches!(name, "." | "..") || name.contains(is_odd) {
            return None;
        }
        ensemble.extend(["/", name]);
    }
    Some(ensemble)
}

/// What is allowed, but will hurt once the cluster has several machines.
pub(super) fn risks(config: &BrokerConfig) -> Vec<Notice> {
    let Some(cluster) = &config.cluster else { return Vec::new() };
    let mut risks = Vec::new();
    if config.groups.offsets_topic_replication_factor == Some(1) {
        risks.push(Notice::LoneOffsets);
    }
    let servers = cluster.zookeeper.split('/').next().unwrap_or_default();
    let is_elsewhere = items(servers).filter_map(parse_address).any(|(host, _)| !is_loopback(host));
    let peer = config.listeners.iter().find(|listener| listener.name == cluster.peer_listener);
    if let Some(peer) = peer.filter(|peer| is_elsewhere && is_loopback(&peer.advertised_host)) {
        risks.push(Notice::Unreachable { host: peer.advertised_host.clone() });
    }
    risks
}

fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|it: IpAddr| it.is_loopback())
}
