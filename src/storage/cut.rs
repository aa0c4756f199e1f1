//! Takes the end off a log, or all of it.
//!
//! 1. The tail is written, and the log is cut in memory. Its new generation disowns the journal's
//!    entries, and the commits, reads and compaction that are under way.
//! 2. A checkpoint commits that, and says that the files count for no more than it records.
//! 3. The files are cut. Recovery repeats this step if it finds that checkpoint.
//! 4. Another checkpoint says that the files count again. Only then may they grow.

use std::io;
use std::rc::Rc;

use super::layout::{self, SegmentFile};
use super::log::{FileEnd, Log};
use super::pace::Tempo;
use super::segment::Segment;
use super::store::Store;
use super::summary::Summary;
use crate::ids::{Offset, Position};
use crate::runtime::{DirectFile, Runtime};

/// What a cut leaves of the segment that it goes through.
pub struct Stump {
    segment: Segment,
    end: Offset,
}

impl<R: Runtime> Store<R> {
    /// Writes the log's tail, and finds the last batch that ends at or below `at`.
    pub(super) async fn prepare_cut(
        &self,
        log: &Log,
        at: Option<Offset>,
    ) -> io::Result<Option<Stump>> {
        let _slot = self.cut_slots.acquire().await;
        self.write_tail(log, log.end_offset()).await?;
        let Some(at) = at else { return Ok(None) };
        let rewound = self.look_up(log, at, |_| false, |lookup| lookup.rewound(at)).await;
        let mut segment = rewound.map_err(|_| offline(log))?;
        unless_offline(log)?;

        let times = (segment.first_append_ms, segment.last_append_ms);
        let interval_bytes = log.state.borrow().config.index_interval_bytes;
        let mut end = segment.base;
        let from = segment.recent.floor(at).map_or(end, |(last, _)| last);
        let keep = self.walk(log, from..at, async |batch| {
            let header = batch.header();
            let stays = header.next_offset() <= at;
            if stays {
                segment.push_after(end, header, interval_bytes, 0);
                end = header.next_offset();
            }
            Ok(stays)
        });
        if let Some(damaged) = keep.await? {
            return Err(log.unreadable(damaged));
        }
        (segment.first_append_ms, segment.last_append_ms) = times;
        Ok(Some(Stump { segment, end }))
    }

    /// Has `shorten` change a prepared log, and makes that durable.
    pub(super) async fn cut(
        self: &Rc<Self>,
        log: &Rc<Log>,
        shorten: impl FnOnce(&mut Summary),
    ) -> io::Result<()> {
        self.cut_in_memory(log, shorten).await?;
        log.forget_cut_damage();
        self.record(log).await?;
        {
            let _slot = self.cut_slots.acquire().await;
            let mut files = log.files.lock().await;
            unless_offline(log)?;
            if files.directory_exists {
                let active = log.state.borrow().summary.active().clone();
                let outcome = self.when_room(async || self.cut_files(log, &active).await).await;
                files.file_exists = outcome.inspect_err(|error| self.fail(error))?;
            }
            log.state.borrow_mut().summary.is_cut = false;
        }
        self.record(log).await?;
        // Tells the journal of the new generation, for a recovery that has lost its checkpoint.
        self.schedule_commit(log);
        Ok(())
    }

    async fn cut_in_memory(&self, log: &Log, shorten: impl FnOnce(&mut Summary)) -> io::Result<()> {
        let mut files = log.files.lock().await;
        unless_offline(log)?;
        self.forget(log);
        self.loads.borrow_mut().retain(|&(id, _), _| id != log.id);
        let state = &mut *log.state.borrow_mut();
        let mut summary = std::mem::replace(&mut state.summary, Summary::new(log.id, Offset(0)));
        let generation = summary.generation.wrapping_add(1);
        shorten(&mut summary);
        state.restore(Summary { generation, is_cut: true, ..summary });
        state.durable_start = state.durable_start.min(state.summary.start);
        state.follower = None;
        state.shape += 1;
        let file_size = state.summary.active().size.0.into();
        *files =
            FileEnd { file_size, directory_exists: files.directory_exists, ..FileEnd::default() };
        Ok(())
    }

    /// Durably leaves nothing after `last` in a tidied directory. Returns whether `last` has a file.
    pub(super) async fn cut_files(&self, log: &Log, last: &Segment) -> io::Result<bool> {
        let (mut has_file, mut obsolete) = (false, Vec::new());
        for entry in self.runtime.list_directory(&log.directory).await? {
            let Some((base, kind)) = layout::parse_segment_file(&entry.name) else { continue };
            let stays = match kind {
                SegmentFile::Log => base <= last.base,
                SegmentFile::Index => {
                    base < last.base || (base == last.base && last.has_saved_index())
                }
                SegmentFile::Draft(_) => false,
            };
            has_file |= (base, kind) == (last.base, SegmentFile::Log);
            obsolete.extend((!stays).then_some(entry.name));
        }
        // From the end, so that the files make a whole log without a checkpoint too.
        obsolete.sort();
        for name in obsolete.iter().rev() {
            self.runtime.remove(&log.directory.join(name)).await?;
        }
        self.runtime.flush_directory(&log.directory).await?;
        if has_file {
            self.close_segment_file(log, last.base);
            let Position(size) = last.size;
            self.segment_file(log, last.base, false).await?.truncate(size.into()).await?;
        }
        Ok(has_file)
    }

    /// Returns once a checkpoint holds the log as it is now. A leader waits for this, so it hurries.
    pub(super) async fn record(&self, log: &Log) -> io::Result<()> {
        self.checkpoint(Tempo::Full).await.inspect_err(|error| self.fail(error))?;
        unless_offline(log)
    }
}

impl Summary {
    pub(super) fn end_with(&mut self, Stump { segment, end }: Stump) {
        self.segments.truncate(self.segment_index(segment.base));
        self.segments.push(segment);
        self.end = end;
        self.watermark = self.watermark.min(end);
        self.clean_until = self.clean_until.min(end);
        self.forget_from(end);
    }
}

fn unless_offline(log: &Log) -> io::Result<()> {
    if log.is_writable() { Ok(()) } else { Err(offline(log)) }
}

pub fn offline(log: &Log) -> io::Error {
    io::Error::other(format!("{}: the log is offline", log.directory.display()))
}
