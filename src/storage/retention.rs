//! Moves a log's start: by age, by size, or on request. Also rolls segments by age.
//! The leader decides, and its followers take its start.
//!
//! A segment's age counts from its last append by the broker's clock, so a backfill with old
//! timestamps is not deleted on arrival. Its files go only after a checkpoint has recorded that.

use std::io;
use std::rc::Rc;

use super::log::{Log, LogState};
use super::pace::Tempo;
use super::store::Store;
use crate::ids::Offset;
use crate::runtime::Runtime;

impl<R: Runtime> Store<R> {
    pub(super) async fn retain_forever(self: Rc<Self>) {
        loop {
            self.runtime.sleep(self.limits.retention_interval).await;
            let now_ms = self.runtime.wall_clock_ms();
            // A look at the clock costs as much as one at a log.
            for logs in self.logs().chunks(256) {
                logs.iter().for_each(|log| self.retain(log, now_ms));
                self.runtime.yield_if_due().await;
            }
        }
    }

    fn retain(&self, log: &Log, now_ms: i64) {
        if !self.may_reshape(log) || !log.observer().is_some_and(|observer| observer.leads()) {
            return;
        }
        let committed = log.committed_offset();
        let mut state = log.state.borrow_mut();
        if state.is_due_to_roll(now_ms) {
            let end = state.summary.end;
            state.summary.roll(end);
            self.note_change();
        }
        let start = state.retained_from(committed, now_ms);
        drop(state);
        self.raise_start(log, start);
    }

    /// Durably deletes the records below `start`, which must not exceed the high watermark.
    pub async fn delete_records(&self, log: &Log, start: Offset) -> io::Result<()> {
        if start <= log.state.borrow().durable_start {
            return Ok(());
        }
        if self.may_reshape(log) {
            let generation = log.generation();
            self.raise_start(log, start);
            let recorded = self.check(self.checkpoint(Tempo::Gentle).await).is_some();
            if recorded && log.is_writable() && log.generation() == generation {
                let durable_start = &mut log.state.borrow_mut().durable_start;
                *durable_start = start.max(*durable_start);
                return Ok(());
            }
        }
        Err(io::Error::other("the log is offline"))
    }

    /// Takes the leader's start, which must not exceed this replica's high watermark. The next
    /// checkpoint makes it durable.
    pub fn follow_start(&self, log: &Log, start: Offset) {
        if self.may_reshape(log) {
            self.raise_start(log, start.min(log.flushed_offset()));
        }
    }

    fn raise_start(&self, log: &Log, start: Offset) {
        if start > log.start_offset() {
            log.state.borrow_mut().summary.raise_start(start);
            self.drop_segments_below_start(log);
            self.note_change();
            log.notify();
        }
    }

    /// A segment that is still being written stays, until a checkpoint has finished it.
    pub(super) fn drop_segments_below_start(&self, log: &Log) {
        let state = &mut *log.state.borrow_mut();
        let count = state.summary.segment_index(state.summary.start.min(state.written.0));
        if count > 0 {
            let dropped = state.summary.segments.drain(..count);
            dropped.for_each(|segment| self.close_segment_file(log, segment.base));
            state.shape += 1;
            self.note_change();
        }
    }
}

impl LogState {
    /// The offset from which the retention settings keep the log.
    fn retained_from(&self, committed: Offset, now_ms: i64) -> Offset {
        let (summary, config) = (&self.summary, &self.config);
        let total = || summary.segments.iter().map(|it| i128::from(it.size.0)).sum::<i128>();
        let mut surplus_bytes =
            config.retention_bytes.map_or(-1, |limit| total() - i128::from(limit));
        let mut start = summary.start;
        for (index, segment) in summary.segments.iter().enumerate() {
            let end = summary.segment_end(index);
            surplus_bytes -= i128::from(segment.size.0);
            let age_ms = now_ms.saturating_sub(segment.last_append_ms);
            let expired = surplus_bytes >= 0 || config.retention_ms.is_some_and(|ms| age_ms > ms);
            if end > committed || !(expired || end <= start) {
                break;
            }
            start = start.max(end);
        }
        start
    }
}
