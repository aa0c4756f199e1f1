//! Asks partitions' leaders for offsets by time or position.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{ListOffsetsRequest, TopicName};

use super::{Cluster, Error, Metadata, Result, check};
use crate::ids::{BrokerId, Offset};

/// A partition by its topic's name and its index.
pub type TopicPartition = (TopicName, i32);

/// Which offset to look up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OffsetQuery {
    Latest,
    Earliest,
    MaxTimestamp,
    EarliestLocal,
    LatestTiered,
    /// The first record at or after this many milliseconds since the epoch.
    Time(i64),
}

impl OffsetQuery {
    /// The value of the request's `timestamp`, and the first version that gives it this meaning.
    fn on_the_wire(self) -> (i64, i16) {
        match self {
            OffsetQuery::Latest => (-1, 1),
            OffsetQuery::Earliest => (-2, 1),
            OffsetQuery::MaxTimestamp => (-3, 7),
            OffsetQuery::EarliestLocal => (-4, 8),
            OffsetQuery::LatestTiered => (-5, 9),
            OffsetQuery::Time(timestamp_ms) => (timestamp_ms, 1),
        }
    }
}

/// Whether to see the records of open and aborted transactions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    ReadUncommitted = 0,
    ReadCommitted = 1,
}

/// Each partition's offset, `None` where no record fits the query, or its own failure.
pub type FoundOffsets = BTreeMap<TopicPartition, Result<Option<Offset>>>;

impl Cluster {
    /// Asks the leaders that `metadata` names, once. The answer has every partition asked for.
    pub async fn list_offsets(
        &self,
        metadata: &Metadata,
        partitions: impl IntoIterator<Item = TopicPartition>,
        query: OffsetQuery,
        isolation: Isolation,
    ) -> FoundOffsets {
        let mut found = FoundOffsets::new();
        let mut by_leader = BTreeMap::<BrokerId, Vec<TopicPartition>>::new();
        for partition in partitions {
            match metadata.topic(&partition.0).and_then(|topic| topic.leader(partition.1)) {
                Ok(leader) => by_leader.entry(leader).or_default().push(partition),
                Err(error) => drop(found.insert(partition, Err(error))),
            }
        }
        let asked = by_leader.into_iter().map(|(leader, mut partitions)| async move {
            partitions.sort();
            let mut answers = self.ask_leader(leader, &partitions, query, isolation).await;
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

    async fn ask_leader(
        &self,
        leader: BrokerId,
        partitions: &[TopicPartition],
        query: OffsetQuery,
        isolation: Isolation,
    ) -> Result<FoundOffsets> {
        let connection = self.broker(leader).await?;
        let (timestamp, first_version) = query.on_the_wire();
        if connection.dialect().version::<ListOffsetsRequest>()? < first_version {
            let reason = format!("the broker is too old to look up {query:?}");
            return Err(connection.dialect().unsupported::<ListOffsetsRequest>(reason));
        }
        let partition = |(_, index): &TopicPartition| {
            ListOffsetsPartition::default().with_partition_index(*index).with_timestamp(timestamp)
        };
        let topics = partitions.chunk_by(|a, b| a.0 == b.0).map(|of_topic| {
            ListOffsetsTopic::default()
                .with_name(of_topic[0].0.clone())
                .with_partitions(of_topic.iter().map(partition).collect())
        });
        let request = ListOffsetsRequest::default()
            .with_replica_id((-1).into())
            .with_isolation_level(isolation as i8)
            .with_timeout_ms(self.options().request_timeout_ms())
            .with_topics(topics.collect());

        let mut found = FoundOffsets::new();
        for topic in connection.send(&request).await?.topics {
            for answer in topic.partitions {
                let offset = (answer.offset >= 0).then_some(Offset(answer.offset));
                let offset = check(answer.error_code, None).map(|()| offset);
                found.insert((topic.name.clone(), answer.partition_index), offset);
            }
        }
        Ok(found)
    }
}
