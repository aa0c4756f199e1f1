//! Logs on disk.

pub mod index;
