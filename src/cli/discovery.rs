//! `--zookeeper`, which Kafka's tools once had. Here it only finds the brokers.

use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};

use crate::client::Address;
use crate::metadata::zookeeper::{Registry, connect_to, is_transient};

const SESSION_TIMEOUT: Duration = Duration::from_secs(6);
const RETRY_DELAY: Duration = Duration::from_millis(100);

/// Where the cluster's running brokers reach each other. Blocks for about `patience` at most.
pub fn brokers(ensemble: &str, patience: Duration) -> anyhow::Result<Vec<Address>> {
    let registry = Registry::new(Rc::new(connect_to(ensemble, SESSION_TIMEOUT)?));
    let began = Instant::now();
    let members = loop {
        match futures_lite::future::block_on(registry.members()) {
            Err(error) if is_transient(&error) && began.elapsed() < patience => {
                std::thread::sleep(RETRY_DELAY);
            }
            outcome => break outcome.context("cannot find the brokers")?,
        }
    };
    ensure!(
        !members.is_empty(),
        "ZooKeeper at {ensemble} knows no corelog broker that runs; give all of zookeeper.connect, \
         its chroot included, or use --bootstrap-server"
    );
    let endpoints = members.into_iter().map(|member| member.peer_endpoint);
    Ok(endpoints.map(|it| Address { host: it.host, port: it.port }).collect())
}
