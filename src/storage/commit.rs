//! Appends, and the commits that make them durable.
//!
//! A commit starts as soon as the last one has ended, and takes whatever has come meanwhile. Small
//! appends of any number of logs share one journal write. A log with much to commit goes straight
//! to its segment instead, because writing it twice would halve the bandwidth.

use std::io;
use std::rc::Rc;

use bytes::Bytes;
use futures_lite::future::yield_now;

use super::journal::{ENTRY_HEADER_BYTES, EntryHeader, FrameBuilder};
use super::log::{AppendError, Appended, Log, Status};
use super::store::Store;
use crate::ids::{LeaderEpoch, Offset};
use crate::record::BatchHeader;
use crate::runtime::Runtime;

/// One log's share of a journal write.
struct Share {
    log: Rc<Log>,
    generation: u32,
    /// Where the log ended before these bytes, if a gap may hide that. It gets an entry of its own,
    /// so that a replay can tell a gap from a loss.
    after: Option<Offset>,
    bytes: usize,
    end: Offset,
}

impl Share {
    fn entry_bytes(&self) -> usize {
        ENTRY_HEADER_BYTES * (1 + usize::from(self.after.is_some())) + self.bytes
    }
}

impl<R: Runtime> Store<R> {
    /// Appends a validated batch, or finds that it is a retry of one that the log has. It is
    /// durable once the log's flushed offset has reached the returned end. The log may take `batch`.
    pub fn append(
        self: &Rc<Self>,
        log: &Rc<Log>,
        batch: &mut Bytes,
        epoch: LeaderEpoch,
        now_ms: i64,
    ) -> Result<Appended, AppendError> {
        let mut state = log.state.borrow_mut();
        if !state.takes_appends() {
            return Err(AppendError::Offline);
        }
        let header = BatchHeader::parse(batch).expect("the batch has been validated");
        let log_is_new = state.summary.end == Offset(0);
        if let Some(stored) = state.summary.producers.check(header, log_is_new)? {
            let (base, max_timestamp) = (stored.base_offset, stored.max_timestamp);
            let end = base + i64::from(header.last_offset_delta()) + 1;
            return Ok(Appended { base, end, max_timestamp });
        }
        self.admit_producer(&state.summary.producers, header)?;
        self.unwritten_bytes.set(self.unwritten_bytes.get() + batch.len());
        self.gauge.charge(&state, batch.len());
        let appended = state.push(batch, epoch, now_ms);
        drop(state);
        self.schedule_commit(log);
        self.note_change();
        Ok(appended)
    }

    pub(super) fn schedule_commit(self: &Rc<Self>, log: &Rc<Log>) {
        let mut state = log.state.borrow_mut();
        if state.bypassing {
            return;
        }
        if state.uncommitted_bytes >= self.limits.bypass_bytes {
            state.bypassing = true;
            return self.runtime.spawn(self.clone().bypass(log.clone()));
        }
        if !std::mem::replace(&mut state.in_commit_queue, true) {
            self.commit_queue.borrow_mut().push_back(log.clone());
        }
        // A log with nothing to commit only wants its end noted in the next journal write.
        if state.uncommitted_bytes > 0 {
            self.commit_wanted.raise();
        }
    }

    async fn bypass(self: Rc<Self>, log: Rc<Log>) {
        self.note_commit(log.state.borrow().uncommitted_bytes);
        let end = log.end_offset();
        self.check(self.write_tail(&log, end).await);
        log.state.borrow_mut().bypassing = false;
        if log.is_writable() {
            self.schedule_commit(&log);
        }
    }

    pub(super) async fn commit_forever(self: Rc<Self>) {
        self.journal.keep_a_spare();
        while !self.failed.get() {
            self.commit_wanted.raised().await;
            self.await_checkpoint().await;
            // Nothing is submitted until the tasks that are ready have run, so let them join in.
            yield_now().await;
            self.check(self.commit().await);
        }
    }

    async fn commit(&self) -> io::Result<()> {
        let room = self.journal.make_room(|| self.note_change()).await?;
        let shares = self.take_shares(room);
        if self.failed.get() || shares.iter().all(|share| share.bytes == 0) {
            return Ok(());
        }
        let bytes = shares.iter().map(Share::entry_bytes).sum();
        self.note_commit(bytes);
        let mut frame = FrameBuilder::new(bytes);
        for &Share { ref log, generation, after, bytes, end } in &shares {
            if let Some(after) = after {
                frame.put_header(EntryHeader::new(log.id, generation, after, 0));
            }
            frame.put_header(EntryHeader::new(log.id, generation, end, bytes));
            log.state.borrow().tail.copy_last(bytes, |part| frame.put(part));
        }
        match self.journal.write(frame).await {
            Err(error) if self.may_retry(&error) => self.commit_past_journal(&shares).await?,
            written => written?,
        }
        let uncut = shares.iter().filter(|share| share.log.generation() == share.generation);
        uncut.for_each(|share| share.log.mark_flushed(share.end));
        Ok(())
    }

    /// Some file systems need space even to overwrite. The frame is gone by now, so the shares go to
    /// their segments, and an empty frame keeps the journal's sequence whole.
    async fn commit_past_journal(&self, shares: &[Share]) -> io::Result<()> {
        for share in shares {
            self.write_tail(&share.log, share.end).await?;
        }
        self.when_room(async || self.journal.blank_last_frame().await).await?;
        self.unless_failed()
    }

    fn take_shares(&self, mut room: usize) -> Vec<Share> {
        let mut queue = self.commit_queue.borrow_mut();
        let mut shares = Vec::with_capacity(queue.len());
        while let Some(log) = queue.pop_front() {
            let mut state = log.state.borrow_mut();
            let bytes = if state.bypassing { 0 } else { state.uncommitted_bytes };
            let (flushed, summary) = (state.flushed, &state.summary);
            let may_follow_gap = Offset(0) < flushed && flushed <= summary.holes.gaps_below;
            let share = Share {
                log: log.clone(),
                generation: summary.generation,
                after: (bytes > 0 && may_follow_gap).then_some(flushed),
                bytes,
                end: if bytes == 0 { flushed } else { summary.end },
            };
            let Some(left) = room.checked_sub(share.entry_bytes()) else {
                queue.push_front(log.clone());
                self.commit_wanted.raise();
                break;
            };
            state.in_commit_queue = false;
            if state.status == Status::Online {
                room = left;
                state.uncommitted_bytes -= bytes;
                shares.push(share);
            }
        }
        shares
    }
}
