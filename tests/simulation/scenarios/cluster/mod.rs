//! The tests of a cluster. [`random`] looks for faults; the others each bring about one situation.

mod catching_up;
mod control;
mod deletion;
mod disks;
mod failover;
mod fixture;
mod growth;
mod office;
mod producers;
mod random;
mod repair;
mod stamps;
mod tombstones;
