//! Saves indexes to their files, loads them on demand, and rebuilds those that are lost.

use std::io;
use std::path::Path;
use std::rc::Rc;

use super::index::Index;
use super::layout::{self, OFFSET_INDEX, TIME_INDEX};
use super::log::Log;
use super::read::ReadError;
use super::scan::scan_segment;
use super::segment::{Lookup, SavedIndex, Segment};
use super::store::Store;
use crate::ids::{Offset, Position};
use crate::runtime::{Flush, Runtime};

/// Fewer new entries of the active segment than this ride along in the checkpoint file.
const ENTRIES_WORTH_SAVING: usize = 64;

impl<R: Runtime> Store<R> {
    /// Moves index entries from memory to the end of their files: all of them if `closing`.
    pub(super) async fn save_indexes(&self, log: &Log, closing: bool) -> io::Result<()> {
        let files = log.files.lock().await;
        if !log.is_writable() || !files.directory_exists {
            return Ok(());
        }
        let unsaved: Vec<_> = {
            let state = &mut *log.state.borrow_mut();
            if closing {
                state.summary.active_mut().index_peak();
            }
            let being_written = state.written.0;
            let segments = state.summary.segments.iter().filter(|segment| {
                let closed = closing || segment.base < being_written;
                segment.recent.entries() >= if closed { 1 } else { ENTRIES_WORTH_SAVING }
            });
            segments.map(|segment| (segment.base, segment.saved, segment.recent.clone())).collect()
        };
        for (base, saved, entries) in unsaved {
            let (offsets, times) = entries.encode();
            let grown = SavedIndex {
                offsets: saved.offsets.followed_by(&offsets),
                times: saved.times.followed_by(&times),
            };
            for (extension, prefix, more) in
                [(OFFSET_INDEX, saved.offsets, offsets), (TIME_INDEX, saved.times, times)]
            {
                let path = layout::segment_file(&log.directory, base, extension);
                self.runtime.write_file(&path, prefix.bytes.into(), more, Flush::No).await?;
            }
            if let Some(segment) = log.state.borrow_mut().summary.segment_mut(base) {
                segment.saved = grown;
                segment.recent.drop_front(&entries);
            }
            self.note_change();
        }
        Ok(())
    }

    /// Runs `search` on the index of the segment that holds `offset`. The files are read unless
    /// `recent_suffices`.
    pub(super) async fn look_up<T>(
        &self,
        log: &Log,
        offset: Offset,
        recent_suffices: impl Fn(&Index) -> bool,
        search: impl Fn(Lookup<'_>) -> T,
    ) -> Result<T, ReadError> {
        let mut loaded: Option<(Offset, SavedIndex, Rc<Index>)> = None;
        // The segment may change while its files are read.
        loop {
            let (base, saved, size) = {
                let summary = &log.state.borrow().summary;
                let segment = &summary.segments[summary.segment_index(offset)];
                if !segment.has_saved_index() || recent_suffices(&segment.recent) {
                    return Ok(search(Lookup { segment, saved: None }));
                }
                let wanted = (segment.base, segment.saved);
                let index = loaded.take().filter(|(base, saved, _)| (*base, *saved) == wanted);
                let index = index.map(|(_, _, index)| index);
                let cached = || self.cache.borrow_mut().index(log.id, segment.base, segment.saved);
                if let Some(index) = index.or_else(cached) {
                    return Ok(search(Lookup { segment, saved: Some(&index) }));
                }
                (segment.base, segment.saved, segment.size)
            };
            let index =
                read_index(&self.runtime, &log.directory, base, saved, size).await.map(Rc::new);
            ReadError::unless_readable(log)?;
            match index {
                Some(index) => {
                    self.cache.borrow_mut().insert_index(log.id, base, saved, index.clone());
                    loaded = Some((base, saved, index));
                }
                None => self.rebuild_index(log, base, saved).await?,
            }
        }
    }

    async fn rebuild_index(
        &self,
        log: &Log,
        base: Offset,
        lost: SavedIndex,
    ) -> Result<(), ReadError> {
        // Saved entries may be ahead of the file, which is all that gets scanned.
        self.check(self.write_tail(log, log.end_offset()).await);
        let _files = log.files.lock().await;
        ReadError::unless_readable(log)?;
        let (size, has_gaps, interval_bytes) = {
            let state = &mut *log.state.borrow_mut();
            let Some(segment) = state.summary.segment_mut(base).filter(|s| s.saved == lost) else {
                return Ok(());
            };
            let (size, has_gaps) = (segment.size, segment.has_gaps);
            (state.written_size(base, size), has_gaps, state.config.index_interval_bytes)
        };
        let path = layout::segment_file(&log.directory, base, OFFSET_INDEX);
        tracing::info!("{}: missing or outdated; rebuilding it", path.display());

        let (mut rebuilt, mut end) = (Segment::new(base), base);
        let segment_end = log.origin(base).1;
        let file = match self.segment_file(log, base, false).await {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error.into()),
            opened => opened,
        };
        // Entries up to any damage still serve; the read that meets the damage reports it.
        let scan = async {
            scan_segment(&self.runtime, &*file?, Position(0), size.0.into(), async |batch| {
                let header = batch.header();
                // A copy's first segment may begin within a batch.
                let first = if end == base { header.last_offset() } else { header.base_offset() };
                let follows = if has_gaps { first >= end } else { header.base_offset() == end };
                let fits = follows
                    && header.next_offset() <= segment_end
                    && rebuilt.can_index(header.last_offset(), header.size());
                if fits {
                    rebuilt.push_after(end, header, interval_bytes, 0);
                    end = header.next_offset();
                }
                Ok(fits)
            })
            .await
        };
        if let Err(error) = scan.await {
            if log.state.borrow().summary.segment(base).is_some() {
                log.note_damage(rebuilt.size, base..segment_end, Some(error));
            }
            return Err(ReadError::Corrupt);
        }
        rebuilt.index_peak();
        if let Some(segment) = log.state.borrow_mut().summary.segment_mut(base) {
            rebuilt.recent.extend(&segment.recent, rebuilt.size);
            (segment.saved, segment.recent) = (SavedIndex::default(), rebuilt.recent);
        }
        self.note_change();
        Ok(())
    }
}

/// The part of a segment's index that lies in its files, if they match `saved`.
pub async fn read_index(
    runtime: &impl Runtime,
    directory: &Path,
    base: Offset,
    saved: SavedIndex,
    size: Position,
) -> Option<Index> {
    let read = async |extension| {
        let path = layout::segment_file(directory, base, extension);
        runtime.read_file(&path).await.ok().flatten().unwrap_or_default()
    };
    let (offsets, times) = (read(OFFSET_INDEX).await, read(TIME_INDEX).await);
    Index::decode(base, size, saved.offsets.of(&offsets)?, saved.times.of(&times)?)
}
