//! Decides when a log is worth compacting, and how far.

use crate::ids::Offset;
use crate::storage::log::LogState;

impl LogState {
    pub(super) fn compaction_due_until(&self, committed: Offset, now_ms: i64) -> Option<Offset> {
        let (summary, config) = (&self.summary, self.config.compaction?);
        let dirty_from = summary.clean_until.max(summary.start);
        let (mut clean_bytes, mut dirty_bytes, mut overdue) = (0.0, 0.0, false);
        let mut until = None;
        for (index, segment) in summary.segments.iter().enumerate() {
            let end = summary.segment_end(index);
            let is_dirty = end > dirty_from;
            let too_young = now_ms.saturating_sub(segment.last_append_ms) < config.min_lag_ms;
            if segment.base >= self.written.0 || end > committed || (is_dirty && too_young) {
                break;
            }
            *if is_dirty { &mut dirty_bytes } else { &mut clean_bytes } +=
                f64::from(segment.size.0);
            overdue |=
                is_dirty && now_ms.saturating_sub(segment.first_append_ms) >= config.max_lag_ms;
            until = Some(end);
        }
        let worthwhile = dirty_bytes > 0.0
            && dirty_bytes >= config.min_dirty_ratio * (clean_bytes + dirty_bytes);
        let tombstones_due = summary.tombstones_due_ms.is_some_and(|due_ms| due_ms <= now_ms);
        until.filter(|_| worthwhile || overdue || tombstones_due)
    }
}
