//! Why a connection to another broker failed. The caller adds which broker and address it was.

use std::io::{self, ErrorKind};
use std::ops::RangeInclusive;

use flatbuffers::InvalidFlatbuffer;

use crate::ids::{BrokerId, ClusterId};
use crate::transport::FrameError;

#[derive(Debug, thiserror::Error)]
pub enum PeerError {
    #[error("the connection was closed")]
    Closed,
    #[error("it did not answer in time")]
    TimedOut,
    #[error(
        "it hung up without a greeting, so it is stopping or is not a corelog broker with \
         zookeeper.connect set"
    )]
    NoGreeting,
    #[error("it is not a corelog broker; check advertised.listeners")]
    NotABroker,
    #[error(
        "it belongs to cluster {theirs}, and this broker to {ours}; check zookeeper.connect and \
         advertised.listeners on both"
    )]
    OtherCluster { ours: ClusterId, theirs: ClusterId },
    #[error(
        "the address of broker {meant} leads to broker {found}; check advertised.listeners on both"
    )]
    OtherBroker { meant: BrokerId, found: BrokerId },
    #[error(
        "it speaks versions {theirs:?} of the brokers' protocol, and this broker {ours:?}; upgrade \
         the older of the two"
    )]
    NoCommonVersion { ours: RangeInclusive<u16>, theirs: RangeInclusive<u16> },
    #[error("it has another secret for the cluster; check that both use the same ZooKeeper")]
    WrongSecret,
    #[error("it sent a damaged frame: {0}")]
    Damaged(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl PeerError {
    pub(super) fn damaged(how: &str) -> Self {
        Self::Damaged(how.into())
    }

    /// Whether the host is there, but nothing listens on the port.
    pub fn is_refused(&self) -> bool {
        matches!(self, Self::Io(error) if error.kind() == ErrorKind::ConnectionRefused)
    }

    /// Whether any broker that stops or dies would cause this, so that it is not worth a warning.
    pub fn is_routine(&self) -> bool {
        use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionRefused, ConnectionReset};
        match self {
            Self::Closed | Self::TimedOut | Self::NoGreeting => true,
            Self::Io(error) => matches!(
                error.kind(),
                BrokenPipe
                    | ConnectionAborted
                    | ConnectionRefused
                    | ConnectionReset
                    | ErrorKind::TimedOut
            ),
            _ => false,
        }
    }
}

impl From<FrameError> for PeerError {
    fn from(error: FrameError) -> Self {
        match error {
            FrameError::Closed => Self::Closed,
            FrameError::Stalled { .. } | FrameError::Slow { .. } => Self::TimedOut,
            FrameError::Length { .. } => Self::Damaged(error.to_string()),
            FrameError::Io(error) => Self::Io(error),
        }
    }
}

impl From<InvalidFlatbuffer> for PeerError {
    fn from(error: InvalidFlatbuffer) -> Self {
        Self::damaged(error.to_string().lines().next().unwrap_or_default())
    }
}
