//! corelog: a Kafka-compatible message broker. `docs/architecture.md` explains how the modules fit.

pub mod api;
pub mod cli;
pub mod client;
pub mod config;
pub mod controller;
pub mod coordinator;
pub mod ids;
pub mod metadata;
pub mod node;
pub mod peer;
pub mod record;
pub mod refusal;
pub mod replication;
pub mod runtime;
pub mod shard;
pub mod storage;
pub mod transport;
