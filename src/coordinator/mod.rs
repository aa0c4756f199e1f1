//! The groups of one partition of the offsets topic. Has no I/O or clock of its own.
//!
//! A handler returns a reply and leaves [`Effects`], which its host must take. The durable state,
//! commits and each group's last snapshot, changes only by replaying records, and does so as soon as
//! they are written. So the host holds every reply back until the partition's end is committed.

mod admin;
mod classic;
mod effects;
mod expiry;
mod offsets;
mod records;
mod timers;
mod wire;

use std::ops::ControlFlow;
use std::time::Instant;

use indexmap::IndexMap;
use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;

pub use classic::Joiner;
pub use effects::{Answer, Effects, Promise};
pub use offsets::{Codes, TopicCommits};
pub use records::{Commit, Record, Snapshot, StoredMember};

use crate::config::GroupConfig;
use crate::metadata::ClusterImage;
use crate::record::Batch;
use classic::ClassicGroup;
use effects::Output;
use offsets::Offsets;
use timers::{Timer, TimerKey, Timers};
use wire::MAX_STRING_BYTES;

/// What a handler knows of the world.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub now: Instant,
    pub wall_clock_ms: i64,
    pub image: &'a ClusterImage,
    /// Too few of the partition's replicas are in sync for anything to be committed.
    pub is_frozen: bool,
    /// By how much [`Coordinator::bytes`] may grow for the groups that there are.
    pub room_bytes: usize,
    /// The part of that room which new groups may not take.
    pub reserved_bytes: usize,
}

pub struct Coordinator {
    config: GroupConfig,
    groups: IndexMap<StrBytes, Group>,
    timers: Timers,
    expiry_timer: Option<TimerKey>,
    output: Output,
    bytes: usize,
}

#[derive(Default)]
struct Group {
    offsets: Offsets,
    /// What the log says about the members.
    snapshot: Option<Snapshot>,
    /// The members as they are now. Commits ask it only who may commit and which topics are in use,
    /// so another protocol can take its place.
    membership: ClassicGroup,
    snapshot_bytes: usize,
    /// Its part of the coordinator's bytes.
    bytes: usize,
}

/// Roughly what a group takes besides its id, members and commits, in a table with room to grow.
const GROUP_BYTES: usize = 2 * size_of::<Group>();

/// The partition of the offsets topic that holds a group. Tools that read the topic count on Kafka's
/// choice, which is by Java's hash of a string.
pub fn partition_of(group: &str, partitions: usize) -> i32 {
    let add = |hash: i32, unit: u16| hash.wrapping_mul(31).wrapping_add(unit.into());
    group.encode_utf16().fold(0, add).checked_abs().unwrap_or(0) % partitions as i32
}

impl Coordinator {
    /// Replay the partition's batches into it, and then [`Coordinator::activate`] it.
    pub fn new(config: GroupConfig) -> Self {
        let (groups, timers, output) = Default::default();
        Self { config, groups, timers, expiry_timer: None, output, bytes: 0 }
    }

    /// An error says what is wrong with the batch.
    pub fn replay_batch(&mut self, batch: Batch<'_>) -> Result<(), String> {
        let unreadable = batch.for_each_record(|stored| {
            match Record::decode(stored.key.unwrap_or_default(), stored.value) {
                Some(record) => {
                    self.replay(record);
                    ControlFlow::Continue(())
                }
                None => ControlFlow::Break(stored.offset),
            }
        });
        match unreadable.map_err(|error| error.to_string())? {
            Some(offset) => Err(format!("the record at offset {offset} has an unknown format")),
            None => Ok(()),
        }
    }

    /// Ends the load. Every member gets a whole session in which to find this coordinator.
    pub fn activate(&mut self, context: &Context<'_>) {
        let stored =
            self.groups.iter().filter_map(|(id, it)| Some((id.clone(), it.snapshot.clone()?)));
        for (id, snapshot) in stored.collect::<Vec<_>>() {
            self.with_members(&id, context, |group, turn| group.restore(snapshot, turn));
        }
        self.forget_deleted_topics(context);
        if !self.groups.is_empty() {
            self.expire_soon(context);
        }
    }

    /// When to call [`Coordinator::advance`] next.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.timers.next_deadline()
    }

    /// Acts on the timeouts that have passed.
    pub fn advance(&mut self, context: &Context<'_>) {
        while let Some(timer) = self.timers.pop_due(context.now) {
            match timer {
                Timer::Expiry => self.expire(context),
                Timer::Classic(id, timeout) => {
                    self.with_members(&id, context, |group, turn| group.time_out(timeout, turn));
                }
            }
        }
    }

    /// Roughly the memory of its groups. A load is not limited, so it can exceed any room.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// By how much a group may grow. One that does not exist must find room for itself first.
    fn room_for(&self, id: &str, context: &Context<'_>) -> usize {
        match self.groups.contains_key(id.as_bytes()) {
            true => context.room_bytes,
            false => {
                context.room_bytes.saturating_sub(context.reserved_bytes + GROUP_BYTES + id.len())
            }
        }
    }

    pub fn take_effects(&mut self) -> Effects {
        self.output.take()
    }

    fn write(&mut self, record: Record<'_>, context: &Context<'_>) {
        self.output.write(&record, context.wall_clock_ms);
        self.replay(record);
        self.expire_soon(context);
    }

    fn replay(&mut self, record: Record<'_>) {
        let index = self.find_or_add(record.group());
        let group = &mut self.groups[index];
        match record {
            Record::Offset { topic, partition, commit, .. } => {
                group.offsets.set(topic, partition, commit);
            }
            Record::Group { snapshot, .. } => {
                group.snapshot_bytes = snapshot.as_ref().map_or(0, Snapshot::bytes);
                group.snapshot = snapshot;
            }
        }
        self.settle(index);
    }

    fn find_or_add(&mut self, id: &str) -> usize {
        let found = self.groups.get_index_of(id.as_bytes());
        found.unwrap_or_else(|| self.groups.insert_full(owned(id), Group::default()).0)
    }

    /// To be called after any change to a group. Counts its memory, or drops it if it is vacant.
    fn settle(&mut self, index: usize) {
        let (id, group) = self.groups.get_index_mut(index).expect("the caller has found it");
        let Group { offsets, snapshot, membership, snapshot_bytes, bytes } = group;
        self.bytes -= *bytes;
        if offsets.is_empty() && snapshot.is_none() && membership.is_deserted() {
            self.groups.swap_remove_index(index);
            if self.groups.len() < self.groups.capacity() / 4 {
                self.groups.shrink_to(2 * self.groups.len());
            }
            return;
        }
        *bytes = GROUP_BYTES + id.len() + offsets.bytes() + *snapshot_bytes + membership.bytes();
        self.bytes += *bytes;
    }
}

/// The empty id is good for commits, but no member can have it for its group.
fn check_group_id(id: &str) -> Result<(), ResponseError> {
    let fits = (1..=MAX_STRING_BYTES).contains(&id.len());
    fits.then_some(()).ok_or(ResponseError::InvalidGroupId)
}

/// A request's strings share the memory of its frame, so what is kept is copied.
fn owned(text: &str) -> StrBytes {
    text.to_owned().into()
}

/// The error code of a reply.
pub fn code<T>(outcome: &Result<T, ResponseError>) -> i16 {
    outcome.as_ref().err().map_or(0, ResponseError::code)
}

#[cfg(test)]
mod tests;
