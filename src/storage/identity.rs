//! `meta.properties`: whose a data directory is, and in which format.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use super::layout::invalid;
use crate::ids::{BrokerId, ClusterId, DirectoryId};
use crate::runtime::Runtime;

pub const FILE_NAME: &str = "meta.properties";
const FORMAT_KEY: &str = "corelog.format.version";
const FORMAT_VERSION: u32 = 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    format: u32,
    pub cluster: ClusterId,
    pub broker: BrokerId,
    pub directory: DirectoryId,
    /// All of the broker's directories, so that the loss of one is noticed.
    pub siblings: Vec<DirectoryId>,
}

impl Identity {
    /// `None` for a directory that no broker has used.
    pub async fn read(runtime: &impl Runtime, root: &Path) -> io::Result<Option<Self>> {
        let path = root.join(FILE_NAME);
        let Some(contents) = runtime.read_file(&path).await? else { return Ok(None) };
        Self::parse(&contents).map(Some).map_err(|problem| refusal(&path, &problem))
    }

    pub fn parse(contents: &[u8]) -> Result<Self, String> {
        fn field<T: FromStr>(fields: &HashMap<String, String>, key: &str) -> Result<T, String> {
            let value = fields.get(key).ok_or_else(|| format!("{key} is missing"))?;
            value.trim().parse().map_err(|_| format!("{key} is {value:?}, which is not valid"))
        }
        let fields = java_properties::read(contents).map_err(|error| error.to_string())?;
        if !fields.contains_key(FORMAT_KEY) {
            return Err("this directory was not written by corelog; it may be Apache Kafka's. \
                        Set log.dirs to another"
                .into());
        }
        let version: u32 = field(&fields, FORMAT_KEY)?;
        if !(1..=FORMAT_VERSION).contains(&version) {
            return Err(format!(
                "the data has format {version}, but this corelog reads formats up to \
                 {FORMAT_VERSION}; run a newer release"
            ));
        }
        let siblings: String = field(&fields, "directory.ids")?;
        let siblings = siblings.split(',').map(|id| id.trim().parse());
        Ok(Self {
            format: version,
            cluster: field(&fields, "cluster.id")?,
            broker: BrokerId(field(&fields, "broker.id")?),
            directory: field(&fields, "directory.id")?,
            siblings: siblings
                .collect::<Result<_, _>>()
                .map_err(|e| format!("directory.ids: {e}"))?,
        })
    }

    async fn write(&self, runtime: &impl Runtime, root: &Path) -> io::Result<()> {
        let Self { format, cluster, broker, directory, siblings } = self;
        let siblings = siblings.iter().map(DirectoryId::to_string).collect::<Vec<_>>().join(",");
        let contents = format!(
            "{FORMAT_KEY}={format}\ncluster.id={cluster}\nbroker.id={broker}\n\
             directory.id={directory}\ndirectory.ids={siblings}\n"
        );
        runtime.replace_file(&root.join(FILE_NAME), contents.into_bytes()).await
    }
}

/// Refuses what [`claim`] would, and writes nothing.
pub fn check(
    roots: &[PathBuf],
    found: &[Option<Identity>],
    cluster: ClusterId,
    broker: BrokerId,
) -> io::Result<()> {
    let ids: Vec<_> = found.iter().flatten().map(|it| it.directory).collect();
    for (root, identity) in roots.iter().zip(found) {
        if let Some(problem) = identity.as_ref().and_then(|it| conflict(it, cluster, broker, &ids))
        {
            return Err(refusal(&root.join(FILE_NAME), &problem));
        }
    }
    Ok(())
}

/// Marks directories of an older format, so that the releases which wrote them refuse them. This
/// must precede the first write in today's format. [`claim`] does it too.
pub async fn upgrade(
    runtime: &impl Runtime,
    roots: &[PathBuf],
    found: &mut [Option<Identity>],
) -> io::Result<()> {
    for (root, identity) in roots.iter().zip(found) {
        match identity {
            Some(identity) if identity.format < FORMAT_VERSION => {
                identity.format = FORMAT_VERSION;
                identity.write(runtime, root).await?;
            }
            // A killed broker may have written the file and not flushed its name.
            Some(_) => runtime.flush_directory(root).await?,
            None => {}
        }
    }
    Ok(())
}

/// Checks that the directories belong to this broker and that none is missing, and gives new ones
/// an identity. `found` holds what [`Identity::read`] returned for each of `roots`.
/// Returns their ids, in that order.
pub async fn claim(
    runtime: &impl Runtime,
    roots: &[PathBuf],
    mut found: Vec<Option<Identity>>,
    cluster: ClusterId,
    broker: BrokerId,
) -> io::Result<Vec<DirectoryId>> {
    let new_id = || DirectoryId::generate(|| runtime.random());
    let ids: Vec<_> =
        found.iter().map(|found| found.as_ref().map_or_else(new_id, |it| it.directory)).collect();
    check(roots, &found, cluster, broker)?;
    upgrade(runtime, roots, &mut found).await?;
    // A directory has its own id before any other names it, so that a crash leaves none missing.
    let mut identities = Vec::new();
    for ((root, found), &directory) in roots.iter().zip(found).zip(&ids) {
        let siblings = vec![directory];
        let new = Identity { format: FORMAT_VERSION, cluster, broker, directory, siblings };
        if found.is_none() {
            new.write(runtime, root).await?;
        }
        identities.push(found.unwrap_or(new));
    }
    for (root, identity) in roots.iter().zip(identities) {
        if identity.siblings != ids {
            Identity { siblings: ids.clone(), ..identity }.write(runtime, root).await?;
        }
    }
    Ok(ids)
}

/// The file has no checksum, so damage to it looks like any of the other problems.
fn refusal(path: &Path, problem: &str) -> io::Error {
    let advice = "If the file is damaged instead, correct it; or, if other brokers have all of this \
                  one's partitions, empty its directories";
    invalid(path, format!("{problem}. {advice}"))
}

fn conflict(
    identity: &Identity,
    cluster: ClusterId,
    broker: BrokerId,
    present: &[DirectoryId],
) -> Option<String> {
    if identity.cluster != cluster {
        return Some(format!(
            "this directory belongs to cluster {}, not {cluster}; check log.dirs",
            identity.cluster
        ));
    }
    if identity.broker != broker {
        return Some(format!(
            "this directory belongs to broker {0}, not {broker}; set broker.id={0}, or check log.dirs",
            identity.broker
        ));
    }
    if present.iter().filter(|&&id| id == identity.directory).count() > 1 {
        return Some("another directory in log.dirs is a copy of this one; remove one".into());
    }
    let missing = identity.siblings.iter().find(|id| !present.contains(id))?;
    Some(format!(
        "the broker also had a directory with id {missing}, which is not in log.dirs or has been \
         emptied. Put it back; or, to go on without it, take its id out of directory.ids in each \
         {FILE_NAME}"
    ))
}
