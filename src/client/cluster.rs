//! A cluster's brokers: finding them, keeping a connection to each, and retrying.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{StreamExt, TryFutureExt};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{MetadataRequest, TopicName};
use tokio::time::{Instant, sleep, timeout};

use super::{Address, Connection, Error, Metadata, Options, Result, Roster, Topic, check};
use crate::ids::BrokerId;

/// How long a broker may take to learn of a change that the controller has made.
const METADATA_LAG: Duration = Duration::from_secs(2);
/// How long the broker that gives the metadata is trusted, even if what it says does not work.
const MIN_TRUST: Duration = Duration::from_millis(500);
/// The head start that the others then get in the race to replace it.
const HEAD_START: Duration = Duration::from_millis(100);

/// Each method makes one attempt unless it says otherwise; [`Cluster::retry`] repeats them.
pub struct Cluster {
    roster: Arc<Roster>,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    connections: HashMap<Address, Connection>,
    /// For requests that any broker can answer. It is apart from the others, so that these never
    /// queue behind a waiting fetch. With it goes the time at which it was opened.
    any: Option<(Connection, Instant)>,
    /// Where the last such connection led, if it was given up for its metadata.
    doubted: Option<Address>,
}

impl Cluster {
    /// Waits up to the bootstrap timeout for one of the bootstrap servers.
    pub async fn connect(options: Options) -> Result<Cluster> {
        let retries = Retries::new(options.bootstrap_timeout, options.retry_backoff);
        let cluster = Cluster { roster: Arc::new(Roster::new(options)), known: Mutex::default() };
        retries.run(|| cluster.any_broker()).await?;
        Ok(cluster)
    }

    pub fn options(&self) -> &Options {
        &self.roster.options
    }

    /// Repeats `attempt` while it fails with a retriable error, up to the retry timeout.
    pub async fn retry<T, F: Future<Output = Result<T>>>(
        &self,
        mut attempt: impl FnMut() -> F,
    ) -> Result<T> {
        self.retries().run(|| attempt().inspect_err(|_| self.doubt_metadata())).await
    }

    /// Lets another broker give the next metadata. One that is cut off from its cluster would
    /// name the same leaders for ever.
    pub fn doubt_metadata(&self) {
        let (has_choice, mut known) = (self.roster.addresses().len() > 1, self.known());
        let is_due = |since: &Instant| since.elapsed() >= MIN_TRUST;
        if let Some((any, _)) = known.any.take_if(|(_, since)| has_choice && is_due(since)) {
            known.doubted = Some(any.dialect().address().clone());
        }
    }

    pub fn retries(&self) -> Retries {
        Retries::new(self.options().retry_timeout, self.options().retry_backoff)
    }

    /// Describes the named topics, or all for `None`. With `create`, the broker creates those that
    /// are missing, if it is set to.
    pub async fn metadata(&self, topics: Option<&[TopicName]>, create: bool) -> Result<Metadata> {
        let named =
            |name: &TopicName| MetadataRequestTopic::default().with_name(Some(name.clone()));
        let request = MetadataRequest::default()
            .with_topics(topics.map(|names| names.iter().map(named).collect()))
            .with_allow_auto_topic_creation(create);
        let reply = self.any_broker().await?.send(&request).await?;
        check(reply.error_code, None)?;
        let metadata = Metadata::from(reply);
        self.roster.brokers().clone_from(&metadata.brokers);
        Ok(metadata)
    }

    /// Describes one topic, with retries. Some of its partitions may still lack a leader.
    pub async fn topic(&self, name: &TopicName, create: bool) -> Result<Topic> {
        let missing = ResponseError::UnknownTopicOrPartition;
        let started = Instant::now();
        let attempt = || async {
            let mut metadata = self.metadata(Some(std::slice::from_ref(name)), create).await?;
            let topic = metadata.topics.pop().ok_or(missing)?;
            if topic.error != Some(missing) || started.elapsed() < METADATA_LAG {
                topic.check()?;
            }
            Ok(topic)
        };
        let topic = self.retry(attempt).await?;
        topic.check().map(|()| topic)
    }

    /// Where `broker` listens, by the latest metadata.
    pub fn address(&self, broker: BrokerId) -> Result<Address> {
        self.roster.brokers().get(&broker).cloned().ok_or_else(|| {
            Error::refused(ResponseError::LeaderNotAvailable, format!("broker {broker} is down"))
        })
    }

    pub async fn broker(&self, broker: BrokerId) -> Result<Connection> {
        self.connection(self.address(broker)?).await
    }

    pub(super) async fn connection(&self, address: Address) -> Result<Connection> {
        if let Some(connection) = usable(self.known().connections.get(&address)) {
            return Ok(connection);
        }
        let connection = self.open(&address).await?;
        self.known().connections.insert(address, connection.clone());
        Ok(connection)
    }

    /// A connection that nobody else uses.
    pub async fn open(&self, address: &Address) -> Result<Connection> {
        Connection::open(address, &self.roster).await
    }

    /// Asks anew which broker takes changes to topics.
    pub async fn controller(&self) -> Result<Connection> {
        let controller = self.metadata(Some(&[]), false).await?.controller.ok_or_else(|| {
            Error::refused(ResponseError::NotController, "the cluster has no controller".into())
        })?;
        self.broker(controller).await
    }

    /// Whichever broker answers first, so that a dead one costs no wait.
    pub async fn any_broker(&self) -> Result<Connection> {
        if let Some(connection) = usable(self.known().any.as_ref().map(|(any, _)| any)) {
            return Ok(connection);
        }
        let (addresses, doubted) = (self.roster.addresses(), self.known().doubted.take());
        let attempt = async |address| {
            if doubted.as_ref() == Some(&address) {
                sleep(HEAD_START).await;
            }
            self.open(&address).await
        };
        let mut attempts: FuturesUnordered<_> = addresses.into_iter().map(attempt).collect();
        let mut failure = Error::from(ResponseError::BrokerNotAvailable);
        while let Some(attempt) = attempts.next().await {
            match attempt {
                Ok(any) => return Ok(self.known().any.insert((any, Instant::now())).0.clone()),
                Err(error) if error.is_retriable() || !failure.is_retriable() => failure = error,
                Err(_) => {}
            }
        }
        Err(failure)
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Gives a change a moment to reach the brokers, so that a script's next command finds it. The
/// change has been made, whatever comes of this.
pub(super) async fn wait_until_visible(shows_change: impl AsyncFn() -> Result<bool>) {
    let wait = async {
        while let Ok(false) = shows_change().await {
            sleep(Duration::from_millis(10)).await;
        }
    };
    let _ = timeout(METADATA_LAG, wait).await;
}

fn usable(connection: Option<&Connection>) -> Option<Connection> {
    connection.filter(|connection| !connection.is_broken()).cloned()
}

/// Paces the attempts at one operation, and ends them at its deadline.
pub struct Retries {
    started: Instant,
    timeout: Duration,
    backoff: Duration,
}

impl Retries {
    pub fn new(timeout: Duration, backoff: Duration) -> Retries {
        Retries { started: Instant::now(), timeout, backoff }
    }

    /// Waits until the next attempt is due, or hands `error` back if there is to be none.
    pub async fn pause(&self, error: Error) -> Result<()> {
        if !error.is_retriable() || self.started.elapsed() + self.backoff >= self.timeout {
            return Err(error);
        }
        sleep(self.backoff).await;
        Ok(())
    }

    async fn run<T, F: Future<Output = Result<T>>>(
        &self,
        mut attempt: impl FnMut() -> F,
    ) -> Result<T> {
        loop {
            match attempt().await {
                Ok(value) => return Ok(value),
                Err(error) => self.pause(error).await?,
            }
        }
    }
}
