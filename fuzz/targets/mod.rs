//! What is fuzzed. A target takes any bytes, and panics if corelog mishandles them.
//!
//! Two drivers share these: `fuzz/main.rs` with libFuzzer, and the simulation's `fuzz` scenario.

mod batch;
mod files;
mod group_records;
mod handshake;
mod impostor;
mod index;
pub mod mutation;
mod peer_frames;
mod requests;
mod samples;
mod wire;

use std::sync::LazyLock;

use fastrand::Rng;

/// An input is a list of parts, such as frames or lines. Lengths would not survive a mutation.
const SEPARATOR: &[u8] = b"\xfePART";
const MAX_PARTS: usize = 32;

pub type Parts = Vec<Vec<u8>>;

pub struct Target {
    pub name: &'static str,
    /// Valid inputs to start from.
    pub seeds: LazyLock<Vec<Parts>>,
    /// Changes one part, with some knowledge of its format.
    mutate_part: fn(&mut Vec<u8>, &mut Rng),
    pub check: fn(Parts),
}

pub static TARGETS: [&Target; 13] = [
    &batch::TARGET,
    &group_records::TARGET,
    &index::TARGET,
    &files::INDEX_FILES,
    &files::SEGMENT,
    &files::JOURNAL,
    &files::CHECKPOINT,
    &files::METADATA,
    &peer_frames::TARGET,
    &handshake::TARGET,
    &impostor::BROKER,
    &impostor::CONTROLLER,
    &requests::TARGET,
];

impl Target {
    pub fn named(name: &str) -> Option<&'static Self> {
        TARGETS.into_iter().find(|target| target.name == name)
    }

    pub fn run(&self, input: &[u8]) {
        (self.check)(split(input));
    }

    pub fn mutate(&self, input: &[u8], rng: &mut Rng) -> Vec<u8> {
        let mut parts = split(input);
        while rng.u8(..4) == 0 {
            let stranger = rng.choice(&*self.seeds).and_then(|seed| rng.choice(seed));
            parts.insert(rng.usize(..=parts.len()), stranger.expect("a seed has parts").clone());
        }
        if parts.len() > 1 && rng.u8(..8) == 0 {
            parts.remove(rng.usize(..parts.len()));
        }
        for _ in 0..rng.usize(1..=parts.len() + 1) {
            let chosen = rng.usize(..parts.len());
            match rng.u8(..8) {
                0 => mutation::bytes(&mut parts[chosen], rng),
                _ => (self.mutate_part)(&mut parts[chosen], rng),
            }
        }
        join(&parts)
    }
}

pub fn join(parts: &Parts) -> Vec<u8> {
    parts.join(SEPARATOR)
}

/// Gives at least one part.
fn split(mut input: &[u8]) -> Parts {
    let mut parts = Parts::new();
    while let Some(end) = memchr::memmem::find(input, SEPARATOR) {
        parts.push(input[..end].to_vec());
        input = &input[end + SEPARATOR.len()..];
    }
    parts.push(input.to_vec());
    parts.truncate(MAX_PARTS);
    parts
}

/// Takes the first part, whose first byte chooses among a target's variants.
fn take_mode(parts: &mut Parts) -> u8 {
    parts.remove(0).first().copied().unwrap_or(0)
}
