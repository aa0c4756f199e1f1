//! One core's io_uring, which does its direct I/O.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;

use futures_lite::future::or;
use futures_util::FutureExt;
use io_uring::IoUring;
use io_uring::squeue::Entry;
use slab::Slab;
use tokio::io::Interest;
use tokio::sync::{Semaphore, oneshot};

use super::watch::watch;
use crate::runtime::Signal;

const ENTRIES: u32 = 256;

/// Takes an operation's result. Until then it keeps what the operation uses.
type Completion = Box<dyn FnOnce(i32)>;

pub struct Ring {
    queues: RefCell<IoUring>,
    in_flight: RefCell<Slab<Completion>>,
    /// One for each entry, so that neither queue can overflow.
    places: Semaphore,
    queued: Signal,
}

impl Ring {
    pub fn new() -> io::Result<Self> {
        // Since Linux 5.19 a completion need not interrupt a busy core.
        let queues = IoUring::builder().setup_coop_taskrun().build(ENTRIES);
        Ok(Self {
            queues: queues.or_else(|_| IoUring::new(ENTRIES))?.into(),
            in_flight: RefCell::default(),
            places: Semaphore::new(ENTRIES as usize),
            queued: Signal::default(),
        })
    }

    /// Returns what `finish` makes of the operation's result and of `held`. Dropping the future calls
    /// off neither the operation nor `finish`.
    ///
    /// # Safety
    ///
    /// The memory and the descriptor that `operation` names must stay valid for as long as `held`
    /// lives, wherever that is moved.
    pub async unsafe fn run<H: 'static, T: 'static>(
        &self,
        operation: Entry,
        held: H,
        finish: impl FnOnce(u32, H) -> T + 'static,
    ) -> io::Result<T> {
        self.places.acquire().await.expect("it is never closed").forget();
        let (done, outcome) = oneshot::channel();
        let completion = Box::new(move |result: i32| {
            let count = u32::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result));
            let _ = done.send(count.map(|count| finish(count, held)));
        });
        let key = self.in_flight.borrow_mut().insert(completion);
        // SAFETY: `held` lives until the completion has come, since a ring with operations in flight
        // is never dropped: its thread serves until the process ends.
        unsafe { self.queues.borrow_mut().submission().push(&operation.user_data(key as u64)) }
            .expect("it has a place");
        self.queued.raise();
        outcome.await.expect("every operation completes")
    }

    /// Submits in one call what the tasks before it have queued, and hands out the results.
    pub async fn drive(&self) -> io::Result<Infallible> {
        let descriptor = self.queues.borrow().as_fd().try_clone_to_owned()?;
        let completions = watch(descriptor, Interest::READABLE)?;
        loop {
            let completed = async { completions.readable().await.map(|mut it| it.clear_ready()) };
            or(completed, self.queued.raised().map(Ok)).await?;
            self.submit()?;
            self.reap();
        }
    }

    fn submit(&self) -> io::Result<()> {
        let mut queues = self.queues.borrow_mut();
        // The kernel stops after an entry that it refuses, and when it lacks memory.
        while !queues.submission().is_empty() {
            if let Err(error) = queues.submit()
                && !matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock)
            {
                return Err(error);
            }
        }
        Ok(())
    }

    fn reap(&self) {
        for entry in self.queues.borrow_mut().completion() {
            let completion = self.in_flight.borrow_mut().remove(entry.user_data() as usize);
            completion(entry.result());
            self.places.add_permits(1);
        }
    }
}
