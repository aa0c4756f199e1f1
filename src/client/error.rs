//! What can go wrong, in words that a command can print as they are.

use std::io;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;

use super::Address;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Reasons are text, so that one failure can be handed to every request that it ends.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot reach {address}: {reason}; is a broker running there?")]
    Unreachable { address: Address, reason: String },
    #[error("lost the connection to {address}: {reason}")]
    Disconnected { address: Address, reason: String },
    #[error("{address} did not answer within {after:?}")]
    TimedOut { address: Address, after: Duration },
    #[error("{address} does not answer in Kafka's protocol: {reason}")]
    Malformed { address: Address, reason: String },
    /// The broker has no version of an API in which the request can be put.
    #[error("cannot send {api} to {address}: {reason}")]
    Unsupported { address: Address, api: String, reason: String },
    /// The broker answered with an error code, and perhaps explained it.
    #[error("{}", message.clone().unwrap_or_else(|| format!("the broker answered {code}")))]
    Refused { code: ResponseError, message: Option<String> },
}

impl Error {
    /// The broker's error code, if it got as far as sending one.
    pub fn code(&self) -> Option<ResponseError> {
        match self {
            Error::Refused { code, .. } => Some(*code),
            _ => None,
        }
    }

    /// Whether the same request may succeed later, perhaps on another broker.
    pub fn is_retriable(&self) -> bool {
        match self {
            Error::Unreachable { .. } | Error::Disconnected { .. } | Error::TimedOut { .. } => true,
            Error::Malformed { .. } | Error::Unsupported { .. } => false,
            Error::Refused { code, .. } => code.is_retriable(),
        }
    }

    pub fn refused(code: ResponseError, message: String) -> Error {
        Error::Refused { code, message: Some(message) }
    }
}

impl From<ResponseError> for Error {
    fn from(code: ResponseError) -> Error {
        Error::Refused { code, message: None }
    }
}

/// Turns the error code of a reply, and its message if the reply has one, into a result.
pub fn check(error_code: i16, message: Option<&StrBytes>) -> Result<()> {
    let Some(code) = ResponseError::try_from_code(error_code) else { return Ok(()) };
    let message = message.filter(|message| !message.is_empty()).map(StrBytes::to_string);
    Err(Error::Refused { code, message })
}

/// An I/O error without its number, to go in the middle of a sentence.
pub(super) fn describe(error: &io::Error) -> String {
    let text = error.to_string().to_lowercase();
    text.split(" (os error").next().unwrap_or_default().to_owned()
}
