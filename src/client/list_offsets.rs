//! Asks partitions' leaders for offsets by time or position.

use kafka_protocol::messages::ListOffsetsRequest;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};

use super::{Answers, Cluster, Connection, Metadata, Result, TopicPartition, by_topic, check};
use crate::ids::Offset;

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
pub type FoundOffsets = Answers<Option<Offset>>;

impl Cluster {
    /// Looks offsets up, with retries. Open transactions count as written.
    pub async fn offsets(
        &self,
        partitions: impl IntoIterator<Item = TopicPartition>,
        query: OffsetQuery,
    ) -> Result<FoundOffsets> {
        self.retry_each(partitions.into_iter().collect(), async |metadata, partitions| {
            self.list_offsets(metadata, partitions, query, Isolation::ReadUncommitted).await
        })
        .await
    }

    /// Asks the leaders that `metadata` names, once. The answer has every partition asked for.
    pub async fn list_offsets(
        &self,
        metadata: &Metadata,
        partitions: impl IntoIterator<Item = TopicPartition>,
        query: OffsetQuery,
        isolation: Isolation,
    ) -> FoundOffsets {
        self.ask_leaders(metadata, partitions, async |leader, partitions| {
            self.ask_leader(leader, partitions, query, isolation).await
        })
        .await
    }

    async fn ask_leader(
        &self,
        connection: Connection,
        partitions: &[TopicPartition],
        query: OffsetQuery,
        isolation: Isolation,
    ) -> Result<FoundOffsets> {
        let (timestamp, first_version) = query.on_the_wire();
        if connection.dialect().version::<ListOffsetsRequest>()? < first_version {
            let reason = format!("the broker is too old to look up {query:?}");
            return Err(connection.dialect().unsupported::<ListOffsetsRequest>(reason));
        }
        let partitions = partitions.iter().map(|(topic, index)| {
            let partition = ListOffsetsPartition::default().with_partition_index(*index);
            (topic.clone(), partition.with_timestamp(timestamp))
        });
        let topics = by_topic(partitions).map(|(name, partitions)| {
            ListOffsetsTopic::default().with_name(name).with_partitions(partitions)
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
