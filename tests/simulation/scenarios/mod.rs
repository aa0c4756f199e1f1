//! The tests. [`random`] looks for faults; the others each bring about one situation.

mod admin;
mod admission;
mod cluster;
mod compaction;
mod copies;
mod crashes;
mod damage;
mod directories;
mod fixture;
mod full_disk;
mod fuzz;
mod group_versions;
mod groups;
mod limits;
mod peers;
mod random;
mod registry;
mod salvage;
mod verification;
mod versions;
mod waiting;
