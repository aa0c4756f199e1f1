//! Checks of the whole broker, and of its files, against the model.

use std::path::{Path, PathBuf};
use std::time::Duration;

use corelog::storage::layout::{DELETED_SUFFIX, LOG, parse_segment_file};

use super::consumers::{check_offsets, read_to_end};
use super::{Stage, admin};
use crate::model::{Partition, Topic};

/// Ends a run in which no client is left.
pub async fn finale(stage: &Stage) {
    nothing_is_set_aside(stage);
    everything_is_there(stage).await;
    let topic = stage.model.topics.borrow().first().cloned();
    if let Some(topic) = topic {
        admin::delete(stage, &topic).await;
    }
    stage.world.sleep(Duration::from_secs(60)).await;
    assert_eq!(stage.broker.disk.find("/", &DELETED_SUFFIX[1..]), [] as [PathBuf; 0]);
    for directory in stage.broker.disk.find("/", LOG).iter().map(|file| file.parent().unwrap()) {
        let is_its = |it: &super::Target| directory.ends_with(&it.model().borrow().name);
        assert!(stage.all_targets().iter().any(is_its), "{} is left over", directory.display());
    }
    stage.broker.stop().await.unwrap();
    segments_are_whole(stage);
    stage.broker.cut_power();
    stage.broker.start().await.unwrap();
    everything_is_there(stage).await;
}

pub async fn everything_is_there(stage: &Stage) {
    let mut client = stage.broker.connect().await;
    let (targets, deleted) = (stage.all_targets(), stage.model.deleted_topics.borrow().clone());
    let listed = client.topics().await.unwrap();
    assert!(listed.iter().all(|key| !deleted.contains(&key.id)), "a deleted topic is back");
    for target in targets {
        let topic = &target.topic;
        assert!(listed.contains(&topic.key) || topic.doomed.get(), "{:?} is lost", topic.key);
        read_to_end(stage, &mut client, &target, 0).await;
        check_offsets(stage, &mut client, &target).await;
    }
}

pub fn nothing_is_set_aside(stage: &Stage) {
    let paths = stage.broker.disk.walk("/").into_iter();
    let strays: Vec<_> = paths.filter(|path| path.ends_with("set-aside")).collect();
    assert!(strays.is_empty(), "a crash has led to {strays:?}");
}

pub fn has_no_directories(stage: &Stage, topic: &Topic) {
    for partition in &topic.partitions {
        let left = directory_of(stage, &partition.borrow());
        assert_eq!(left, None, "a deleted topic keeps a directory");
    }
}

/// After a clean stop the segments alone hold every record, and nothing else.
pub fn segments_are_whole(stage: &Stage) {
    let disk = &stage.broker.disk;
    for target in stage.all_targets().iter().filter(|target| !target.topic.doomed.get()) {
        let mut model = target.model().borrow_mut();
        let mut end = 0;
        for file in directory_of(stage, &model).iter().flat_map(|it| disk.find(it, LOG)) {
            let base = parse_segment_file(file.file_name().unwrap().to_str().unwrap());
            assert_eq!(base.unwrap().0.0, end, "{} does not follow", file.display());
            end = model.read(end, &disk.read(file), stage.world.now());
        }
        let promised = model.committed();
        model.ends_at(end, promised);
    }
}

fn directory_of(stage: &Stage, partition: &Partition) -> Option<PathBuf> {
    let is_its = |path: &PathBuf| path.ends_with(Path::new(&partition.name));
    stage.broker.disk.walk("/").into_iter().find(is_its)
}
