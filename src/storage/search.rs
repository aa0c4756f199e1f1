//! Finds records by timestamp. Timestamps may come in any order.

use std::ops::ControlFlow;
use std::rc::Rc;

use super::log::Log;
use super::read::{ReadError, Reading};
use super::segment::Lookup;
use super::store::Store;
use crate::ids::{LeaderEpoch, Offset};
use crate::record::{Batch, batches};
use crate::runtime::Runtime;

const SCAN_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Found {
    pub offset: Offset,
    pub timestamp: i64,
    pub leader_epoch: LeaderEpoch,
}

impl<R: Runtime> Store<R> {
    /// The first record below `until` whose timestamp is at least `timestamp`.
    pub async fn find_time(
        self: &Rc<Self>,
        log: &Rc<Log>,
        timestamp: i64,
        until: Offset,
    ) -> Result<Option<Found>, ReadError> {
        let start = log.start_offset();
        let candidates: Vec<_> = (stretches(log, start, until).into_iter())
            .filter(|stretch| stretch.peak.is_some_and(|(peak, _)| peak >= timestamp))
            .collect();
        for Stretch { from, until, .. } in candidates {
            let floor = |lookup: Lookup<'_>| lookup.time_floor(timestamp);
            let from = self.look_up(log, from, |_| false, floor).await?.max(from);
            let first_match = |batch: Batch<'_>| {
                if batch.header().max_timestamp() < timestamp {
                    return Ok(None);
                }
                let leader_epoch = batch.header().leader_epoch();
                let found = batch.for_each_record(|record| {
                    if record.timestamp < timestamp || record.offset < start {
                        return ControlFlow::Continue(());
                    }
                    let (offset, timestamp) = (record.offset, record.timestamp);
                    ControlFlow::Break(Found { offset, timestamp, leader_epoch })
                });
                found.map_err(|_| ReadError::Corrupt)
            };
            if let Some(found) = self.scan(log, from, until, first_match).await? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// The first record with the largest timestamp below `until`.
    pub async fn find_largest_timestamp(
        self: &Rc<Self>,
        log: &Rc<Log>,
        until: Offset,
    ) -> Result<Option<Found>, ReadError> {
        let (mut largest, whole_from) = self.largest_in_cut_batch(log, until).await?;
        for Stretch { from, until, peak } in stretches(log, whole_from, until) {
            let Some((timestamp, offset)) = peak else { continue };
            if (from..until).contains(&offset) {
                largest = largest.max(Some(timestamp));
                continue;
            }
            // The segment's peak is in a part that readers cannot see, so look for the next best.
            let mut unknown_from = from;
            if offset >= until {
                let below = |lookup: Lookup<'_>| lookup.peak_below(until);
                let (known, known_until) = self.look_up(log, from, |_| false, below).await?;
                if let Some(known) = known.filter(|known| known.offset >= from) {
                    largest = largest.max(Some(known.timestamp));
                    unknown_from = known_until.max(from);
                }
            }
            let note = |batch: Batch<'_>| {
                largest = largest.max(Some(batch.header().max_timestamp()));
                Ok(None::<()>)
            };
            self.scan(log, unknown_from, until, note).await?;
        }
        match largest {
            Some(timestamp) => self.find_time(log, timestamp, until).await,
            None => Ok(None),
        }
    }

    /// The log's start may lie within a batch, whose header then speaks of deleted records too. Returns
    /// the largest timestamp of its other records, and the offset from which all batches are whole.
    async fn largest_in_cut_batch(
        self: &Rc<Self>,
        log: &Rc<Log>,
        until: Offset,
    ) -> Result<(Option<i64>, Offset), ReadError> {
        let start = log.start_offset();
        if log.state.borrow().summary.segment(start).is_some_and(|it| !it.has_gaps) {
            return Ok((None, start));
        }
        let first = |batch: Batch<'_>| {
            let mut largest = None;
            let walked = batch.for_each_record(|record| {
                largest = largest.max((record.offset >= start).then_some(record.timestamp));
                ControlFlow::<()>::Continue(())
            });
            walked.map_err(|_| ReadError::Corrupt)?;
            Ok(Some((largest, batch.header().next_offset())))
        };
        Ok(self.scan(log, start, until, first).await?.unwrap_or((None, start)))
    }

    /// Shows `visit` the batches from `from` up to `until`, until it returns something.
    pub async fn scan<T>(
        self: &Rc<Self>,
        log: &Rc<Log>,
        mut from: Offset,
        until: Offset,
        mut visit: impl FnMut(Batch<'_>) -> Result<Option<T>, ReadError>,
    ) -> Result<Option<T>, ReadError> {
        loop {
            let mut reading = Reading::new(from, until, SCAN_BYTES, true);
            match self.read(log, &mut reading).await {
                Err(ReadError::BelowStart) => {
                    from = log.start_offset();
                    continue;
                }
                outcome => outcome?,
            }
            if reading.records.bytes() == 0 {
                return Ok(None);
            }
            for batch in reading.records.parts().iter().flat_map(|part| batches(part)) {
                if let Some(found) = visit(batch)? {
                    return Ok(Some(found));
                }
            }
            from = reading.next;
            self.runtime.yield_if_due().await;
        }
    }
}

/// The part of one segment that readers can see.
struct Stretch {
    from: Offset,
    until: Offset,
    /// The whole segment's largest timestamp, and where it is.
    peak: Option<(i64, Offset)>,
}

fn stretches(log: &Log, from: Offset, until: Offset) -> Vec<Stretch> {
    let summary = &log.state.borrow().summary;
    let all = summary.segments.iter().enumerate().map(|(index, segment)| Stretch {
        from: segment.base.max(summary.start).max(from),
        until: summary.segment_end(index).min(until),
        peak: segment.peak.map(|peak| (peak.timestamp, peak.offset)),
    });
    all.filter(|stretch| stretch.from < stretch.until).collect()
}
