//! How a shard's share of `memory.limit.bytes` and of the open files is divided.

use std::num::NonZeroUsize;
use std::time::Duration;

use crate::config::BrokerConfig;
use crate::record::MAX_DECOMPRESSED_BYTES;
use crate::storage::StoreLimits;

/// A direct write of this size costs about as much as passing through the journal does.
const BYPASS_BYTES: usize = 128 << 10;
/// The larger the journal, the longer a recovery takes.
const MAX_JOURNAL_BYTES: usize = 512 << 20;
/// With fewer it is not worth flushing what other programs have written too.
const LOGS_TO_FLUSH_TOGETHER: usize = 128;
const MAX_WINDOW_BYTES: usize = 16 << 20;
const MAX_OPEN_SEGMENTS: usize = 8192;
/// Covers a store's journal files, the files that it opens for a moment, and its executor's own.
const OTHER_DESCRIPTORS_A_STORE: usize = 80;
const LEAST_COMPACTION_INTERVAL: Duration = Duration::from_millis(10);
const MAX_APPLICANTS: usize = 256;
const LEAST_CONNECTIONS: usize = 16;
/// A broker takes one connection for this much of its memory, of which an idle one uses a part.
const MEMORY_A_CONNECTION: usize = 16 << 10;
/// Roughly what a connection takes by itself, with a fetch that waits.
pub const CONNECTION_BYTES: usize = 5 << 10;
/// Roughly what a log keeps of one producer.
const PRODUCER_BYTES: usize = 256;
/// A batch of the usual 1 MiB must pass on the smallest broker.
const LEAST_DECOMPRESSED_BYTES: usize = 8 << 20;

/// Each use has a part of its own, so that none can starve the work that would free its memory.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// For requests that are arriving, and as much again for those that are whole.
    pub request_bytes: usize,
    pub reply_bytes: usize,
    /// For what connections have read beyond their current request.
    pub read_ahead_bytes: usize,
    /// For fetch sessions, and fetches that wait.
    pub session_bytes: usize,
    /// For groups, their members and their commits.
    pub group_bytes: usize,
    /// The most that one request may take: as it arrives, decoded, or as a list of settings.
    pub largest_bytes: usize,
    /// The most that a producer's batch may decompress to.
    pub decompressed_bytes: usize,
    /// What one follower's shard may have been sent, and not yet flushed.
    pub window_bytes: usize,
    /// Those of clients, for the whole broker.
    pub connections: usize,
    /// Connections beyond those, that have yet to show that they are from another broker.
    pub applicants: usize,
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
        let for_brokers = if config.cluster.is_some() { descriptors / 8 } else { 0 };
        let connections = descriptors.saturating_sub(for_files + for_brokers);
        Self {
            connections: (connections.min(config.memory_limit_bytes / MEMORY_A_CONNECTION))
                .max(LEAST_CONNECTIONS),
            applicants: (for_brokers / 2).min(MAX_APPLICANTS),
            request_bytes: eighth / 2,
            reply_bytes: eighth,
            read_ahead_bytes: eighth / 4,
            session_bytes: eighth / 4,
            group_bytes: eighth / 2,
            largest_bytes: eighth,
            decompressed_bytes: (eighth / 2)
                .clamp(LEAST_DECOMPRESSED_BYTES, MAX_DECOMPRESSED_BYTES),
            window_bytes: (eighth / 2).min(MAX_WINDOW_BYTES),
            store: StoreLimits {
                unwritten_bytes,
                cache_bytes: 4 * eighth / directories - unwritten_bytes,
                bypass_bytes: BYPASS_BYTES,
                journal_bytes: (2 * unwritten_bytes).max(8 * BYPASS_BYTES),
                logs_to_flush_together: LOGS_TO_FLUSH_TOGETHER,
                open_files: NonZeroUsize::new(open_files).unwrap_or(NonZeroUsize::MIN),
                compaction_bytes: (config.cleaner_buffer_bytes / shards).min(eighth / 2)
                    / directories,
                retention_interval: config.retention_check_interval,
                compaction_interval: config.cleaner_backoff.max(LEAST_COMPACTION_INTERVAL),
                producers: eighth / 2 / directories / PRODUCER_BYTES,
                producer_expiration: config.producer_id_expiration,
            },
        }
    }
}
