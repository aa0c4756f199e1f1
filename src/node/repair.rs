//! Salvages the data directories of a broker that is not running.

use std::collections::BTreeSet;
use std::io;
use std::rc::Rc;
use std::sync::mpsc;

use super::{admission, process};
use crate::config::BrokerConfig;
use crate::metadata::zookeeper::{self, ZooKeeper};
use crate::runtime::{Runtime, linux};
use crate::storage::identity::{self, Identity};
use crate::storage::salvage::{Expected, Salvage};
use crate::storage::{LogConfig, LogSpec, is_out_of_space, layout};

/// Takes the directories' locks, and does what [`repair`] does.
pub fn run(
    config: BrokerConfig,
    is_dry_run: bool,
    mut say: impl FnMut(&str),
) -> anyhow::Result<()> {
    for root in &config.log_dirs {
        anyhow::ensure!(root.is_dir(), "{} is no directory; check log.dirs", root.display());
    }
    let locks = config.log_dirs.iter().map(|root| process::take_directory(root));
    let _locks = locks.collect::<anyhow::Result<Vec<_>>>()?;
    let zookeeper = config.cluster.as_ref().map(zookeeper::connect).transpose()?;
    let (lines, said) = mpsc::channel();
    let (done, outcome) = mpsc::channel();
    linux::launch("repair", config.cpus[0], async move |runtime| {
        let zookeeper = zookeeper.map(|client| Rc::new(client) as Rc<dyn ZooKeeper>);
        let say = move |line| _ = lines.send(line);
        let _ = done.send(repair(&runtime, &config, zookeeper, is_dry_run, say).await);
    })?;
    said.into_iter().for_each(|line: String| say(&line));
    Ok(outcome.recv()??)
}

/// Says what is wrong with each directory and, unless this is a dry run, puts that right.
pub async fn repair(
    runtime: &impl Runtime,
    config: &BrokerConfig,
    zookeeper: Option<Rc<dyn ZooKeeper>>,
    is_dry_run: bool,
    mut say: impl FnMut(String),
) -> io::Result<()> {
    let (image, me) = admission::recall(runtime, config, zookeeper).await?;
    let mut expected = Vec::new();
    for topic in image.topics() {
        let partitions = topic.partition_ids().zip(&topic.partitions);
        for (id, state) in partitions.filter(|(_, state)| state.replicas.contains(&me)) {
            let directory_name = layout::partition_directory(&topic.name, id.index);
            let spec = LogSpec { id, directory_name, config: LogConfig::from(&topic.config) };
            let (is_covered, latest_epoch) = (state.has_claimant_besides(me), state.leader_epoch);
            expected.push(Expected { spec, is_covered, latest_epoch });
        }
    }
    let mut salvages = Vec::new();
    for root in &config.log_dirs {
        salvages.push(Salvage::plan(runtime, root, &expected).await?);
    }
    let found: BTreeSet<_> = salvages.iter().flat_map(Salvage::logs).collect();
    if let Some(salvage) = salvages.iter_mut().find(|salvage| salvage.has_lost_track()) {
        let vanished =
            expected.iter().filter(|log| log.is_covered && !found.contains(&log.spec.id));
        vanished.for_each(|log| salvage.doubt(log.spec.id));
    }

    for (root, salvage) in config.log_dirs.iter().zip(salvages) {
        salvage.findings().into_iter().for_each(&mut say);
        let shown = root.display();
        if !salvage.is_needed() {
            say(format!("{shown} needs no repair"));
        } else if is_dry_run {
            say(format!("{shown} needs repair; run this again without --dry-run"));
        } else {
            let mut found = Vec::new();
            for root in &config.log_dirs {
                found.push(Identity::read(runtime, root).await?);
            }
            identity::upgrade(runtime, &config.log_dirs, &mut found).await?;
            salvage.apply(runtime).await.map_err(advise)?;
            say(format!("{shown} is repaired; the originals are in {}", salvage.shelf().display()));
        }
    }
    Ok(())
}

fn advise(error: io::Error) -> io::Error {
    let advice = match is_out_of_space(&error) {
        true => "Free twice the size of the damaged segments, and run this again",
        false => "It is safe to run this again",
    };
    io::Error::new(error.kind(), format!("{error}. {advice}"))
}
