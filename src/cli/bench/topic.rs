//! The topic under test: creating and deleting it, and sharing its partitions among connections.

use std::collections::BTreeMap;
use std::slice;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use clap::value_parser;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::{CreateTopicsRequest, TopicName};

use super::plan::Mode;
use crate::cli::signals::Signals;
use crate::client::{self, Address, Cluster, Isolation, Metadata, OffsetQuery, Topic};
use crate::ids::Offset;

#[derive(clap::Args)]
#[group(id = "target")]
pub struct Flags {
    /// The topic to use [default: a new one, named corelog-bench-...]
    #[arg(long, value_name = "NAME")]
    topic: Option<String>,
    /// Allow writing into a topic that already exists. Such a topic is never deleted
    #[arg(long, requires = "topic")]
    write_existing: bool,
    /// Do not delete the topic that was created
    #[arg(long)]
    keep_topic: bool,
    /// Replicas of the topic, if it is created [default: the broker's]
    #[arg(long, value_name = "N", value_parser = value_parser!(i16).range(1..))]
    replication_factor: Option<i16>,
    /// A setting of the topic, if it is created; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = setting)]
    config: Vec<CreatableTopicConfig>,
}

fn setting(text: &str) -> Result<CreatableTopicConfig, &'static str> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    let setting = CreatableTopicConfig::default().with_name(key.to_owned().into());
    Ok(setting.with_value(Some(value.to_owned().into())))
}

/// A topic that may be used in a run of some mode.
pub struct Target {
    pub name: TopicName,
    /// Whether this run created it.
    pub is_new: bool,
    keep: bool,
}

impl Target {
    pub async fn acquire(
        cluster: &Cluster,
        flags: &Flags,
        mode: Mode,
        partitions: u32,
    ) -> anyhow::Result<Self> {
        let text = flags.topic.clone();
        let text = text.unwrap_or_else(|| format!("corelog-bench-{:016x}", fastrand::u64(..)));
        let name = TopicName(text.clone().into());
        if flags.topic.is_some() {
            let names = [name.clone()];
            let metadata = cluster.retry(|| cluster.metadata(Some(&names), false)).await?;
            let error = metadata.topic(&name)?.error;
            if error != Some(ResponseError::UnknownTopicOrPartition) {
                if error.is_some_and(|error| !error.is_retriable()) {
                    metadata.topic(&name)?.check()?;
                }
                ensure!(
                    !mode.produces() || flags.write_existing,
                    "topic {text:?} exists; name another, or pass --write-existing to add test \
                     records to it"
                );
                return Ok(Self { name, is_new: false, keep: true });
            }
            if mode == Mode::Consume {
                bail!("topic {text:?} does not exist; without --topic, one is filled for reading");
            }
        }
        let created = create(cluster, &name, flags, partitions).await;
        created.with_context(|| format!("cannot create topic {text:?}"))?;
        Ok(Self { name, is_new: true, keep: flags.keep_topic })
    }

    /// Deletes the topic, unless it is to be kept.
    pub async fn release(&self, cluster: &Cluster, signals: &mut Signals) -> anyhow::Result<()> {
        if self.keep {
            return Ok(());
        }
        let deleted = cluster.delete_topics(slice::from_ref(&self.name));
        let deleted = signals.guard(async { Ok(deleted.await?) }).await;
        deleted.with_context(|| format!("topic {:?} is left behind", self.name.as_str()))
    }
}

async fn create(
    cluster: &Cluster,
    name: &TopicName,
    flags: &Flags,
    partitions: u32,
) -> client::Result<()> {
    let has_defaults = cluster.any_broker().await?.dialect().version::<CreateTopicsRequest>()? >= 4;
    let replicas = flags.replication_factor.unwrap_or(if has_defaults { -1 } else { 1 });
    let topic = CreatableTopic::default()
        .with_name(name.clone())
        .with_num_partitions(partitions as i32)
        .with_replication_factor(replicas)
        .with_configs(flags.config.clone());
    cluster.create_topic(topic).await
}

/// Where a topic's partitions are, and which offsets they held before the run.
pub struct Layout {
    pub topic: Topic,
    pub starts: BTreeMap<i32, Offset>,
    pub ends: BTreeMap<i32, Offset>,
    leaders: Vec<(Address, Vec<i32>)>,
    metadata: Metadata,
}

/// One connection's part of the load.
pub struct Share<'a> {
    pub address: &'a Address,
    /// All the partitions that its broker leads.
    led: &'a [i32],
    /// Its place among the connections to that broker, and their number.
    place: usize,
    peers: usize,
}

impl Layout {
    /// Waits until every partition has a leader that answers for it.
    pub async fn await_leaders(cluster: &Cluster, name: &TopicName) -> anyhow::Result<Self> {
        let attempt = || async {
            let metadata = cluster.metadata(Some(slice::from_ref(name)), false).await?;
            let topic = metadata.topic(name)?.clone();
            topic.check()?;
            let mut led = BTreeMap::<_, Vec<i32>>::new();
            for partition in &topic.partitions {
                led.entry(topic.leader(partition.index)?).or_default().push(partition.index);
            }
            let leaders = led.into_iter().map(|(leader, led)| Ok((cluster.address(leader)?, led)));
            Ok(Self {
                leaders: leaders.collect::<client::Result<_>>()?,
                starts: offsets(cluster, &metadata, &topic, OffsetQuery::Earliest).await?,
                ends: offsets(cluster, &metadata, &topic, OffsetQuery::Latest).await?,
                topic,
                metadata,
            })
        };
        Ok(cluster.retry(attempt).await?)
    }

    /// The same offsets, with the leaders that there are now.
    pub async fn relocated(&self, cluster: &Cluster) -> anyhow::Result<Self> {
        let now = Self::await_leaders(cluster, &self.topic.name).await?;
        ensure!(now.ends.len() == self.ends.len(), "the number of partitions has changed");
        Ok(Self { starts: self.starts.clone(), ends: self.ends.clone(), ..now })
    }

    /// Fails once a partition has another leader, of which a frozen broker would never tell.
    pub async fn watch(&self, cluster: &Cluster) -> anyhow::Result<()> {
        if self.metadata.brokers.len() == 1 {
            return std::future::pending().await;
        }
        let leaders =
            |topic: &Topic| topic.partitions.iter().map(|it| it.leader).collect::<Vec<_>>();
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let metadata = cluster.metadata(Some(slice::from_ref(&self.topic.name)), false).await;
            if metadata.is_ok_and(|it| it.topics.first().map(leaders) != Some(leaders(&self.topic)))
            {
                bail!(client::Error::from(ResponseError::NotLeaderOrFollower));
            }
        }
    }

    /// How many records have been appended since.
    pub async fn growth(&self, cluster: &Cluster) -> client::Result<u64> {
        let ends = offsets(cluster, &self.metadata, &self.topic, OffsetQuery::Latest).await?;
        let grown = std::iter::zip(ends.values(), self.ends.values());
        Ok(grown.map(|(&now, &before)| (now - before).max(0) as u64).sum())
    }

    /// Each leader's address, with those of its partitions that are `wanted`.
    pub fn by_leader(&self, wanted: impl Fn(i32) -> bool) -> Vec<(&Address, Vec<i32>)> {
        let among = |led: &[i32]| led.iter().copied().filter(|&index| wanted(index)).collect();
        self.leaders.iter().map(|(address, led)| (address, among(led))).collect()
    }

    /// Shares `connections` out over the leaders, of which each gets one at least.
    pub fn shares(&self, connections: u32) -> impl Iterator<Item = Share<'_>> {
        let leaders = self.leaders.len();
        let connections = leaders.max(connections as usize);
        self.leaders.iter().enumerate().flat_map(move |(leader, (address, led))| {
            let peers = (connections - leader).div_ceil(leaders);
            (0..peers).map(move |place| Share { address, led, place, peers })
        })
    }
}

impl Share<'_> {
    /// The partitions that no other connection has. With many connections there may be none.
    pub fn own_partitions(&self) -> Vec<i32> {
        self.led.iter().copied().skip(self.place).step_by(self.peers).collect()
    }

    /// The partitions to write to, in turn. With one in a request a connection keeps to its own,
    /// as an application with a producer for each would. With several it goes round them all, as a
    /// producer of keyed records does, each connection from another start.
    pub fn rotation(&self, partitions_per_request: u32) -> Vec<i32> {
        let mut partitions = self.led.to_vec();
        if partitions_per_request > 1 {
            partitions.rotate_left(self.place * self.led.len() / self.peers);
            partitions
        } else if self.peers > self.led.len() {
            vec![self.led[self.place % self.led.len()]]
        } else {
            self.own_partitions()
        }
    }
}

async fn offsets(
    cluster: &Cluster,
    metadata: &Metadata,
    topic: &Topic,
    query: OffsetQuery,
) -> client::Result<BTreeMap<i32, Offset>> {
    let found =
        cluster.list_offsets(metadata, topic.keys(), query, Isolation::ReadUncommitted).await;
    found.into_iter().map(|((_, index), offset)| Ok((index, offset?.unwrap_or_default()))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rotations(peers: usize, partitions_per_request: u32) -> Vec<Vec<i32>> {
        let address = &"localhost:9092".parse().unwrap();
        let share = |place| Share { address, led: &[0, 2, 4, 6], place, peers };
        (0..peers).map(|place| share(place).rotation(partitions_per_request)).collect()
    }

    #[test]
    fn with_one_partition_a_request_connections_divide_the_partitions() {
        assert_eq!(rotations(2, 1), [[0, 4], [2, 6]]);
        assert_eq!(rotations(6, 1), [[0], [2], [4], [6], [0], [2]]);
    }

    #[test]
    fn with_several_partitions_a_request_each_connection_goes_round_them_all() {
        assert_eq!(rotations(2, 3), [[0, 2, 4, 6], [4, 6, 0, 2]]);
    }
}
