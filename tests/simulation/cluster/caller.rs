//! A client of the whole cluster, which finds brokers as real clients do and gives up on silent ones.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use corelog::ids::{BrokerId, PartitionId, TopicId};
use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use kafka_protocol::messages::create_topics_request::CreatableTopicConfig;
use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::incremental_alter_configs_request::{
    AlterConfigsResource, AlterableConfig,
};
use kafka_protocol::messages::{
    CreatePartitionsRequest, DeleteTopicsRequest, FindCoordinatorRequest,
    IncrementalAlterConfigsRequest, MetadataRequest,
};

use super::Cluster;
use crate::broker::PORT;
use crate::client::{Client, Failure, Outcome, TopicKey, accepted, create_request, topic_name};

const HOST: &str = "clients";
const TOPIC_RESOURCE: i8 = 2;
const RETRY_DELAY: Duration = Duration::from_millis(20);
/// What a broker may answer while leaders, coordinators or the controller change.
const PASSING: [ResponseError; 13] = [
    CoordinatorLoadInProgress,
    CoordinatorNotAvailable,
    LeaderNotAvailable,
    NotController,
    NotCoordinator,
    NotEnoughReplicas,
    NotEnoughReplicasAfterAppend,
    NotLeaderOrFollower,
    OffsetNotAvailable,
    RequestTimedOut,
    UnknownTopicId,
    UnknownTopicOrPartition,
    KafkaStorageError,
];

pub struct Caller {
    pub cluster: Rc<Cluster>,
    /// How long it waits for a reply.
    pub patience: Duration,
    connections: BTreeMap<BrokerId, Client>,
    /// Forgotten after any failure, and not before.
    leaders: BTreeMap<PartitionId, BrokerId>,
}

impl Caller {
    pub fn new(cluster: &Rc<Cluster>) -> Self {
        let (connections, leaders) = Default::default();
        Self { cluster: cluster.clone(), patience: Duration::from_secs(3), connections, leaders }
    }

    /// One try. Silence counts as a closed connection.
    pub async fn ask<T>(
        &mut self,
        broker: BrokerId,
        talk: impl AsyncFnOnce(&mut Client) -> Outcome<T>,
    ) -> Outcome<T> {
        let (world, host) = (&self.cluster.world, &self.cluster.broker(broker).host);
        let known = self.connections.remove(&broker);
        let exchange = async {
            let mut client = match known {
                Some(client) => client,
                None => {
                    let socket = world.connect(HOST, host, PORT).await.ok()?;
                    Client::new(world.clone(), socket, Rc::default())
                }
            };
            Some((talk(&mut client).await, client))
        };
        let outcome = match world.within(self.patience, exchange).await.flatten() {
            Some((Err(Failure::Closed), _)) | None => Err(Failure::Closed),
            Some((outcome, client)) => {
                self.connections.insert(broker, client);
                outcome
            }
        };
        outcome.inspect_err(|_| self.leaders.clear())
    }

    pub async fn ask_any<T>(
        &mut self,
        talk: impl AsyncFnOnce(&mut Client) -> Outcome<T>,
    ) -> Outcome<T> {
        self.ask(self.cluster.world.pick(&self.cluster.ids()), talk).await
    }

    /// Repeats `attempt` until it succeeds, or fails for more than a passing reason.
    pub async fn insist<T>(
        &mut self,
        what: &str,
        mut attempt: impl AsyncFnMut(&mut Self) -> Outcome<T>,
    ) -> Outcome<T> {
        let world = self.cluster.world.clone();
        let attempts = async {
            loop {
                match attempt(self).await {
                    Err(failure) if is_passing(failure) => world.sleep(RETRY_DELAY).await,
                    outcome => return outcome,
                }
            }
        };
        world.expect(what, attempts).await
    }

    pub async fn leader(&mut self, partition: PartitionId) -> Outcome<BrokerId> {
        if !self.leaders.contains_key(&partition) {
            let request = MetadataRequest::default().with_topics(None);
            for topic in self.ask_any(async |client| client.call(12, &request).await).await?.topics
            {
                for entry in topic.partitions.iter().filter(|it| it.leader_id.0 >= 0) {
                    let (topic, index) = (TopicId(topic.topic_id), entry.partition_index);
                    self.leaders.insert(PartitionId { topic, index }, BrokerId(entry.leader_id.0));
                }
            }
        }
        self.leaders.get(&partition).copied().ok_or(Failure::Refused(LeaderNotAvailable))
    }

    pub async fn coordinator(&mut self, group: &str) -> Outcome<BrokerId> {
        let request = FindCoordinatorRequest::default().with_key(group.to_owned().into());
        let found = self.ask_any(async |client| client.call(3, &request).await).await?;
        accepted(found.error_code).map(|()| BrokerId(found.node_id.0))
    }

    /// Succeeds as well if the topic is there already, as after a try of unknown outcome. A
    /// `factor` of -1 takes the default.
    pub async fn create_topic(
        &mut self,
        name: &str,
        (partitions, factor): (usize, i16),
        settings: &[(&'static str, String)],
    ) -> Outcome<TopicKey> {
        let mut request = create_request(name, partitions, &[]);
        request.topics[0].replication_factor = factor;
        request.topics[0].configs.extend(settings.iter().map(|(name, value)| {
            let setting = CreatableTopicConfig::default().with_name((*name).into());
            setting.with_value(Some(value.clone().into()))
        }));
        match self.ask_any(async |client| client.create(&request).await).await {
            Err(Failure::Refused(TopicAlreadyExists)) => {
                // A controller that has been deposed may not know of a deletion.
                let id = self.cluster.image().topic(name).map(|topic| topic.id.0);
                let id = id.ok_or(Failure::Refused(NotController))?;
                Ok(TopicKey { name: topic_name(name), id })
            }
            outcome => outcome,
        }
    }

    pub async fn grow_topic(&mut self, topic: &TopicKey, partitions: usize) -> Outcome<()> {
        let growth = CreatePartitionsTopic::default().with_name(topic.name.clone());
        let growth = growth.with_count(partitions as i32).with_assignments(None);
        let request = CreatePartitionsRequest::default().with_topics(vec![growth]);
        let response = self.ask_any(async |client| client.call(3, &request).await).await?;
        accepted(response.results[0].error_code)
    }

    pub async fn alter_topic(
        &mut self,
        topic: &TopicKey,
        (name, value): (&'static str, String),
    ) -> Outcome<()> {
        let setting =
            AlterableConfig::default().with_name(name.into()).with_value(Some(value.into()));
        let resource = AlterConfigsResource::default()
            .with_resource_type(TOPIC_RESOURCE)
            .with_resource_name(topic.name.0.clone())
            .with_configs(vec![setting]);
        let request = IncrementalAlterConfigsRequest::default().with_resources(vec![resource]);
        let response = self.ask_any(async |client| client.call(1, &request).await).await?;
        accepted(response.responses[0].error_code)
    }

    /// By its id, so that a request that comes late spares a later topic of that name.
    pub async fn delete_topic(&mut self, topic: &TopicKey) -> Outcome<()> {
        let topics = vec![DeleteTopicState::default().with_name(None).with_topic_id(topic.id)];
        let request = DeleteTopicsRequest::default().with_topics(topics);
        let response = self.ask_any(async |client| client.call(6, &request).await).await?;
        accepted(response.responses[0].error_code)
    }
}

pub fn is_passing(failure: Failure) -> bool {
    match failure {
        Failure::Closed => true,
        Failure::Refused(error) => PASSING.contains(&error),
    }
}
