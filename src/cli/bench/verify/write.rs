//! Writes numbered records at a steady rate, idempotently and with `acks=all`.

use std::cell::RefCell;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, bail};
use tokio::sync::SetOnce;
use tokio::time::sleep;

use super::ledger::{Ledger, Stamp};
use super::{Args, millis};
use crate::cli::warn;
use crate::client::producer::{
    Loss, MAX_IDEMPOTENT_IN_FLIGHT, NewRecord, Producer, ProducerOptions,
};
use crate::client::{Cluster, Topic};
use crate::record::Codec;

const TICK: Duration = Duration::from_millis(5);
/// A writer that has been held up does not make up for more than this.
const MAX_ARREARS: Duration = Duration::from_millis(100);
const BUFFER_BYTES: usize = 32 << 20;

/// Writes until `ending` is set and every record is acknowledged or given up. A producer that
/// fails for good is replaced, as an application would have to.
pub async fn until(
    ending: &SetOnce<()>,
    cluster: &Cluster,
    topic: &Topic,
    args: &Args,
    stamp: &Stamp,
    ledger: &RefCell<Ledger>,
) -> Result<()> {
    let loss = RefCell::new(None::<Loss>);
    let on_loss = |it| drop(loss.replace(Some(it)));
    let on_receipt = |receipt| ledger.borrow_mut().acknowledge(receipt, Instant::now());
    let mut places = (0..topic.partitions.len()).cycle();
    while !ending.initialized() {
        let producer = tokio::select! {
            producer = Producer::new(cluster, &topic.name, options(args), &on_loss) => producer,
            _ = ending.wait() => break,
        };
        let mut producer = match producer {
            Err(error) if error.is_retriable() => continue,
            producer => producer?,
        };
        producer.on_receipt = &on_receipt;
        let (mut paced_at, mut owed) = (Instant::now(), 0.0);
        let outcome = loop {
            if let Err(error) = producer.send_until(sleep(TICK)).await {
                break Err(error);
            }
            if ending.initialized() || loss.borrow().is_some() {
                break producer.flush().await;
            }
            let now = Instant::now();
            owed += MAX_ARREARS.min(now - paced_at).as_secs_f64() * f64::from(args.rate);
            let count = (owed as usize).min(BUFFER_BYTES / args.record_size as usize);
            (paced_at, owed) = (now, owed.fract());
            let timestamp_ms =
                SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64;
            for place in places.by_ref().take(count) {
                let value = stamp.value(place, ledger.borrow_mut().send(place, now));
                producer.push_to(
                    place,
                    NewRecord { timestamp_ms, key: None, value: Some(&value), headers: &[] },
                );
            }
        };
        // Receipts are matched to numbers by their order, which a dropped record upsets.
        if let Some(loss) = loss.take() {
            bail!(loss);
        }
        if let Err(error) = outcome {
            let count = ledger.borrow_mut().give_up();
            warn(&format!("{count} records have failed: {error}"));
            sleep(cluster.options().retry_backoff).await;
        }
    }
    Ok(())
}

fn options(args: &Args) -> ProducerOptions {
    ProducerOptions {
        acks: -1,
        is_idempotent: true,
        codec: Codec::None,
        batch_bytes: 256 << 10,
        request_bytes: 1 << 20,
        buffer_bytes: BUFFER_BYTES,
        in_flight: MAX_IDEMPOTENT_IN_FLIGHT,
        retries: u32::MAX,
        delivery_timeout: millis(args.delivery_timeout_ms),
        metadata_max_age: Duration::from_secs(300),
    }
}
