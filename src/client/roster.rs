//! Where a cluster's brokers listen, and whether one that keeps a client waiting has been given up.
//!
//! A frozen or cut-off broker closes no connection. Its cluster replaces it within seconds, and
//! asking the other brokers finds that out long before a request's timeout would.

use std::collections::BTreeMap;
use std::future::pending;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::future::select_ok;
use kafka_protocol::messages::MetadataRequest;
use tokio::time::sleep;

use super::{Address, Error, Link, Metadata, Options, Result};
use crate::ids::BrokerId;

/// How long a broker may be silent before it is tried on a new connection, at first and at most.
const FIRST_DOUBT: Duration = Duration::from_secs(1);
const LAST_DOUBT: Duration = Duration::from_secs(5);
/// How often the others are asked about a broker that does not answer there either.
const INQUIRY_INTERVAL: Duration = Duration::from_millis(250);

pub struct Roster {
    pub options: Options,
    /// By the latest metadata.
    brokers: Mutex<BTreeMap<BrokerId, Address>>,
}

impl Roster {
    pub fn new(options: Options) -> Roster {
        Roster { options, brokers: Mutex::default() }
    }

    pub fn brokers(&self) -> MutexGuard<'_, BTreeMap<BrokerId, Address>> {
        self.brokers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The bootstrap servers and the known brokers, in a new order each time.
    pub fn addresses(&self) -> Vec<Address> {
        let mut addresses = self.options.bootstrap.clone();
        let is_new = |address: &&Address| !self.options.bootstrap.contains(address);
        addresses.extend(self.brokers().values().filter(is_new).cloned());
        fastrand::shuffle(&mut addresses);
        addresses
    }

    /// Waits for `answer` from the broker at `address`, which may `hold` it back that long, unless
    /// the broker answers nobody and its cluster goes on without it.
    pub async fn unless_gone<T>(
        &self,
        address: &Address,
        hold: Duration,
        answer: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let departure = async {
            let mut pause = LAST_DOUBT.min(FIRST_DOUBT + hold);
            loop {
                sleep(pause).await;
                pause = LAST_DOUBT.min(pause * 2);
                if Box::pin(self.is_gone(address)).await {
                    let reason = "it is silent, and the cluster has gone on without it".into();
                    return Err(Error::Disconnected { address: address.clone(), reason });
                }
            }
        };
        futures_lite::future::or(answer, departure).await
    }

    /// Waits until the broker answers or is no longer listed. Being unlisted is not enough alone,
    /// since a bootstrap address may be another name for a broker.
    async fn is_gone(&self, address: &Address) -> bool {
        let mut others = self.addresses();
        others.retain(|other| other != address);
        if others.is_empty() {
            return pending().await;
        }
        let unlisted = async {
            loop {
                sleep(INQUIRY_INTERVAL).await;
                let listed = select_ok(others.iter().map(|it| Box::pin(self.listed_by(it)))).await;
                if listed.is_ok_and(|(listed, _)| !listed.contains(address)) {
                    return;
                }
            }
        };
        tokio::select! {
            biased;
            Ok(_) = Link::open(address, &self.options) => false,
            () = unlisted => true,
        }
    }

    async fn listed_by(&self, address: &Address) -> Result<Vec<Address>> {
        let mut link = Link::open(address, &self.options).await?;
        let version = link.dialect.version::<MetadataRequest>()?;
        let request = MetadataRequest::default().with_topics(Some(Vec::new()));
        let reply = link.exchange(&request, version).await?;
        Ok(Metadata::from(reply).brokers.into_values().collect())
    }
}
