//! `corelog repair` on the directory of a single node.

use std::cell::RefCell;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;

use corelog::ids::Offset;
use corelog::node::repair::repair;
use corelog::record::{self, BatchBuilder, Codec, batches};
use corelog::runtime::BLOCK_BYTES;
use corelog::storage::layout::{LOG, OFFSET_INDEX, UNAPPLIED};

use super::damage::{
    commit_to_journal_and_cut_power, damage_bypass_write, fill_past_checkpoint_and_cut_power,
    remove_checkpoints,
};
use super::fixture::{Fixture, SMALL_BYTES, TOPIC, with_broker, with_segments_of};
use super::verification::{BASE_OFFSET_BYTE, EPOCH_BYTE};
use crate::broker::{Broker, DATA};
use crate::machine::{Disk, Machine, READ_ERROR, Step};

/// Returns what it has said, unless it was cut off after so many `steps` of the disk.
pub async fn repair_for(broker: &Broker, is_dry_run: bool, steps: usize) -> Option<String> {
    try_repair(broker, is_dry_run, steps, |_| ()).await.map(Result::unwrap)
}

/// `on_finding` runs between the plan and the first change.
async fn try_repair(
    broker: &Broker,
    is_dry_run: bool,
    steps: usize,
    on_finding: impl Fn(&Disk) + 'static,
) -> Option<io::Result<String>> {
    let (world, config) = (&broker.world, broker.config.borrow().clone());
    let process = world.new_process();
    world.boot(&broker.host, process);
    let machine = Machine { world: world.clone(), disk: broker.disk.clone(), process };
    let (said, zookeeper) =
        (Rc::new(RefCell::new(String::new())), broker.zookeeper_client(process));
    let lines = said.clone();
    let work = world.spawn(process, async move {
        let say = |line: String| {
            on_finding(&machine.disk);
            lines.borrow_mut().extend([&line, "\n"]);
        };
        repair(&machine, &config, zookeeper, is_dry_run, say).await
    });
    let finished = broker.for_steps(&Step::ALL, steps, work).await;
    world.kill(process);
    finished.map(|outcome| outcome.map(|()| said.take()))
}

pub async fn run_repair(broker: &Broker) -> String {
    repair_for(broker, false, 1 << 30).await.unwrap()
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
        fill_past_checkpoint_and_cut_power(it).await;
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
        let (files, size) = (it.segments(0), it.batch_bytes());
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
        damage_bypass_write(it).await;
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
        fill_past_checkpoint_and_cut_power(it).await;
        it.disk.flip_byte(it.world.pick(&it.disk.find(DATA, "checkpoint")), 20);
        let said = run_repair(&it.broker).await;
        assert!(said.contains("is repaired") && !said.contains("lost"), "{said}");
        assert_serves_without(it, &[]).await;
    });
}

#[test]
fn a_repair_can_be_cut_off_at_any_step_and_repeated() {
    with_broker(async |it| {
        fill_past_checkpoint_and_cut_power(it).await;
        let file = it.segments(0).remove(0);
        it.disk.flip_byte(&file, it.batch_bytes() + 100);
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

#[test]
fn damage_that_a_start_without_checkpoints_has_found_is_not_taken_for_a_torn_write() {
    with_segments_of(1 << 30, async |it| {
        it.fill(10).await;
        it.stop().await;
        remove_checkpoints(it);
        it.disk.flip_byte(&it.segments(0)[0], it.batch_bytes() + 100);
        it.start().await;
        it.stop().await;
        assert!(run_repair(&it.broker).await.contains("events-0: offsets 2 to 3 are lost"));
        assert_serves_without(it, &[(2, 4)]).await;
    });
}

#[test]
fn a_damaged_offset_or_epoch_costs_no_batch_even_without_a_checkpoint() {
    let flips = [(0, 0x80), (BASE_OFFSET_BYTE - 1, 1), (BASE_OFFSET_BYTE, 2), (EPOCH_BYTE, 0x10)];
    // The first, a middle and the last batch of a segment, and one of the last segment.
    for (segment, batch) in [(0, 0), (0, 3), (0, 7), (2, 1)] {
        with_broker(async move |it| {
            it.fill(20).await;
            it.stop().await;
            let (file, position) = (it.segments(0).remove(segment), batch * it.batch_bytes());
            for (byte, bit) in flips {
                remove_checkpoints(it);
                it.disk.edit(&file, |bytes| bytes[position + byte] ^= bit);
                let said = run_repair(&it.broker).await;
                assert!(said.contains(".log: damaged") && !said.contains("offsets"), "{said}");
                assert!(it.segment_bytes(0) == it.logs[0], "byte {byte} of batch {batch}");
            }
            assert_serves_without(it, &[]).await;
        });
    }
}

#[test]
fn a_batch_within_a_damaged_batchs_value_is_not_salvaged() {
    with_broker(async |it| {
        let mut inner = it.next_batch(0, 100).to_vec();
        record::stamp(&mut inner, Offset(4), it.broker.leader_epoch(TOPIC));
        it.fill(1).await;
        let mut outer = BatchBuilder::new(Codec::None);
        outer.push(0, None, Some(&inner), &[]);
        let outer = outer.finish();
        let offset = it.client().await.produce(&it.topic, 0, &outer).await.unwrap();
        it.acknowledged(0, &outer, offset);
        it.fill(3).await;
        it.stop().await;
        it.disk.flip_byte(&it.segments(0)[0], it.batch_bytes() + 30);
        assert!(run_repair(&it.broker).await.contains("events-0: offset 2 is lost\n"));
        assert_serves_without(it, &[(2, 3)]).await;
    });
}

#[test]
fn an_index_that_was_rebuilt_up_to_the_damage_does_not_close_later_gaps() {
    with_broker(async |it| {
        it.fill(20).await;
        it.stop().await;
        let (file, size) = (it.segments(0).remove(0), it.batch_bytes());
        it.disk.flip_byte(&file, 5 * size + 100);
        run_repair(&it.broker).await;
        it.start().await;
        it.stop().await;
        it.disk.flip_byte(&file, size + 100);
        it.disk.delete(file.with_extension(OFFSET_INDEX));
        it.start().await;
        assert!(it.read(0).await.1.is_err());
        it.stop().await;
        run_repair(&it.broker).await;
        assert_serves_without(it, &[(2, 4), (10, 12)]).await;
    });
}

#[test]
fn a_repair_that_cannot_write_or_read_again_leaves_all_as_it_was() {
    for is_full in [true, false] {
        with_broker(async move |it| {
            it.fill(20).await;
            it.stop().await;
            let file = it.segments(0).remove(0);
            it.disk.flip_byte(&file, it.batch_bytes() + 100);
            let before = all_files(it);
            let harm = move |disk: &Disk| match is_full {
                true => disk.capacity_bytes.set(Some(disk.used_bytes() + 4 * BLOCK_BYTES as u64)),
                false => _ = disk.wear.bad_block.replace(Some((file.clone(), 0))),
            };
            let error = try_repair(&it.broker, false, 1 << 30, harm).await.unwrap().unwrap_err();
            let expected = if is_full { "Free twice the size" } else { READ_ERROR };
            assert!(error.to_string().contains(expected), "{error}");
            assert!(all_files(it) == before);
            it.disk.capacity_bytes.set(None);
            it.disk.wear.bad_block.take();
            run_repair(&it.broker).await;
            assert_serves_without(it, &[(2, 4)]).await;
        });
    }
}

#[test]
fn the_original_keeps_the_blocks_that_could_not_be_read() {
    with_broker(async |it| {
        it.fill(20).await;
        it.stop().await;
        let file = it.segments(0).remove(0);
        let original = it.disk.read(&file);
        it.disk.wear.bad_block.replace(Some((file, 0)));
        let said = run_repair(&it.broker).await;
        assert!(said.contains(READ_ERROR) && said.contains("offsets 0 to 7 are lost"), "{said}");
        it.disk.wear.bad_block.take();
        assert!(it.disk.read(&it.disk.find("/data/set-aside", LOG)[0]) == original);
        assert_serves_without(it, &[(0, 8)]).await;
    });
}
