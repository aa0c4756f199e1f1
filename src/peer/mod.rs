//! Connections between brokers: the handshake, and the messages of `schemas/peer.fbs`.

mod channel;
mod decode;
mod encode;
mod error;
mod frame;
mod greeting;
mod handshake;
mod link;
mod message;
#[rustfmt::skip]
#[allow(unsafe_code, warnings, clippy::all)]
mod peer_generated;
mod secret;
#[cfg(test)]
mod tests;

pub use channel::{Channel, DetachedChannel};
pub use decode::decode;
pub use encode::encode;
pub use error::PeerError;
pub use frame::{is_hello, stamps_checksum};
pub use greeting::{Credentials, Purpose};
pub use handshake::{MAX_GREETING_BYTES, answer, dial};
pub use message::{Copied, Lead, Message, Progress, Stance};
use peer_generated::wire;
pub use secret::Secret;
