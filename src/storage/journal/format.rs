//! The journal's bytes.
//!
//! A file holds frames, one a commit, each padded to whole blocks. A frame holds entries, one or two a
//! log. Frames are numbered, and their checksums are salted with a random number in the file's
//! name, so that neither an old frame nor a record that looks like one is ever taken for new.

use bytes::Bytes;
use uuid::Uuid;
use zerocopy::little_endian::{I32, I64, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::ids::{Offset, PartitionId, TopicId};
use crate::runtime::{BLOCK_BYTES, Blocks};

pub const FRAME_HEADER_BYTES: usize = size_of::<FrameHeader>();
pub const ENTRY_HEADER_BYTES: usize = size_of::<EntryHeader>();

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct FrameHeader {
    checksum: U32,
    entry_bytes: U32,
    /// Counts from 1.
    sequence: U64,
}

/// Says that a log is durable up to `end`, once the batches that follow are added to it.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct EntryHeader {
    topic: [u8; 16],
    partition: I32,
    generation: U32,
    end: I64,
    batch_bytes: U32,
}

impl EntryHeader {
    pub fn new(log: PartitionId, generation: u32, end: Offset, batch_bytes: usize) -> Self {
        Self {
            topic: log.topic.0.into_bytes(),
            partition: log.index.into(),
            generation: generation.into(),
            end: end.0.into(),
            batch_bytes: (batch_bytes as u32).into(),
        }
    }
}

fn checksum(salt: u64, frame: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&salt.to_le_bytes());
    hasher.update(&frame[size_of::<U32>()..]);
    hasher.finalize()
}

pub struct FrameBuilder(Blocks);

impl FrameBuilder {
    pub fn new(entry_bytes: usize) -> Self {
        let mut frame = Blocks::with_room(FRAME_HEADER_BYTES + entry_bytes);
        frame.put(&[0; FRAME_HEADER_BYTES]);
        Self(frame)
    }

    pub fn put_header(&mut self, header: EntryHeader) {
        self.put(header.as_bytes());
    }

    pub fn put(&mut self, bytes: &[u8]) {
        self.0.put(bytes);
    }

    pub(super) fn finish(self, sequence: u64, salt: u64) -> Blocks {
        let Self(mut frame) = self;
        let entry_bytes = ((frame.len() - FRAME_HEADER_BYTES) as u32).into();
        let header = FrameHeader { checksum: 0.into(), entry_bytes, sequence: sequence.into() };
        frame[..FRAME_HEADER_BYTES].copy_from_slice(header.as_bytes());
        let checksum = checksum(salt, &frame).to_le_bytes();
        frame[..checksum.len()].copy_from_slice(&checksum);
        frame.pad();
        frame
    }
}

pub struct Frame {
    pub sequence: u64,
    entries: Bytes,
}

pub struct Entry<'a> {
    pub log: PartitionId,
    pub generation: u32,
    pub end: Offset,
    pub batches: &'a [u8],
}

impl Frame {
    /// Every intact frame of a file, in the order in which they lie there.
    pub(super) fn find_all(file: &Bytes, salt: u64) -> Vec<Frame> {
        let mut frames = Vec::new();
        let mut position = 0;
        while position < file.len() {
            let frame = Self::parse(file, position, salt);
            let bytes = FRAME_HEADER_BYTES + frame.as_ref().map_or(0, |frame| frame.entries.len());
            position += bytes.next_multiple_of(BLOCK_BYTES);
            frames.extend(frame);
        }
        frames
    }

    fn parse(file: &Bytes, position: usize, salt: u64) -> Option<Frame> {
        let (header, _) = FrameHeader::ref_from_prefix(&file[position..]).ok()?;
        let sequence = header.sequence.get();
        let end = position + FRAME_HEADER_BYTES + header.entry_bytes.get() as usize;
        // Spares checksumming most of what is not a header.
        let plausible =
            (1..1 << 48).contains(&sequence) && end - position <= super::MAX_FRAME_BYTES;
        let intact = plausible && checksum(salt, file.get(position..end)?) == header.checksum.get();
        intact.then(|| Frame { sequence, entries: file.slice(position + FRAME_HEADER_BYTES..end) })
    }

    pub fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        let mut rest = &self.entries[..];
        std::iter::from_fn(move || {
            let (header, after) = EntryHeader::ref_from_prefix(rest).ok()?;
            let batches;
            (batches, rest) = after.split_at_checked(header.batch_bytes.get() as usize)?;
            let topic = TopicId(Uuid::from_bytes(header.topic));
            Some(Entry {
                log: PartitionId { topic, index: header.partition.get() },
                generation: header.generation.get(),
                end: Offset(header.end.get()),
                batches,
            })
        })
    }
}
