//! One log during recovery, and what the journal adds to it.

use std::rc::Rc;

use bytes::Bytes;

use super::journal::Entry;
use super::log::Log;
use super::summary::Summary;
use crate::ids::Offset;
use crate::record::{BatchHeader, batches};

pub struct Recovering {
    pub log: Rc<Log>,
    /// What a damaged log keeps for the next start.
    pub checkpointed: Summary,
    pub known_flushed: Offset,
    /// Whether the journal is to vouch for the epochs that the segments have beyond the checkpoint.
    pub checks_epochs: bool,
    pub damage: Option<String>,
    pub leftover: Leftover,
    /// The journal's batches for a damaged log.
    pub unapplied: Vec<u8>,
}

/// What a killed broker may have left undone in a log's last segment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Leftover {
    Nothing,
    /// Batches beyond the checkpoint.
    Unflushed,
    /// That, and a torn or unknown end to cut, or a name that is not durable.
    Unsettled,
}

impl Leftover {
    /// `ends_cleanly` says that the file is known to hold only zeros after what was `found`.
    pub fn of(checkpointed: &Summary, found: &Summary, ends_cleanly: bool) -> Self {
        let known = checkpointed.active();
        if !ends_cleanly || known.is_empty() || known.base != found.active().base {
            Self::Unsettled
        } else if found.end == checkpointed.end {
            Self::Nothing
        } else {
            Self::Unflushed
        }
    }
}

impl Recovering {
    pub fn new(log: Rc<Log>) -> Self {
        let checkpointed = log.state.borrow().summary.clone();
        let known_flushed = checkpointed.end;
        Self {
            log,
            checkpointed,
            known_flushed,
            checks_epochs: false,
            damage: None,
            leftover: Leftover::Nothing,
            unapplied: vec![],
        }
    }

    /// Without a checkpoint, the journal's latest generation is the one that counts.
    pub fn learn_generation(&mut self, entry: Entry<'_>) {
        let generation = &mut self.log.state.borrow_mut().summary.generation;
        *generation = entry.generation.max(*generation);
    }

    pub fn replay(&mut self, entry: &Entry<'_>, now_ms: i64) {
        let state = &mut *self.log.state.borrow_mut();
        if entry.generation != state.summary.generation {
            return;
        }
        for batch in batches(entry.batches) {
            let (header, end) = (batch.header(), state.summary.end);
            if self.checks_epochs
                && header.next_offset() > self.checkpointed.end
                && contradicts(header, &state.summary)
            {
                let (path, base) = (self.log.directory.display(), header.base_offset());
                self.damage.get_or_insert_with(|| {
                    format!("{path}: a batch at or before offset {base} has a wrong leader epoch")
                });
            }
            // Where the log is known to have had batches, a gap is a loss.
            let follows = state.summary.admits(header)
                && (header.base_offset() <= end || self.known_flushed <= end);
            if follows && self.damage.is_none() && self.unapplied.is_empty() {
                state.push_replayed(Bytes::copy_from_slice(batch.bytes()), now_ms);
            } else if header.next_offset() > state.summary.end {
                self.unapplied.extend_from_slice(batch.bytes());
            }
        }
        self.known_flushed = self.known_flushed.max(entry.end);
    }
}

/// Whether a batch from the journal, whose checksum covers its epoch, shows one of the log's wrong.
fn contradicts(batch: &BatchHeader, log: &Summary) -> bool {
    match batch.next_offset() <= log.end {
        true => !log.confirms_epoch(batch),
        false => Some(batch.leader_epoch()) < log.last_epoch(),
    }
}
