//! What brokers say to each other once they have shaken hands.

use std::ops::Range;

use bytes::Bytes;
use smallvec::SmallVec;

use crate::ids::{
    ControllerEpoch, LARGEST_COUNT, LeaderEpoch, MetadataVersion, Offset, PartitionId,
};
use crate::storage::{Loan, Origin, Outline};

#[derive(Clone, Debug, PartialEq)]
pub enum Message {
    /// Asks the controller for the metadata after `version`.
    Subscribe {
        version: MetadataVersion,
    },
    Heartbeat {
        applied: MetadataVersion,
    },
    /// One commit, or all of the metadata.
    Metadata {
        version: MetadataVersion,
        is_snapshot: bool,
        changes: Bytes,
    },
    /// Commands for the controller.
    Request {
        id: u64,
        validate_only: bool,
        commands: Bytes,
    },
    /// The outcomes show in the metadata from `version` on.
    Response {
        id: u64,
        version: MetadataVersion,
        outcomes: Bytes,
    },
    /// Asks whether the controller of `epoch` is gone.
    Poll {
        epoch: ControllerEpoch,
    },
    Vote {
        controller_is_gone: bool,
    },
    Lead(Vec<Lead>),
    Copy(Vec<Copied>),
    Progress(Vec<Progress>),
    /// Asks for batches that are damaged in the sender's log.
    Borrow {
        partition: PartitionId,
        offsets: Range<Offset>,
    },
    Loan(PartitionId, Box<Loan>),
}

impl Message {
    /// Whether its numbers are such that the receiver can reckon with them.
    pub(super) fn is_plausible(&self) -> bool {
        let all = |offsets: &[Offset]| offsets.iter().all(|offset| offset.is_plausible());
        match self {
            Self::Subscribe { version }
            | Self::Heartbeat { applied: version }
            | Self::Metadata { version, .. }
            | Self::Response { version, .. } => version.0 <= LARGEST_COUNT,
            Self::Request { .. } | Self::Poll { .. } | Self::Vote { .. } => true,
            Self::Lead(leads) => leads.iter().all(|Lead { outline: it, .. }| {
                all(&[it.start, it.end, it.gaps_below, it.purged_below])
                    && it.epochs.iter().all(|epoch| epoch.1.is_plausible())
            }),
            Self::Copy(copies) => copies
                .iter()
                .all(|it| all(&[it.from, it.until, it.watermark, it.log_start, it.deleted_below])),
            Self::Borrow { offsets, .. } => all(&[offsets.start, offsets.end]),
            Self::Loan(_, loan) => all(&[loan.offsets.start, loan.offsets.end, loan.clean_until]),
            Self::Progress(reports) => {
                reports.iter().all(|it| all(&[it.flushed, it.deleted_below]))
            }
        }
    }
}

/// A leader begins a round of replication, by telling a follower what its log looks like.
#[derive(Clone, Debug, PartialEq)]
pub struct Lead {
    pub partition: PartitionId,
    pub epoch: LeaderEpoch,
    pub round: u32,
    pub outline: Outline,
    /// The follower is only to say whether its log is ahead, and to change nothing.
    pub is_inquiry: bool,
}

/// A stretch of the leader's log, which may be empty.
#[derive(Clone, Debug, PartialEq)]
pub struct Copied {
    pub partition: PartitionId,
    pub epoch: LeaderEpoch,
    pub round: u32,
    pub from: Offset,
    pub until: Offset,
    pub watermark: Offset,
    pub log_start: Offset,
    pub deleted_below: Offset,
    pub origin: Origin,
    /// Sent in any number of parts, each of whole batches, and received as one or none. The frame
    /// vouches only for their offsets and epochs: the receiver must check their own checksums.
    pub batches: SmallVec<[Bytes; 1]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stance {
    /// The follower needs a new round.
    Lost,
    InStep,
    /// These two answer an inquiry.
    Ahead,
    NotAhead,
}

/// How far a follower has come.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Progress {
    pub partition: PartitionId,
    pub epoch: LeaderEpoch,
    pub round: u32,
    pub stance: Stance,
    /// Its disk would take no client's records.
    pub is_full: bool,
    pub flushed: Offset,
    pub deleted_below: Offset,
}
