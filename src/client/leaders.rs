//! Requests about many partitions, each of which only its leader can answer.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::TopicName;

use super::{Cluster, Connection, Error, Metadata, Result};
use crate::ids::BrokerId;

/// A partition by its topic's name and its index.
pub type TopicPartition = (TopicName, i32);

/// Each partition's answer, or its own failure.
pub type Answers<T> = BTreeMap<TopicPartition, Result<T>>;

/// Gathers `items` under their topics, as requests list them.
pub fn by_topic<T>(
    items: impl IntoIterator<Item = (TopicName, T)>,
) -> impl Iterator<Item = (TopicName, Vec<T>)> {
    let mut topics = BTreeMap::<_, Vec<T>>::new();
    for (topic, item) in items {
        topics.entry(topic).or_default().push(item);
    }
    topics.into_iter()
}

impl Cluster {
    /// Has `ask` put one request to each leader that `metadata` names. The answer has every
    /// partition asked for.
    pub(super) async fn ask_leaders<T>(
        &self,
        metadata: &Metadata,
        partitions: impl IntoIterator<Item = TopicPartition>,
        ask: impl AsyncFn(Connection, &[TopicPartition]) -> Result<Answers<T>>,
    ) -> Answers<T> {
        let mut found = Answers::new();
        let mut by_leader = BTreeMap::<BrokerId, Vec<TopicPartition>>::new();
        for partition in partitions {
            match metadata.leader(&partition) {
                Ok(leader) => by_leader.entry(leader).or_default().push(partition),
                Err(error) => drop(found.insert(partition, Err(error))),
            }
        }
        let ask = &ask;
        let asked = by_leader.into_iter().map(|(leader, partitions)| async move {
            let mut answers = async { ask(self.broker(leader).await?, &partitions).await }.await;
            partitions.into_iter().map(move |partition| {
                let unanswered = Err(ResponseError::UnknownTopicOrPartition.into());
                let answer = match &mut answers {
                    Ok(answers) => answers.remove(&partition).unwrap_or(unanswered),
                    Err(error) => Err(Error::clone(error)),
                };
                (partition, answer)
            })
        });
        found.extend(join_all(asked).await.into_iter().flatten());
        found
    }

    /// Repeats `attempt` for the partitions that exist and fail with a retriable error. At the
    /// deadline it returns what it has.
    pub(super) async fn retry_each<T>(
        &self,
        mut pending: Vec<TopicPartition>,
        attempt: impl AsyncFn(&Metadata, Vec<TopicPartition>) -> Answers<T>,
    ) -> Result<Answers<T>> {
        pending.sort();
        pending.dedup();
        let names: Vec<_> = by_topic(pending.iter().cloned()).map(|(name, _)| name).collect();
        let retries = self.retries();
        let mut found = Answers::new();
        loop {
            let metadata = self.retry(|| self.metadata(Some(&names), false)).await?;
            found.extend(attempt(&metadata, pending).await);
            let is_missing = |partition| {
                let code = metadata.leader(partition).err().and_then(|error| error.code());
                code == Some(ResponseError::UnknownTopicOrPartition)
            };
            let failures = found.iter().filter_map(|(it, found)| Some((it, found.as_ref().err()?)));
            let failures: Vec<_> =
                failures.filter(|(it, error)| error.is_retriable() && !is_missing(it)).collect();
            match failures.first() {
                Some(&(_, error)) if retries.pause(error.clone()).await.is_ok() => {}
                _ => return Ok(found),
            }
            self.doubt_metadata();
            pending = failures.into_iter().map(|(partition, _)| partition.clone()).collect();
        }
    }
}
