//! Reads all segments again and again, slowly, so that damage is found while a replica can still
//! make up for it.

use std::rc::Rc;
use std::time::Duration;

use super::log::Log;
use super::store::Store;
use super::verify::{Stretch, WALK_BYTES};
use crate::ids::Offset;
use crate::runtime::Runtime;

/// A smaller read takes the disk about as long as one of this size.
const LEAST_BYTES_A_READ: usize = 64 << 10;
/// A round is preceded by a rest as long as reading this takes, so that little data is little work.
const REST_BYTES: usize = 64 << 20;

impl<R: Runtime> Store<R> {
    pub async fn scrub_forever(self: Rc<Self>, bytes_a_second: f64) {
        let pace = |bytes: usize| Duration::from_secs_f64(bytes as f64 / bytes_a_second);
        loop {
            self.runtime.sleep(pace(REST_BYTES)).await;
            let mut segments = Vec::new();
            for log in self.logs() {
                let bases =
                    Vec::from_iter(log.state.borrow().summary.segments.iter().map(|it| it.base));
                segments.extend(bases.into_iter().map(|base| (Rc::downgrade(&log), base)));
                self.runtime.yield_if_due().await;
            }
            // A broker that never gets through a round still looks at everything in time.
            let first = self.runtime.random() as usize % segments.len().max(1);
            segments.rotate_left(first);
            for (log, base) in segments {
                if let Some(log) = log.upgrade() {
                    self.scrub(&log, base, pace).await;
                }
                self.runtime.yield_if_due().await;
            }
        }
    }

    async fn scrub(&self, log: &Log, base: Offset, pace: impl Fn(usize) -> Duration) {
        if log.state.borrow().summary.segment(base).is_none_or(|segment| segment.is_empty()) {
            return;
        }
        let (mut next, end, generation) = (base, log.origin(base).1, log.generation());
        loop {
            next = next.max(log.start_offset());
            let is_cut = log.generation() != generation;
            if next >= end || is_cut || log.state.borrow().tail.holds(next) || self.closing.get() {
                return;
            }
            let bytes;
            (next, bytes) = match self.read_stretch(log, next, None, log.shape(), WALK_BYTES).await
            {
                Ok(Stretch::Intact(chunk)) => (chunk.end, chunk.bytes.len()),
                Ok(Stretch::DamagedUntil(end)) => (end, WALK_BYTES),
                Err(_) => return,
            };
            self.runtime.sleep(pace(bytes.max(LEAST_BYTES_A_READ))).await;
        }
    }
}
