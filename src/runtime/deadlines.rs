//! A shard's one queue of deadlines, which a single timer drives.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

type Key = (Instant, u64);

pub struct Deadlines {
    sleepers: RefCell<BTreeMap<Key, Waker>>,
    issued: Cell<u64>,
    /// The timer stays set when its sleeper goes away: waking in vain is cheaper than resetting it.
    timer: Cell<Option<Instant>>,
    set_timer: Box<dyn Fn(Instant)>,
}

impl Deadlines {
    /// `set_timer` arranges a call of [`Deadlines::expire`], in place of any arranged before.
    pub fn new(set_timer: impl Fn(Instant) + 'static) -> Rc<Self> {
        Rc::new(Self {
            sleepers: RefCell::default(),
            issued: Cell::new(0),
            timer: Cell::new(None),
            set_timer: Box::new(set_timer),
        })
    }

    pub fn sleep_until(self: &Rc<Self>, deadline: Instant) -> Sleep {
        let serial = self.issued.replace(self.issued.get() + 1);
        Sleep { deadlines: self.clone(), key: (deadline, serial), queued: false }
    }

    /// Wakes the sleepers that are due.
    pub fn expire(&self, now: Instant) {
        let later = self.sleepers.borrow_mut().split_off(&(now, u64::MAX));
        self.timer.set(None);
        if let Some((&(next, _), _)) = later.first_key_value() {
            self.wake_by(next);
        }
        self.sleepers.replace(later).into_values().for_each(Waker::wake);
    }

    fn wake_by(&self, deadline: Instant) {
        if self.timer.get().is_none_or(|set| deadline < set) {
            self.timer.set(Some(deadline));
            (self.set_timer)(deadline);
        }
    }
}

/// Completes at its deadline. It is cheap to poll often and to drop.
pub struct Sleep {
    deadlines: Rc<Deadlines>,
    key: Key,
    queued: bool,
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if !std::mem::replace(&mut self.queued, true) {
            self.deadlines.sleepers.borrow_mut().insert(self.key, cx.waker().clone());
            self.deadlines.wake_by(self.key.0);
            return Poll::Pending;
        }
        match self.deadlines.sleepers.borrow_mut().get_mut(&self.key) {
            Some(waker) => {
                waker.clone_from(cx.waker());
                Poll::Pending
            }
            None => Poll::Ready(()),
        }
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        if self.queued {
            let _waker = self.deadlines.sleepers.borrow_mut().remove(&self.key);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn is_due(sleep: &mut Sleep) -> bool {
        Pin::new(sleep).poll(&mut Context::from_waker(Waker::noop())).is_ready()
    }

    #[test]
    fn the_timer_is_set_only_for_an_earlier_deadline() {
        let start = Instant::now();
        let at = move |seconds| start + Duration::from_secs(seconds);
        let settings = Rc::new(RefCell::new(Vec::new()));
        let seen = settings.clone();
        let deadlines = Deadlines::new(move |deadline| seen.borrow_mut().push(deadline));
        let mut sleeps = [5, 9, 2].map(|seconds| deadlines.sleep_until(at(seconds)));

        assert_eq!(sleeps.each_mut().map(is_due), [false; 3]);
        assert_eq!(*settings.borrow(), [at(5), at(2)]);

        deadlines.expire(at(5));
        assert_eq!(sleeps.each_mut().map(is_due), [true, false, true]);
        assert_eq!(settings.borrow().last(), Some(&at(9)));

        drop(sleeps);
        assert!(deadlines.sleepers.borrow().is_empty());
    }
}
