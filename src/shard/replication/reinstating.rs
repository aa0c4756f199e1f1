//! Brings back the replicas that the controller has taken offline for damage, or for doubt.
//!
//! It acts on what the metadata says, not on events, so a step that is lost or cut off is repeated.

use std::rc::Rc;
use std::time::Duration;

use futures_util::{StreamExt, stream};

use crate::controller::Command;
use crate::ids::{BrokerId, Offset, PartitionId};
use crate::metadata::PartitionState;
use crate::runtime::Runtime;
use crate::shard::Shard;
use crate::shard::partition::Partition;

/// Logs that are worked on together share their checkpoints.
const CONCURRENT_LOGS: usize = 256;
const REST: Duration = Duration::from_millis(200);

impl<R: Runtime> Shard<R> {
    /// Acts on a partition's state, which is from an image that knows of this run.
    pub(super) fn review_standing(&self, partition: &Partition<R>, state: &PartitionState) {
        let (me, id) = (self.broker_id(), partition.log.id());
        if state.offline.contains(&me) {
            self.agenda.offline.add(id);
        } else if state.in_sync.contains(&me) && state.leader != BrokerId::NOBODY {
            partition.store.drop_shelved(&partition.log);
        }
    }

    pub(in crate::shard) async fn reinstate_forever(self: Rc<Self>) {
        while !self.stopping.get() {
            let offline = stream::iter(self.agenda.offline.take().await);
            let ready = offline.map(|id| self.prepare_return(id)).buffered(CONCURRENT_LOGS);
            let ready: Vec<_> = ready.collect::<Vec<_>>().await.into_iter().flatten().collect();
            if !ready.is_empty() {
                let command = Command::ReplicasRestored(self.run(), ready.clone());
                if self.decide_one(command).await.is_err() {
                    ready.into_iter().for_each(|(id, _)| self.agenda.offline.add(id));
                }
            }
            self.runtime.sleep(REST).await;
        }
    }

    /// Returns the version of the partition's state in which the replica is fit again, if it is.
    async fn prepare_return(&self, id: PartitionId) -> Option<(PartitionId, u32)> {
        let (partition, me) = (self.partition(id).ok()?, self.broker_id());
        let (store, log) = (&partition.store, &partition.log);
        let state = self.latest_image().partition(id).cloned()?;
        if !state.offline.contains(&me) || store.has_failed() {
            return None;
        }
        let has_claim = state.in_sync.contains(&me) || state.eligible.contains(&me);
        let is_led = state.leader != BrokerId::NOBODY && !state.offline.contains(&state.leader);
        let is_damaged = log.is_damaged() || !log.damage().is_empty();
        let outcome = if is_damaged && is_led && !has_claim {
            partition.step_down();
            partition.confine_watermark(Offset(0), Offset(0));
            store.renew(log).await
        } else if !log.is_writable() {
            return None;
        } else if log.is_in_doubt() {
            store.dispel_doubt(log).await
        } else {
            Ok(())
        };
        if outcome.is_err() {
            self.agenda.offline.add(id);
        }
        outcome.ok().map(|()| (id, state.version))
    }
}
