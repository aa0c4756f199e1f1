//! Works out where the broker listens, and what it tells clients about that.

use std::net::{IpAddr, Ipv6Addr};

use super::format::items;
use super::values::Values;
use super::{ConfigError, machine};

pub(super) const PROTOCOLS: &[&str] = &["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"];

/// One plaintext listener. An IPv6 address has no brackets here.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listener {
    /// In upper case.
    pub name: String,
    /// Empty for all interfaces.
    pub host: String,
    /// 0 for any free port.
    pub port: u16,
    /// Never empty: a wildcard is advertised as the machine's host name.
    pub advertised_host: String,
    /// `None` for the port that was bound.
    pub advertised_port: Option<u16>,
}

/// `NAME://host:port`.
pub(super) struct Endpoint {
    name: String,
    host: String,
    port: u16,
}

impl Endpoint {
    pub fn parse(text: &str) -> Option<Self> {
        let (name, address) = text.split_once("://")?;
        let (host, port) = parse_address(address)?;
        is_name(name).then(|| Self { name: name.to_uppercase(), host: host.to_owned(), port })
    }

    fn is_wildcard_address(&self) -> bool {
        self.host.parse::<IpAddr>().is_ok_and(|address| address.is_unspecified())
    }
}

/// Splits `host:port`. The host may be empty.
pub(super) fn parse_address(text: &str) -> Option<(&str, u16)> {
    let (host, port) = text.rsplit_once(':')?;
    let bare = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    let valid = host.is_empty() || is_host_name(host) || bare.parse::<Ipv6Addr>().is_ok();
    valid.then_some((bare, port.parse().ok()?))
}

pub(super) fn is_host_name(text: &str) -> bool {
    text.len() <= 253 && text.split_terminator('.').all(is_name) && !text.is_empty()
}

pub(super) fn is_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
}

pub(super) fn resolve(values: &Values) -> Result<Vec<Listener>, ConfigError> {
    let bound = endpoints(values, "listeners")?;
    let advertised = endpoints(values, "advertised.listeners")?;
    if bound.is_empty() {
        return Err(values.refuse("listeners", "add a listener that is not the controller's"));
    }
    for (index, endpoint) in bound.iter().enumerate() {
        check_protocol(values, &endpoint.name)?;
        let Endpoint { host, port, .. } = endpoint;
        if *port != 0 && bound[..index].iter().any(|it| it.port == *port && it.host == *host) {
            return Err(values.refuse("listeners", "give each listener a port of its own"));
        }
    }
    for endpoint in &advertised {
        let problem = if !bound.iter().any(|it| it.name == endpoint.name) {
            format!("add {} to listeners as well", endpoint.name)
        } else if endpoint.is_wildcard_address() {
            format!("clients cannot connect to {}, so name a host that they reach", endpoint.host)
        } else {
            continue;
        };
        return Err(values.refuse("advertised.listeners", &problem));
    }
    let listener = |endpoint: &Endpoint| {
        let advertised = advertised.iter().find(|it| it.name == endpoint.name);
        let shown = advertised.unwrap_or(endpoint);
        let is_wildcard = shown.host.is_empty() || shown.is_wildcard_address();
        Listener {
            name: endpoint.name.clone(),
            host: endpoint.host.clone(),
            port: endpoint.port,
            advertised_host: if is_wildcard { machine::host_name() } else { shown.host.clone() },
            advertised_port: advertised.map(|it| it.port).filter(|port| *port != 0),
        }
    };
    Ok(bound.iter().map(listener).collect())
}

/// The endpoints of `setting`, without the KRaft controller's.
fn endpoints(values: &Values, setting: &str) -> Result<Vec<Endpoint>, ConfigError> {
    let controllers: String = values.get("controller.listener.names");
    let mut endpoints: Vec<Endpoint> = Vec::new();
    for endpoint in items(&values.get::<String>(setting)).filter_map(Endpoint::parse) {
        if endpoints.iter().any(|earlier| earlier.name == endpoint.name) {
            return Err(values.refuse(setting, "give each listener a name of its own"));
        }
        if !items(&controllers).any(|name| name == endpoint.name) {
            endpoints.push(endpoint);
        }
    }
    Ok(endpoints)
}

fn check_protocol(values: &Values, name: &str) -> Result<(), ConfigError> {
    let map: String = values.get("listener.security.protocol.map");
    let mapped = items(&map).filter_map(|pair| pair.strip_prefix(name)?.strip_prefix(':')).last();
    let problem = match mapped.unwrap_or(name) {
        "PLAINTEXT" => return Ok(()),
        protocol if PROTOCOLS.contains(&protocol) => format!(
            "{protocol} is not supported, so remove the listener {name}, or make it PLAINTEXT if \
             everyone who can reach it may have full access"
        ),
        _ => format!("add {name}:PLAINTEXT to listener.security.protocol.map"),
    };
    Err(values.refuse("listeners", &problem))
}
