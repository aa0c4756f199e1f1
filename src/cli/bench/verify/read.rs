//! Reads the records: as they are written, and all over again at the end.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use tokio::time::{Instant, sleep, timeout};

use super::ledger::{Ledger, Sighting, Stamp};
use crate::cli::bench::topic::Layout;
use crate::cli::warn;
use crate::client::consumer::{
    Consumer, ConsumerOptions, FetchOptions, Fetched, Position, Subscription,
};
use crate::client::{Cluster, Isolation, OffsetQuery};
use crate::ids::Offset;

/// Every fetch lists all of its leader's partitions. Without a pause for each, thousands of them
/// would keep the brokers and the writer busy, and lengthen the silences that are being timed.
const PAUSE_PER_PARTITION: Duration = Duration::from_micros(20);
/// A leader that has been replaced without knowing it tells an old end, and that is no loss.
const STALE_LEADER_PATIENCE: Duration = Duration::from_secs(5);

/// Notes each record soon after the cluster shows it.
pub async fn along(
    cluster: &Arc<Cluster>,
    layout: &Layout,
    stamp: &Stamp,
    ledger: &RefCell<Ledger>,
) -> Result<Infallible> {
    let mut consumer = consumer(cluster, layout, &layout.ends);
    loop {
        for fetched in consumer.poll().await? {
            let mut ledger = ledger.borrow_mut();
            if let Some(account) = ledger.accounts.get_mut(fetched.partition.1 as usize) {
                note(&fetched, stamp, &mut account.seen)?;
            }
        }
        sleep(PAUSE_PER_PARTITION * layout.ends.len() as u32).await;
    }
}

/// What each partition now holds beyond where it ended before the run.
pub async fn all(
    cluster: &Arc<Cluster>,
    layout: &Layout,
    stamp: &Stamp,
    ledger: &Ledger,
) -> Result<Vec<Vec<Sighting>>> {
    let look_up = async |query| -> Result<BTreeMap<i32, Offset>> {
        let found = cluster.offsets(layout.topic.keys(), query).await?.into_iter();
        found.map(|((_, index), offset)| Ok((index, offset?.unwrap_or_default()))).collect()
    };
    let mut starts = look_up(OffsetQuery::Earliest).await?;
    let began = Instant::now();
    let mut unread = loop {
        let ends = look_up(OffsetQuery::Latest).await?;
        let is_short =
            |(&index, &end): (&i32, &Offset)| end < ledger.accounts[index as usize].known_end();
        if !ends.iter().any(is_short) || began.elapsed() > STALE_LEADER_PATIENCE {
            break ends;
        }
        cluster.doubt_metadata();
        sleep(cluster.options().retry_backoff).await;
    };
    for (index, start) in &mut starts {
        *start = layout.ends[index].clamp(*start, unread[index].max(*start));
    }
    unread.retain(|index, end| starts[index] < *end);

    let mut logs = vec![Vec::new(); starts.len()];
    let mut consumer = consumer(cluster, layout, &starts);
    let patience = cluster.options().retry_timeout;
    while let Some(index) = unread.keys().next() {
        let Ok(polled) = timeout(patience, consumer.poll()).await else {
            let problem = consumer.problem().map_or(String::new(), |it| format!(": {it}"));
            bail!("partition {index} has given no record for {patience:?}{problem}");
        };
        for fetched in polled? {
            let index = fetched.partition.1;
            let Some(&end) = unread.get(&index) else { continue };
            note(&fetched, stamp, &mut logs[index as usize])?;
            if fetched.next_offset() >= end {
                unread.remove(&index);
            }
        }
    }
    // A consumer that finds its offset gone begins again, and sees some records twice.
    for log in &mut logs {
        log.sort_by_key(|sighting| sighting.offset);
        log.dedup_by_key(|sighting| sighting.offset);
    }
    Ok(logs)
}

fn consumer(cluster: &Arc<Cluster>, layout: &Layout, starts: &BTreeMap<i32, Offset>) -> Consumer {
    let options = ConsumerOptions {
        start: Position::Earliest,
        reset: Some(Position::Earliest),
        create_topic: false,
        fetch: FetchOptions {
            isolation: Isolation::ReadUncommitted,
            min_bytes: 1,
            max_bytes: 16 << 20,
            partition_bytes: 1 << 20,
            max_wait: Duration::from_millis(100),
        },
        metadata_max_age: Duration::from_secs(5),
    };
    let name = &layout.topic.name;
    let mut consumer =
        Consumer::new(cluster.clone(), Subscription::Topic(name.clone()), options, warn);
    starts.iter().for_each(|(&index, &offset)| consumer.start_at((name.clone(), index), offset));
    consumer
}

fn note(fetched: &Fetched, stamp: &Stamp, seen: &mut Vec<Sighting>) -> Result<()> {
    fetched.for_each_record(|_, record| {
        let number = stamp.number(fetched.partition.1 as usize, record.value.unwrap_or_default());
        seen.push(Sighting { offset: record.offset, number });
        ControlFlow::<()>::Continue(())
    })?;
    Ok(())
}
