//! Logs on disk. A [`Store`] is one shard's part of one data directory.
//!
//! An append lands in its log's tail in memory. `commit` makes it durable, through the journal
//! or, when it is large, through `writeback` into its segment. A `checkpoint` writes all tails
//! to their segments and frees the journal, at a `pace` that spares commits;
//! `recovery` starts from the last one.
//! `retention` and `compaction` shrink a log, and `tidy` then has its files follow.
//! `space` keeps the disk from filling up.
//!
//! A follower's log takes a `copy` of its leader's batches, once `alignment` has made it a prefix
//! of the leader's `outline`. That may take a `cut`.
//!
//! Readers and the `scrub` go through `verify`, which notes `damage`. A cluster mends that with a
//! `loan`, or by the log's `renewal`; an operator has the `salvage`.

mod alignment;
mod cache;
mod census;
mod checkpoint;
mod chunk;
mod commit;
mod compaction;
mod concurrent;
mod config;
mod copy;
mod cut;
mod damage;
mod deferred;
pub mod directory;
mod format1;
pub mod identity;
pub mod index;
mod index_files;
mod journal;
mod label;
pub mod layout;
mod loan;
mod log;
mod outline;
mod overhead;
mod pace;
mod producers;
mod read;
mod recovering;
mod recovery;
mod renewal;
mod reopening;
mod retention;
pub mod salvage;
mod scan;
mod scrub;
mod search;
pub mod segment;
mod space;
mod store;
mod summary;
mod tail;
mod tidy;
mod verify;
mod window;
mod writeback;

pub use chunk::Records;
pub use config::{CompactionConfig, LogConfig};
pub use copy::CopyError;
pub use loan::Loan;
pub use log::{AppendError, Appended, Log, LogObserver, LogSpec};
pub use outline::{Origin, Outline};
pub use producers::SequenceError;
pub use read::{ReadError, Reading};
pub use recovery::{Claim, Recovered};
pub use reopening::Recourse;
pub use search::Found;
pub use space::{Room, is_out_of_space};
pub use store::{Store, StoreLimits};
