//! The partitions that a fetch asks for, and sessions, which remember them between fetches.
//!
//! A session belongs to its connection. A client that reconnects is told that its session is gone,
//! and starts another, as it must when Kafka has evicted one.
//!
//! A partition that has nothing for the client rests: no fetch looks at it until the client asks for
//! something else of it, or the session's bell says that it has changed.

use std::cell::Cell;
use std::sync::Arc;

use indexmap::IndexMap;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;
use rustc_hash::FxBuildHasher;

use crate::api::topic_ref::{TopicRef, known_epoch};
use crate::ids::{LeaderEpoch, Offset};
use crate::runtime::Runtime;
use crate::shard::{Bell, Fetched};

const FIRST_VERSION_WITH_IDS: i16 = 13;
const NO_SESSION: i32 = 0;
const OPENING_EPOCH: i32 = 0;
const CLOSING_EPOCH: i32 = -1;
/// Roughly what a partition takes in a session, and in a fetch that reads or watches it.
const PARTITION_BYTES: usize = 192;
/// A session of this size is a part of what any connection may hold.
const SMALL_BYTES: usize = 1 << 10;

pub type Key = (TopicRef, i32);

#[derive(Default)]
pub struct Wish {
    pub leader_epoch: Option<LeaderEpoch>,
    pub offset: Offset,
    pub max_bytes: usize,
    /// Whether the bell will hear of its next change.
    pub is_watched: bool,
    /// The high watermark and log start that the client was last told.
    told: Option<(Offset, Offset)>,
    is_due: bool,
    /// The client has taken it out of the session. It keeps its place, which the bell may name.
    is_forgotten: bool,
}

pub struct FetchSession {
    id: i32,
    next_epoch: i32,
    by_id: bool,
    partitions: IndexMap<Key, Wish, FxBuildHasher>,
    forgotten_count: usize,
    /// The places of the partitions that do not rest, in the order in which they are read.
    due: Vec<usize>,
    bell: Arc<Bell>,
    bytes: usize,
    /// Whether there is memory for it to stay, or to wait.
    fits: bool,
}

impl FetchSession {
    /// Takes the session that `request` continues from `kept`, or makes one for it. Beyond
    /// `room_bytes` no session is opened, and one that grows is dropped.
    pub fn open(
        kept: &Cell<Option<Self>>,
        request: &FetchRequest,
        version: i16,
        room_bytes: usize,
        runtime: &impl Runtime,
    ) -> Result<Self, ResponseError> {
        let by_id = version >= FIRST_VERSION_WITH_IDS;
        let mut other = kept.take();
        let named = other.take_if(|session| session.id == request.session_id);
        kept.set(other);
        let room_bytes = room_bytes + named.as_ref().map_or(0, Self::bytes);
        let new = |id| Self {
            id,
            next_epoch: OPENING_EPOCH,
            by_id,
            partitions: IndexMap::default(),
            forgotten_count: 0,
            due: Vec::new(),
            bell: Arc::default(),
            bytes: 0,
            fits: true,
        };
        let mut session = match (request.session_epoch, named) {
            (CLOSING_EPOCH, _) => new(NO_SESSION),
            (OPENING_EPOCH, _) => new((runtime.random() >> 33).max(1) as i32),
            (_, None) => return Err(ResponseError::FetchSessionIdNotFound),
            (_, Some(session)) if session.by_id != by_id => {
                return Err(ResponseError::FetchSessionTopicIdError);
            }
            (epoch, Some(session)) if epoch != session.next_epoch => {
                kept.set(Some(session));
                return Err(ResponseError::InvalidFetchSessionEpoch);
            }
            (_, Some(session)) => session,
        };
        session.next_epoch = session.next_epoch.checked_add(1).unwrap_or(1);
        session.update(request);
        if session.bytes > room_bytes.max(SMALL_BYTES) {
            if !matches!(request.session_epoch, OPENING_EPOCH | CLOSING_EPOCH) {
                return Err(ResponseError::FetchSessionIdNotFound);
            }
            (session.id, session.fits) = (NO_SESSION, false);
        }
        Ok(session)
    }

    fn update(&mut self, request: &FetchRequest) {
        if self.partitions.is_empty() {
            self.partitions.reserve(request.topics.iter().map(|it| it.partitions.len()).sum());
        }
        for topic in &request.topics {
            let reference = TopicRef::new(self.by_id, &topic.topic, topic.topic_id);
            for asked in &topic.partitions {
                let entry = self.partitions.entry((reference.clone(), asked.partition));
                let place = entry.index();
                let wish = entry.or_insert_with(|| {
                    self.bytes += partition_bytes(&reference);
                    Wish::default()
                });
                self.forgotten_count -= usize::from(std::mem::take(&mut wish.is_forgotten));
                wish.leader_epoch = known_epoch(asked.current_leader_epoch);
                wish.offset = Offset(asked.fetch_offset);
                wish.max_bytes = asked.partition_max_bytes.max(0) as usize;
                self.rouse(place);
            }
        }
        for topic in &request.forgotten_topics_data {
            let reference = TopicRef::new(self.by_id, &topic.topic, topic.topic_id);
            topic.partitions.iter().for_each(|&index| self.forget(&(reference.clone(), index)));
        }
        if 2 * self.forgotten_count > self.partitions.len() {
            self.drop_forgotten();
        }
        self.due.retain(|&place| {
            let wish = &mut self.partitions[place];
            wish.is_due = !wish.is_forgotten;
            wish.is_due
        });
    }

    fn rouse(&mut self, place: usize) {
        let wish = &mut self.partitions[place];
        if !wish.is_forgotten && !std::mem::replace(&mut wish.is_due, true) {
            self.due.push(place);
        }
    }

    fn forget(&mut self, key: &Key) {
        if let Some(wish) = self.partitions.get_mut(key).filter(|wish| !wish.is_forgotten) {
            (wish.is_forgotten, wish.told) = (true, None);
            self.forgotten_count += 1;
        }
    }

    /// The others get new places, and so a new bell.
    fn drop_forgotten(&mut self) {
        self.partitions.retain(|_, wish| !wish.is_forgotten);
        self.partitions.shrink_to_fit();
        self.partitions.values_mut().for_each(|it| (it.is_watched, it.is_due) = (false, true));
        self.due = (0..self.partitions.len()).collect();
        (self.forgotten_count, self.bell) = (0, Arc::default());
        self.bytes = self.partitions.keys().map(|(topic, _)| partition_bytes(topic)).sum();
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn may_wait(&self) -> bool {
        self.fits && !self.partitions.is_empty()
    }

    pub fn id(&self) -> i32 {
        self.id
    }

    pub fn is_kept(&self) -> bool {
        self.id != NO_SESSION
    }

    pub fn bell(&self) -> &Arc<Bell> {
        &self.bell
    }

    /// Ends the rest of the partitions that have changed, and has the bell count to `wanted_bytes`.
    pub fn take_changes(&mut self, wanted_bytes: usize) {
        for place in self.bell.take_changed(wanted_bytes) {
            self.partitions[place].is_watched = false;
            self.rouse(place);
        }
    }

    /// The partitions to read, each with its place. Results come in this order.
    pub fn due(&self) -> impl ExactSizeIterator<Item = (usize, &Key, &Wish)> {
        self.due.iter().map(|&place| {
            let (key, wish) = self.partitions.get_index(place).expect("it is a place");
            (place, key, wish)
        })
    }

    pub fn note_watched(&mut self, results: &[Fetched]) {
        for (&place, result) in self.due.iter().zip(results) {
            self.partitions[place].is_watched |= result.is_now_watched;
        }
    }

    /// The results that tell the client something new.
    pub fn to_report<'a>(&'a self, results: &'a [Fetched]) -> Vec<(&'a Key, &'a Fetched)> {
        let news = self.due().zip(results).filter(|((_, _, wish), result)| {
            result.error.is_some()
                || result.records.bytes() > 0
                || wish.told != Some((result.high_watermark, result.log_start))
        });
        news.map(|((_, key, _), result)| (key, result)).collect()
    }

    /// Notes what was reported, and keeps the session if it is one.
    pub fn close(mut self, kept: &Cell<Option<Self>>, results: &[Fetched]) {
        if !self.is_kept() {
            return;
        }
        // Those that were served go to the back, so that none starves behind a full reply.
        let (mut results, mut served) = (results.iter(), Vec::new());
        self.due.retain(|&place| {
            let (wish, result) = (&mut self.partitions[place], results.next().expect("one each"));
            wish.told = Some((result.high_watermark, result.log_start));
            let is_idle = result.error.is_none() && wish.offset >= result.high_watermark;
            wish.is_due = !(is_idle && wish.is_watched);
            let was_served = result.records.bytes() > 0;
            served.extend(was_served.then_some(place));
            wish.is_due && !was_served
        });
        self.due.append(&mut served);
        kept.set(Some(self));
    }
}

fn partition_bytes(topic: &TopicRef) -> usize {
    match topic {
        TopicRef::Name(name) => PARTITION_BYTES + name.len(),
        TopicRef::Id(_) => PARTITION_BYTES,
    }
}
