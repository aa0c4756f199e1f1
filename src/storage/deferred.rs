//! Lets one flush of a disk stand for those of many segments.
//!
//! Flushing a file that has grown costs two more requests to the disk, for its size and for the
//! disk's cache. With many partitions that is most of a checkpoint's cost.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;

use super::store::StoreLimits;
use crate::runtime::{DirectFile, Volume};

pub struct DeferredFlushes<F> {
    is_worthwhile: bool,
    /// Those that have writes to flush, each with the first file that was taken on there.
    volumes: RefCell<BTreeMap<Volume, Rc<F>>>,
}

impl<F: DirectFile> DeferredFlushes<F> {
    /// For the files of so many logs.
    pub fn new(logs: usize, limits: &StoreLimits) -> Self {
        Self { is_worthwhile: logs >= limits.logs_to_flush_together, volumes: RefCell::default() }
    }

    /// Returns whether [`DeferredFlushes::flush`] will cover what is written to `file` until then.
    pub fn take_on(&self, file: &Rc<F>) -> bool {
        let Some(volume) = self.is_worthwhile.then(|| file.volume()).flatten() else {
            return false;
        };
        self.volumes.borrow_mut().entry(volume).or_insert_with(|| file.clone());
        true
    }

    pub async fn flush(&self) -> io::Result<()> {
        let files = Vec::from_iter(self.volumes.borrow().values().cloned());
        for file in files {
            file.flush_volume().await?;
        }
        Ok(())
    }
}
