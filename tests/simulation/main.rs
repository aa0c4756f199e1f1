//! The broker's real wiring on a simulated machine, where a seed decides everything: the order of
//! tasks, the latency of I/O, when the broker crashes and what a power cut leaves.
//!
//! [`machine`] is the hardware, [`broker`] runs corelog on it, [`client`] speaks to that, and
//! [`model`] judges the answers. [`cluster`] does the same for several brokers. [`scenarios`] holds
//! the tests.
//!
//! `CORELOG_SEEDS=17` or `CORELOG_SEEDS=1000..4000` gives the random scenarios other seeds:
//! `CORELOG_SEEDS=17 cargo test --test simulation random_operations`. `tests/simulate` runs many seeds
//! of the random cluster, and `tests/mutate` shows that it can fail.

mod broker;
mod client;
mod cluster;
#[path = "../common/mod.rs"]
mod common;
#[path = "../../fuzz/targets/mod.rs"]
mod fuzz_targets;
mod group_client;
mod machine;
mod model;
mod scenarios;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
