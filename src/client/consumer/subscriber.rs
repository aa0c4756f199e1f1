//! Reads a subscription as one member of a group, with a new [`Consumer`] for each generation.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::TopicName;
use tokio::time::sleep;

use super::trouble::Trouble;
use super::{Consumer, ConsumerOptions, Cursor, Position, Subscription};
use crate::client::group::{Member, MemberOptions, Tenure};
use crate::client::{Cluster, Error, Metadata, Result, Topic, TopicPartition};

pub struct Subscriber {
    cluster: Arc<Cluster>,
    member: Member,
    subscription: Subscription,
    options: ConsumerOptions,
    warn: fn(&str),
    /// The topics that the group knows this member to want.
    topics: Vec<TopicName>,
    /// The partitions that were there at the first join.
    original: Option<BTreeSet<TopicPartition>>,
    problem: Option<Error>,
}

impl Subscriber {
    pub fn new(
        cluster: Arc<Cluster>,
        subscription: Subscription,
        options: ConsumerOptions,
        membership: MemberOptions,
        warn: fn(&str),
    ) -> Subscriber {
        let member = Member::new(cluster.clone(), membership);
        let (topics, original, problem) = (Vec::new(), None, None);
        Subscriber { cluster, member, subscription, options, warn, topics, original, problem }
    }

    /// Commits the last tenure and waits for the next, through any outage. The consumer begins at
    /// the group's commits.
    pub async fn join(&mut self) -> Result<(Arc<Tenure>, Consumer)> {
        if let Err(error) = self.member.commit(&self.cluster.retries()).await {
            (self.warn)(&format!("some records will be read again: cannot commit: {error}"));
        }
        let mut trouble = Trouble::begin();
        loop {
            self.problem = match self.try_join().await {
                Err(error) if error.is_retriable() => Some(error),
                outcome => {
                    self.problem = None;
                    return outcome;
                }
            };
            self.problem.iter().for_each(|problem| trouble.goes_on(problem, self.warn));
            sleep(self.cluster.options().retry_backoff).await;
        }
    }

    /// Why the join under way has not succeeded yet.
    pub fn problem(&self) -> Option<&Error> {
        self.problem.as_ref()
    }

    async fn try_join(&mut self) -> Result<(Arc<Tenure>, Consumer)> {
        let create = self.options.create_topic && self.original.is_none();
        let metadata = self.subscription.metadata(&self.cluster, create).await?;
        if self.original.is_none() {
            self.subscription.check(&metadata)?;
        }
        let original = self
            .original
            .get_or_insert_with(|| metadata.topics.iter().flat_map(Topic::keys).collect());
        self.topics = names(metadata);
        self.member.connect().await?;
        // Waiting for the other members is no problem.
        self.problem = None;
        let tenure = self.member.join(&self.topics).await?;
        let committed = self.member.connect().await?.committed().await?;

        let mut cursors = BTreeMap::new();
        for partition in &tenure.partitions {
            let position = match (committed.get(partition), self.options.reset) {
                (Some(&offset), _) => Position::At(offset),
                (None, None) => return Err(no_commit(partition)),
                // All that a later partition holds has been written since the start.
                _ if !original.contains(partition) => Position::Earliest,
                _ => self.options.start,
            };
            cursors.insert(partition.clone(), Cursor::new(position));
        }
        let assigned = Subscription::Assigned(tenure.clone());
        let consumer = Consumer::new(self.cluster.clone(), assigned, self.options, self.warn);
        Ok((tenure, Consumer { cursors, ..consumer }))
    }

    /// Does [`Member::keep`], and also ends the tenure when topics or partitions come or go.
    pub async fn keep(&mut self, tenure: &Tenure) -> Result<Infallible> {
        let is_outdated = self.member.outdated_assignment();
        let watch = async {
            loop {
                sleep(self.options.metadata_max_age).await;
                // A failure here is met, and reported, by the consumer too.
                let metadata = self.subscription.metadata(&self.cluster, false).await;
                if metadata.is_ok_and(|metadata| names(metadata) != self.topics)
                    || is_outdated().await.unwrap_or(false)
                {
                    tenure.end();
                }
            }
        };
        futures_lite::future::or(self.member.keep(tenure), watch).await
    }

    pub async fn leave(self) -> Result<()> {
        self.member.leave().await
    }
}

fn names(metadata: Metadata) -> Vec<TopicName> {
    metadata.topics.into_iter().map(|topic| topic.name).collect()
}

fn no_commit((topic, index): &TopicPartition) -> Error {
    let topic = topic.as_str();
    let message =
        format!("the group has no commit for {topic}-{index}, and auto.offset.reset is none");
    Error::refused(ResponseError::OffsetOutOfRange, message)
}
