//! Hands out producer ids from blocks that the controller has reserved for this broker.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use tokio::sync::Mutex;

use super::{Control, HOST};
use crate::controller::{Command, Outcome};
use crate::ids::ProducerId;
use crate::refusal::Refusal;
use crate::runtime::Runtime;
use crate::shard::Shard;

/// A broker keeps this many, so that producers can start while the metadata cannot be written.
const SPARE_IDS: usize = 900;

#[derive(Default)]
pub struct ProducerIds {
    unused: RefCell<VecDeque<i64>>,
    reserving: Mutex<()>,
}

impl<R: Runtime> Shard<R> {
    pub async fn new_producer_id(self: &Rc<Self>) -> Result<ProducerId, Refusal> {
        let take = async |first: Rc<Self>| {
            let control = first.control();
            loop {
                if let Some(id) = control.producer_ids.unused.borrow_mut().pop_front() {
                    control.changed.notify_waiters();
                    return Ok(ProducerId(id));
                }
                control.stock_producer_ids(1).await?;
            }
        };
        self.call(HOST, take).await
    }
}

impl<R: Runtime> Control<R> {
    pub(super) async fn keep_spare_producer_ids(&self) {
        loop {
            self.until(|| self.producer_ids.unused.borrow().len() < SPARE_IDS).await;
            if self.stock_producer_ids(SPARE_IDS).await.is_err() {
                self.rest_after_failure().await;
            }
        }
    }

    /// Of those that queue up for a block, only the first reserves one.
    pub(super) async fn stock_producer_ids(&self, wanted: usize) -> Result<(), Refusal> {
        let ProducerIds { unused, reserving } = &self.producer_ids;
        let _alone = reserving.lock().await;
        if unused.borrow().len() < wanted
            && let Outcome::ProducerIds(block) =
                self.shard.decide_one(Command::ReserveProducerIds).await?
        {
            unused.borrow_mut().extend(block);
        }
        Ok(())
    }
}
