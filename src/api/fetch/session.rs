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
/// A session that grows past this is dropped.
const MAX_PARTITIONS: usize = 200_000;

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
}

impl FetchSession {
    /// Takes the session that `request` continues from `kept`, or makes one for it.
    pub fn open(
        kept: &Cell<Option<Self>>,
        request: &FetchRequest,
        version: i16,
        runtime: &impl Runtime,
    ) -> Result<Self, ResponseError> {
        let by_id = version >= FIRST_VERSION_WITH_IDS;
        let mut other = kept.take();
        let named = other.take_if(|session| session.id == request.session_id);
        kept.set(other);
        let new =
            |id| Self { id, next_epoch: OPENING_EPOCH, by_id, partitions: IndexMap::default() };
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
        if session.len() > MAX_PARTITIONS {
            return Err(ResponseError::FetchSessionIdNotFound);
        }
        Ok(session)
    }

    fn update(&mut self, request: &FetchRequest) {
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
        }
    }

    pub fn id(&self) -> i32 {
        self.id
    }

    pub fn len(&self) -> usize {
        self.partitions.len()
    }

    pub fn is_empty(&self) -> bool {
        self.partitions.is_empty()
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
