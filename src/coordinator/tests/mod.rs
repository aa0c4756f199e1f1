//! A coordinator on virtual time, with its log in memory.

mod formats;
mod membership;
mod model;
mod offsets;

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::Duration;

use bytes::{BufMut, Bytes};
use kafka_protocol::error::ParseResponseErrorCode;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    HeartbeatRequest, JoinGroupRequest, JoinGroupResponse, OffsetCommitRequest, SyncGroupRequest,
    SyncGroupResponse,
};
use uuid::Uuid;

use super::*;
use crate::config::BrokerConfig;
use crate::controller::{Command, Controller, NewTopic, Placement};
use crate::ids::ClusterId;
use crate::metadata::{Broker, Change};

const GROUP: StrBytes = StrBytes::from_static_str("readers");
/// The members subscribe to this one.
const TOPIC: &str = "events";
const OTHER_TOPIC: &str = "other";
const PARTITIONS: i32 = 6;
const SESSION: Duration = Duration::from_secs(10);
const REBALANCE_TIMEOUT: Duration = Duration::from_secs(30);
const MOMENT: Duration = Duration::from_millis(1);

type Outcome<T> = Result<T, ResponseError>;

struct Rig {
    coordinator: Coordinator,
    log: Vec<Bytes>,
    image: ClusterImage,
    start: Instant,
    elapsed: Duration,
    nonces: u128,
}

/// What a client knows of itself.
#[derive(Clone, Debug)]
struct Client {
    id: StrBytes,
    instance_id: Option<StrBytes>,
    generation: i32,
    protocols: &'static [&'static str],
    /// Speaks the latest version of JoinGroup, or else version 3.
    is_recent: bool,
}

impl Client {
    fn dynamic() -> Self {
        let id = StrBytes::new();
        Self { id, instance_id: None, generation: -1, protocols: &["range"], is_recent: false }
    }

    fn fixed(instance_id: &str) -> Self {
        Self { instance_id: Some(owned(instance_id)), is_recent: true, ..Self::dynamic() }
    }

    /// The reply must have come.
    fn learn(&mut self, mut promise: Promise<JoinGroupResponse>) -> JoinGroupResponse {
        let reply = promise.try_recv().expect("the join is answered");
        (self.id, self.generation) = (reply.member_id.clone(), reply.generation_id);
        reply
    }

    fn join_request(&self) -> JoinGroupRequest {
        let mut subscription = vec![0, 0, 0, 0, 0, 1];
        wire::put_string(&mut subscription, TOPIC);
        subscription.put_i32(-1);
        let protocols = self.protocols.iter().map(|&name| {
            let protocol = JoinGroupRequestProtocol::default().with_name(name.into());
            protocol.with_metadata(subscription.clone().into())
        });
        JoinGroupRequest::default()
            .with_group_id(GROUP.into())
            .with_member_id(self.id.clone())
            .with_group_instance_id(self.instance_id.clone())
            .with_session_timeout_ms(SESSION.as_millis() as i32)
            .with_rebalance_timeout_ms(REBALANCE_TIMEOUT.as_millis() as i32)
            .with_protocol_type("consumer".into())
            .with_protocols(protocols.collect())
    }

    fn commit_request(&self, topic: &str, partition: i32, offset: i64) -> OffsetCommitRequest {
        let entry = OffsetCommitRequestPartition::default().with_partition_index(partition);
        let topic = OffsetCommitRequestTopic::default().with_name(owned(topic).into());
        OffsetCommitRequest::default()
            .with_group_id(GROUP.into())
            .with_member_id(self.id.clone())
            .with_group_instance_id(self.instance_id.clone())
            .with_generation_id_or_member_epoch(self.generation)
            .with_topics(vec![topic.with_partitions(vec![entry.with_committed_offset(offset)])])
    }
}

fn outcome(code: i16) -> Outcome<()> {
    code.err().map_or(Ok(()), Err)
}

impl Rig {
    fn new(configure: impl FnOnce(&mut GroupConfig)) -> Self {
        static DEFAULTS: LazyLock<BrokerConfig> =
            LazyLock::new(|| BrokerConfig::load(None, &[]).unwrap().0);
        let broker = Broker::example(1);
        let (cluster, settings) = (ClusterId::generate(|| 7), DEFAULTS.settings.clone());
        let image = ClusterImage::new(cluster, broker.id, settings);
        let mut controller = Controller::new(image, &DEFAULTS, &|| fastrand::u64(..), 0);
        controller
            .execute(Command::Register { broker, damaged: Vec::new(), cleaned: Vec::new() })
            .unwrap();
        for name in [TOPIC, OTHER_TOPIC] {
            let placement =
                Placement::Spread { partitions: Some(PARTITIONS), replication_factor: None };
            controller
                .execute(Command::CreateTopic(NewTopic {
                    placement,
                    ..NewTopic::with_defaults(name.into())
                }))
                .unwrap();
        }
        let mut config = DEFAULTS.groups.clone();
        configure(&mut config);
        Self {
            coordinator: Coordinator::new(config),
            log: Vec::new(),
            image: controller.image().clone(),
            start: Instant::now(),
            elapsed: Duration::ZERO,
            nonces: 0,
        }
    }

    /// Commits the handler's records at once.
    fn run<T>(&mut self, handler: impl FnOnce(&mut Coordinator, &Context<'_>) -> T) -> T {
        let wall_clock_ms = 1_800_000_000_000 + self.elapsed.as_millis() as i64;
        let context = Context {
            room_bytes: usize::MAX,
            reserved_bytes: 0,
            now: self.start + self.elapsed,
            wall_clock_ms,
            image: &self.image,
            is_frozen: false,
        };
        let reply = handler(&mut self.coordinator, &context);
        let Effects { batches, answers } = self.coordinator.take_effects();
        self.log.extend(batches);
        answers.into_iter().for_each(|answer| answer());
        reply
    }

    fn pass(&mut self, time: Duration) {
        let end = self.elapsed + time;
        while let Some(due) =
            self.coordinator.next_deadline().filter(|&due| due <= self.start + end)
        {
            self.elapsed = self.elapsed.max(due - self.start);
            self.run(Coordinator::advance);
        }
        self.elapsed = end;
    }

    /// Lets time pass while `client` sends heartbeats.
    fn pass_beating(&mut self, time: Duration, client: &Client) {
        let end = self.elapsed + time;
        while self.elapsed < end {
            let _ = self.heartbeat(client);
            self.pass((end - self.elapsed).min(SESSION / 2));
        }
    }

    fn replayed(&self) -> Coordinator {
        let mut coordinator = Coordinator::new(self.coordinator.config.clone());
        self.log.iter().for_each(|it| coordinator.replay_batch(Batch::parse(it).unwrap()).unwrap());
        coordinator
    }

    fn reload(&mut self) {
        self.coordinator = self.replayed();
        self.run(Coordinator::activate);
    }

    fn try_join(
        &mut self,
        client: &Client,
        request: &JoinGroupRequest,
    ) -> Outcome<Promise<JoinGroupResponse>> {
        self.nonces += 1;
        let joiner = Joiner {
            client_id: "client".into(),
            client_host: "/127.0.0.1".into(),
            nonce: Uuid::from_u128(self.nonces),
            can_return_with_id: client.is_recent,
            can_skip_assignment: client.is_recent,
        };
        self.run(|it, context| it.join(request, joiner, context))
    }

    fn join(&mut self, client: &Client) -> Outcome<Promise<JoinGroupResponse>> {
        self.try_join(client, &client.join_request())
    }

    /// Deals the partitions to `members`. An assignment has a byte for each of its partitions.
    fn sync(
        &mut self,
        client: &Client,
        members: &[StrBytes],
    ) -> Outcome<Promise<SyncGroupResponse>> {
        let assignments = members.iter().enumerate().map(|(place, id)| {
            let partitions = (place as u8..PARTITIONS as u8).step_by(members.len());
            SyncGroupRequestAssignment::default()
                .with_member_id(id.clone())
                .with_assignment(partitions.collect())
        });
        let request = SyncGroupRequest::default()
            .with_group_id(GROUP.into())
            .with_member_id(client.id.clone())
            .with_group_instance_id(client.instance_id.clone())
            .with_generation_id(client.generation)
            .with_assignments(assignments.collect());
        self.run(|it, context| it.sync(&request, context))
    }

    fn heartbeat(&mut self, client: &Client) -> Outcome<()> {
        let request = HeartbeatRequest::default()
            .with_group_id(GROUP.into())
            .with_member_id(client.id.clone())
            .with_group_instance_id(client.instance_id.clone())
            .with_generation_id(client.generation);
        self.run(|it, context| it.heartbeat(&request, context))
    }

    fn leave(&mut self, client: &Client) -> Outcome<()> {
        let leaver = MemberIdentity::default().with_member_id(client.id.clone());
        let leavers = [leaver.with_group_instance_id(client.instance_id.clone())];
        outcome(self.run(|it, context| it.leave(&GROUP, &leavers, context))?[0])
    }

    fn try_commit(&mut self, request: &OffsetCommitRequest) -> Outcome<()> {
        outcome(self.run(|it, context| it.commit(request, context))[0])
    }

    fn commit(&mut self, client: &Client, topic: &str, partition: i32, offset: i64) -> Outcome<()> {
        self.try_commit(&client.commit_request(topic, partition, offset))
    }

    fn committed(&self, topic: &str) -> BTreeMap<i32, i64> {
        let topics = self.coordinator.fetch_offsets(&GROUP, None).into_iter();
        let commits = topics.filter(|(name, _)| name == topic).flat_map(|(_, commits)| commits);
        commits.map(|(partition, commit)| (partition, commit.unwrap().offset.0)).collect()
    }

    /// With the number of members.
    fn state(&self) -> (String, usize) {
        let group = self.coordinator.describe_group(&GROUP);
        group.map_or(("Dead".into(), 0), |it| (it.group_state.to_string(), it.members.len()))
    }

    #[track_caller]
    fn assert_state(&self, name: &str, members: usize) {
        assert_eq!(self.state(), (name.into(), members));
    }

    /// Makes a stable group of `clients`, which the first one leads.
    fn form<const N: usize>(&mut self, mut clients: [Client; N]) -> [Client; N] {
        let first = self.join(&clients[0]).unwrap();
        clients[0].learn(first);
        let mut joins: Vec<_> = clients.iter().rev().map(|it| self.join(it).unwrap()).collect();
        clients.iter_mut().for_each(|client| _ = client.learn(joins.pop().unwrap()));
        let ids = clients.clone().map(|client| client.id);
        clients.iter().for_each(|client| _ = self.sync(client, &ids).unwrap());
        self.assert_state("Stable", N);
        clients
    }

    fn delete_topic(&mut self, name: &str) {
        self.image.apply(&Change::DeleteTopic(self.image.topic(name).unwrap().id)).unwrap();
    }
}
