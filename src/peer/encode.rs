//! Turns a message into a frame, whose payload is not copied.

use bytes::Bytes;
use flatbuffers::{FlatBufferBuilder, WIPOffset};

use super::frame::{Payload, seal, stamps_checksum};
use super::{Copied, Lead, Message, Progress, Stance, wire};
use crate::ids::{LeaderEpoch, PartitionId};
use crate::transport::Frame;

pub type Builder = FlatBufferBuilder<'static>;

pub fn encode(builder: &mut Builder, message: Message) -> Frame {
    use wire::Message as Kind;
    builder.reset();
    match message {
        Message::Subscribe { version } => {
            let args = wire::SubscribeArgs { version: version.0 };
            let table = wire::Subscribe::create(builder, &args);
            wrap(builder, Kind::Subscribe, table, Payload::None)
        }
        Message::Heartbeat { applied } => {
            let args = wire::HeartbeatArgs { applied: applied.0 };
            let table = wire::Heartbeat::create(builder, &args);
            wrap(builder, Kind::Heartbeat, table, Payload::None)
        }
        Message::Metadata { version, is_snapshot, changes } => {
            let args = wire::MetadataArgs { version: version.0, is_snapshot };
            let table = wire::Metadata::create(builder, &args);
            wrap(builder, Kind::Metadata, table, Payload::Checked(changes))
        }
        Message::Request { id, validate_only, commands } => {
            let table = wire::Request::create(builder, &wire::RequestArgs { id, validate_only });
            wrap(builder, Kind::Request, table, Payload::Checked(commands))
        }
        Message::Response { id, version, outcomes } => {
            let args = wire::ResponseArgs { id, version: version.0 };
            let table = wire::Response::create(builder, &args);
            wrap(builder, Kind::Response, table, Payload::Checked(outcomes))
        }
        Message::Poll { epoch } => {
            let table = wire::Poll::create(builder, &wire::PollArgs { epoch: epoch.0 });
            wrap(builder, Kind::Poll, table, Payload::None)
        }
        Message::Vote { controller_is_gone } => {
            let table = wire::Vote::create(builder, &wire::VoteArgs { controller_is_gone });
            wrap(builder, Kind::Vote, table, Payload::None)
        }
        Message::Lead(entries) => {
            let outlines: Vec<_> = entries.iter().map(|lead| outline(builder, lead)).collect();
            let partitions = Some(builder.create_vector(&outlines));
            let table = wire::Lead::create(builder, &wire::LeadArgs { partitions });
            wrap(builder, Kind::Lead, table, Payload::None)
        }
        Message::Copy(entries) => {
            let partitions = Some(builder.create_vector_from_iter(entries.iter().map(copied)));
            let stamps_checksum = Some(stamps_checksum(entries.iter().flat_map(|it| &it.batches)));
            let table =
                wire::Copies::create(builder, &wire::CopiesArgs { partitions, stamps_checksum });
            let mut batches = entries.into_iter().flat_map(|entry| entry.batches);
            wrap(builder, Kind::Copies, table, Payload::Batches(&mut batches))
        }
        Message::Progress(entries) => {
            let partitions = Some(builder.create_vector_from_iter(entries.iter().map(reached)));
            let table = wire::Progress::create(builder, &wire::ProgressArgs { partitions });
            wrap(builder, Kind::Progress, table, Payload::None)
        }
        Message::Borrow { partition, offsets } => {
            let subject = Some(&subject(partition, LeaderEpoch(0), 0));
            let args = wire::BorrowArgs { subject, from: offsets.start.0, until: offsets.end.0 };
            let table = wire::Borrow::create(builder, &args);
            wrap(builder, Kind::Borrow, table, Payload::None)
        }
        Message::Loan(partition, loan) => {
            let (epoch, round) = (LeaderEpoch(0), 0);
            let lender = Lead { partition, epoch, round, outline: loan.lender, is_inquiry: false };
            let args = wire::LoanArgs {
                lender: Some(outline(builder, &lender)),
                from: loan.offsets.start.0,
                until: loan.offsets.end.0,
                clean_until: loan.clean_until.0,
                is_sound: loan.is_sound,
            };
            let table = wire::Loan::create(builder, &args);
            wrap(builder, Kind::Loan, table, Payload::Checked(loan.batches))
        }
    }
}

pub fn wrap<T>(
    builder: &mut Builder,
    message_type: wire::Message,
    table: WIPOffset<T>,
    payload: Payload<'_>,
) -> Frame {
    let args = wire::EnvelopeArgs { message_type, message: Some(table.as_union_value()) };
    let envelope = wire::Envelope::create(builder, &args);
    builder.finish_minimal(envelope);
    seal(&[], builder.finished_data(), payload)
}

pub fn uuid(id: uuid::Uuid) -> wire::Uuid {
    let (high, low) = id.as_u64_pair();
    wire::Uuid::new(high, low)
}

fn subject(partition: PartitionId, epoch: LeaderEpoch, round: u32) -> wire::Subject {
    wire::Subject::new(&uuid(partition.topic.0), partition.index, epoch.0, round)
}

fn outline(builder: &mut Builder, lead: &Lead) -> WIPOffset<wire::Outline<'static>> {
    let outline = &lead.outline;
    let epochs = outline.epochs.iter();
    let epochs = epochs.map(|(epoch, offset)| wire::EpochStart::new(offset.0, epoch.0));
    let args = wire::OutlineArgs {
        subject: Some(&subject(lead.partition, lead.epoch, lead.round)),
        start: outline.start.0,
        end: outline.end.0,
        epochs: Some(builder.create_vector_from_iter(epochs)),
        gaps_below: outline.gaps_below.0,
        purged_below: outline.purged_below.0,
        is_inquiry: lead.is_inquiry,
        producers_below: outline.producers_below.0,
    };
    wire::Outline::create(builder, &args)
}

fn copied(entry: &Copied) -> wire::Copied {
    wire::Copied::new(
        &subject(entry.partition, entry.epoch, entry.round),
        entry.from.0,
        entry.until.0,
        entry.watermark.0,
        entry.log_start.0,
        entry.deleted_below.0,
        entry.origin.base.0,
        entry.origin.first_append_ms,
        entry.origin.last_append_ms,
        entry.batches.iter().map(Bytes::len).sum::<usize>() as u32,
    )
}

fn reached(entry: &Progress) -> wire::Reached {
    let subject = subject(entry.partition, entry.epoch, entry.round);
    let stance = match entry.stance {
        Stance::Lost => wire::Stance::Lost,
        Stance::InStep => wire::Stance::InStep,
        Stance::Ahead => wire::Stance::Ahead,
        Stance::NotAhead => wire::Stance::NotAhead,
    };
    wire::Reached::new(&subject, entry.flushed.0, entry.deleted_below.0, stance, entry.is_full)
}
