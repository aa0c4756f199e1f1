//! The metadata of a single node, in one file of a data directory.
//!
//! Each line is a CRC-32 and some JSON: first the format and the cluster's id, then one list of
//! changes a commit. The file is rewritten at each start, and whenever it has doubled.

use std::io;
use std::path::{Path, PathBuf};

use futures_util::future::LocalBoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Change, ClusterImage, MetadataStore, StoreError, format_1};
use crate::ids::ClusterId;
use crate::runtime::{Flush, Runtime};
use crate::storage::is_out_of_space;
use crate::storage::layout::invalid;

const FILE_NAME: &str = "cluster.metadata";
const FORMAT: u32 = 2;
const LEAST_BYTES_TO_REWRITE: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Header {
    Format1(ClusterId),
    Numbered { format: u32, cluster: ClusterId },
}

#[derive(Debug, PartialEq, thiserror::Error)]
enum Unreadable {
    #[error("line {0} is corrupt; restore the file")]
    Line(usize),
    #[error("the file has format {0}, but this corelog reads format {FORMAT}; run a newer release")]
    Format(u32),
}

pub struct LocalStore<R> {
    runtime: R,
    path: PathBuf,
    bytes: u64,
    rewritten_bytes: u64,
    /// A write has lacked space, and may have left part of its line.
    must_rewrite: bool,
    failed: bool,
}

impl<R: Runtime> LocalStore<R> {
    pub fn path(directory: &Path) -> PathBuf {
        directory.join(FILE_NAME)
    }

    /// `None` if the directory holds no metadata.
    pub async fn read(
        runtime: &R,
        directory: &Path,
    ) -> io::Result<Option<(ClusterId, Vec<Change>)>> {
        let path = Self::path(directory);
        let Some(contents) = runtime.read_file(&path).await? else { return Ok(None) };
        parse(&contents).map(Some).map_err(|problem| invalid(&path, problem.to_string()))
    }

    /// Replaces what the directory holds with `image`.
    pub async fn create(runtime: R, directory: &Path, image: &ClusterImage) -> io::Result<Self> {
        let path = Self::path(directory);
        let mut store = Self {
            runtime,
            path,
            bytes: 0,
            rewritten_bytes: 0,
            must_rewrite: false,
            failed: false,
        };
        store.rewrite(image).await?;
        Ok(store)
    }

    async fn rewrite(&mut self, image: &ClusterImage) -> io::Result<()> {
        let header = Header::Numbered { format: FORMAT, cluster: image.cluster_id };
        let contents = [line(&header), line(&image.as_changes())].concat();
        (self.bytes, self.rewritten_bytes) = (contents.len() as u64, contents.len() as u64);
        self.runtime.replace_file(&self.path, contents).await
    }

    async fn write(&mut self, changes: &[Change], after: &ClusterImage) -> io::Result<()> {
        if self.must_rewrite || self.bytes > LEAST_BYTES_TO_REWRITE.max(2 * self.rewritten_bytes) {
            return self.rewrite(after).await;
        }
        let (position, line) = (self.bytes, line(&changes));
        self.bytes += line.len() as u64;
        self.runtime.write_file(&self.path, position, line, Flush::Yes).await
    }
}

impl<R: Runtime> MetadataStore for LocalStore<R> {
    fn commit<'a>(
        &'a mut self,
        changes: &'a [Change],
        after: &'a ClusterImage,
    ) -> LocalBoxFuture<'a, Result<(), StoreError>> {
        let commit = async {
            if self.failed {
                return Err(invalid(&self.path, "an earlier write has failed; restart the broker"));
            }
            let outcome = self.write(changes, after).await;
            self.must_rewrite = outcome.as_ref().is_err_and(is_out_of_space);
            self.failed = outcome.is_err() && !self.must_rewrite;
            outcome
        };
        commit.map_err(StoreError::Failed).boxed_local()
    }
}

fn line(value: &impl Serialize) -> Vec<u8> {
    let json = serde_json::to_string(value).expect("metadata is plain data");
    format!("{:08x} {json}\n", crc32fast::hash(json.as_bytes())).into_bytes()
}

/// The checksum vouches for a line, whatever has become of its last byte.
fn parse_line<T: DeserializeOwned>(line: &[u8]) -> Option<T> {
    let (checksum, json) = str::from_utf8(line.split_last()?.1).ok()?.split_once(' ')?;
    let intact = u32::from_str_radix(checksum, 16) == Ok(crc32fast::hash(json.as_bytes()));
    intact.then(|| serde_json::from_str(json).ok())?
}

fn parse(contents: &[u8]) -> Result<(ClusterId, Vec<Change>), Unreadable> {
    let mut lines = contents.split_inclusive(|&byte| byte == b'\n');
    match lines.next().and_then(parse_line).ok_or(Unreadable::Line(1))? {
        Header::Format1(cluster) => Ok((cluster, format_1::migrate(parse_commits(lines)?))),
        Header::Numbered { format: FORMAT, cluster } => Ok((cluster, parse_commits(lines)?)),
        Header::Numbered { format, .. } => Err(Unreadable::Format(format)),
    }
}

fn parse_commits<'a, T: DeserializeOwned>(
    mut lines: impl Iterator<Item = &'a [u8]>,
) -> Result<Vec<T>, Unreadable> {
    let mut changes: Vec<T> = lines.next().and_then(parse_line).ok_or(Unreadable::Line(2))?;
    let mut lines = (3..).zip(lines).peekable();
    while let Some((number, line)) = lines.next() {
        match parse_line::<Vec<T>>(line) {
            Some(commit) => changes.extend(commit),
            None if lines.peek().is_none() && is_torn(line) => {}
            None => return Err(Unreadable::Line(number)),
        }
    }
    Ok(changes)
}

/// A commit that a crash cut off lacks its end, or has zeros for some of its sectors. Only its first
/// and last sector can hold a single byte of it.
fn is_torn(line: &[u8]) -> bool {
    !line.ends_with(b"\n") || line.starts_with(&[0]) || line.windows(2).any(|it| it == [0, 0])
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::ids::{BrokerId, ProducerId, TopicId};

    fn file() -> Vec<u8> {
        let commit = |end| line(&[Change::ReserveProducerIds(ProducerId(end))]);
        let header = Header::Numbered { format: FORMAT, cluster: ClusterId::generate(|| 7) };
        [line(&header), commit(1), commit(2), commit(3)].concat()
    }

    #[test]
    fn a_torn_last_commit_is_dropped() {
        let whole = file();
        assert_eq!(parse(&whole).unwrap().1.len(), 3);
        assert_eq!(parse(&whole[..whole.len() - 5]).unwrap().1.len(), 2);
        let mut holed = whole.clone();
        holed[whole.len() - 20..][..10].fill(0);
        assert_eq!(parse(&holed).unwrap().1.len(), 2);
    }

    #[test]
    fn no_flipped_bit_drops_a_commit() {
        let whole = file();
        for bit in 0..8 * whole.len() {
            let mut changed = whole.clone();
            changed[bit / 8] ^= 1 << (bit % 8);
            assert!(parse(&changed).ok().is_none_or(|(_, changes)| changes.len() == 3), "{bit}");
        }
    }

    #[test]
    fn a_later_format_is_refused() {
        let header = Header::Numbered { format: FORMAT + 1, cluster: ClusterId::generate(|| 7) };
        assert_eq!(parse(&line(&header)).unwrap_err(), Unreadable::Format(FORMAT + 1));
    }

    #[test]
    fn format_1_keeps_its_slots_epochs_and_deletions() {
        let (kept, deleted) = (TopicId::generate(|| 1), TopicId::generate(|| 2));
        let partition = json!({"leader": 7, "leader_epoch": 3, "replicas": [7], "in_sync": [7]});
        let snapshot = json!([
            {"create_topic": {"id": kept, "name": "events", "overrides": {}, "first_slot": 5,
                              "reuses_name": false, "partitions": [partition]}},
            {"delete_topic": deleted},
        ]);
        let commit = json!([
            {"raise_leader_epochs": 7},
            {"add_partitions": {"topic": kept, "partitions": [partition]}},
        ]);
        let file = [line(&ClusterId::generate(|| 7)), line(&snapshot), line(&commit)].concat();
        let changes = parse(&file).unwrap().1;
        let [
            Change::SetNextSlots(next),
            Change::CreateTopic(topic),
            Change::SetTombstone(tombstone),
        ] = &changes[..]
        else {
            panic!("{changes:?}");
        };
        let partitions =
            topic.partitions.iter().map(|it| (it.leader.0, it.leader_epoch.0, it.slot));
        assert!(partitions.eq([(7, 4, 5), (7, 3, 6)]) && topic.takes_default_factor);
        assert_eq!((next[&BrokerId(7)], tombstone.topic), (7, deleted));
    }

    #[test]
    fn a_changed_byte_is_corruption_in_any_line() {
        let whole = file();
        let ends = whole.iter().enumerate().filter(|&(_, &byte)| byte == b'\n');
        for (number, (end, _)) in (1..).zip(ends) {
            let mut changed = whole.clone();
            changed[end - 3] ^= 1;
            assert_eq!(parse(&changed).unwrap_err(), Unreadable::Line(number));
        }
    }
}
