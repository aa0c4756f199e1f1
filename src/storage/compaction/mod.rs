//! Compaction: of each key only the last value is kept, at the offset that it had.
//!
//! A pass notes the last offset of each key in the part of the log that is not yet clean, for as many
//! keys as fit in memory. Then it rewrites the closed segments up to there, merging small ones, each
//! into a draft that takes their place in memory at once and on disk after the next checkpoint.
//! A store compacts one log at a time, in the background and past the cache.

mod draft;
mod due;
mod keys;
mod mend;
mod sieve;

use std::io;
use std::ops::ControlFlow;
use std::rc::Rc;
use std::time::Duration;

use super::config::LogConfig;
use super::layout;
use super::log::Log;
use super::segment::Segment;
use super::store::Store;
use super::summary::{Holes, Summary};
use crate::ids::{Offset, Position};
use crate::record::Batch;
use crate::runtime::Runtime;
use crate::storage::pace::Tempo;
use draft::Draft;
use keys::LastOffsets;
use sieve::{Sieve, Verdict};

const RETRY_AFTER: Duration = Duration::from_secs(60);

/// A closed segment as it was when a pass began.
#[derive(Clone, Copy)]
struct Source {
    generation: u32,
    base: Offset,
    end: Offset,
    size: Position,
    first_append_ms: i64,
    last_append_ms: i64,
}

impl Source {
    fn all(summary: &Summary) -> impl Iterator<Item = Self> {
        summary.segments.iter().enumerate().map(|(index, segment)| Self {
            generation: summary.generation,
            base: segment.base,
            end: summary.segment_end(index),
            size: segment.size,
            first_append_ms: segment.first_append_ms,
            last_append_ms: segment.last_append_ms,
        })
    }
}

impl<R: Runtime> Store<R> {
    pub(super) async fn compact_forever(self: Rc<Self>) {
        loop {
            self.runtime.sleep(self.limits.compaction_interval).await;
            for log in self.logs() {
                let Some(until) = self.due_until(&log) else { continue };
                let Ok(_alone) = log.rewriting.try_lock() else { continue };
                // Nothing depends on a draft, so a failure here costs only the work done.
                if let Err(error) = self.compact(&log, until).await
                    && error.kind() != io::ErrorKind::Interrupted
                {
                    tracing::warn!("cannot compact: {error}; trying again in {RETRY_AFTER:?}");
                    log.state.borrow_mut().compact_after = Some(self.runtime.now() + RETRY_AFTER);
                }
            }
        }
    }

    /// How far the log is to be compacted now, if at all.
    fn due_until(&self, log: &Log) -> Option<Offset> {
        log.state.borrow().config.compaction?;
        let (committed, state) = (log.committed_offset(), log.state.borrow());
        let ready = state.is_tidy() && state.compact_after < Some(self.runtime.now());
        let until = state.compaction_due_until(committed, self.runtime.wall_clock_ms());
        until.filter(|_| ready && self.may_reshape(log))
    }

    async fn compact(&self, log: &Log, until: Offset) -> io::Result<()> {
        let generation = log.generation();
        while self.pass(log, generation, until).await? < until {
            // The next pass needs this one's drafts to have become segments.
            self.check(self.checkpoint(Tempo::Gentle).await);
        }
        Ok(())
    }

    /// Returns the offset below which the log is now clean.
    async fn pass(&self, log: &Log, generation: u32, until: Offset) -> io::Result<Offset> {
        self.check_log(log, generation)?;
        let (config, dirty_from, mut sources) = {
            let state = log.state.borrow();
            let summary = &state.summary;
            let sources: Vec<_> = Source::all(summary).take_while(|it| it.base < until).collect();
            (state.config, summary.clean_until.max(summary.start), sources)
        };
        let compaction = config.compaction.ok_or(io::ErrorKind::Interrupted)?;
        let (keys, clean_until) = self.note_keys(log, &sources, dirty_from, until).await?;
        sources.retain(|source| source.base < clean_until);

        let now_ms = self.runtime.wall_clock_ms();
        let mut sieve = Sieve {
            keys,
            log_start: log.start_offset(),
            was_clean_until: dirty_from,
            clean_until,
            end: sources.last().map_or(clean_until, |source| source.end),
            now_ms,
            new_horizon_ms: now_ms.saturating_add(compaction.tombstone_retention_ms),
            earliest_horizon_ms: None,
            purged_below: Offset(0),
        };
        for group in groups(&sources, config) {
            if group.len() > 1 || self.would_change(log, group[0], &mut sieve).await? {
                self.rewrite(log, group, &mut sieve).await?;
            }
        }
        self.check_log(log, generation)?;
        let summary = &mut log.state.borrow_mut().summary;
        (summary.clean_until, summary.tombstones_due_ms) = (clean_until, sieve.earliest_horizon_ms);
        self.note_change();
        Ok(clean_until)
    }

    /// Returns the keys from `from` on, and the offset up to which they all fitted.
    async fn note_keys(
        &self,
        log: &Log,
        sources: &[Source],
        from: Offset,
        until: Offset,
    ) -> io::Result<(LastOffsets, Offset)> {
        let secret = (self.runtime.random(), self.runtime.random());
        let mut keys = LastOffsets::new(self.limits.compaction_bytes, secret);
        let mut overflow = None;
        for &source in sources.iter().filter(|source| source.end > from) {
            self.walk_source(log, source, async |batch| {
                if batch.header().next_offset() > from && !Sieve::is_exempt(batch.header()) {
                    let noted = batch.for_each_record(|record| match record.key {
                        Some(key) if record.offset >= from && !keys.note(key, record.offset) => {
                            ControlFlow::Break(record.offset)
                        }
                        _ => ControlFlow::Continue(()),
                    });
                    overflow = noted.map_err(io::Error::other)?;
                }
                Ok(overflow.is_none())
            })
            .await?;
            if overflow.is_some() {
                break;
            }
        }
        Ok((keys, overflow.unwrap_or(until.max(from))))
    }

    /// Spares the writing of a segment that would stay as it is.
    async fn would_change(&self, log: &Log, source: Source, sieve: &mut Sieve) -> io::Result<bool> {
        let mut changes = false;
        self.walk_source(log, source, async |batch| {
            changes = !matches!(sift(log, sieve, batch)?, Verdict::Keep);
            Ok(!changes)
        })
        .await?;
        Ok(changes)
    }

    async fn rewrite(&self, log: &Log, group: &[Source], sieve: &mut Sieve) -> io::Result<()> {
        let mut draft = Draft::create(self, log, group[0].base).await?;
        let fill = async {
            for &source in group {
                self.walk_source(log, source, async |batch| {
                    match sift(log, sieve, batch)? {
                        Verdict::Keep => draft.push(batch.bytes()).await?,
                        Verdict::Replace(bytes) => draft.push(&bytes).await?,
                        Verdict::Drop => {}
                    }
                    Ok(true)
                })
                .await?;
            }
            Ok(())
        };
        let filled = fill.await;
        self.replace(log, group, draft, filled, |holes| {
            holes.gaps_below = holes.gaps_below.max(sieve.end);
            holes.purged_below = holes.purged_below.max(sieve.purged_below);
        })
        .await
    }

    /// Puts `draft` in the place of `group` if it has been `filled`, and else removes it.
    async fn replace(
        &self,
        log: &Log,
        group: &[Source],
        mut draft: Draft<'_, R>,
        filled: io::Result<()>,
        widen: impl FnOnce(&mut Holes),
    ) -> io::Result<()> {
        let outcome = async {
            filled?;
            draft.finish().await
        }
        .await;
        let _files = log.files.lock().await;
        let outcome = outcome.and_then(|segment| self.install(log, group, segment, widen));
        if outcome.is_err() && log.is_readable() {
            self.runtime.remove(&draft.path).await?;
        }
        outcome?;
        // A segment that is left without index entries would never overwrite the old ones.
        for extension in [layout::OFFSET_INDEX, layout::TIME_INDEX] {
            let path = layout::segment_file(&log.directory, group[0].base, extension);
            self.runtime.remove(&path).await?;
        }
        Ok(())
    }

    fn install(
        &self,
        log: &Log,
        group: &[Source],
        mut segment: Segment,
        widen: impl FnOnce(&mut Holes),
    ) -> io::Result<()> {
        self.check_source(log, group[0])?;
        let state = &mut *log.state.borrow_mut();
        let first = state.summary.segment_index(segment.base);
        let places = first..first + group.len();
        let replaced = &state.summary.segments[places.clone()];
        segment.first_append_ms = replaced[0].first_append_ms;
        segment.last_append_ms = replaced.iter().map(|it| it.last_append_ms).max().unwrap_or(0);
        state.summary.segments.splice(places, [segment]);
        widen(&mut state.summary.holes);
        state.shape += 1;
        group.iter().for_each(|source| self.close_segment_file(log, source.base));
        self.cache.borrow_mut().forget(log.id, group[0].base..group[group.len() - 1].end);
        self.note_change();
        Ok(())
    }

    /// Shows `visit` a segment's batches, until it returns false.
    async fn walk_source(
        &self,
        log: &Log,
        source: Source,
        mut visit: impl AsyncFnMut(Batch<'_>) -> io::Result<bool>,
    ) -> io::Result<()> {
        let walk = self.walk(log, source.base..source.end, async |batch| {
            self.check_source(log, source)?;
            log.state.borrow().config.compaction.ok_or(io::ErrorKind::Interrupted)?;
            visit(batch).await
        });
        self.check_source(log, source)?;
        let damaged = walk.await?;
        self.check_source(log, source)?;
        damaged.map_or(Ok(()), |offsets| Err(log.unreadable(offsets)))
    }

    /// Fails if the work on `source` has become pointless.
    fn check_source(&self, log: &Log, source: Source) -> io::Result<()> {
        self.check_log(log, source.generation)?;
        let is_there = log.state.borrow().summary.segments[0].base <= source.base;
        if is_there { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
    }

    /// Fails if the log has been cut since `generation`, or may no longer be changed.
    fn check_log(&self, log: &Log, generation: u32) -> io::Result<()> {
        let wanted = self.may_reshape(log) && log.generation() == generation;
        if wanted { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
    }
}

fn sift(log: &Log, sieve: &mut Sieve, batch: Batch<'_>) -> io::Result<Verdict> {
    let may_be_retried = log.state.borrow().summary.producers.remembers(batch.header());
    sieve.sift(batch, may_be_retried).map_err(io::Error::other)
}

/// Splits segments into runs that each fit one.
fn groups(mut sources: &[Source], config: LogConfig) -> impl Iterator<Item = &[Source]> {
    // A merged segment is as young as its last append, so merging without end would keep it for ever.
    let span_ms = config.retention_ms.map_or(i64::MAX, |retention_ms| retention_ms / 4);
    std::iter::from_fn(move || {
        let (first, mut bytes) = (*sources.first()?, 0);
        let fitting = sources.iter().take_while(|source| {
            bytes += u64::from(source.size.0);
            bytes <= u64::from(config.segment_bytes)
                && source.end - first.base <= i64::from(i32::MAX)
                && source.last_append_ms.saturating_sub(first.first_append_ms) <= span_ms
        });
        sources.split_off(..fitting.count().max(1))
    })
}
