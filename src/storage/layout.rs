//! The names of files and directories. Those of partitions and segments are Kafka's.

use std::io;
use std::path::{Path, PathBuf};

use crate::ids::{Offset, PartitionId, TopicId};

pub const PARTITION_METADATA: &str = "partition.metadata";
/// Ends the name of a directory that is on its way out. No partition's name does.
pub const DELETED_SUFFIX: &str = ".deleted";

pub const LOG: &str = "log";
pub const OFFSET_INDEX: &str = "index";
pub const TIME_INDEX: &str = "timeindex";
/// Holds the journal's batches for a damaged log.
pub const UNAPPLIED: &str = "unapplied";
pub const DRAFT: &str = "cleaned";

pub fn partition_directory(topic: &str, partition: i32) -> String {
    format!("{topic}-{partition}")
}

pub fn parse_partition_directory(name: &str) -> Option<(&str, i32)> {
    let (topic, digits) = name.rsplit_once('-')?;
    let partition: i32 = digits.parse().ok()?;
    (partition.to_string() == digits).then_some((topic, partition))
}

/// Where a deleted partition's directory waits to be emptied.
pub fn deleted_directory(root: &Path, partition: PartitionId) -> PathBuf {
    root.join(format!("{}-{}{DELETED_SUFFIX}", partition.topic, partition.index))
}

pub fn segment_file(directory: &Path, base: Offset, extension: &str) -> PathBuf {
    directory.join(format!("{:020}.{extension}", base.0))
}

/// Where compaction writes a revision of a segment, until a checkpoint has recorded it.
pub fn draft_file(directory: &Path, base: Offset, revision: u32) -> PathBuf {
    segment_file(directory, base, &format!("{revision}.{DRAFT}"))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SegmentFile {
    Log,
    Index,
    Draft(u32),
}

/// The base offset and the kind of one of a segment's files.
pub fn parse_segment_file(name: &str) -> Option<(Offset, SegmentFile)> {
    let (digits, extension) = name.split_once('.').filter(|(digits, _)| digits.len() == 20)?;
    let kind = match extension.split_once('.') {
        None if extension == LOG => SegmentFile::Log,
        None if [OFFSET_INDEX, TIME_INDEX].contains(&extension) => SegmentFile::Index,
        Some((revision, DRAFT)) => SegmentFile::Draft(revision.parse().ok()?),
        _ => return None,
    };
    digits.parse().ok().filter(|&base| base >= 0).map(|base| (Offset(base), kind))
}

pub fn partition_metadata(topic: TopicId) -> Vec<u8> {
    format!("version: 0\ntopic_id: {topic}").into_bytes()
}

pub fn parse_partition_metadata(contents: &[u8]) -> Option<TopicId> {
    let mut lines = str::from_utf8(contents).ok()?.lines();
    lines.find_map(|line| line.strip_prefix("topic_id:"))?.trim().parse().ok()
}

/// The error for a file whose contents are wrong.
pub fn invalid(path: &Path, problem: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("{}: {problem}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn partition_metadata_is_written_as_kafka_writes_it() {
        let kafkas = include_bytes!("../../tests/kafka-files/orders-0/partition.metadata");
        let topic = parse_partition_metadata(kafkas).unwrap();
        assert_eq!(topic.to_string(), "JCM8YrSkRAKYfLcb552AbA");
        assert_eq!(partition_metadata(topic), kafkas);
    }

    #[test]
    fn only_canonical_names_are_partitions() {
        assert_eq!(parse_partition_directory("my-topic-12"), Some(("my-topic", 12)));
        for name in ["journal", "topic-01", "topic-+1", "topic-", "topic-1.deleted"] {
            assert_eq!(parse_partition_directory(name), None, "{name}");
        }
    }
}
