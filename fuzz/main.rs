//! Runs one of the [`targets`] under libFuzzer. `fuzz/run` builds and starts this.

#![no_main]
// The targets need only a part of the simulator.
#![allow(dead_code, unused_imports)]

#[path = "../tests/simulation/broker.rs"]
mod broker;
#[path = "../tests/simulation/client.rs"]
mod client;
#[path = "../tests/simulation/group_client.rs"]
mod group_client;
#[path = "../tests/simulation/machine/mod.rs"]
mod machine;
mod targets;

use std::path::PathBuf;
use std::sync::LazyLock;
use std::{env, fs, process};

use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
use targets::{TARGETS, Target};

/// What an input may have allocated at once: a batch may decompress to half of this.
const MAX_BYTES: u64 = 2 * corelog::record::MAX_DECOMPRESSED_BYTES as u64 + (32 << 20);

/// Without a target's name, the program lists them.
static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    env::var("FUZZ_TARGET").ok().and_then(|name| Target::named(&name)).unwrap_or_else(|| {
        TARGETS.iter().for_each(|target| println!("{}", target.name));
        process::exit(0)
    })
});

fn write_seeds() {
    let seeds = &*TARGET.seeds;
    let Some(corpus) = env::var_os("FUZZ_CORPUS").map(PathBuf::from) else { return };
    for (number, seed) in seeds.iter().enumerate() {
        fs::write(corpus.join(format!("seed-{number}")), targets::join(seed)).unwrap();
    }
}

fuzz_target!(init: write_seeds(), |input: &[u8]| {
    let peak = allocation_counter::measure(|| TARGET.run(input)).bytes_max;
    assert!(peak <= MAX_BYTES, "the input has {peak} bytes allocated");
});

fuzz_mutator!(|buffer: &mut [u8], size: usize, max_size: usize, seed: u32| {
    let mut rng = fastrand::Rng::with_seed(seed.into());
    if rng.u8(..3) == 0 {
        return fuzzer_mutate(buffer, size, max_size);
    }
    let mutated = TARGET.mutate(&buffer[..size], &mut rng);
    targets::mutation::overwrite(buffer, 0, &mutated);
    mutated.len().min(max_size)
});
