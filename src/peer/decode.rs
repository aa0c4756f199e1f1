//! Turns a frame into a message, whose payload is a slice of the frame.

use bytes::Bytes;

use super::frame::{Opened, stamps_checksum};
use super::{Copied, Lead, Message, PeerError, Progress, Stance, wire};
use crate::ids::{
    ControllerEpoch, LeaderEpoch, MetadataVersion, Offset, PartitionId, ProducerId, TopicId,
};
use crate::storage::{Loan, Origin, Outline};

/// `frame` comes without its length.
pub fn decode(frame: Bytes) -> Result<Message, PeerError> {
    let frame = Opened::new(frame)?;
    let envelope = flatbuffers::root::<wire::Envelope>(&frame.flatbuffer)?;
    frame.check(envelope.message_type() == wire::Message::Copies)?;
    let payload = frame.payload;
    Ok(if let Some(table) = envelope.message_as_copies() {
        Message::Copy(copies(table, payload)?)
    } else if let Some(table) = envelope.message_as_progress() {
        Message::Progress(table.partitions().iter().map(progress).collect())
    } else if let Some(table) = envelope.message_as_lead() {
        Message::Lead(table.partitions().iter().map(lead).collect())
    } else if let Some(table) = envelope.message_as_subscribe() {
        Message::Subscribe { version: MetadataVersion(table.version()) }
    } else if let Some(table) = envelope.message_as_heartbeat() {
        Message::Heartbeat { applied: MetadataVersion(table.applied()) }
    } else if let Some(table) = envelope.message_as_metadata() {
        let version = MetadataVersion(table.version());
        Message::Metadata { version, is_snapshot: table.is_snapshot(), changes: payload }
    } else if let Some(table) = envelope.message_as_request() {
        Message::Request { id: table.id(), validate_only: table.validate_only(), commands: payload }
    } else if let Some(table) = envelope.message_as_response() {
        let version = MetadataVersion(table.version());
        Message::Response { id: table.id(), version, outcomes: payload }
    } else if let Some(table) = envelope.message_as_poll() {
        Message::Poll { epoch: ControllerEpoch(table.epoch()) }
    } else if let Some(table) = envelope.message_as_vote() {
        Message::Vote { controller_is_gone: table.controller_is_gone() }
    } else if let Some(table) = envelope.message_as_borrow() {
        let offsets = Offset(table.from())..Offset(table.until());
        Message::Borrow { partition: subject(table.subject()).0, offsets }
    } else if let Some(table) = envelope.message_as_loan() {
        let Lead { partition, outline, .. } = lead(table.lender());
        let loan = Loan {
            offsets: Offset(table.from())..Offset(table.until()),
            batches: payload,
            lender: outline,
            clean_until: Offset(table.clean_until()),
            is_sound: table.is_sound(),
        };
        Message::Loan(partition, Box::new(loan))
    } else {
        return Err(PeerError::damaged("the agreed version has no such message"));
    })
}

pub fn uuid(id: &wire::Uuid) -> uuid::Uuid {
    uuid::Uuid::from_u64_pair(id.high(), id.low())
}

fn subject(subject: &wire::Subject) -> (PartitionId, LeaderEpoch, u32) {
    let partition =
        PartitionId { topic: TopicId(uuid(subject.topic())), index: subject.partition() };
    (partition, LeaderEpoch(subject.epoch()), subject.round())
}

fn lead(entry: wire::Outline<'_>) -> Lead {
    let (partition, epoch, round) = subject(entry.subject());
    let epochs = entry.epochs().iter();
    let outline = Outline {
        start: Offset(entry.start()),
        end: Offset(entry.end()),
        epochs: epochs.map(|start| (LeaderEpoch(start.epoch()), Offset(start.offset()))).collect(),
        gaps_below: Offset(entry.gaps_below()),
        purged_below: Offset(entry.purged_below()),
        producers_below: ProducerId(entry.producers_below()),
    };
    Lead { partition, epoch, round, outline, is_inquiry: entry.is_inquiry() }
}

fn copies(table: wire::Copies<'_>, mut payload: Bytes) -> Result<Vec<Copied>, PeerError> {
    let entries = table.partitions();
    if entries.iter().map(|entry| entry.batch_bytes() as usize).sum::<usize>() != payload.len() {
        return Err(PeerError::damaged("its record batches are not as long as it says"));
    }
    let copied = |entry: &wire::Copied| {
        let (partition, epoch, round) = subject(entry.subject());
        let length = entry.batch_bytes() as usize;
        Copied {
            partition,
            epoch,
            round,
            from: Offset(entry.from()),
            until: Offset(entry.until()),
            watermark: Offset(entry.watermark()),
            log_start: Offset(entry.log_start()),
            deleted_below: Offset(entry.deleted_below()),
            origin: Origin {
                base: Offset(entry.segment_base()),
                first_append_ms: entry.first_append_ms(),
                last_append_ms: entry.last_append_ms(),
            },
            batches: (length > 0).then(|| payload.split_to(length)).into_iter().collect(),
        }
    };
    let copies: Vec<_> = entries.iter().map(copied).collect();
    let parts = copies.iter().flat_map(|it| &it.batches);
    if table.stamps_checksum().is_some_and(|sent| sent != stamps_checksum(parts)) {
        return Err(PeerError::damaged("a record batch has another offset or epoch than was sent"));
    }
    Ok(copies)
}

fn progress(entry: &wire::Reached) -> Progress {
    let (partition, epoch, round) = subject(entry.subject());
    let (flushed, deleted_below) = (Offset(entry.flushed()), Offset(entry.deleted_below()));
    let stance = match entry.stance() {
        wire::Stance::InStep => Stance::InStep,
        wire::Stance::Ahead => Stance::Ahead,
        wire::Stance::NotAhead => Stance::NotAhead,
        _ => Stance::Lost,
    };
    Progress { partition, epoch, round, stance, is_full: entry.is_full(), flushed, deleted_below }
}
