//! Checkpoints: every tail goes to its segments, and one file records what the logs then hold and
//! where the journal continues. Commits go on meanwhile.
//!
//! The file is a CRC-32, its format, the first sequence to replay, and each log's summary, in postcard.

use std::io;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;

use super::concurrent::{CONCURRENT_LOGS, for_each};
use super::deferred::DeferredFlushes;
use super::format1;
use super::layout::invalid;
use super::log::Log;
use super::pace::Tempo;
use super::store::Store;
use super::summary::Summary;
use super::tidy::Shape;
use crate::ids::Offset;
use crate::runtime::Runtime;

/// A checkpoint follows a change after this long, plus some for each log, since its cost grows with them.
const DELAY: Duration = Duration::from_secs(1);
const DELAY_PER_LOG: Duration = Duration::from_millis(2);

/// Format 1 has a sequence in this place, which is never so large.
const FORMAT: &[u8; 8] = b"corelog2";

pub struct Checkpoint {
    pub replay_from: u64,
    pub logs: Vec<Summary>,
}

impl Checkpoint {
    pub async fn read(runtime: &impl Runtime, path: &Path) -> io::Result<Option<Self>> {
        let Some(contents) = runtime.read_file(path).await? else { return Ok(None) };
        Self::decode(&contents).map(Some).ok_or_else(|| invalid(path, "the file is corrupt"))
    }

    pub async fn write(&self, runtime: &impl Runtime, path: &Path) -> io::Result<()> {
        let mut contents = Self::opening(self.replay_from);
        self.logs.iter().for_each(|summary| Self::add(&mut contents, summary));
        runtime.replace_file(path, Self::seal(contents)).await
    }

    fn opening(replay_from: u64) -> Vec<u8> {
        [&[0; 4][..], FORMAT, &replay_from.to_le_bytes()].concat()
    }

    fn add(contents: &mut Vec<u8>, summary: &Summary) {
        if !summary.is_blank() {
            postcard::to_io(summary, contents).expect("a summary can be written to memory");
        }
    }

    fn seal(mut contents: Vec<u8>) -> Vec<u8> {
        let (checksum, body) = contents.split_at_mut(4);
        checksum.copy_from_slice(&crc32fast::hash(body).to_le_bytes());
        contents
    }

    fn decode(contents: &[u8]) -> Option<Self> {
        let (checksum, body) = contents.split_first_chunk()?;
        if crc32fast::hash(body) != u32::from_le_bytes(*checksum) {
            return None;
        }
        let current = body.strip_prefix(FORMAT);
        let (sequence, mut rest) = current.unwrap_or(body).split_first_chunk()?;
        let mut logs = Vec::new();
        while !rest.is_empty() {
            let summary: Summary;
            (summary, rest) = match current {
                Some(_) => postcard::take_from_bytes(rest).ok()?,
                None => format1::take_summary(rest)?,
            };
            logs.push(summary.is_plausible().then_some(summary)?);
        }
        Some(Self { replay_from: u64::from_le_bytes(*sequence), logs })
    }
}

impl<R: Runtime> Store<R> {
    /// Sees to it that a checkpoint follows, and at once if memory or the journal is running out.
    pub(super) fn note_change(&self) {
        if !self.changed_since_checkpoint.replace(true) || self.checkpoint_is_urgent() {
            self.checkpoint_wanted.raise();
        }
    }

    /// Sees to it that a checkpoint records the logs' high watermarks.
    pub fn watermark_moved(&self) {
        self.note_change();
    }

    fn checkpoint_is_urgent(&self) -> bool {
        self.unwritten_bytes.get() >= self.unwritten_limit() / 2 || self.journal.is_filling_up()
    }

    pub(super) async fn checkpoint_forever(self: Rc<Self>) {
        while !self.failed.get() {
            while !self.changed_since_checkpoint.get() {
                self.checkpoint_wanted.raised().await;
            }
            let urgent = async {
                while !self.checkpoint_is_urgent() {
                    self.checkpoint_wanted.raised().await;
                }
            };
            urgent.or(self.runtime.sleep(DELAY + DELAY_PER_LOG * self.log_count() as u32)).await;
            self.check(self.checkpoint(Tempo::Gentle).await);
        }
    }

    /// Returns once a checkpoint that began after the call is durable. Callers share one if they can.
    pub(super) async fn checkpoint(&self, tempo: Tempo) -> io::Result<()> {
        let begun_before = self.checkpoints_begun.get();
        let _alone = self.checkpointing.lock().await;
        if self.checkpoints_begun.get() > begun_before {
            return self.unless_failed();
        }
        self.checkpoints_begun.set(begun_before + 1);
        self.changed_since_checkpoint.set(false);
        let reshaped = self.keeping_pace(self.log_count(), self.record_all(tempo)).await?;
        for_each(reshaped, CONCURRENT_LOGS, async |(log, count, shape)| {
            let files = log.files.lock().await;
            if log.is_writable() {
                if files.directory_exists {
                    let tidy = async || {
                        let listing = self.runtime.list_directory(&log.directory).await?;
                        self.tidy(&log, &listing, &shape, true).await
                    };
                    self.when_room(tidy).await?;
                }
                log.state.borrow_mut().shape_on_disk = count;
            }
            Ok(())
        })
        .await
    }

    /// Returns the logs whose files must follow a new shape.
    async fn record_all(&self, tempo: Tempo) -> io::Result<Vec<(Rc<Log>, u64, Shape)>> {
        // Earlier frames hold only what is in the tails now, or has left them for the segments.
        let replay_from = self.journal.next_sequence();
        let mut contents = Checkpoint::opening(replay_from);
        let (mut ends, mut reshaped, mut unwritten_logs) = (Vec::new(), Vec::new(), 0);
        for log in self.logs() {
            self.runtime.yield_if_due().await;
            let end = self.summarise(&log, &mut contents);
            let state = log.state.borrow();
            if !state.is_tidy() {
                reshaped.push((log.clone(), state.shape, Shape::of(&state.summary)));
            }
            unwritten_logs += usize::from(state.tail.bytes() > 0);
            ends.push((log.clone(), end));
        }
        let deferred = DeferredFlushes::new(unwritten_logs, &self.limits);
        for_each(ends, CONCURRENT_LOGS, async |(log, end)| {
            self.runtime.yield_if_due().await;
            let bytes = log.state.borrow().tail.bytes();
            let write = self.write_tail_with(&log, end, Some(&deferred));
            self.paced(tempo, bytes, write).await?;
            if self.may_reshape(&log) {
                self.drop_segments_below_start(&log);
            }
            self.when_room(async || self.save_indexes(&log, false).await).await
        })
        .await?;
        self.when_room(async || deferred.flush().await).await?;
        drop(deferred);
        self.unless_failed()?;
        self.count_producers();
        let contents = Checkpoint::seal(contents);
        let replace =
            async || self.runtime.replace_file(&self.checkpoint_path, contents.clone()).await;
        self.when_room(replace).await?;
        self.journal.release_before(replay_from);
        Ok(reshaped)
    }

    pub(super) fn unless_failed(&self) -> io::Result<()> {
        if self.failed.get() {
            Err(io::Error::other("an earlier write has failed"))
        } else {
            Ok(())
        }
    }

    /// Adds the log as it is now to `contents`, and returns the end that its files must reach.
    fn summarise(&self, log: &Log, contents: &mut Vec<u8>) -> Offset {
        let observer = log.observer().filter(|_| log.is_readable());
        let watermark = observer.map(|observer| observer.high_watermark());
        let state = &mut *log.state.borrow_mut();
        let summary = &mut state.summary;
        summary.watermark = watermark.unwrap_or(summary.watermark).min(summary.end);
        let now_ms = self.runtime.wall_clock_ms();
        let expiration_ms = self.producer_expiration().as_millis().try_into();
        summary.producers.forget_idle_since(now_ms - expiration_ms.unwrap_or(i64::MAX));
        if now_ms.saturating_sub(summary.active().last_append_ms) > DELAY.as_millis() as i64
            && state.tail.bytes() == 0
            && let Ok(mut files) = log.files.try_lock()
        {
            files.partial_block = None;
        }
        Checkpoint::add(contents, summary);
        state.tail.seal();
        summary.end
    }

    /// Leaves every segment whole, unpadded and indexed, and no journal. No append may follow.
    pub async fn close(&self) -> io::Result<()> {
        self.closing.set(true);
        for_each(self.logs(), CONCURRENT_LOGS, async |log| {
            self.write_tail(&log, log.end_offset()).await?;
            if log.is_writable() {
                self.drop_segments_below_start(&log);
                self.trim(&log, &mut *log.files.lock().await).await?;
            }
            self.save_indexes(&log, true).await
        })
        .await?;
        self.checkpoint(Tempo::Full).await?;
        self.journal.remove_files().await
    }
}
