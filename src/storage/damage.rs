//! The corrupt spots that readers have met in a log. They are known only to this run.

use std::io;
use std::ops::Range;

use super::layout;
use super::log::Log;
use crate::ids::{Offset, Position};

pub struct Damage {
    /// The base and revision of its segment.
    segment: (Offset, u32),
    /// The first of these cannot be read, and the others may not be.
    offsets: Range<Offset>,
}

impl Log {
    /// The offsets of each spot that is still there.
    pub fn damage(&self) -> Vec<Range<Offset>> {
        let state = &mut *self.state.borrow_mut();
        let summary = &state.summary;
        state.damage.retain(|Damage { segment: (base, revision), .. }| {
            summary.segment(*base).is_some_and(|it| it.revision == *revision)
        });
        state.damage.iter().map(|damage| damage.offsets.clone()).collect()
    }

    /// Reports a spot, unless it is known or borders on one that is.
    pub(super) fn note_damage(
        &self,
        position: Position,
        offsets: Range<Offset>,
        cause: Option<io::Error>,
    ) {
        let mut state = self.state.borrow_mut();
        let holder = &state.summary.segments[state.summary.segment_index(offsets.start)];
        let segment = (holder.base, holder.revision);
        let mut neighbours = state.damage.iter_mut().filter(|it| it.segment == segment);
        if let Some(Damage { offsets: known, .. }) =
            neighbours.find(|it| it.offsets.start <= offsets.end && offsets.start <= it.offsets.end)
        {
            *known = known.start.min(offsets.start)..known.end.max(offsets.end);
            return;
        }
        let (first, last) = (offsets.start, offsets.end + -1);
        state.damage.push(Damage { segment, offsets });
        drop(state);

        let path = layout::segment_file(&self.directory, segment.0, layout::LOG);
        let cause = cause.map_or(String::new(), |error| format!(" ({error})"));
        let more = (last > first).then(|| format!(", and perhaps none up to {last}"));
        tracing::error!(
            "{}: the batch at position {position} is corrupt{cause}, so offset {first} cannot be \
             read{}. Unless another replica has the records, stop the broker and run `corelog repair`",
            path.display(),
            more.unwrap_or_default()
        );
        self.observer().inspect(|observer| observer.damage_found());
    }

    /// The error for work that needs damaged offsets.
    pub(super) fn unreadable(&self, offsets: Range<Offset>) -> io::Error {
        let path =
            layout::segment_file(&self.directory, self.origin(offsets.start).0.base, layout::LOG);
        layout::invalid(&path, format!("the batch at offset {} is corrupt", offsets.start))
    }

    /// Forgets the spots in what a cut has taken, and in the segment that it went through.
    pub(super) fn forget_cut_damage(&self) {
        let state = &mut *self.state.borrow_mut();
        let active = state.summary.active().base;
        state.damage.retain(|damage| damage.segment.0 < active);
    }
}
