//! `corelog repair` on the directory of a single node.

use std::cell::RefCell;
use std::path::PathBuf;
use std::rc::Rc;

use corelog::node::repair::repair;
use corelog::record::batches;
use corelog::runtime::BLOCK_BYTES;
use corelog::storage::layout::{LOG, UNAPPLIED};

use super::damage::commit_to_journal_and_cut_power;
use super::fixture::{Fixture, LARGE_BYTES, SMALL_BYTES, with_broker, with_segments_of};
use super::verification::{BASE_OFFSET_BYTE, EPOCH_BYTE};
use crate::broker::{Broker, DATA};
use crate::machine::{Machine, Step};

/// Returns what it has said, unless it was cut off after so many `steps` of the disk.
pub async fn repair_for(broker: &Broker, is_dry_run: bool, steps: usize) -> Option<String> {
    let (world, config) = (&broker.world, broker.config.borrow().clone());
    let process = world.new_process();
    world.boot(&broker.host, process);
    let machine = Machine { world: world.clone(), disk: broker.disk.clone(), process };
    let (said, zookeeper) =
        (Rc::new(RefCell::new(String::new())), broker.zookeeper_client(process));
    let lines = said.clone();
    let work = world.spawn(process, async move {
        let say = |line: String| lines.borrow_mut().extend([&line, "\n"]);
        repair(&machine, &config, zookeeper, is_dry_run, say).await.unwrap();
    });
    let finished = broker.for_steps(&Step::ALL, steps, work).await;
    world.kill(process);
    finished.map(|()| said.take())
}

pub async fn run_repair(broker: &Broker) -> String {
    repair_for(broker, false, 1 << 30).await.unwrap()
}

fn batch_bytes(it: &Fixture) -> usize {
    batches(&it.logs[0]).next().unwrap().bytes().len()
}

fn all_files(it: &Fixture) -> Vec<(Vec<u8>, PathBuf)> {
    let kinds = [LOG, UNAPPLIED, "cleaned", "checkpoint", "journal", "index", "metadata"];
    let files = kinds.into_iter().flat_map(|kind| it.disk.find(DATA, kind));
    files.map(|file| (it.disk.read(&file), file)).collect()
}

/// Checks that partition 0 lacks just the batches in `lost`, through a clean stop and a power cut.
async fn assert_serves_without(it: &mut Fixture, lost: &[(i64, i64)]) {
    let kept = batches(&it.logs[0]).filter(|batch| {
        !lost.iter().any(|it| (it.0..it.1).contains(&batch.header().base_offset().0))
    });
    let (kept, end) = (Vec::from_iter(kept.flat_map(|it| it.bytes()).copied()), it.end(0));
    it.start().await;
    let before = it.logs[0].len();
    it.append(0, SMALL_BYTES).await.unwrap();
    assert!(it.end(0) > end);
    it.logs[0].splice(..before, kept);
    it.assert_all_work().await;
    it.broker.cut_power();
    it.start().await;
    it.assert_all_work().await;
    it.stop().await;
    assert_eq!(run_repair(&it.broker).await, "/data needs no repair\n");
}

#[test]
fn a_sound_directory_is_left_alone_and_so_is_any_in_a_dry_run() {
    with_broker(async |it| {
        it.fill(20).await;
        it.idle().await;
        it.fill(3).await;
        it.broker.cut_power();
        let before = all_files(it);
        assert_eq!(run_repair(&it.broker).await, "/data needs no repair\n");
        assert!(all_files(it) == before);

        it.disk.flip_byte(&it.segments(0)[0], 100);
        let before = (all_files(it), it.disk.walk(DATA));
        let said = repair_for(&it.broker, true, 1 << 30).await.unwrap();
        assert!(
            said.contains("events-0: offsets 0 to 1 are lost") && said.contains("needs repair")
        );
        assert!((all_files(it), it.disk.walk(DATA)) == before);
    });
}

#[test]
fn every_whole_batch_is_salvaged_and_the_original_is_kept() {
    with_broker(async |it| {
        it.fill(20).await;
        it.stop().await;
        let (files, size) = (it.segments(0), batch_bytes(it));
        it.disk.edit(&files[0], |bytes| {
            bytes[size + BASE_OFFSET_BYTE] ^= 4;
            bytes[2 * size + EPOCH_BYTE] ^= 1;
            // From within one batch into the header of the next.
            bytes[4 * size - 100..4 * size + 30].fill(0);
        });
        let original = it.disk.read(&files[0]);
        it.disk.delete(&files[1]);
        it.disk.edit(&files[2], |bytes| bytes.truncate(bytes.len() - 1));

        let said = run_repair(&it.broker).await;
        let losses = Vec::from_iter(said.lines().filter(|line| line.ends_with("lost")));
        let lost = [(6, 10), (16, 32), (38, 40)];
        let named = |(from, until)| format!("events-0: offsets {from} to {} are lost", until - 1);
        assert_eq!(losses, lost.map(named));
        assert!(it.disk.read(&it.disk.find("/data/set-aside", LOG)[0]) == original);
        assert_eq!(run_repair(&it.broker).await, "/data needs no repair\n");
        assert_serves_without(it, &lost).await;
    });
}

#[test]
fn unapplied_batches_get_the_offsets_that_they_had() {
    with_segments_of(1 << 30, async |it| {
        it.idle().await;
        it.append(0, LARGE_BYTES).await.unwrap();
        it.append(0, SMALL_BYTES).await.unwrap();
        it.broker.cut_power();
        it.disk.flip_byte(&it.segments(0)[0], 5000);
        it.start().await;
        it.stop().await;
        assert_eq!(it.disk.find(it.directory(0), UNAPPLIED).len(), 1);

        assert!(run_repair(&it.broker).await.contains("events-0: offsets 0 to 1 are lost"));
        assert_eq!(it.disk.find("/data/set-aside", UNAPPLIED).len(), 1);
        assert_serves_without(it, &[(0, 2)]).await;
    });
}

#[test]
fn a_corrupt_journal_loses_only_its_corrupt_commit() {
    with_broker(async |it| {
        let journal = commit_to_journal_and_cut_power(it, 3).await;
        it.disk.flip_byte(journal, BLOCK_BYTES + 600);
        assert!(it.refusal().await.contains("corelog repair"));
        let said = run_repair(&it.broker).await;
        assert!(
            said.contains("the journal is corrupt") && said.contains("offsets 2 to 3 are lost")
        );
        assert_eq!(it.disk.find("/data/set-aside", "checkpoint").len(), 2);
        assert_serves_without(it, &[(2, 4)]).await;
    });
}

#[test]
fn a_corrupt_checkpoint_loses_nothing() {
    with_broker(async |it| {
        it.fill(20).await;
        it.idle().await;
        it.fill(3).await;
        it.broker.cut_power();
        it.disk.flip_byte(it.world.pick(&it.disk.find(DATA, "checkpoint")), 20);
        let said = run_repair(&it.broker).await;
        assert!(said.contains("is repaired") && !said.contains("lost"), "{said}");
        assert_serves_without(it, &[]).await;
    });
}

#[test]
fn a_repair_can_be_cut_off_at_any_step_and_repeated() {
    with_broker(async |it| {
        it.fill(20).await;
        it.idle().await;
        it.fill(3).await;
        it.broker.cut_power();
        let file = it.segments(0).remove(0);
        it.disk.flip_byte(&file, batch_bytes(it) + 100);
        let original = it.disk.read(&file);
        let mut steps = 1;
        while repair_for(&it.broker, false, steps).await.is_none() {
            if it.world.one_in(2) {
                it.broker.cut_power();
            }
            steps += 1;
        }
        assert!(steps > 10);
        assert!(it.disk.read(&it.disk.find("/data/set-aside", LOG)[0]) == original);
        assert_serves_without(it, &[(2, 4)]).await;
    });
}
