//! Wakes one task of the same core.

use std::cell::Cell;
use std::future::poll_fn;
use std::task::{Poll, Waker};

/// Like `Notify::notify_one`, for what happens on every append: an atomic instruction there would
/// wait until the append's bytes have reached memory.
#[derive(Default)]
pub struct Signal {
    is_raised: Cell<bool>,
    waiter: Cell<Option<Waker>>,
}

impl Signal {
    pub fn raise(&self) {
        self.is_raised.set(true);
        self.waiter.take().into_iter().for_each(Waker::wake);
    }

    /// Waits until it is raised, and lowers it. One task at a time may do so.
    pub async fn raised(&self) {
        poll_fn(|cx| match self.is_raised.take() {
            true => Poll::Ready(()),
            false => {
                self.waiter.set(Some(cx.waker().clone()));
                Poll::Pending
            }
        })
        .await;
    }
}
