//! The settings of a topic that concern its logs.

use crate::config::TopicConfig;

#[derive(Clone, Copy, Debug)]
pub struct LogConfig {
    pub segment_bytes: u32,
    pub segment_ms: i64,
    pub index_interval_bytes: u32,
    /// `None` if the policy or the setting keeps everything.
    pub retention_ms: Option<i64>,
    pub retention_bytes: Option<u64>,
    pub compaction: Option<CompactionConfig>,
}

#[derive(Clone, Copy, Debug)]
pub struct CompactionConfig {
    pub tombstone_retention_ms: i64,
    pub min_lag_ms: i64,
    pub max_lag_ms: i64,
    pub min_dirty_ratio: f64,
}

impl From<&TopicConfig> for LogConfig {
    fn from(topic: &TopicConfig) -> Self {
        let compaction = topic.compact.then_some(CompactionConfig {
            tombstone_retention_ms: topic.delete_retention_ms,
            min_lag_ms: topic.min_compaction_lag_ms,
            max_lag_ms: topic.max_compaction_lag_ms,
            min_dirty_ratio: topic.min_cleanable_dirty_ratio,
        });
        Self {
            segment_bytes: topic.segment_bytes,
            // Only a segment that has rolled can be compacted.
            segment_ms: topic.segment_ms.min(compaction.map_or(i64::MAX, |it| it.max_lag_ms)),
            index_interval_bytes: topic.index_interval_bytes,
            retention_ms: topic.retention_ms.filter(|_| topic.delete),
            retention_bytes: topic.retention_bytes.filter(|_| topic.delete),
            compaction,
        }
    }
}
