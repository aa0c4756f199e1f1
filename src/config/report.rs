//! What is said about a configuration: errors, which stop it, and notices, which do not.

use std::fmt;

/// Why a configuration is refused: one line for each problem, with what to do about it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub(crate) String);

impl ConfigError {
    pub fn in_topic(self, name: &str) -> Self {
        Self(format!("topic {name}: {self}"))
    }
}

/// Something to log at the start.
#[derive(Clone, Debug, PartialEq)]
pub enum Notice {
    /// Kafka's settings that have no effect here.
    Ignored(Vec<String>),
    Unknown {
        origin: String,
        name: String,
        nearest: &'static str,
    },
    /// A cluster is to keep one copy of the groups' commits.
    LoneOffsets,
    /// Other brokers are told a loopback address, though ZooKeeper is on another machine.
    Unreachable {
        host: String,
    },
}

impl Notice {
    pub fn is_warning(&self) -> bool {
        !matches!(self, Self::Ignored(_))
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ignored(names) => {
                let names = names.join(", ");
                write!(f, "ignored, as corelog has no need of them: {}", names.escape_debug())
            }
            // A piece of a private key reads as a name when its line has lost the backslash before it.
            Self::Unknown { origin, name, .. } if name.len() > 24 && !name.contains(['.', '_']) => {
                write!(f, "{origin}: a line is no setting; is a backslash missing before it?")
            }
            Self::Unknown { origin, name, nearest } => {
                write!(f, "{origin}: unknown setting {}; the nearest is {nearest}", quoted(name))
            }
            Self::LoneOffsets => f.write_str(
                "offsets.topic.replication.factor is 1, and one copy of __consumer_offsets will \
                 not survive a failure: groups stop while its broker is down, and their commits \
                 are lost with its disk. Remove the setting before the first group is used",
            ),
            Self::Unreachable { host } => write!(
                f,
                "this broker advertises {host}, where brokers on other machines cannot reach it, \
                 though ZooKeeper is elsewhere; set listeners or advertised.listeners to an \
                 address of this machine"
            ),
        }
    }
}

/// Bounds the work and the message that a client's text can cause.
fn shortened(text: &str) -> &str {
    &text[..text.floor_char_boundary(200)]
}

/// Someone's text, made fit for one line of a message.
pub(super) fn quoted(text: &str) -> String {
    let shown = shortened(text);
    format!("{shown:?}{}", if shown.len() < text.len() { "..." } else { "" })
}

pub(super) fn nearest(name: &str, known: impl Iterator<Item = &'static str>) -> &'static str {
    let name = shortened(name).to_lowercase();
    known.min_by_key(|known| strsim::osa_distance(&name, known)).expect("there are settings")
}
