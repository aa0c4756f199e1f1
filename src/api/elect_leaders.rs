//! ElectLeaders.

use kafka_protocol::ResponseError::{ElectionNotNeeded, InvalidRequest};
use kafka_protocol::messages::elect_leaders_response::{PartitionResult, ReplicaElectionResult};
use kafka_protocol::messages::{ElectLeadersRequest, ElectLeadersResponse, TopicName};

use super::call::{Call, Hangup, Reply, status, text};
use super::decisions::undecided;
use crate::controller::{Command, Election, Outcome};
use crate::ids::{PartitionId, TopicId};
use crate::metadata::ClusterImage;
use crate::refusal::Refusal;
use crate::runtime::Runtime;

const PREFERRED: i8 = 0;
const UNCLEAN: i8 = 1;
const FIRST_VERSION_WITH_OVERALL_ERROR: i16 = 1;

pub async fn handle<R: Runtime>(
    call: Call<R>,
    request: ElectLeadersRequest,
) -> Result<Reply, Hangup> {
    let image = call.shard().image();
    let is_for_all = request.topic_partitions.is_none();
    let _turn = if is_for_all { Some(call.survey().await) } else { None };
    let asked = match request.topic_partitions {
        Some(topics) => topics.into_iter().map(|it| (it.topic, it.partitions)).collect(),
        None => all_partitions(&image),
    };
    let ids = asked.iter().flat_map(|(name, indexes)| {
        // No topic has the nil id, so the controller refuses these as it does an unknown index.
        let topic = image.topic(name).map_or(TopicId(uuid::Uuid::nil()), |it| it.id);
        indexes.iter().map(move |&index| PartitionId { topic, index })
    });
    let mut outcomes = elect(&call, request.election_type, ids.collect()).await.map(Vec::into_iter);

    let mut response = ElectLeadersResponse::default();
    if call.version >= FIRST_VERSION_WITH_OVERALL_ERROR {
        response.error_code = status(&outcomes).0;
    }
    for (name, indexes) in asked {
        let mut topic = ReplicaElectionResult::default().with_topic(name);
        for index in indexes {
            let outcome = match &mut outcomes {
                Ok(outcomes) => outcomes.next().expect("each partition has an outcome"),
                Err(failure) => Err(failure.clone()),
            };
            let mut result = PartitionResult::default().with_partition_id(index);
            (result.error_code, result.error_message) = status(&outcome);
            if !is_for_all || result.error_code != ElectionNotNeeded.code() {
                topic.partition_result.push(result);
            }
        }
        if !topic.partition_result.is_empty() {
            response.replica_election_results.push(topic);
        }
    }
    call.reply(&response)
}

fn all_partitions(image: &ClusterImage) -> Vec<(TopicName, Vec<i32>)> {
    let topics = image.topics().map(|topic| {
        (text(&topic.name).into(), topic.partition_ids().map(|id| id.index).collect())
    });
    topics.collect()
}

async fn elect<R: Runtime>(
    call: &Call<R>,
    kind: i8,
    partitions: Vec<PartitionId>,
) -> Result<Vec<Result<(), Refusal>>, Refusal> {
    let election = match kind {
        PREFERRED => Election::Preferred,
        UNCLEAN => Election::Unclean,
        _ => {
            return Err(Refusal::new(InvalidRequest, format!("There is no election type {kind}.")));
        }
    };
    let decided = call.shard().decide(vec![Command::ElectLeaders(election, partitions)], false);
    match decided.await.map_err(undecided)?.remove(0)? {
        Outcome::Elections(outcomes) => Ok(outcomes),
        other => unreachable!("an election has ended in {other:?}"),
    }
}
