//! The targets of `fuzz/`, under a seeded mutator. `fuzz/run` searches further, guided by coverage.

use fastrand::Rng;

use super::random::for_each_seed;
use crate::fuzz_targets::{TARGETS, Target, join, mutation};

/// Each seed mutates `inputs` of the target's own, which take turns.
fn fuzz(name: &str, seeds: u64, inputs: u64) {
    let target = Target::named(name).unwrap();
    for_each_seed(0..seeds, |seed| {
        let mut rng = Rng::with_seed(seed);
        for turn in seed * inputs..(seed + 1) * inputs {
            let valid = &target.seeds[turn as usize % target.seeds.len()];
            target.run(&target.mutate(&join(valid), &mut rng));
        }
        0
    });
}

macro_rules! targets {
    ($($name:ident: $seeds:literal * $inputs:literal,)*) => {
        $(
            #[test]
            fn $name() {
                fuzz(stringify!($name), $seeds, $inputs);
            }
        )*

        #[test]
        fn every_target_is_run() {
            assert_eq!(TARGETS.map(|target| target.name), [$(stringify!($name)),*]);
        }
    };
}

targets! {
    batch: 20 * 100,
    group_records: 20 * 100,
    index: 20 * 100,
    index_files: 16 * 1,
    segment: 36 * 1,
    journal: 32 * 1,
    checkpoint: 40 * 1,
    metadata: 32 * 1,
    peer_frames: 20 * 100,
    handshake: 20 * 10,
    from_broker: 28 * 1,
    from_controller: 20 * 1,
    requests: 58 * 1,
}

/// Runs each of a target's own inputs that has `valid`, with `absurd` in its place.
fn replace(name: &str, valid: &[u8], absurd: &[u8]) {
    let (target, mut has_run) = (Target::named(name).unwrap(), false);
    for mut input in target.seeds.iter().map(join) {
        if let Some(at) = memchr::memmem::rfind(&input, valid) {
            input.splice(at..at + valid.len(), absurd.iter().copied());
            target.run(&input);
            has_run = true;
        }
    }
    assert!(has_run, "no input of {name} has {}", valid.escape_ascii());
}

#[test]
fn a_broker_without_shards_is_refused() {
    replace("from_broker", br#""shards":1"#, br#""shards":0"#);
    replace("from_controller", br#""shards":1,"#, br#""shards":0,"#);
}

#[test]
fn metadata_with_impossible_values_is_refused() {
    replace("metadata", br#"_ids":0"#, br#"_ids":9223372036854775807"#);
    replace("metadata", br#""e":0"#, br#""e":2147483647"#);
    replace("metadata", br#""r":[1]"#, br#""r":[]"#);
    replace("metadata", br#""name":"events""#, br#""name":"../events""#);
}

#[test]
fn a_leader_with_impossible_offsets_is_refused() {
    replace("from_broker", &30i64.to_le_bytes(), &i64::MIN.to_le_bytes());
    replace("from_broker", &1_800_000_000_000i64.to_le_bytes(), &i64::MIN.to_le_bytes());
}

#[test]
fn any_number_of_a_checkpoint_may_be_huge() {
    let target = Target::named("checkpoint").unwrap();
    let [mode, file] = &target.seeds[1][..] else { panic!("a checkpoint is one part") };
    let numbers: Vec<_> = file.split_inclusive(|byte| byte & 0x80 == 0).collect();
    let huge = mutation::varint(u32::MAX.into());
    for at in 0..numbers.len() {
        let forged = [&numbers[..at], &[&huge[..]], &numbers[at + 1..]].concat().concat();
        (target.check)(vec![mode.clone(), forged]);
    }
}
