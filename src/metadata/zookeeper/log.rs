//! The metadata as a log of commits behind a snapshot: its format, and how it is read.

use std::io;

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::{HEAD, LOG, Registry, SNAPSHOT, json};
use crate::ids::{ClusterId, MetadataVersion};
use crate::metadata::{Change, ClusterImage, decode_changes, encode_changes};

/// A quarter of what ZooKeeper allows a request.
const PART_BYTES: usize = 256 << 10;
const CONCURRENT_READS: usize = 16;
const COMPRESSION_LEVEL: i32 = 1;

/// A place in the log.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Head {
    pub cluster: ClusterId,
    pub version: MetadataVersion,
    /// Of all commits up to there.
    pub bytes: u64,
}

/// The first line of a commit's or snapshot's node. The last of its bytes follow, and the others
/// are in parts.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Label {
    /// Where the log stands once a commit is in it, or as of which a snapshot was taken.
    pub head: Head,
    /// Unique to one attempt to write, so that what a failed one leaves is in nobody's way.
    writer: String,
    pub bytes: usize,
}

impl Label {
    fn part_names(&self) -> impl Iterator<Item = String> {
        let Self { head: Head { version, .. }, writer, bytes } = self;
        (0..bytes / PART_BYTES).map(move |index| format!("{LOG}/{version}-{writer}-{index}"))
    }

    /// Whether this snapshot leaves no use for that child of [`LOG`].
    pub fn supersedes(&self, child: &str) -> bool {
        let mut fields = child.split('-');
        let version = fields.next().and_then(|version| version.parse().ok()).map(MetadataVersion);
        version.is_some_and(|version| version <= self.head.version)
            && fields.next() != Some(&self.writer)
    }
}

/// A commit or snapshot on its way to ZooKeeper.
pub(super) struct Record {
    pub label: Label,
    compressed: Vec<u8>,
}

impl Record {
    /// `writer` has no dash.
    pub fn new(head: Head, writer: String, changes: &[Change]) -> io::Result<Self> {
        let compressed = zstd::bulk::compress(&encode_changes(changes), COMPRESSION_LEVEL)?;
        Ok(Self { label: Label { head, writer, bytes: compressed.len() }, compressed })
    }

    /// Names and data of the nodes that must be there before [`Self::node`] is written.
    pub fn parts(&self) -> impl Iterator<Item = (String, Vec<u8>)> {
        self.label.part_names().zip(self.compressed.chunks(PART_BYTES).map(<[u8]>::to_vec))
    }

    pub fn node(&self) -> Vec<u8> {
        let last = self.compressed.as_chunks::<PART_BYTES>().1;
        [&json(&self.label)[..], b"\n", last].concat()
    }
}

pub(super) fn commit_name(version: MetadataVersion) -> String {
    format!("{LOG}/{version}")
}

impl Registry {
    /// The newest metadata, or `None` if `image` is that.
    pub async fn catch_up(&self, image: &ClusterImage) -> io::Result<Option<ClusterImage>> {
        let (head, _) = self.head().await?;
        if head.cluster != image.cluster_id || head.version < image.version {
            let problem = format!(
                "it has commit {} of cluster {}, but this broker has seen commit {} of cluster {}; \
                 has ZooKeeper lost its data?",
                head.version, head.cluster, image.version, image.cluster_id
            );
            return Err(self.invalid(HEAD, problem));
        }
        if head.version == image.version {
            return Ok(None);
        }
        let (mut image, mut last_tried) = (image.clone(), None);
        // Nodes go only after a newer snapshot has taken their place.
        while let Some(absent) = self.replay(&mut image, head.version).await? {
            let node = self.require(SNAPSHOT).await?;
            let version = self.split(SNAPSHOT, &node.data)?.0.head.version;
            if version <= image.version || last_tried.replace(version) == Some(version) {
                return Err(self.missing(&absent));
            }
            if let Some(changes) = self.assemble(SNAPSHOT, &node.data).await? {
                let restored = image.restored(version, &changes);
                image = restored.map_err(|error| self.invalid(SNAPSHOT, error))?;
            }
        }
        Ok(Some(image))
    }

    /// The end of the log, not older than this call, and the version of its node.
    pub(super) async fn head(&self) -> io::Result<(Head, i32)> {
        self.zookeeper.sync().await?;
        self.head_as_seen().await
    }

    /// The same, not older than this client's last write.
    pub(super) async fn head_as_seen(&self) -> io::Result<(Head, i32)> {
        let node = self.require(HEAD).await?;
        Ok((self.parse(HEAD, &node.data)?, node.version))
    }

    /// Applies the commits up to `last`, unless it comes to one that is absent, which it names.
    async fn replay(
        &self,
        image: &mut ClusterImage,
        last: MetadataVersion,
    ) -> io::Result<Option<String>> {
        let names = (image.version.0 + 1..=last.0).map(MetadataVersion).map(commit_name);
        let reads = stream::iter(names).map(async |name| (self.get(&name).await, name));
        let mut reads = std::pin::pin!(reads.buffered(CONCURRENT_READS));
        while let Some((node, name)) = reads.next().await {
            let Some(node) = node? else { return Ok(Some(name)) };
            let Some(changes) = self.assemble(&name, &node.data).await? else {
                return Ok(Some(name));
            };
            image.commit(&changes).map_err(|error| self.invalid(&name, error))?;
            futures_lite::future::yield_now().await;
        }
        Ok(None)
    }

    /// The changes that a node stands for, or `None` if one of its parts is absent.
    async fn assemble(&self, name: &str, data: &[u8]) -> io::Result<Option<Vec<Change>>> {
        let (label, last) = self.split(name, data)?;
        let reads = stream::iter(label.part_names()).map(async |name| self.get(&name).await);
        let parts: Vec<_> = reads.buffered(CONCURRENT_READS).try_collect().await?;
        let mut compressed = Vec::new();
        for part in parts {
            let Some(part) = part else { return Ok(None) };
            compressed.extend(part.data);
        }
        compressed.extend(last);
        let changes = zstd::decode_all(&compressed[..]).and_then(|bytes| decode_changes(&bytes));
        changes.map(Some).map_err(|error| self.invalid(name, error))
    }

    /// A node's label, and the bytes after it.
    pub(super) fn split<'a>(&self, name: &str, data: &'a [u8]) -> io::Result<(Label, &'a [u8])> {
        let (label, last) = data.split_at(memchr::memchr(b'\n', data).map_or(0, |end| end + 1));
        Ok((self.parse(name, label)?, last))
    }
}
