//! Lends glommio's read buffers to other cores as `Bytes`, without a copy.
//!
//! A read buffer may only be dropped on the core that filled it. So it stays there, and the `Bytes`
//! points into it and sends word back when its last clone is gone.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ptr::NonNull;

use bytes::Bytes;
use glommio::io::ReadResult;
use rustc_hash::FxHashMap;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

struct Lender {
    lent: FxHashMap<u64, ReadResult>,
    issued: u64,
    /// Bounded by the number of loans.
    returns: UnboundedSender<u64>,
}

thread_local! {
    /// Leaked, so that a loan stays valid when its lender's thread ends.
    static LENDER: RefCell<Option<&'static mut Lender>> = const { RefCell::new(None) };
}

fn with_lender<T>(action: impl FnOnce(&mut Lender) -> T) -> T {
    LENDER.with_borrow_mut(|lender| action(lender.as_mut().expect("the runtime has started")))
}

/// Sets up this core's lender, and returns the task that frees returned buffers.
pub fn collect_returns() -> impl Future<Output = ()> {
    let (returns, mut returned): (_, UnboundedReceiver<u64>) = mpsc::unbounded_channel();
    let lender = Lender { lent: FxHashMap::default(), issued: 0, returns };
    LENDER.set(Some(Box::leak(Box::new(lender))));
    async move {
        while let Some(serial) = returned.recv().await {
            drop(with_lender(|lender| lender.lent.remove(&serial)));
        }
    }
}

pub fn lend(buffer: ReadResult) -> Bytes {
    with_lender(|lender| {
        lender.issued += 1;
        let loan = Loan {
            bytes: NonNull::from(&*buffer),
            serial: lender.issued,
            returns: lender.returns.clone(),
        };
        lender.lent.insert(loan.serial, buffer);
        Bytes::from_owner(loan)
    })
}

struct Loan {
    bytes: NonNull<[u8]>,
    serial: u64,
    returns: UnboundedSender<u64>,
}

// SAFETY: the pointer is only read through, and nothing writes to a buffer whose read has finished.
unsafe impl Send for Loan {}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the bytes lie on the heap, so moving the `ReadResult` does not move them, and the
        // lender keeps it until this loan has been dropped.
        unsafe { self.bytes.as_ref() }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let _ = self.returns.send(self.serial);
    }
}
