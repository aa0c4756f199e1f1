//! Mends a shard's damaged logs with batches that it borrows from other replicas, and lends its own.
//!
//! Any replica can lend, whatever its role: logs that agree by their epochs hold the same records.
//! So mending needs no election, and a replica keeps its claim meanwhile.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_lite::FutureExt;

use crate::controller::Command;
use crate::ids::{Offset, PartitionId, ShardId};
use crate::metadata::{Broker, Standing};
use crate::peer::{Channel, Message, PeerError, Purpose};
use crate::replication::agreement;
use crate::runtime::Runtime;
use crate::shard::Shard;
use crate::shard::partition::Partition;
use crate::storage::Loan;

const LOAN_PATIENCE: Duration = Duration::from_secs(10);
/// The rest after a failed attempt doubles, within these bounds.
const REST: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(8));
/// After this many attempts in a row that a sound replica in sync was no help with, the log is given
/// up and refilled. The two have then been compacted too differently.
const MISMATCHES_TO_GIVE_UP: u32 = 7;

/// A damaged log's attempts so far.
struct Case {
    due: Instant,
    rest: Duration,
    mismatches: u32,
}

impl<R: Runtime> Shard<R> {
    pub(in crate::shard) async fn mend_forever(self: Rc<Self>) {
        let mut cases = BTreeMap::<PartitionId, Case>::new();
        while !self.stopping.get() {
            let soonest = cases.values().map(|case| case.due).min();
            let retry = async {
                let Some(due) = soonest else { return std::future::pending().await };
                self.runtime.sleep_until(due).await;
                Default::default()
            };
            let found = self.agenda.damaged.take().or(retry).await;
            let now = self.runtime.now();
            for id in found {
                cases.entry(id).or_insert(Case { due: now, rest: REST.0, mismatches: 0 });
            }
            let due: Vec<_> = cases.extract_if(.., |_, case| case.due <= now).collect();
            for (id, mut case) in due {
                let Ok(partition) = self.partition(id) else { continue };
                let is_mismatch = self.mend(&partition).await;
                if partition.log.damage().is_empty() || !partition.log.is_writable() {
                    continue;
                }
                case.mismatches = if is_mismatch { case.mismatches + 1 } else { 0 };
                if case.mismatches >= MISMATCHES_TO_GIVE_UP {
                    let _ = self.decide_one(Command::ReplicaDamaged(self.run(), id)).await;
                }
                case.due = self.runtime.now() + case.rest;
                case.rest = (2 * case.rest).min(REST.1);
                cases.insert(id, case);
            }
        }
    }

    /// Tries each damaged segment once. Returns whether a sound replica in sync was no help.
    async fn mend(&self, partition: &Partition<R>) -> bool {
        let (log, is_mismatch) = (&partition.log, Cell::new(false));
        let mut spots = log.damage();
        spots.sort_by_key(|spot| spot.start);
        spots.dedup_by_key(|spot| log.origin(spot.start).0.base);
        for spot in spots {
            if !log.damage().iter().any(|it| it.contains(&spot.start)) {
                continue;
            }
            let borrow = async |wanted| self.borrow(partition, wanted, &is_mismatch).await;
            if let Err(error) = partition.store.mend(log, spot.start, borrow).await
                && error.kind() != io::ErrorKind::Interrupted
            {
                tracing::warn!("cannot repair {}: {error}", self.partition_name(log.id()));
            }
        }
        is_mismatch.get()
    }

    async fn borrow(
        &self,
        partition: &Partition<R>,
        wanted: Range<Offset>,
        is_mismatch: &Cell<bool>,
    ) -> Option<Loan> {
        let (image, log) = (self.latest_image(), &partition.log);
        let state = image.partition(log.id())?;
        let others = state.replicas.iter().filter(|&&id| id != self.broker_id());
        let running = others.filter_map(|&id| image.broker(id));
        let mut lenders: Vec<_> = running.filter(|it| it.standing != Standing::Gone).collect();
        lenders.sort_by_key(|it| !state.in_sync.contains(&it.id));
        let mut has_met_mismatch = false;
        for lender in lenders {
            let ask = async |offsets| {
                let give_up = async {
                    self.runtime.sleep(LOAN_PATIENCE).await;
                    None
                };
                let loan =
                    self.ask_for_loan(lender, state.slot, log.id(), offsets).or(give_up).await?;
                Some((agreement(&log.outline(), &loan.lender), loan))
            };
            let answer = match ask(wanted.clone()).await {
                // The logs part within the range, and the batches here after that may be intact.
                Some((agreed, loan)) if wanted.start < agreed && agreed < loan.offsets.end => {
                    ask(wanted.start..agreed).await
                }
                answer => answer,
            };
            let Some((agreed, loan)) = answer else { continue };
            if log.can_use(&loan, &wanted, agreed) {
                return Some(loan);
            }
            has_met_mismatch |= loan.is_sound && state.in_sync.contains(&lender.id);
        }
        is_mismatch.update(|before| before || has_met_mismatch);
        None
    }

    async fn ask_for_loan(
        &self,
        lender: &Broker,
        slot: u32,
        partition: PartitionId,
        offsets: Range<Offset>,
    ) -> Option<Loan> {
        let purpose = Purpose::Lending(ShardId::of_slot(slot, lender.shards));
        let channel = self.dial(lender.id, &lender.peer_endpoint, purpose).await.ok()?;
        channel.send(Message::Borrow { partition, offsets });
        match channel.receive().await.ok()? {
            Message::Loan(lent, loan) if lent == partition => Some(*loan),
            _ => None,
        }
    }

    /// Answers the one request of a connection.
    pub(in crate::shard) async fn lend(&self, channel: Channel<R>) -> Result<(), PeerError> {
        let lend = async {
            let Message::Borrow { partition: id, offsets } = channel.receive().await? else {
                return Ok(());
            };
            let loan = match self.partition(id).ok() {
                Some(partition) => partition.store.lend(&partition.log, offsets).await,
                None => Loan::default(),
            };
            channel.send(Message::Loan(id, Box::new(loan)));
            channel.flush().await
        };
        lend.or(async {
            self.runtime.sleep(LOAN_PATIENCE).await;
            Ok(())
        })
        .await
    }
}
