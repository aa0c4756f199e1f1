//! Counts one core's bytes in use against a limit, and makes newcomers wait for room.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use tokio::sync::oneshot;

/// Charges that are to grow beyond the limit queue by these sizes, so that a large one which has
/// stalled holds up no small one.
const SIZE_CLASSES: [usize; 3] = [8 << 10, 128 << 10, 2 << 20];

pub struct Budget {
    limit: usize,
    used: Cell<usize>,
    /// A bit for each size class in which a charge has leave to grow beyond the limit.
    overdrafts: Cell<u8>,
    /// Each is woken by being dropped.
    waiters: RefCell<Vec<oneshot::Sender<()>>>,
    /// Each waiter holds a copy, also from being woken until it has had its look.
    waiting: Rc<()>,
}

impl Budget {
    pub fn new(limit: usize) -> Rc<Self> {
        let (used, overdrafts, waiters, waiting) = Default::default();
        Rc::new(Self { limit, used, overdrafts, waiters, waiting })
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn available(&self) -> usize {
        self.limit.saturating_sub(self.used.get())
    }

    /// Whether somebody waits for room.
    pub fn is_contended(&self) -> bool {
        Rc::strong_count(&self.waiting) > 1
    }

    /// Waits until `bytes` fit, or half of the limit is free. Small charges overtake large ones,
    /// and some are always there, so a large one cannot wait to be alone.
    pub async fn reserve(self: &Rc<Self>, bytes: usize) -> Charge {
        while bytes.min(self.limit / 2) > self.available() {
            self.next_release().await;
        }
        self.charge(bytes)
    }

    /// Waits until more is free than is to be `spared`, for a use whose size is known only afterwards.
    pub async fn room(&self, spared: impl Fn() -> usize) {
        while self.available() <= spared() {
            self.next_release().await;
        }
    }

    /// Counts memory that is in use already, even beyond the limit.
    pub fn charge(self: &Rc<Self>, bytes: usize) -> Charge {
        self.used.set(self.used.get() + bytes);
        Charge { budget: self.clone(), bytes, overdraft: 0 }
    }

    async fn next_release(&self) {
        let _waiting = self.waiting.clone();
        let (waiter, released) = oneshot::channel();
        self.waiters.borrow_mut().push(waiter);
        let _ = released.await;
    }

    fn release(&self, bytes: usize) {
        self.used.update(|used| used - bytes);
        if self.available() > 0 {
            self.wake_waiters();
        }
    }

    /// Those who find no room queue again as they were woken, so the newest and the oldest get the
    /// first look in turn. A crowd that came earlier then does not keep a newcomer out.
    fn wake_waiters(&self) {
        self.waiters.take().into_iter().rev().for_each(drop);
    }
}

/// Gives its bytes back when dropped.
pub struct Charge {
    budget: Rc<Budget>,
    bytes: usize,
    /// Its bit in the budget's overdrafts, if it has one.
    overdraft: u8,
}

impl Charge {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether it has leave to grow beyond the limit.
    pub fn is_overdrawn(&self) -> bool {
        self.overdraft != 0
    }

    /// Follows memory that has grown or shrunk already, even beyond the limit.
    pub fn set(&mut self, bytes: usize) {
        match std::mem::replace(&mut self.bytes, bytes) {
            before if before > bytes => self.budget.release(before - bytes),
            before => self.budget.used.update(|used| used + bytes - before),
        }
    }

    /// Waits for room for `bytes` more, on the way to `final_bytes`. One charge of a size at a time
    /// may go beyond the limit, so that charges that must all grow before any is dropped do not
    /// wait for each other for ever.
    pub async fn grow(&mut self, bytes: usize, final_bytes: usize) {
        let budget = &self.budget;
        while bytes > budget.available() && self.overdraft == 0 {
            let class = 1 << SIZE_CLASSES.partition_point(|&most| most < final_bytes);
            if budget.overdrafts.get() & class == 0 {
                budget.overdrafts.update(|taken| taken | class);
                self.overdraft = class;
            } else {
                budget.next_release().await;
            }
        }
        self.set(self.bytes + bytes);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.budget.release(self.bytes);
        }
        if self.is_overdrawn() {
            self.budget.overdrafts.update(|taken| taken & !self.overdraft);
            self.budget.wake_waiters();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn one_growing_charge_of_a_size_at_a_time_passes_the_limit() {
        let budget = Budget::new(100);
        let (mut first, mut second) = (budget.charge(50), budget.charge(50));
        assert!(first.grow(500, 550).now_or_never().is_some());
        let mut growth = pin!(second.grow(500, 550));
        assert!(growth.as_mut().now_or_never().is_none());
        assert!(budget.is_contended());
        assert!(budget.charge(0).grow(500, 1 << 20).now_or_never().is_some());
        drop(first);
        assert!(growth.now_or_never().is_some());
    }

    #[test]
    fn an_overdraft_is_passed_on_though_nothing_is_free() {
        let budget = Budget::new(100);
        let (mut first, mut second) = (budget.charge(0), budget.charge(100));
        assert!(first.grow(500, 500).now_or_never().is_some());
        let mut growth = pin!(second.grow(400, 500));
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
