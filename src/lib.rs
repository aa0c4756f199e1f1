//! corelog: a Kafka-compatible message broker. `docs/architecture.md` explains how the modules fit.

pub mod cli;
pub mod client;
pub mod config;
pub mod ids;
pub mod record;
pub mod runtime;
pub mod storage;
pub mod transport;
