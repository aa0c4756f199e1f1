//! The partitions that a fetch asks for, and sessions, which remember them between fetches.
//!
//! A session belongs to its connection. A client that reconnects is told that its session is gone,
//! and starts another, as it must when Kafka has evicted one.

use std::cell::Cell;

use indexmap::IndexMap;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::FetchRequest;
use rustc_hash::{FxBuildHasher, FxHashSet};

use crate::api::topic_ref::{TopicRef, known_epoch};
use crate::ids::{LeaderEpoch, Offset};
use crate::runtime::Runtime;
use crate::shard::Fetched;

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
    /// The high watermark and log start that the client was last told.
    told: Option<(Offset, Offset)>,
    just_served: bool,
}

pub struct FetchSession {
    id: i32,
    next_epoch: i32,
    by_id: bool,
    partitions: IndexMap<Key, Wish, FxBuildHasher>,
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
        let known = self.len();
        for topic in &request.topics {
            let reference = TopicRef::new(self.by_id, &topic.topic, topic.topic_id);
            for asked in &topic.partitions {
                let wish = self.partitions.entry((reference.clone(), asked.partition)).or_default();
                wish.leader_epoch = known_epoch(asked.current_leader_epoch);
                wish.offset = Offset(asked.fetch_offset);
                wish.max_bytes = asked.partition_max_bytes.max(0) as usize;
            }
        }
        let forgotten = request.forgotten_topics_data.iter().flat_map(|topic| {
            let reference = TopicRef::new(self.by_id, &topic.topic, topic.topic_id);
            topic.partitions.iter().map(move |&index| (reference.clone(), index))
        });
        let forgotten: FxHashSet<Key> = forgotten.collect();
        if !forgotten.is_empty() {
            self.partitions.retain(|key, _| !forgotten.contains(key));
            self.partitions.shrink_to(2 * self.len());
        }
        if self.len() != known || !forgotten.is_empty() {
            let names = self.partitions.keys().map(|(topic, _)| match topic {
                TopicRef::Name(name) => name.len(),
                TopicRef::Id(_) => 0,
            });
            self.bytes = self.len() * PARTITION_BYTES + names.sum::<usize>();
        }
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

    pub fn len(&self) -> usize {
        self.partitions.len()
    }

    pub fn partitions(&self) -> impl Iterator<Item = (&Key, &Wish)> {
        self.partitions.iter()
    }

    /// The results that tell the client something new.
    pub fn to_report<'a>(&'a self, results: &'a [Fetched]) -> Vec<(&'a Key, &'a Fetched)> {
        let news = self.partitions().zip(results).filter(|((_, wish), result)| {
            result.error.is_some()
                || result.records.bytes() > 0
                || wish.told != Some((result.high_watermark, result.log_start))
        });
        news.map(|((key, _), result)| (key, result)).collect()
    }

    /// Notes what was reported, and keeps the session if it is one.
    pub fn close(mut self, kept: &Cell<Option<Self>>, results: &[Fetched]) {
        if self.id == NO_SESSION {
            return;
        }
        for (wish, result) in self.partitions.values_mut().zip(results) {
            wish.told = Some((result.high_watermark, result.log_start));
            wish.just_served = result.records.bytes() > 0;
        }
        // Those that were served go to the back, so that none starves behind a full reply.
        if !self.partitions.values().is_sorted_by_key(|wish| wish.just_served) {
            self.partitions.sort_by_key(|_, wish| wish.just_served);
        }
        kept.set(Some(self));
    }
}
