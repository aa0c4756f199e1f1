//! How partitions on any shard tell a fetch, or its session, that they have changed.

use std::future::poll_fn;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::task::{Poll, Waker};

/// Lists the watched partitions that have changed, and wakes a fetch once they have enough for it.
#[derive(Default)]
pub struct Bell(Mutex<State>);

#[derive(Default)]
struct State {
    /// Counts the calls of [`Bell::take_changed`].
    round: u32,
    changed: Vec<usize>,
    missing_bytes: usize,
    waker: Option<Waker>,
}

impl State {
    /// Returns whether more is missing.
    fn add(&mut self, bytes: usize) -> bool {
        self.missing_bytes = self.missing_bytes.saturating_sub(bytes);
        if self.missing_bytes == 0 {
            self.waker.take().into_iter().for_each(Waker::wake);
        }
        self.missing_bytes > 0
    }
}

impl Bell {
    /// More than any fetch can wait for.
    pub const URGENT: usize = usize::MAX;

    /// Returns the places of the partitions that have changed, which are no longer watched, and
    /// begins to count towards `wanted_bytes`.
    pub fn take_changed(&self, wanted_bytes: usize) -> Vec<usize> {
        let mut state = self.state();
        state.round = state.round.wrapping_add(1);
        state.missing_bytes = wanted_bytes;
        std::mem::take(&mut state.changed)
    }

    /// Waits until there is enough, together with the `bytes` that the fetch has already found.
    pub async fn rung(&self, bytes: usize) {
        self.state().add(bytes);
        poll_fn(|cx| {
            let mut state = self.state();
            if state.missing_bytes == 0 {
                return Poll::Ready(());
            }
            state.waker = Some(cx.waker().clone());
            Poll::Pending
        })
        .await;
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("a panic ends the process")
    }
}

/// The bells that watch one partition.
#[derive(Default)]
pub struct Watchers(Vec<Watcher>);

struct Watcher {
    bell: Weak<Bell>,
    /// The partition's place in its fetch.
    place: usize,
    listed_in_round: Option<u32>,
}

impl Watchers {
    pub fn add(&mut self, bell: &Arc<Bell>, place: usize) {
        if self.0.len() == self.0.capacity() {
            self.0.retain(Watcher::is_alive);
            self.0.reserve(self.0.len());
        }
        self.0.push(Watcher { bell: Arc::downgrade(bell), place, listed_in_round: None });
    }

    pub fn any(&self) -> bool {
        self.0.iter().any(Watcher::is_alive)
    }

    /// Reports a change that has brought `bytes`. A bell stays for as long as it misses more.
    pub fn ring(&mut self, bytes: usize) {
        self.0.retain_mut(|watcher| {
            let Some(bell) = watcher.bell.upgrade() else { return false };
            let mut state = bell.state();
            if watcher.listed_in_round.is_none() {
                watcher.listed_in_round = Some(state.round);
                state.changed.push(watcher.place);
            }
            watcher.listed_in_round == Some(state.round) && state.add(bytes)
        });
    }
}

impl Watcher {
    fn is_alive(&self) -> bool {
        self.bell.strong_count() > 0
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_partition_is_listed_once_and_counts_until_it_is_taken() {
        let (bell, mut watchers) = (Arc::<Bell>::default(), Watchers::default());
        bell.take_changed(100);
        watchers.add(&bell, 7);
        watchers.ring(40);
        watchers.ring(40);
        assert!(bell.rung(19).now_or_never().is_none());
        assert!(bell.rung(1).now_or_never().is_some());
        assert_eq!(bell.take_changed(100), [7]);

        watchers.ring(100);
        assert!(bell.rung(0).now_or_never().is_none() && !watchers.any());
        assert_eq!(bell.take_changed(100), [0; 0]);
    }
}
