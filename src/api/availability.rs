//! What a client is told of a partition's leader and replicas, given the brokers that it can reach.

use kafka_protocol::ResponseError::{self, LeaderNotAvailable, ListenerNotFound};
use kafka_protocol::messages;

use super::call::Call;
use crate::ids::BrokerId;
use crate::metadata::{BrokerIds, ClusterImage, PartitionState};
use crate::runtime::Runtime;

/// The running brokers that have the client's listener.
pub struct Reachable(BrokerIds);

impl Reachable {
    pub fn new<R: Runtime>(call: &Call<R>, image: &ClusterImage) -> Self {
        Self(call.addresses(image).map(|broker| BrokerId(broker.id.0)).collect())
    }

    pub fn leader(&self, state: &PartitionState) -> Result<BrokerId, ResponseError> {
        match state.leader {
            BrokerId::NOBODY => Err(LeaderNotAvailable),
            leader if self.0.contains(&leader) => Ok(leader),
            _ => Err(ListenerNotFound),
        }
    }

    pub fn offline_replicas(&self, state: &PartitionState) -> Vec<messages::BrokerId> {
        let is_offline = |id: &&BrokerId| !self.0.contains(id) || state.offline.contains(id);
        broker_ids(state.replicas.iter().filter(is_offline))
    }
}

pub fn broker_ids<'a>(ids: impl IntoIterator<Item = &'a BrokerId>) -> Vec<messages::BrokerId> {
    ids.into_iter().map(|id| id.0.into()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_is_sent_to_no_broker_that_it_cannot_reach() {
        let ids = |ids: &[i32]| BrokerIds::from_iter(ids.iter().copied().map(BrokerId));
        let mut state =
            PartitionState { offline: ids(&[2]), ..PartitionState::new(ids(&[1, 2, 3]), 0) };
        let reachable = Reachable(ids(&[1, 2]));
        assert_eq!(reachable.offline_replicas(&state), broker_ids(&ids(&[2, 3])));
        for (leader, told) in
            [(1, Ok(BrokerId(1))), (3, Err(ListenerNotFound)), (-1, Err(LeaderNotAvailable))]
        {
            state.leader = BrokerId(leader);
            assert_eq!(reachable.leader(&state), told);
        }
    }
}
