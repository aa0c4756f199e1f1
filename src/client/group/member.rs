//! One member of a group: it joins, assigns partitions when it leads, heartbeats, commits and
//! leaves. It rebalances eagerly, giving up all its partitions each time.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError::{
    IllegalGeneration, InconsistentGroupProtocol, InvalidSessionTimeout, InvalidTopicException,
    MemberIdRequired, RebalanceInProgress, UnknownMemberId,
};
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::{
    GroupId, HeartbeatRequest, JoinGroupRequest, JoinGroupResponse, SyncGroupRequest, TopicName,
};
use kafka_protocol::protocol::StrBytes;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::assignment::{
    PROTOCOL_TYPE, PartitionCounts, RANGE, assign_ranges, decode_assignment, decode_subscription,
    encode_assignment, encode_subscription,
};
use super::{Coordinator, Offsets, Tenure, commit_request};
use crate::client::{Cluster, Error, Result, Retries, as_millis, check};

/// How long a member that is done waits out an outage, to commit and to say goodbye.
const PARTING_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct MemberOptions {
    pub group: GroupId,
    /// Makes the member static: it keeps its partitions over a restart.
    pub instance_id: Option<StrBytes>,
    pub session_timeout: Duration,
    /// How long the group waits for this member to join again.
    pub rebalance_timeout: Duration,
    pub heartbeat_interval: Duration,
    /// Without it, nothing is ever committed.
    pub commit_interval: Option<Duration>,
}

pub struct Member {
    cluster: Arc<Cluster>,
    options: MemberOptions,
    /// On a connection of its own, since a join holds up all that follows it.
    coordinator: Option<Coordinator>,
    /// Empty until the coordinator gives it one.
    id: StrBytes,
    tenure: Option<Arc<Tenure>>,
    /// The part of the tenure's progress that the coordinator has.
    committed: Offsets,
    /// What the assignment was made from, if this member made it.
    assigned_from: PartitionCounts,
}

impl Member {
    pub fn new(cluster: Arc<Cluster>, options: MemberOptions) -> Member {
        Member {
            cluster,
            options,
            coordinator: None,
            id: StrBytes::default(),
            tenure: None,
            committed: Offsets::new(),
            assigned_from: PartitionCounts::new(),
        }
    }

    /// Finds the coordinator and connects, unless that has been done.
    pub async fn connect(&mut self) -> Result<Coordinator> {
        if let Some(known) = self.coordinator.as_ref().filter(|it| !it.connection.is_broken()) {
            return Ok(known.clone());
        }
        let group = self.options.group.clone();
        if !self.id.is_empty() {
            self.cluster.doubt_metadata();
        }
        let (id, address) = self.cluster.find_coordinator(&group).await?;
        let connection = self.cluster.open(&address).await?;
        Ok(self.coordinator.insert(Coordinator { group, id, connection }).clone())
    }

    /// Gives up the last tenure, whose progress must have been committed, and takes part in
    /// rebalances until one ends. After a retriable error it may be called again.
    pub async fn join(&mut self, topics: &[TopicName]) -> Result<Arc<Tenure>> {
        self.tenure = None;
        self.committed.clear();
        let coordinator = self.connect().await?;
        // If the caller stops waiting, the next request must not queue behind this one.
        self.coordinator = None;
        loop {
            let error = match self.rebalance(&coordinator, topics).await {
                Ok(tenure) => {
                    self.coordinator = Some(coordinator);
                    return Ok(self.tenure.insert(Arc::new(tenure)).clone());
                }
                Err(error) => error,
            };
            match error.code() {
                Some(UnknownMemberId) => self.id = StrBytes::default(),
                Some(MemberIdRequired | RebalanceInProgress | IllegalGeneration) => {}
                _ => return Err(self.explain(error)),
            }
        }
    }

    async fn rebalance(&mut self, via: &Coordinator, topics: &[TopicName]) -> Result<Tenure> {
        let subscription = encode_subscription(topics)
            .map_err(|error| Error::refused(InvalidTopicException, format!("{error:#}")))?;
        let protocol =
            JoinGroupRequestProtocol::default().with_name(RANGE.into()).with_metadata(subscription);
        let request = JoinGroupRequest::default()
            .with_group_id(via.group.clone())
            .with_member_id(self.id.clone())
            .with_group_instance_id(self.options.instance_id.clone())
            .with_session_timeout_ms(as_millis(self.options.session_timeout))
            .with_rebalance_timeout_ms(as_millis(self.options.rebalance_timeout))
            .with_protocol_type(PROTOCOL_TYPE.into())
            .with_protocols(vec![protocol]);
        let hold = self.options.rebalance_timeout;
        let joined = via.connection.send_held(&request, hold).await?;
        let JoinGroupResponse { error_code, member_id, generation_id, mut members, .. } = joined;
        if error_code == 0 || error_code == MemberIdRequired.code() {
            self.id = member_id;
        }
        check(error_code, None)?;

        // Only the leader is told of the members. Static ones keep their places in this order.
        members.sort_by_key(|it| {
            (it.group_instance_id.is_none(), it.group_instance_id.clone(), it.member_id.clone())
        });
        let assignments = self.assign(via, members).await?;
        let request = SyncGroupRequest::default()
            .with_group_id(via.group.clone())
            .with_generation_id(generation_id)
            .with_member_id(self.id.clone())
            .with_group_instance_id(self.options.instance_id.clone())
            .with_protocol_type(Some(PROTOCOL_TYPE.into()))
            .with_protocol_name(Some(RANGE.into()))
            .with_assignments(if joined.skip_assignment { Vec::new() } else { assignments });
        let synced = via.connection.send_held(&request, hold).await?;
        check(synced.error_code, None)?;
        let partitions = decode_assignment(synced.assignment);
        Ok(Tenure::new(
            generation_id,
            partitions.map_err(|it| via.unreadable("an assignment", &it))?,
        ))
    }

    async fn assign(
        &mut self,
        via: &Coordinator,
        members: Vec<JoinGroupResponseMember>,
    ) -> Result<Vec<SyncGroupRequestAssignment>> {
        let unreadable = |error| via.unreadable("a subscription", &error);
        let subscriptions = members.iter().map(|it| decode_subscription(it.metadata.clone()));
        let subscriptions = subscriptions.collect::<Result<Vec<_>, _>>().map_err(unreadable)?;
        let topics = subscriptions.iter().flatten().map(|topic| (topic.clone(), 0));
        self.assigned_from = recount(&self.cluster, &topics.collect()).await?;
        let shares = assign_ranges(&subscriptions, &self.assigned_from);
        let assignments = members.into_iter().zip(shares).map(|(member, partitions)| {
            let assignment = SyncGroupRequestAssignment::default().with_member_id(member.member_id);
            Ok(assignment.with_assignment(encode_assignment(partitions).map_err(unreadable)?))
        });
        assignments.collect()
    }

    fn explain(&self, error: Error) -> Error {
        let (code, advice) = match error.code() {
            Some(code @ InconsistentGroupProtocol) => {
                (code, "its members are not consumers that offer the range assignor".into())
            }
            Some(code @ InvalidSessionTimeout) => {
                (code, "session.timeout.ms is outside the broker's limits".into())
            }
            Some(code) => (code, error.to_string()),
            None => return error,
        };
        let group = self.options.group.as_str();
        Error::refused(code, format!("cannot join group {group:?}: {advice}"))
    }

    /// Tells, each time that it is called, whether this member has assigned partitions whose number
    /// has since changed. It should then join again.
    pub fn outdated_assignment(&self) -> impl AsyncFn() -> Result<bool> + use<> {
        let (cluster, counts) = (self.cluster.clone(), self.assigned_from.clone());
        async move || Ok(recount(&cluster, &counts).await? != counts)
    }

    /// Heartbeats and commits until it is dropped, or meets a lasting error. It ends the tenure
    /// when the group rebalances or the session runs out, and goes on while the reader winds down.
    pub async fn keep(&mut self, tenure: &Tenure) -> Result<Infallible> {
        let MemberOptions { heartbeat_interval, commit_interval, session_timeout, .. } =
            self.options;
        let mut heard_at = Instant::now();
        let mut heartbeat_at = heard_at + heartbeat_interval;
        let mut commit_at = commit_interval.map(|interval| heard_at + interval);
        loop {
            sleep_until(commit_at.map_or(heartbeat_at, |at| at.min(heartbeat_at))).await;
            let now = Instant::now();
            let exchange = async {
                if now < heartbeat_at {
                    commit_at = commit_interval.map(|interval| now + interval);
                    return self.try_commit().await;
                }
                heartbeat_at = now + heartbeat_interval;
                self.heartbeat(tenure).await.inspect(|()| heard_at = now)
            };
            match timeout_at(now + session_timeout, exchange).await {
                Ok(Ok(())) => {}
                Ok(Err(error)) if is_of_a_past_generation(&error) => tenure.end(),
                Ok(Err(error)) if !error.is_retriable() => return Err(error),
                Ok(Err(_)) | Err(_) => self.coordinator = None,
            }
            // By now the coordinator may have given the partitions to others.
            if heard_at.elapsed() >= session_timeout {
                tenure.end();
            }
        }
    }

    pub async fn heartbeat(&mut self, tenure: &Tenure) -> Result<()> {
        let request = HeartbeatRequest::default()
            .with_group_id(self.options.group.clone())
            .with_generation_id(tenure.generation)
            .with_member_id(self.id.clone())
            .with_group_instance_id(self.options.instance_id.clone());
        check(self.connect().await?.connection.send(&request).await?.error_code, None)
    }

    /// Commits the tenure's progress, with retries.
    pub async fn commit(&mut self, retries: &Retries) -> Result<()> {
        while let Err(error) = self.try_commit().await {
            if error.is_retriable() {
                self.coordinator = None;
            }
            retries.pause(error).await?;
        }
        Ok(())
    }

    async fn try_commit(&mut self) -> Result<()> {
        let Some(tenure) = &self.tenure else { return Ok(()) };
        let mut news = tenure.progress().clone();
        news.retain(|partition, offset| self.committed.get(partition) != Some(offset));
        if news.is_empty() || self.options.commit_interval.is_none() {
            return Ok(());
        }
        let request = commit_request(&self.options.group, &news)
            .with_generation_id_or_member_epoch(tenure.generation)
            .with_member_id(self.id.clone())
            .with_group_instance_id(self.options.instance_id.clone());
        self.connect().await?.commit(&request).await?;
        self.committed.extend(news);
        Ok(())
    }

    /// Commits, and frees the partitions at once, unless the member is static. Only the commit can
    /// fail: a member that cannot say goodbye is dropped when its session runs out.
    pub async fn leave(mut self) -> Result<()> {
        let retries = Retries::new(PARTING_TIMEOUT, self.cluster.options().retry_backoff);
        let committed = self.commit(&retries).await;
        if self.options.instance_id.is_none() && !self.id.is_empty() {
            let goodbye = async { self.connect().await?.remove(&[self.id.clone()]).await };
            let _ = timeout_at(Instant::now() + PARTING_TIMEOUT, goodbye).await;
        }
        committed
    }
}

fn is_of_a_past_generation(error: &Error) -> bool {
    matches!(error.code(), Some(RebalanceInProgress | IllegalGeneration | UnknownMemberId))
}

/// The present counts of the same topics. One that does not exist has no partitions.
async fn recount(cluster: &Cluster, counts: &PartitionCounts) -> Result<PartitionCounts> {
    if counts.is_empty() {
        return Ok(PartitionCounts::new());
    }
    let names: Vec<_> = counts.keys().cloned().collect();
    let topics = cluster.metadata(Some(&names), false).await?.topics;
    Ok(topics.into_iter().map(|topic| (topic.name, topic.partitions.len())).collect())
}
