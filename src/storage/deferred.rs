//! Lets one flush of a disk stand for those of many segments.
//!
//! Flushing a file that has grown costs two more requests to the disk, for its size and for the
//! disk's cache. With many partitions that is most of a checkpoint's cost.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;

use crate::runtime::{DirectFile, Volume};

/// The volumes that have writes to flush, each with the first file that was written there.
pub struct DeferredFlushes<F>(RefCell<BTreeMap<Volume, Rc<F>>>);

impl<F: DirectFile> DeferredFlushes<F> {
    pub fn new() -> Self {
        Self(RefCell::default())
    }

    /// Returns whether [`DeferredFlushes::flush`] will cover what is written to `file` until then.
    pub fn take_on(&self, file: &Rc<F>) -> bool {
        let Some(volume) = file.volume() else { return false };
        self.0.borrow_mut().entry(volume).or_insert_with(|| file.clone());
        true
    }

    pub async fn flush(self) -> io::Result<()> {
        for file in self.0.into_inner().into_values() {
            file.flush_volume().await?;
        }
        Ok(())
    }
}
