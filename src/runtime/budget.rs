//! Counts one core's bytes in use against a limit, and makes newcomers wait for room.

use std::cell::Cell;
use std::rc::Rc;

use tokio::sync::Notify;

pub struct Budget {
    limit: usize,
    used: Cell<usize>,
    /// Whether a charge has leave to grow beyond the limit.
    overdrawn: Cell<bool>,
    waiting: Cell<bool>,
    freed: Notify,
}

impl Budget {
    pub fn new(limit: usize) -> Rc<Self> {
        let (overdrawn, waiting) = (Cell::new(false), Cell::new(false));
        Rc::new(Self { limit, used: Cell::new(0), overdrawn, waiting, freed: Notify::new() })
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn available(&self) -> usize {
        self.limit.saturating_sub(self.used.get())
    }

    /// Waits until `bytes` fit, or half of the limit is free. Small charges overtake large ones,
    /// and some are always there, so a large one cannot wait to be alone.
    pub async fn reserve(self: &Rc<Self>, bytes: usize) -> Charge {
        while bytes.min(self.limit / 2) > self.available() {
            self.next_release().await;
        }
        self.charge(bytes)
    }

    /// Counts memory that is in use already, even beyond the limit.
    pub fn charge(self: &Rc<Self>, bytes: usize) -> Charge {
        self.used.set(self.used.get() + bytes);
        Charge { budget: self.clone(), bytes, overdraws: false }
    }

    async fn next_release(&self) {
        self.waiting.set(true);
        self.freed.notified().await;
    }
}

/// Gives its bytes back when dropped.
pub struct Charge {
    budget: Rc<Budget>,
    bytes: usize,
    overdraws: bool,
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Waits for room for `bytes` more. One charge at a time may go beyond the limit, so that
    /// charges that must all grow before any is dropped do not wait for each other for ever.
    pub async fn grow(&mut self, bytes: usize) {
        let budget = &self.budget;
        while bytes > budget.available() && !self.overdraws {
            self.overdraws = !budget.overdrawn.replace(true);
            if !self.overdraws {
                budget.next_release().await;
            }
        }
        budget.used.update(|used| used + bytes);
        self.bytes += bytes;
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.used.set(self.budget.used.get() - self.bytes);
        if self.overdraws {
            self.budget.overdrawn.set(false);
        }
        if self.budget.waiting.replace(false) {
            self.budget.freed.notify_waiters();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn one_growing_charge_at_a_time_passes_the_limit() {
        let budget = Budget::new(100);
        let (mut first, mut second) = (budget.charge(50), budget.charge(50));
        assert!(first.grow(500).now_or_never().is_some());
        let mut growth = pin!(second.grow(500));
        assert!(growth.as_mut().now_or_never().is_none());
        drop(first);
        assert!(growth.now_or_never().is_some());
    }

    #[test]
    fn a_charge_beyond_the_limit_waits_until_half_is_free() {
        let budget = Budget::new(100);
        let first = budget.reserve(60).now_or_never().unwrap();
        let mut huge = pin!(budget.reserve(500));
        assert!(huge.as_mut().now_or_never().is_none());
        assert!(budget.reserve(40).now_or_never().is_some());
        assert!(budget.reserve(41).now_or_never().is_none());

        let _small = budget.charge(10);
        drop(first);
        let _huge = huge.now_or_never().unwrap();
        assert_eq!(budget.available(), 0);
    }
}
