//! Appends batches that have their offsets already: a leader's, or those that a journal replays.

use std::rc::Rc;

use bytes::Bytes;

use super::log::{Log, LogState};
use super::outline::Origin;
use super::store::Store;
use super::summary::{Summary, compacted_until};
use super::tail::Place;
use crate::ids::{Offset, Position};
use crate::record::{Batch, BatchHeader, batches};
use crate::runtime::Runtime;

const SECTOR_BYTES: u32 = 512;
/// After a gap wider than this a segment begins with its first batch, so that its index reaches it.
const WIDE_GAP: i64 = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CopyError {
    #[error("the partition's storage has failed; see the broker's log")]
    Offline,
    #[error("the leader's batches are corrupt, or do not follow those that are here")]
    Corrupt,
    #[error("the leader's log has been compacted further than its outline said")]
    NeedsAlignment,
}

impl<R: Runtime> Store<R> {
    /// Appends whole batches of one of the leader's segments as they are, either all or none. They
    /// are durable once the log's flushed offset has reached its end.
    pub fn append_copy(
        self: &Rc<Self>,
        log: &Rc<Log>,
        batches: Bytes,
        origin: Origin,
    ) -> Result<(), CopyError> {
        let mut state = log.state.borrow_mut();
        if !state.takes_appends() {
            return Err(if state.aligning {
                CopyError::NeedsAlignment
            } else {
                CopyError::Offline
            });
        }
        if batches.is_empty() {
            return Ok(());
        }
        verify(&state.summary, &batches)?;
        self.unwritten_bytes.set(self.unwritten_bytes.get() + batches.len());
        self.gauge.charge(&state, batches.len());
        state.push_copy(batches, origin);
        drop(state);
        self.schedule_commit(log);
        self.note_change();
        Ok(())
    }
}

fn verify(summary: &Summary, mut rest: &[u8]) -> Result<(), CopyError> {
    let (mut end, mut epoch) = (summary.end, summary.last_epoch());
    while !rest.is_empty() {
        let batch = Batch::parse(rest).map_err(|_| CopyError::Corrupt)?;
        let header = batch.header();
        let follows =
            header.base_offset() >= end || (end == summary.end && summary.precedes(header));
        if !follows || Some(header.leader_epoch()) < epoch || batch.verify_checksum().is_err() {
            return Err(CopyError::Corrupt);
        }
        if compacted_until(header, end) > summary.holes.gaps_below {
            return Err(CopyError::NeedsAlignment);
        }
        (end, epoch) = (header.next_offset(), Some(header.leader_epoch()));
        rest = &rest[header.size()..];
    }
    Ok(())
}

impl LogState {
    /// Appends a batch from the journal, which does not say where segments began, or when.
    pub(super) fn push_replayed(&mut self, batch: Bytes, now_ms: i64) {
        let active = self.summary.active();
        let origin = match active.is_empty() || self.is_due_to_roll(now_ms) {
            true => (self.summary.end, now_ms),
            false => (active.base, active.first_append_ms),
        };
        let (base, first_append_ms) = origin;
        self.push_copy(batch, Origin { base, first_append_ms, last_append_ms: now_ms });
    }

    fn push_copy(&mut self, mut run: Bytes, origin: Origin) {
        self.uncommitted_bytes += run.len();
        let mut leader_rolled = origin.base >= self.summary.end;
        while let Ok(first) = BatchHeader::parse(&run) {
            let start = self.summary.end;
            if let Some(base) = self.roll_before(first, std::mem::take(&mut leader_rolled)) {
                self.summary.roll(base);
            }
            let active = self.summary.active();
            let (segment, position) = (active.base, active.size);
            for batch in batches(&run) {
                let is_first = self.summary.end <= segment.max(start);
                if !is_first && self.roll_before(batch.header(), false).is_some() {
                    break;
                }
                self.summary.push(batch.header(), &self.config, origin.last_append_ms);
            }
            let (end, active) = (self.summary.end, self.summary.active_mut());
            if position == Position(0) || segment == origin.base {
                active.first_append_ms = origin.first_append_ms;
            }
            let part = run.split_to(active.size - position);
            self.tail.push_stamped(part, Place { start, end, segment, position });
        }
    }

    /// The base of the segment that must begin before `batch`, if one must. That is the log's end
    /// where possible, so that no crash leaves a log that ends in a gap.
    fn roll_before(&self, batch: &BatchHeader, leader_rolled: bool) -> Option<Offset> {
        let (active, end) = (self.summary.active(), self.summary.end);
        let base = batch.base_offset();
        if base - end > WIDE_GAP {
            return Some(base);
        }
        let wanted =
            leader_rolled || self.is_too_full_for(batch) || could_tear(base, active.size, end);
        (wanted && !active.is_empty()).then_some(end)
    }
}

impl Summary {
    /// Whether a copy may have gone on with a segment at `base`, which is beyond its end.
    pub(super) fn may_skip_to(&self, base: Offset) -> bool {
        base - self.end > WIDE_GAP && base <= self.holes.gaps_below
    }
}

/// No checksum covers a batch's base offset. If a sector ends within it, a torn write can leave
/// zeros for its high bytes, and recovery must not take the rest for the end of a shorter gap.
fn could_tear(base: Offset, position: Position, end: Offset) -> bool {
    let high_bytes = SECTOR_BYTES - position.0 % SECTOR_BYTES;
    high_bytes < 8 && (end.0..base.0).contains(&(base.0 & (u64::MAX >> (8 * high_bytes)) as i64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_offset_whose_low_bytes_would_pass_could_tear() {
        assert!(could_tear(Offset(0x105), Position(505), Offset(3)));
        assert!(!could_tear(Offset(0x105), Position(505), Offset(6)));
        assert!(!could_tear(Offset(0x105), Position(506), Offset(3)));
        assert!(!could_tear(Offset(0x105), Position(504), Offset(3)));
        assert!(!could_tear(Offset(0x105), Position(505), Offset(0x105)));
    }
}
