//! Batches that one replica lends to another, whose own are damaged.
//!
//! Replicas compact by themselves. Records that only one of them still has do no harm, since later
//! ones replace them. But a tombstone that only one has dropped must not leave its value to the other.

use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;

use super::log::Log;
use super::outline::Outline;
use super::read::Reading;
use super::store::Store;
use super::summary::{Summary, compacted_until};
use super::verify::WALK_BYTES;
use crate::ids::Offset;
use crate::record::{Batch, batches};
use crate::runtime::Runtime;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Loan {
    /// The batches are all that the lender has in this range, which is empty if it cannot help.
    pub offsets: Range<Offset>,
    pub batches: Bytes,
    pub lender: Outline,
    /// The lender has no key twice below this offset.
    pub clean_until: Offset,
    /// The lender knows of no damage to its log.
    pub is_sound: bool,
}

impl<R: Runtime> Store<R> {
    /// Lends the beginning of `wanted`.
    pub async fn lend(self: &Rc<Self>, log: &Rc<Log>, wanted: Range<Offset>) -> Loan {
        let (from, until) = (wanted.start, wanted.end.min(log.end_offset()));
        let mut reading = Reading::for_follower(from, until, WALK_BYTES);
        let is_there = from >= log.start_offset() && self.read(log, &mut reading).await.is_ok();
        let clean_until = log.state.borrow().summary.clean_until;
        Loan {
            offsets: from..if is_there && from >= log.start_offset() { reading.next } else { from },
            batches: reading.records.parts().concat().into(),
            lender: log.outline(),
            clean_until,
            is_sound: log.is_readable() && log.damage().is_empty(),
        }
    }
}

impl Log {
    /// Whether `loan` can stand in for the beginning of `wanted`, given that the lender's log holds
    /// the same below `agreed`.
    pub fn can_use(&self, loan: &Loan, wanted: &Range<Offset>, agreed: Offset) -> bool {
        let (own, Range { start: from, end: until }) =
            (&self.state.borrow().summary, &loan.offsets);
        let is_in_range = *from == wanted.start && from < until && *until <= wanted.end.min(agreed);
        let purged_below = own.holes.purged_below;
        let revives_values =
            purged_below > *from && purged_below > loan.clean_until.max(loan.lender.purged_below);
        let lacks_tombstones = loan.purged_below() > own.clean_until.max(purged_below);
        // Without the records in whose favour the lender has dropped some, those are lost.
        let lacks_successors = loan.has_gaps() && loan.lender.gaps_below > agreed;
        is_in_range && loan.fits(own) && !(revives_values || lacks_tombstones || lacks_successors)
    }
}

impl Summary {
    /// Accounts for what compaction has done, or left undone, to a loan that is to be used.
    pub(super) fn admit_loan(&mut self, loan: &Loan) {
        if loan.has_gaps() {
            self.holes.gaps_below = self.holes.gaps_below.max(loan.lender.gaps_below);
        }
        self.holes.purged_below = self.holes.purged_below.max(loan.purged_below());
        self.clean_until = self.clean_until.min(loan.clean_until.max(loan.offsets.start));
    }
}

impl Loan {
    fn has_gaps(&self) -> bool {
        let mut end = self.offsets.start;
        batches(&self.batches).any(|batch| {
            let before = std::mem::replace(&mut end, batch.header().next_offset());
            compacted_until(batch.header(), before) > Offset(0)
        }) || end < self.offsets.end
    }

    /// Tombstones below this offset may be missing from it.
    fn purged_below(&self) -> Offset {
        let purged_below = self.lender.purged_below.min(self.offsets.end);
        if purged_below > self.offsets.start && self.has_gaps() { purged_below } else { Offset(0) }
    }

    /// Whether its batches are intact, in order, and of the epochs that the log has there.
    fn fits(&self, log: &Summary) -> bool {
        let (mut rest, mut end) = (&self.batches[..], self.offsets.start);
        // A log may start within a batch, and so may the segment that it was copied into.
        let mut may_overlap = end == log.start || log.segment(end).is_some();
        while let Ok(batch) = Batch::parse(rest) {
            let header = batch.header();
            let follows =
                header.base_offset() >= end || (may_overlap && header.next_offset() > end);
            if !follows || !log.confirms_epoch(header) || batch.verify_checksum().is_err() {
                return false;
            }
            (rest, end, may_overlap) = (&rest[header.size()..], header.next_offset(), false);
        }
        rest.is_empty() && end <= self.offsets.end
    }
}
