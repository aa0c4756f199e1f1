//! What a handler leaves for its host to do: batches to append, and replies to others' requests.

use bytes::Bytes;
use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::records::Record;
use crate::record::{BatchBuilder, Codec};

/// A batch ends once it has this much, so that deleting many commits makes no huge one.
const BATCH_BYTES: usize = 1 << 20;
const KEPT_BUFFER_BYTES: usize = 1024;

/// A reply that depends on other members. It fails if the coordinator is discarded first.
pub type Promise<T> = oneshot::Receiver<T>;
pub type Waiter<T> = oneshot::Sender<T>;

/// Fulfils a [`Promise`] when it is called.
pub type Answer = Box<dyn FnOnce()>;

#[derive(Default)]
pub struct Effects {
    pub batches: SmallVec<[Bytes; 1]>,
    /// To be given once the batches, and all before them, are committed.
    pub answers: Vec<Answer>,
}

#[derive(Default)]
pub struct Output {
    effects: Effects,
    open: Option<BatchBuilder>,
    key: Vec<u8>,
    value: Vec<u8>,
}

impl Output {
    pub fn write(&mut self, record: &Record<'_>, timestamp: i64) {
        record.encode(&mut self.key, &mut self.value);
        let value = Some(&self.value[..]).filter(|value| !value.is_empty());
        let batch = self.open.get_or_insert_with(|| BatchBuilder::new(Codec::None));
        batch.push(timestamp, Some(&self.key), value, &[]);
        if batch.size() >= BATCH_BYTES {
            self.seal();
        }
        for buffer in [&mut self.key, &mut self.value] {
            buffer.clear();
            buffer.shrink_to(KEPT_BUFFER_BYTES);
        }
    }

    pub fn answer<T: 'static>(&mut self, waiter: Waiter<T>, reply: T) {
        self.effects.answers.push(Box::new(move || _ = waiter.send(reply)));
    }

    pub fn take(&mut self) -> Effects {
        self.seal();
        std::mem::take(&mut self.effects)
    }

    fn seal(&mut self) {
        self.effects.batches.extend(self.open.take().map(BatchBuilder::finish));
    }
}
