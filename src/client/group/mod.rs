//! Consumer groups, in Kafka's classic protocol: being a [`Member`] of one, and looking after them
//! from outside.

mod admin;
mod assignment;
mod coordinator;
mod member;
mod tenure;

pub use admin::{Description, Listing, MemberDescription};
pub use assignment::{PROTOCOL_TYPE, decode_versioned};
pub use coordinator::{Coordinator, Offsets, commit_request, commit_version};
pub use member::{Member, MemberOptions};
pub use tenure::Tenure;
