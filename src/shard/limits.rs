//! How a shard's share of `memory.limit.bytes` and of the open files is divided.

use std::num::NonZeroUsize;
use std::time::Duration;

use crate::config::BrokerConfig;
use crate::storage::StoreLimits;

/// A direct write of this size costs about as much as passing through the journal does.
const BYPASS_BYTES: usize = 128 << 10;
/// The larger the journal, the longer a recovery takes.
const MAX_JOURNAL_BYTES: usize = 512 << 20;
const MAX_WINDOW_BYTES: usize = 16 << 20;
const MAX_OPEN_SEGMENTS: usize = 8192;
/// Covers a store's journal files, the files that it opens for a moment, and its executor's own.
const OTHER_DESCRIPTORS_A_STORE: usize = 80;
const LEAST_COMPACTION_INTERVAL: Duration = Duration::from_millis(10);
const LEAST_CONNECTIONS: usize = 16;

/// Each use has a part of its own, so that none can starve the work that would free its memory.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// For requests that are arriving, and as much again for those that are whole.
    pub request_bytes: usize,
    pub reply_bytes: usize,
    /// What one follower's shard may have been sent, and not yet flushed.
    pub window_bytes: usize,
    /// For the whole broker.
    pub connections: usize,
    /// For each data directory.
    pub store: StoreLimits,
}

impl Limits {
    /// `descriptors` is the process's limit on open files.
    pub fn new(config: &BrokerConfig, descriptors: usize) -> Self {
        let (shards, directories) = (config.cpus.len(), config.log_dirs.len());
        let eighth = config.memory_limit_bytes / shards / 8;
        let unwritten_bytes = (2 * eighth / directories).min(MAX_JOURNAL_BYTES / 2);
        let open_files = (descriptors / 4 / shards / directories).min(MAX_OPEN_SEGMENTS);
        let for_files = (open_files + OTHER_DESCRIPTORS_A_STORE) * shards * directories;
        Self {
            connections: descriptors.saturating_sub(for_files).max(LEAST_CONNECTIONS),
            request_bytes: eighth / 2,
            reply_bytes: eighth,
            window_bytes: (eighth / 2).min(MAX_WINDOW_BYTES),
            // The last eighth is slack: for compaction's keys, and for buffers on their way to disk.
            store: StoreLimits {
                unwritten_bytes,
                cache_bytes: 5 * eighth / directories - unwritten_bytes,
                bypass_bytes: BYPASS_BYTES,
                journal_bytes: (2 * unwritten_bytes).max(8 * BYPASS_BYTES),
                open_files: NonZeroUsize::new(open_files).unwrap_or(NonZeroUsize::MIN),
                compaction_bytes: (config.cleaner_buffer_bytes / shards).min(eighth / 2)
                    / directories,
                retention_interval: config.retention_check_interval,
                compaction_interval: config.cleaner_backoff.max(LEAST_COMPACTION_INTERVAL),
                producer_expiration: config.producer_id_expiration,
            },
        }
    }
}
