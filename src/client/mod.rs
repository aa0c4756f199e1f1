//! The Kafka client that the commands use.
