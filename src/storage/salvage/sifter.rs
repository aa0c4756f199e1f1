//! Picks the whole batches out of a log's files, and fills the gaps from spare ones. Does no I/O.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;

use crate::ids::{LeaderEpoch, Offset, Position};
use crate::record::{self, Batch, BatchHeader};
use crate::storage::config::LogConfig;
use crate::storage::index::Index;
use crate::storage::segment::Segment;
use crate::storage::summary::Summary;

pub struct Sifter {
    /// The checkpoint's, with the batches beyond it. Its segments mean nothing.
    pub summary: Summary,
    pub config: LogConfig,
    pub now_ms: i64,
    pub checkpointed_end: Offset,
    /// Below this offset a gap may be compaction's work.
    pub gaps_below: Offset,
    pub flushed: Offset,
    /// From `flushed` on, what follows damage is part of a torn write.
    pub may_be_torn: bool,
    /// No batch has a later epoch. It is set if no other replica could bring back a batch whose epoch
    /// is damaged, which then gets that of the batch before it.
    pub latest_epoch: Option<LeaderEpoch>,
    /// The batches of the journal and of `.unapplied` files, by base offset.
    pub spares: BTreeMap<Offset, Bytes>,
    /// All below this offset is kept or lost.
    pub next: Offset,
    pub lost: Vec<Range<Offset>>,
}

/// One segment's file, and what is known of it.
pub struct Source<'a> {
    pub base: Offset,
    /// The base of the next, if there is one.
    pub end: Option<Offset>,
    pub bytes: Vec<u8>,
    /// Some of its zeros stand for blocks that the disk cannot read.
    pub is_unreadable: bool,
    pub checkpointed: Option<&'a Segment>,
    /// The whole index of the checkpointed part, if it is intact.
    pub index: Option<Index>,
}

pub enum Piece {
    OfFile(Range<usize>),
    Other(Bytes),
}

/// A segment as it is to be.
pub struct Sifted {
    pub segment: Segment,
    pub pieces: Vec<Piece>,
    /// Where its last batch ends.
    pub end: Offset,
    /// The file is not this segment, with at most zeros after it.
    pub differs: bool,
    /// It differs in more than a torn write explains.
    pub is_damaged: bool,
}

impl Sifted {
    pub fn new(base: Offset) -> Self {
        let (segment, pieces) = (Segment::new(base), Vec::new());
        Self { segment, pieces, end: base, differs: false, is_damaged: false }
    }
}

/// The first byte of a base offset that no batch has, but that can be parsed.
const ABSURD_OFFSET: u8 = 0x40;

impl Source<'_> {
    /// The header after the batch at `position`.
    fn successor(&self, position: usize, batch: &BatchHeader) -> Option<&BatchHeader> {
        BatchHeader::parse(self.bytes.get(position + batch.size()..)?).ok()
    }

    /// How far no batch begins, if none that is whole does at `position`. A record's value may look
    /// like a batch, so a corrupt batch is passed over at once if the next confirms its length.
    fn junk_bytes(&self, position: usize) -> usize {
        let is_confirmed = |batch: &&BatchHeader| {
            self.successor(position, batch)
                .is_some_and(|it| it.base_offset() == batch.next_offset())
        };
        let header = BatchHeader::parse(&self.bytes[position..]).ok();
        header.filter(is_confirmed).map_or(1, BatchHeader::size)
    }
}

impl Sifter {
    pub fn sift(&mut self, mut source: Source<'_>) -> Sifted {
        let mut sifted = self.begin(source.base);
        let (mut position, mut kept_until) = (0, 0);
        while position < source.bytes.len() {
            let follows = position == kept_until;
            source.bytes[position] = source.bytes[position].min(ABSURD_OFFSET);
            let Some((batch, base, epoch)) = self.identify(&source, &sifted, position, follows)
            else {
                position += source.junk_bytes(position);
                continue;
            };
            self.bridge(&mut sifted, base, !follows);
            let header = batch.header();
            kept_until = position + header.size();
            sifted.is_damaged |= !follows;
            if (base, epoch) == (header.base_offset(), header.leader_epoch()) {
                self.keep(&mut sifted, header, Piece::OfFile(position..kept_until));
            } else {
                let mut restamped = batch.bytes().to_vec();
                record::stamp(&mut restamped, base, epoch);
                self.keep_other(&mut sifted, restamped.into());
                sifted.is_damaged = true;
            }
            position = kept_until;
        }
        let has_junk = source.bytes[kept_until..].iter().any(|&byte| byte != 0);
        let is_short = source.checkpointed.is_some_and(|it| kept_until < it.size.0 as usize);
        let may_be_torn = source.end.is_none() && self.may_be_torn;
        sifted.is_damaged |= is_short || source.is_unreadable || (has_junk && !may_be_torn);
        sifted.differs |= sifted.is_damaged || has_junk;
        let end = source.end.unwrap_or(self.checkpointed_end);
        self.bridge(&mut sifted, end, is_short || has_junk);
        sifted
    }

    pub fn begin(&mut self, base: Offset) -> Sifted {
        if base > self.summary.active().base {
            self.summary.roll(base);
        }
        self.next = base;
        Sifted::new(base)
    }

    /// Takes the spare batches that follow the files.
    pub fn take_spares(&mut self, sifted: &mut Sifted) {
        self.fill(sifted, Offset(i64::MAX), false);
    }

    pub fn has_spares(&self) -> bool {
        self.spares.range(self.next..).next().is_some()
    }

    /// Goes on at `offset`, and notes what that leaves out.
    pub fn skip_to(&mut self, offset: Offset, is_after_damage: bool) {
        let lost = self.next.max(self.summary.start)..offset;
        self.next = self.next.max(offset);
        if lost.is_empty() || !(is_after_damage || offset > self.gaps_below) {
            return;
        }
        match self.lost.last_mut().filter(|last| last.end == lost.start) {
            Some(last) => last.end = lost.end,
            None => self.lost.push(lost),
        }
    }

    /// The whole batch at `position` with its true base offset and epoch, if one belongs there.
    fn identify<'a>(
        &self,
        source: &'a Source<'_>,
        sifted: &Sifted,
        position: usize,
        follows: bool,
    ) -> Option<(Batch<'a>, Offset, LeaderEpoch)> {
        let batch = Batch::parse(&source.bytes[position..]).ok()?;
        let (header, at) = (batch.header(), Position(position.try_into().ok()?));
        let delta = i64::from(header.last_offset_delta());
        // No checksum covers the offset and the epoch, but the checkpoint and the index know them.
        let vouched = source.checkpointed.filter(|it| at < it.size).and_then(|segment| {
            let entry = source.index.as_ref().and_then(|it| it.entries_within(at..at + 1).next());
            // An index that was rebuilt from a damaged file names no gaps after the damage.
            let names_gaps = source.index.is_some() && !sifted.is_damaged;
            let is_contiguous = follows && (names_gaps || !segment.has_gaps);
            entry.map(|(last, _)| last + -delta).or(is_contiguous.then_some(self.next))
        });
        // Or else the batches on both sides leave it one place.
        let successor = source.successor(position, header);
        let is_wedged = follows && self.goes_on_at(self.next + delta + 1, source, successor);
        let base = vouched.or(is_wedged.then_some(self.next)).unwrap_or(header.base_offset());
        let (last, stated) = (base + delta, header.leader_epoch());
        let epoch = match last < self.checkpointed_end {
            true if last < self.summary.start => stated,
            true => self.summary.epoch_at(last).unwrap_or(stated),
            false => self.epoch_beyond_checkpoint(stated, successor),
        };
        let is_torn = !follows && source.end.is_none() && self.may_be_torn && base >= self.flushed;
        let may_correct_epoch = vouched.is_some() || (follows && self.latest_epoch.is_some());
        // A copy's first segment may begin within a batch.
        let belongs = (base >= self.next || (position == 0 && last >= self.next))
            && source.end.is_none_or(|end| last < end)
            && (may_correct_epoch || epoch == stated)
            && sifted.segment.can_index(last, header.size());
        (belongs && !is_torn && batch.verify_checksum().is_ok()).then_some((batch, base, epoch))
    }

    /// Whether what comes after a batch is known to begin at `offset`.
    fn goes_on_at(&self, offset: Offset, source: &Source<'_>, next: Option<&BatchHeader>) -> bool {
        match (next, source.end) {
            (Some(next), _) => next.base_offset() == offset,
            (None, Some(end)) => end == offset,
            (None, None) => self.flushed == offset || self.spares.contains_key(&offset),
        }
    }

    /// Epochs never fall, so one that is believed too high would pass for that of all later batches.
    fn epoch_beyond_checkpoint(
        &self,
        stated: LeaderEpoch,
        next: Option<&BatchHeader>,
    ) -> LeaderEpoch {
        let before = self.summary.last_epoch();
        if let Some(before) =
            before.filter(|&it| next.is_some_and(|next| next.leader_epoch() == it))
        {
            return before;
        }
        match self.latest_epoch.filter(|&latest| stated > latest && Some(latest) >= before) {
            Some(latest) => {
                before.or(next.map(|it| it.leader_epoch().min(latest))).unwrap_or(latest)
            }
            None => before.map_or(stated, |before| before.max(stated)),
        }
    }

    /// Gets to `until`, with spare batches for what has been lost.
    fn bridge(&mut self, sifted: &mut Sifted, until: Offset, is_after_damage: bool) {
        if until > self.next && (is_after_damage || until > self.gaps_below) {
            self.fill(sifted, until, is_after_damage);
        }
        self.skip_to(until, is_after_damage);
    }

    fn fill(&mut self, sifted: &mut Sifted, until: Offset, is_after_damage: bool) {
        while let Some((&base, spare)) = self.spares.range(self.next..).next() {
            let header = BatchHeader::parse(spare).expect("a spare batch is intact");
            if header.next_offset() > until
                || !sifted.segment.can_index(header.last_offset(), header.size())
            {
                return;
            }
            let spare = spare.clone();
            self.skip_to(base, is_after_damage);
            self.keep_other(sifted, spare);
        }
    }

    fn keep_other(&mut self, sifted: &mut Sifted, batch: Bytes) {
        let header = *BatchHeader::parse(&batch).expect("the batch is intact");
        self.keep(sifted, &header, Piece::Other(batch));
        sifted.differs = true;
    }

    fn keep(&mut self, sifted: &mut Sifted, batch: &BatchHeader, piece: Piece) {
        sifted.segment.push_after(sifted.end, batch, self.config.index_interval_bytes, self.now_ms);
        (sifted.end, self.next) = (batch.next_offset(), batch.next_offset());
        if batch.next_offset() > self.checkpointed_end {
            self.summary.push(batch, &self.config, self.now_ms);
        }
        match (sifted.pieces.last_mut(), piece) {
            (Some(Piece::OfFile(last)), Piece::OfFile(more)) if last.end == more.start => {
                last.end = more.end;
            }
            (_, piece) => sifted.pieces.push(piece),
        }
    }
}
