//! Where a broker listens.

use std::fmt;
use std::str::FromStr;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a broker's address; expected HOST:PORT, such as localhost:9092")]
pub struct InvalidAddress(String);

impl FromStr for Address {
    type Err = InvalidAddress;

    /// Like Kafka's clients, this allows a listener's name in front: `PLAINTEXT://host:9092`.
    fn from_str(text: &str) -> Result<Self, InvalidAddress> {
        let parse = || {
            let (host, port) = text.trim().rsplit("://").next()?.rsplit_once(':')?;
            let host = host.trim_matches(['[', ']']).to_owned();
            Some(Address { host, port: port.parse().ok()? })
        };
        let address = parse().filter(|address| !address.host.is_empty());
        address.ok_or_else(|| InvalidAddress(text.to_owned()))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = self.host.escape_debug();
        if self.host.contains(':') {
            write!(f, "[{host}]:{}", self.port)
        } else {
            write!(f, "{host}:{}", self.port)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_parse_in_the_forms_that_kafka_accepts() {
        for (text, parsed) in
            [("a.b:1", "a.b:1"), (" PLAINTEXT://a:9092", "a:9092"), ("[::1]:9092", "[::1]:9092")]
        {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), parsed);
        }
        for text in ["", "a", ":1", "a:", "a:65536"] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
