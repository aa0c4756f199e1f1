//! Keeps a store from filling its disk, and has its writes wait if something else has.
//!
//! The disk's last part is a reserve for the journal, checkpoints and the groups. Each measurement
//! gives the store an allowance from what lies above that, and appends spend it, so a fast writer
//! is stopped between two measurements too.

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_lite::FutureExt;

use super::directory::DataDirectory;
use super::log::LogState;
use super::store::Store;
use crate::runtime::{BLOCK_BYTES, Runtime, Signal, Space};

const MEASURE_INTERVAL: Duration = Duration::from_secs(1);
pub(super) const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// The reserve is the sum of these, or a quarter of the disk if that is less.
const RESERVE_BYTES: u64 = 256 << 20;
const RESERVE_BYTES_A_SHARD: u64 = 64 << 20;
/// A new segment may need a directory, an owner's file and two indexes besides its last block.
const SEGMENT_OVERHEAD_BYTES: usize = 5 * BLOCK_BYTES;

/// What a store can still take, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Room {
    /// A write has met the disk's end, and waits.
    Nothing,
    ForGroups,
    /// Followers may use half of the reserve. So where disks fill alike, the leader stops first and
    /// its in-sync set stays whole.
    ForCopies,
    ForAll,
}

/// Whether a data directory is nearly full. Its stores share this, so that they agree.
pub type Fullness = Arc<AtomicBool>;

pub struct Gauge {
    is_full: Fullness,
    shards: i64,
    /// This store's part of the reserve, and of what is free above it.
    reserve_bytes: Cell<i64>,
    allowance_bytes: Cell<i64>,
    spent_since_measuring: Cell<i64>,
    waiting_writes: Cell<usize>,
    /// During recovery a write does not wait, since nothing would make room.
    is_running: Cell<bool>,
    /// What the logs' observers have heard, unless one of them has seen something else since.
    announced: Cell<Option<Room>>,
    wake: Signal,
}

impl Gauge {
    pub fn new(directory: &DataDirectory) -> Self {
        Self {
            is_full: directory.fullness.clone(),
            shards: directory.run.shards as i64,
            reserve_bytes: Cell::new(0),
            allowance_bytes: Cell::new(0),
            spent_since_measuring: Cell::new(0),
            waiting_writes: Cell::new(0),
            is_running: Cell::new(false),
            announced: Cell::new(Some(Room::ForAll)),
            wake: Signal::default(),
        }
    }

    /// Pays for `bytes` that are about to be appended.
    pub fn charge(&self, log: &LogState, bytes: usize) {
        let overhead = if log.summary.active().is_empty() { SEGMENT_OVERHEAD_BYTES } else { 0 };
        self.spend((bytes + overhead) as i64);
    }

    /// Pays for space that would only make writes cheaper, if there is plenty.
    pub fn afford(&self, bytes: u64) -> bool {
        let has_plenty =
            self.room() == Room::ForAll && 16 * bytes as i64 <= self.allowance_bytes.get();
        if has_plenty {
            self.spend(bytes as i64);
        }
        has_plenty
    }

    fn spend(&self, bytes: i64) {
        self.allowance_bytes.update(|left| left - bytes);
        self.spent_since_measuring.update(|spent| spent + bytes);
        // Others spend from the same disk, so even a large allowance is not trusted for long.
        let trusted_bytes = self.allowance_bytes.get().abs().min(self.reserve_bytes.get() / 4);
        if self.spent_since_measuring.get() > trusted_bytes {
            self.wake.raise();
        }
    }

    fn room(&self) -> Room {
        let allowance = self.allowance_bytes.get();
        if self.waiting_writes.get() > 0 {
            Room::Nothing
        } else if allowance < -self.reserve_bytes.get() / 2 {
            Room::ForGroups
        } else if allowance < 0 || self.is_full.load(Relaxed) {
            Room::ForCopies
        } else {
            Room::ForAll
        }
    }
}

pub fn is_out_of_space(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

impl<R: Runtime> Store<R> {
    /// Appends are not checked against this. Whoever makes them asks first.
    pub fn room(&self) -> Room {
        let room = self.gauge.room();
        self.gauge.announced.update(|announced| announced.filter(|&it| it == room));
        room
    }

    pub(super) fn watch_space(self: &Rc<Self>) {
        self.gauge.is_running.set(true);
        self.runtime.spawn(self.clone().measure_forever());
    }

    async fn measure_forever(self: Rc<Self>) {
        let mut was_full = false;
        while !self.failed.get() && !self.closing.get() {
            self.gauge.wake.raised().or(self.runtime.sleep(MEASURE_INTERVAL)).await;
            self.measure().await;
            self.announce_room();
            let is_full = self.gauge.is_full.load(Relaxed);
            if !std::mem::replace(&mut was_full, is_full) && is_full {
                self.runtime.spawn(self.clone().return_set_aside_space());
            }
        }
    }

    pub(super) async fn measure(&self) {
        let (gauge, unwritten) = (&self.gauge, self.unwritten_bytes.get() as i64);
        gauge.spent_since_measuring.set(0);
        // Where the size is unknown, only a write can tell.
        const BOUNDLESS: Space = Space { total_bytes: 1 << 60, usable_bytes: 1 << 60 };
        let space = self.runtime.space(&self.root).await.ok().filter(|it| it.total_bytes > 0);
        let Space { total_bytes, usable_bytes } = space.unwrap_or(BOUNDLESS);
        let wanted = RESERVE_BYTES + RESERVE_BYTES_A_SHARD * gauge.shards as u64;
        let reserve = wanted.min(total_bytes / 4) as i64;
        let above = usable_bytes.min(BOUNDLESS.usable_bytes) as i64 - reserve;
        gauge.reserve_bytes.set(reserve / gauge.shards);
        let promised = unwritten + gauge.spent_since_measuring.get();
        gauge.allowance_bytes.set(above.div_euclid(gauge.shards) - promised);
        self.journal.confine((usable_bytes / 8 / gauge.shards as u64) as usize);

        // The margin keeps a disk that hovers at the reserve from changing back and forth.
        let (root, mib) = (self.root.display(), |bytes: i64| bytes >> 20);
        let (free, margin) = (mib(reserve + above), reserve / 4);
        if above <= 0 && !gauge.is_full.swap(true, Relaxed) {
            tracing::warn!(
                "{root} is nearly full, with {free} MiB free. Its partitions take no records until \
                 {} MiB are; delete records or topics, shorten their retention, or add space",
                mib(reserve + margin) + 1
            );
        } else if above > margin && gauge.is_full.swap(false, Relaxed) {
            tracing::info!("{root} has {free} MiB free, and takes records again");
        }
    }

    fn announce_room(&self) {
        let room = Some(self.gauge.room());
        if self.gauge.announced.replace(room) != room {
            self.logs().iter().for_each(|log| log.notify());
        }
    }

    async fn return_set_aside_space(self: Rc<Self>) {
        for log in self.logs() {
            let mut files = log.files.lock().await;
            let written = u64::from(log.state.borrow().written.1.0);
            if self.may_reshape(&log) && files.file_size > written + BLOCK_BYTES as u64 {
                let trimmed = self.trim(&log, &mut files).await;
                self.check(
                    trimmed.or_else(|it| if is_out_of_space(&it) { Ok(()) } else { Err(it) }),
                );
            }
            drop(files);
            self.runtime.yield_if_due().await;
        }
    }

    /// Whether a write that has met `error` is to be made again.
    pub(super) fn may_retry(&self, error: &io::Error) -> bool {
        is_out_of_space(error)
            && self.gauge.is_running.get()
            && !self.closing.get()
            && !self.failed.get()
    }

    /// Repeats `write` for as long as it lacks space. It must write all of its data each time.
    pub(super) async fn when_room<T>(
        &self,
        mut write: impl AsyncFnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        let (waiting, mut outcome) = (&self.gauge.waiting_writes, write().await);
        let Some(error) = outcome.as_ref().err().filter(|error| self.may_retry(error)) else {
            return outcome;
        };
        if waiting.replace(waiting.get() + 1) == 0 {
            tracing::warn!(
                "{error}. Writes wait until there is room; free some space on that disk"
            );
            self.announce_room();
        }
        let wait = Wait(waiting);
        while outcome.as_ref().is_err_and(|error| self.may_retry(error)) {
            self.runtime.sleep(RETRY_INTERVAL).await;
            outcome = write().await;
        }
        drop(wait);
        if waiting.get() == 0 && outcome.is_ok() {
            tracing::info!("{}: the writes that waited for room are done", self.root.display());
            self.gauge.wake.raise();
        }
        outcome
    }
}

/// Counts a waiting write out, also if its caller gives up.
struct Wait<'a>(&'a Cell<usize>);

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        self.0.update(|writes| writes - 1);
    }
}
