//! The rules by which one partition is replicated. They do no I/O and read no clock: the
//! partition's shard brings them events, and acts on what they return. `docs/replication.md` has
//! the protocol.

mod feed;
mod follower;
mod leader;

pub use feed::{Feed, Marks, Step, Ticket};
pub use follower::{Follower, agreement, is_ahead};
pub use leader::{Leader, Trust};

#[cfg(test)]
mod tests;
