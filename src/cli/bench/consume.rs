//! One fetching connection. It counts records by their batches' headers, and decompresses nothing.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::{FetchRequest, FetchResponse};
use rustc_hash::FxHashMap;

use super::plan::{Mode, Plan};
use super::tally::{Tally, Totals};
use super::topic::Layout;
use crate::client::group::Tenure;
use crate::client::{Address, Link, Options, check};
use crate::ids::Offset;
use crate::record::batches;

// As the Java consumer has them.
const MAX_WAIT_MS: i32 = 500;
const MAX_REPLY_BYTES: i32 = 50 << 20;

pub struct Consumer {
    link: Link,
    version: i16,
    /// The next request. It keeps the fetch session's id and epoch.
    request: FetchRequest,
    fetch_size: i32,
    backoff: Duration,
    /// The next offset to read, by partition.
    positions: FxHashMap<i32, Offset>,
    /// The partitions in the order in which to list them when there is no session.
    partitions: Vec<i32>,
    /// Those whose position the broker's session does not know yet.
    moved: Vec<i32>,
    /// The end of each partition that has not been read to it. `None` follows the producers.
    unread: Option<FxHashMap<i32, Offset>>,
    /// In a group, whom to tell what has been read.
    tenure: Option<Arc<Tenure>>,
}

impl Consumer {
    pub async fn connect(
        (address, partitions): (&Address, Vec<i32>),
        tenure: Option<Arc<Tenure>>,
        layout: &Layout,
        from: &FxHashMap<i32, Offset>,
        plan: &Plan,
        options: &Options,
    ) -> anyhow::Result<Self> {
        let link = Link::open(address, options).await?;
        let topic = FetchTopic::default()
            .with_topic(layout.topic.name.clone())
            .with_topic_id(layout.topic.wire_id());
        let request = FetchRequest::default()
            .with_max_wait_ms(MAX_WAIT_MS)
            .with_min_bytes(1)
            .with_max_bytes(MAX_REPLY_BYTES)
            .with_session_epoch(0)
            .with_topics(vec![topic]);
        let reads_backlog = plan.mode == Mode::Consume;
        let ends = partitions.iter().map(|partition| (*partition, layout.ends[partition]));
        let unread = ends.filter(|(partition, end)| from[partition] < *end).collect();
        Ok(Self {
            version: layout.topic.limit_version(link.dialect.version::<FetchRequest>()?),
            link,
            request,
            fetch_size: plan.fetch_size,
            backoff: options.retry_backoff,
            positions: partitions.iter().map(|partition| (*partition, from[partition])).collect(),
            partitions,
            moved: Vec::new(),
            unread: reads_backlog.then_some(unread),
            tenure,
        })
    }

    /// Reads the backlog and returns, or else follows the producers until it fails.
    pub async fn run(mut self, tally: &RefCell<Tally>) -> anyhow::Result<()> {
        while !self.is_done(&tally.borrow()) {
            let sent = Instant::now();
            let reply = self.fetch().await?;
            let all_read = self.read(&reply, sent, &mut tally.borrow_mut());
            if !all_read.context("a fetch was refused")? {
                tokio::time::sleep(self.backoff).await;
            }
        }
        Ok(())
    }

    fn is_done(&self, tally: &Tally) -> bool {
        self.unread.as_ref().is_some_and(|unread| unread.is_empty() || tally.allowance == 0)
    }

    async fn fetch(&mut self) -> anyhow::Result<FetchResponse> {
        if self.request.session_id == 0 {
            // A full reply leaves out the last partitions, so each has its turn at the front.
            self.partitions.rotate_left(1);
            self.moved.clone_from(&self.partitions);
        }
        let listed = self.moved.drain(..).map(|partition| {
            FetchPartition::default()
                .with_partition(partition)
                .with_fetch_offset(self.positions[&partition].0)
                .with_partition_max_bytes(self.fetch_size)
        });
        self.request.topics[0].partitions = listed.collect();
        Ok(self.link.exchange(&self.request, self.version).await?)
    }

    /// Takes in a reply, and returns whether it was free of errors.
    fn read(
        &mut self,
        reply: &FetchResponse,
        sent: Instant,
        tally: &mut Tally,
    ) -> anyhow::Result<bool> {
        let now = Instant::now();
        let mut sound = tally.errors.note(check(reply.error_code, None))?;
        let request = &mut self.request;
        (request.session_id, request.session_epoch) = match reply.session_id {
            id if sound && id != 0 => (id, request.session_epoch.checked_add(1).unwrap_or(1)),
            _ => (0, 0),
        };
        for answer in reply.responses.iter().flat_map(|topic| &topic.partitions) {
            sound &= tally.errors.note(check(answer.error_code, None))?;
            self.count(answer, now, tally)?;
        }
        // A fetch that follows the producers mostly waits for them, so its time says nothing.
        if self.unread.is_some() && !self.moved.is_empty() {
            tally.consumed.time(sent, now);
        }
        Ok(sound)
    }

    fn count(
        &mut self,
        answer: &PartitionData,
        now: Instant,
        tally: &mut Tally,
    ) -> anyhow::Result<()> {
        let partition = answer.partition_index;
        let position = self.positions.get_mut(&partition);
        let position = position.context("the broker sent a partition that was not asked for")?;
        let before = *position;
        for batch in batches(answer.records.as_deref().unwrap_or_default()) {
            let header = batch.header();
            if header.next_offset() > *position && !header.is_control() {
                let records = header.record_count().max(0) as u64;
                let amount = Totals { records, bytes: header.size() as u64 };
                tally.on_fetched(partition, header.base_offset(), amount, now);
            }
            *position = header.next_offset().max(*position);
        }
        if *position != before {
            self.moved.push(partition);
            tally.positions.insert(partition, *position);
            if let Some(tenure) = &self.tenure {
                tenure.advance((self.request.topics[0].topic.clone(), partition), *position);
            }
        }
        if let Some(unread) = &mut self.unread
            && unread.get(&partition).is_some_and(|end| *position >= *end)
        {
            unread.remove(&partition);
        }
        Ok(())
    }
}
