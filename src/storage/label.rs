//! A partition's `partition.metadata`, which names its topic and has no checksum.

use std::io;
use std::path::Path;

use super::layout::{self, PARTITION_METADATA};
use crate::ids::TopicId;
use crate::runtime::{Flush, Runtime};

/// Ids are random, so no two differ in as few of their 22 characters.
const MOST_MARRED_BYTES: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Label {
    Expected,
    /// The expected one, with a few bytes changed.
    Marred,
    /// Or missing. Only a checkpoint can say whose the directory is.
    Illegible,
    Other(TopicId),
}

impl Label {
    pub async fn read(
        runtime: &impl Runtime,
        directory: &Path,
        expected: Option<TopicId>,
    ) -> io::Result<Self> {
        let found = runtime.read_file(&directory.join(PARTITION_METADATA)).await?;
        let found = found.unwrap_or_default();
        let resembles = |right: Vec<u8>| {
            let marred = right.iter().zip(&found).filter(|(right, found)| right != found);
            right.len() == found.len() && marred.count() <= MOST_MARRED_BYTES
        };
        Ok(match layout::parse_partition_metadata(&found) {
            Some(topic) if Some(topic) == expected => Self::Expected,
            _ if expected.map(layout::partition_metadata).is_some_and(resembles) => Self::Marred,
            Some(topic) => Self::Other(topic),
            None => Self::Illegible,
        })
    }

    pub async fn write(runtime: &impl Runtime, directory: &Path, topic: TopicId) -> io::Result<()> {
        let contents = layout::partition_metadata(topic);
        runtime.write_file(&directory.join(PARTITION_METADATA), 0, contents, Flush::Yes).await?;
        runtime.flush_directory(directory).await
    }
}
