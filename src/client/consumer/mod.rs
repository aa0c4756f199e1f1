//! Reads partitions from their leaders, and waits out outages. A [`Subscriber`] does so in a group.

mod fetch;
mod fetched;
mod subscriber;
mod subscription;
mod trouble;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

pub use self::fetch::FetchOptions;
use self::fetch::{Answer, Wanted, fetch};
pub use self::fetched::{Fetched, Unreadable};
pub use self::subscriber::Subscriber;
pub use self::subscription::Subscription;
use self::trouble::Trouble;
use super::{Cluster, Error, Metadata, OffsetQuery, Result, Topic, TopicPartition};
use crate::ids::{BrokerId, LeaderEpoch, Offset, TopicId};

#[derive(Clone, Copy, PartialEq)]
pub enum Position {
    At(Offset),
    /// Yet to be looked up.
    Earliest,
    Latest,
}

#[derive(Clone, Copy)]
pub struct ConsumerOptions {
    pub start: Position,
    /// Where to go on from an offset that is out of range. Without it, that is an error.
    pub reset: Option<Position>,
    pub create_topic: bool,
    pub fetch: FetchOptions,
    pub metadata_max_age: Duration,
}

struct Cursor {
    topic_id: Option<TopicId>,
    position: Position,
    /// The newest that any metadata has shown.
    leader_epoch: LeaderEpoch,
    /// Why the last attempt on this partition failed.
    error: Option<Error>,
}

impl Cursor {
    fn new(position: Position) -> Cursor {
        Cursor { topic_id: None, position, leader_epoch: LeaderEpoch(-1), error: None }
    }

    /// Refuses a leader that is known to have been replaced: its log may end before the position,
    /// which would then be taken for out of range.
    fn leader(&self, topic: &Topic, index: i32) -> Result<BrokerId> {
        let leader = topic.leader(index)?;
        let is_past = topic.partition(index)?.leader_epoch < self.leader_epoch;
        if is_past { Err(ResponseError::FencedLeaderEpoch.into()) } else { Ok(leader) }
    }
}

pub struct Consumer {
    cluster: Arc<Cluster>,
    subscription: Subscription,
    options: ConsumerOptions,
    warn: fn(&str),
    metadata: Option<Metadata>,
    metadata_error: Option<Error>,
    refresh_at: Instant,
    cursors: BTreeMap<TopicPartition, Cursor>,
    fetches: JoinSet<(BrokerId, Vec<Answer>)>,
    /// The leaders with a fetch in flight.
    busy: BTreeSet<BrokerId>,
    /// The partitions that have failed since the last refresh, and are left alone until the next.
    resting: BTreeSet<TopicPartition>,
    trouble: Option<Trouble>,
}

impl Consumer {
    pub fn new(
        cluster: Arc<Cluster>,
        subscription: Subscription,
        options: ConsumerOptions,
        warn: fn(&str),
    ) -> Consumer {
        Consumer {
            cluster,
            subscription,
            options,
            warn,
            metadata: None,
            metadata_error: None,
            refresh_at: Instant::now(),
            cursors: BTreeMap::new(),
            fetches: JoinSet::new(),
            busy: BTreeSet::new(),
            resting: BTreeSet::new(),
            trouble: None,
        }
    }

    /// Has `partition` begin at `offset`. Call it before the first poll.
    pub fn start_at(&mut self, partition: TopicPartition, offset: Offset) {
        self.cursors.insert(partition, Cursor::new(Position::At(offset)));
    }

    /// Waits for batches. The next fetch is under way while the caller reads these.
    pub async fn poll(&mut self) -> Result<Vec<Fetched>> {
        loop {
            if Instant::now() >= self.refresh_at {
                self.refresh().await?;
            }
            self.start_fetches()?;
            tokio::select! {
                Some(joined) = self.fetches.join_next() => {
                    let (leader, answers) = joined.expect("a fetch is never aborted");
                    self.busy.remove(&leader);
                    let mut fetched = Vec::new();
                    for answer in answers {
                        fetched.extend(self.absorb(answer)?);
                    }
                    if !fetched.is_empty() {
                        self.start_fetches()?;
                        return Ok(fetched);
                    }
                }
                () = sleep_until(self.refresh_at) => {}
            }
        }
    }

    /// Why some of the subscription cannot be read at present.
    pub fn problem(&self) -> Option<&Error> {
        let of_partitions = || self.cursors.values().find_map(|cursor| cursor.error.as_ref());
        self.metadata_error.as_ref().or_else(of_partitions)
    }

    async fn refresh(&mut self) -> Result<()> {
        self.refresh_at = Instant::now() + self.options.metadata_max_age;
        if !self.resting.is_empty() {
            self.cluster.doubt_metadata();
        }
        self.resting.clear();
        self.metadata_error = match self.find_partitions().await {
            Ok(()) => None,
            Err(error) => Some(self.retry_soon(error)?),
        };
        self.look_up(Position::Earliest, OffsetQuery::Earliest).await?;
        self.look_up(Position::Latest, OffsetQuery::Latest).await?;

        match self.problem().cloned() {
            Some(it) => self.trouble.get_or_insert_with(Trouble::begin).goes_on(&it, self.warn),
            None => self.trouble = None,
        }
        Ok(())
    }

    /// Brings the cursors into line with the cluster's topics.
    async fn find_partitions(&mut self) -> Result<()> {
        // A topic that is deleted while it is read stays deleted.
        let create = self.options.create_topic && self.cursors.is_empty();
        let metadata = self.subscription.metadata(&self.cluster, create).await?;
        // All that a later partition holds has been written since the start.
        let position = match self.options.start {
            Position::Latest if self.metadata.is_some() => Position::Earliest,
            start => start,
        };
        for topic in &metadata.topics {
            for partition in topic.keys().filter(|it| self.subscription.includes(it)) {
                let leader_epoch =
                    topic.partition(partition.1).map_or(LeaderEpoch(-1), |it| it.leader_epoch);
                let cursor = self.cursors.entry(partition).or_insert(Cursor::new(position));
                if cursor.topic_id.zip(topic.id).is_some_and(|(old, new)| old != new) {
                    cursor.position = Position::Earliest;
                }
                // Without ids, a lower epoch may be that of a topic which was created anew.
                let is_same_topic = topic.id.is_some() && cursor.topic_id == topic.id;
                if !is_same_topic || leader_epoch > cursor.leader_epoch {
                    cursor.leader_epoch = leader_epoch;
                }
                cursor.topic_id = topic.id;
            }
        }
        self.subscription.check(self.metadata.insert(metadata))
    }

    async fn look_up(&mut self, wanted: Position, query: OffsetQuery) -> Result<()> {
        let Some(metadata) = &self.metadata else { return Ok(()) };
        let waiting = self.cursors.iter().filter(|(_, cursor)| cursor.position == wanted);
        let waiting = waiting.map(|(partition, _)| partition.clone());
        let found =
            self.cluster.list_offsets(metadata, waiting, query, self.options.fetch.isolation);
        for (partition, offset) in found.await {
            match offset.and_then(|offset| Ok(offset.ok_or(ResponseError::OffsetNotAvailable)?)) {
                Ok(offset) => {
                    self.advance(&partition, Position::At(offset));
                    // The next owner must begin here too, even if no record comes before then.
                    if let Subscription::Assigned(tenure) = &self.subscription {
                        tenure.advance(partition, offset);
                    }
                }
                Err(error) => self.rest(partition, error)?,
            }
        }
        Ok(())
    }

    /// Gives a fetch to each leader that has none.
    fn start_fetches(&mut self) -> Result<()> {
        let Some(metadata) = &self.metadata else { return Ok(()) };
        let mut by_leader = BTreeMap::<BrokerId, Vec<Wanted>>::new();
        let mut leaderless = Vec::new();
        for (partition @ (name, index), cursor) in &self.cursors {
            // A topic that has gone keeps its cursors, in case one broker was wrong about that.
            let (Position::At(from), Ok(topic)) = (cursor.position, metadata.topic(name)) else {
                continue;
            };
            match cursor.leader(topic, *index) {
                _ if self.resting.contains(partition) => {}
                Ok(leader) if self.busy.contains(&leader) => {}
                Ok(leader) => by_leader.entry(leader).or_default().push(Wanted {
                    partition: partition.clone(),
                    topic_id: topic.id,
                    from,
                    leader_epoch: cursor.leader_epoch,
                }),
                Err(error) => leaderless.push((partition.clone(), error)),
            }
        }
        for (leader, wanted) in by_leader {
            let (cluster, options) = (self.cluster.clone(), self.options.fetch);
            self.busy.insert(leader);
            self.fetches
                .spawn(async move { (leader, fetch(&cluster, leader, wanted, options).await) });
        }
        leaderless.into_iter().try_for_each(|(partition, error)| self.rest(partition, error))
    }

    /// Returns the answer's batches, if it has any and is still wanted.
    fn absorb(&mut self, answer: Answer) -> Result<Option<Fetched>> {
        let (Wanted { partition, topic_id, from, .. }, data) = answer;
        // After a change of leader, two fetches may have asked for the same offset.
        let cursor = &self.cursors[&partition];
        if (cursor.topic_id, cursor.position) != (topic_id, Position::At(from)) {
            return Ok(None);
        }
        match data {
            Ok(data) => {
                let fetched = Fetched::new(partition, from, data);
                self.advance(&fetched.partition, Position::At(fetched.next_offset()));
                return Ok(Some(fetched).filter(|fetched| !fetched.is_empty()));
            }
            Err(Error::Refused { code: code @ ResponseError::OffsetOutOfRange, .. }) => {
                let problem = format!("{}-{} has no offset {from}", *partition.0, partition.1);
                let reset = self.options.reset.ok_or(Error::refused(code, problem.clone()))?;
                let place = if reset == Position::Latest { "end" } else { "beginning" };
                (self.warn)(&format!("{problem}; going on from its {place}"));
                self.advance(&partition, reset);
                self.refresh_at = Instant::now();
            }
            Err(error) => self.rest(partition, error)?,
        }
        Ok(None)
    }

    fn advance(&mut self, partition: &TopicPartition, position: Position) {
        if let Some(cursor) = self.cursors.get_mut(partition) {
            (cursor.position, cursor.error) = (position, None);
        }
    }

    fn rest(&mut self, partition: TopicPartition, error: Error) -> Result<()> {
        let error = self.retry_soon(error)?;
        if let Some(cursor) = self.cursors.get_mut(&partition) {
            cursor.error = Some(error);
        }
        self.resting.insert(partition);
        Ok(())
    }

    /// Brings the next refresh forward, or fails with `error` if no retry can help.
    fn retry_soon(&mut self, error: Error) -> Result<Error> {
        let soon = Instant::now() + self.cluster.options().retry_backoff;
        self.refresh_at = self.refresh_at.min(soon);
        if error.is_retriable() { Ok(error) } else { Err(error) }
    }
}
