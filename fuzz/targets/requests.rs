//! Requests of every API and version, to a broker that has topics, records and a group.

use std::ops::{Range, RangeInclusive};
use std::sync::LazyLock;
use std::time::Duration;

use bytes::{Buf, Bytes};
use fastrand::Rng;
use kafka_protocol::messages::{
    ApiVersionsRequest, CreatePartitionsRequest, CreateTopicsRequest, RequestHeader,
};
use kafka_protocol::protocol::buf::ByteBuf;
use kafka_protocol::protocol::{Decodable, HeaderVersion, Request};

use super::mutation::{self, overwrite};
use super::samples::{self, APIS};
use super::wire::{BACKGROUND_WORK, WORLD_SEED, Wire, single_node};
use super::{Parts, Target, batch};
use crate::broker::{HOST, PORT};
use crate::machine::simulate;

pub static TARGET: Target = Target {
    name: "requests",
    seeds: LazyLock::new(|| APIS.iter().map(|api| api.frames.clone()).collect()),
    mutate_part: mutate,
    check,
};

/// So many partitions are allowed, and take far longer to make than a run may.
pub const SLOW_COUNTS: RangeInclusive<i32> = 100..=100_000;
/// A request may ask the broker to wait, or not to answer.
const PATIENCE: Duration = Duration::from_millis(300);

/// One of Kafka's APIs, as the protocol library knows it.
pub struct Api {
    pub key: i16,
    /// Valid requests in all versions, without their lengths.
    pub frames: Parts,
    pub header_version: fn(i16) -> i16,
    pub decode_request: fn(&mut Fields, i16) -> bool,
    pub check_reply: fn(Bytes, i16),
}

/// The API and the version that a frame names.
fn identify(mut frame: &[u8]) -> Option<(&'static Api, i16)> {
    let (key, version) = (frame.try_get_i16().ok()?, frame.try_get_i16().ok()?);
    Some((APIS.iter().find(|api| api.key == key)?, version))
}

fn check(frames: Parts) {
    LazyLock::force(&APIS);
    simulate(WORLD_SEED, async move |world| {
        let broker = single_node(&world);
        samples::set_scene(&broker).await;
        let mut connection = None;
        for frame in frames.iter().filter(|frame| !is_slow(frame)) {
            let mut wire = match connection.take() {
                Some(wire) => wire,
                None => Wire::new(&world, world.connect("client", HOST, PORT).await.unwrap()),
            };
            world.expect("sending a request", wire.send(frame)).await;
            if let Some(reply) = world.within(PATIENCE, wire.receive()).await.flatten() {
                assert_eq!(reply[..4], frame[4..8], "a reply has its request's correlation id");
                let (api, version) = identify(frame).expect("only a known API is answered");
                // Whatever its version, this request is refused in version 0.
                let is_refused = api.key == ApiVersionsRequest::KEY && reply[4..6] != [0, 0];
                if fields(frame).is_some() && !is_refused {
                    (api.check_reply)(reply, version);
                }
                connection = Some(wire);
            }
        }
        world.sleep(BACKGROUND_WORK).await;
        broker.kill();
        broker.start().await.expect("no request keeps the broker from starting");
        samples::assert_serves(&broker).await;
    });
}

fn is_slow(frame: &[u8]) -> bool {
    fn read<Q: Request>(frame: &[u8]) -> Option<Q> {
        let (_, version) = identify(frame).filter(|it| it.0.key == Q::KEY)?;
        let bytes = &mut Bytes::copy_from_slice(frame);
        RequestHeader::decode(bytes, <Q as HeaderVersion>::header_version(version)).ok()?;
        Q::decode(bytes, version).ok()
    }
    let created = read::<CreateTopicsRequest>(frame).into_iter().flat_map(|it| it.topics);
    let grown = read::<CreatePartitionsRequest>(frame).into_iter().flat_map(|it| it.topics);
    let mut counts = created.map(|it| it.num_partitions).chain(grown.map(|it| it.count));
    counts.any(|count| SLOW_COUNTS.contains(&count))
}

/// Gives some fields absurd values, in a request that stays well-formed.
fn mutate(frame: &mut Vec<u8>, rng: &mut Rng) {
    let Some((is_compact, mut all)) = fields(frame) else { return mutation::bytes(frame, rng) };
    for _ in 0..rng.usize(1..=3) {
        let Some(field) = rng.choice(&all) else { return };
        let (mut changed, Range { start, end }) = (frame.clone(), field.place.clone());
        if field.has_length {
            let mut value = frame[start..end].to_vec();
            let is_batch = corelog::record::BatchHeader::parse(&value).is_ok();
            if is_batch {
                batch::mutate(&mut value, rng);
                batch::repair(&mut value);
            } else {
                value = mutation::word(rng).into();
            }
            let length = |bytes: usize| match (is_compact, is_batch) {
                (true, _) => mutation::varint(bytes as u64 + 1),
                (false, true) => (bytes as u32).to_be_bytes().into(),
                (false, false) => (bytes as u16).to_be_bytes().into(),
            };
            changed.splice(
                start - length(end - start).len()..end,
                [length(value.len()), value].concat(),
            );
        } else {
            let width = (end - start).min(8);
            overwrite(
                &mut changed,
                start,
                &mutation::number(width, rng).to_be_bytes()[8 - width..],
            );
        }
        if let Some((_, fields)) = fields(&changed) {
            (*frame, all) = (changed, fields);
        }
    }
}

/// Whether a request's lengths are varints, and the fields of its body. `None` if it is malformed.
fn fields(frame: &[u8]) -> Option<(bool, Vec<Field>)> {
    let ((api, version), mut rest) = (identify(frame)?, Bytes::copy_from_slice(frame));
    let header_version = (api.header_version)(version);
    RequestHeader::decode(&mut rest, header_version).ok()?;
    let mut fields = Fields { rest, frame_bytes: frame.len(), seen: Vec::new() };
    (api.decode_request)(&mut fields, version).then_some((header_version >= 2, fields.seen))
}

struct Field {
    place: Range<usize>,
    has_length: bool,
}

/// A buffer that notes where the decoder finds each field.
pub struct Fields {
    rest: Bytes,
    frame_bytes: usize,
    seen: Vec<Field>,
}

impl Fields {
    fn take(&mut self, bytes: usize, has_length: bool) -> Bytes {
        let start = self.frame_bytes - self.rest.len();
        if bytes > 0 || has_length {
            self.seen.push(Field { place: start..start + bytes, has_length });
        }
        self.rest.split_to(bytes)
    }
}

impl Buf for Fields {
    fn remaining(&self) -> usize {
        self.rest.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.rest
    }

    fn advance(&mut self, bytes: usize) {
        self.take(bytes, false);
    }
}

impl ByteBuf for Fields {
    fn peek_bytes(&mut self, range: Range<usize>) -> Bytes {
        self.rest.slice(range)
    }

    fn get_bytes(&mut self, bytes: usize) -> Bytes {
        self.take(bytes, true)
    }
}
