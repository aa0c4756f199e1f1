//! The handshake's frames and rules, without I/O.

use std::ops::RangeInclusive;

use bytes::Bytes;

use super::encode::Builder;
use super::frame::{MARK, Opened, Payload, is_hello, seal};
use super::secret::random_bits;
use super::{PeerError, Secret, decode, encode, wire};
use crate::ids::{BrokerId, BrokerRun, ClusterId, Incarnation, ShardId};
use crate::transport::Frame;

/// The versions of the protocol that this release speaks.
pub const VERSIONS: RangeInclusive<u16> = 1..=1;

/// Who this broker is, and what shows that it belongs to its cluster.
#[derive(Clone, Debug)]
pub struct Credentials {
    pub cluster: ClusterId,
    pub secret: Secret,
    pub run: BrokerRun,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Control,
    Poll,
    /// Names the shard that is to get the connection.
    Replication(ShardId),
    /// For one loan from that shard.
    Lending(ShardId),
}

/// One side's first words.
#[derive(Clone)]
pub struct Greeting {
    versions: RangeInclusive<u16>,
    cluster: ClusterId,
    pub run: BrokerRun,
    to: BrokerId,
    /// `None` if it is one that only a later release knows.
    pub purpose: Option<Purpose>,
    /// As it was sent, so that the proofs also cover the fields that this release does not know.
    flatbuffer: Bytes,
}

impl Greeting {
    pub fn new(
        me: &Credentials,
        versions: RangeInclusive<u16>,
        to: BrokerId,
        purpose: Purpose,
        random: impl FnMut() -> u64,
    ) -> Self {
        let (kind, shard) = match purpose {
            Purpose::Control => (wire::Purpose::Control, 0),
            Purpose::Poll => (wire::Purpose::Poll, 0),
            Purpose::Replication(shard) => (wire::Purpose::Replication, shard.0 as u32),
            Purpose::Lending(shard) => (wire::Purpose::Lending, shard.0 as u32),
        };
        let args = wire::GreetingArgs {
            oldest_version: *versions.start(),
            newest_version: *versions.end(),
            cluster: Some(&encode::uuid(me.cluster.0)),
            broker: me.run.id.0,
            incarnation: me.run.incarnation.0,
            nonce: Some(&wire::Bits256(random_bits(random))),
            to: to.0,
            purpose: kind,
            shard,
        };
        let mut builder = Builder::new();
        let table = wire::Greeting::create(&mut builder, &args);
        builder.finish_minimal(table);
        let flatbuffer = Bytes::copy_from_slice(builder.finished_data());
        Self { versions, cluster: me.cluster, run: me.run, to, purpose: Some(purpose), flatbuffer }
    }

    pub fn encode(&self) -> Frame {
        seal(MARK, &self.flatbuffer, Payload::None)
    }

    /// `frame` comes without its length.
    pub fn decode(frame: Bytes) -> Result<Self, PeerError> {
        if !is_hello(&frame) {
            return Err(PeerError::NotABroker);
        }
        let frame = Opened::new(frame.slice(MARK.len()..))?;
        frame.check(false)?;
        let table = flatbuffers::root::<wire::Greeting>(&frame.flatbuffer)?;
        let incarnation = Incarnation(table.incarnation());
        let shard = ShardId(table.shard() as usize);
        Ok(Self {
            versions: table.oldest_version()..=table.newest_version(),
            cluster: ClusterId(decode::uuid(table.cluster())),
            run: BrokerRun { id: BrokerId(table.broker()), incarnation },
            to: BrokerId(table.to()),
            purpose: match table.purpose() {
                wire::Purpose::Control => Some(Purpose::Control),
                wire::Purpose::Poll => Some(Purpose::Poll),
                wire::Purpose::Replication => Some(Purpose::Replication(shard)),
                wire::Purpose::Lending => Some(Purpose::Lending(shard)),
                _ => None,
            },
            flatbuffer: frame.flatbuffer,
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Dialling,
    Answering,
}

/// Both greetings, as one side sees them.
pub struct Meeting {
    pub side: Side,
    pub ours: Greeting,
    pub theirs: Greeting,
}

impl Meeting {
    /// The version to speak, if the two have business with each other. Both come to the same result.
    pub fn agree(&self) -> Result<u16, PeerError> {
        let Self { ours, theirs, .. } = self;
        if ours.cluster != theirs.cluster {
            return Err(PeerError::OtherCluster { ours: ours.cluster, theirs: theirs.cluster });
        }
        for (meant, found) in [(ours.to, theirs.run.id), (theirs.to, ours.run.id)] {
            if meant != found {
                return Err(PeerError::OtherBroker { meant, found });
            }
        }
        let (ours, theirs) = (ours.versions.clone(), theirs.versions.clone());
        let version = *ours.end().min(theirs.end());
        if !ours.contains(&version) || !theirs.contains(&version) {
            return Err(PeerError::NoCommonVersion { ours, theirs });
        }
        Ok(version)
    }

    pub fn proof(&self, secret: &Secret) -> Frame {
        let mac = wire::Bits256(secret.sign(&statement(self.side, &self.ours, &self.theirs)));
        let mut builder = Builder::new();
        let table = wire::Proof::create(&mut builder, &wire::ProofArgs { mac: Some(&mac) });
        builder.finish_minimal(table);
        seal(&[], builder.finished_data(), Payload::None)
    }

    /// `frame` comes without its length.
    pub fn check_proof(&self, secret: &Secret, frame: Bytes) -> Result<(), PeerError> {
        let frame = Opened::new(frame)?;
        frame.check(false)?;
        let mac = flatbuffers::root::<wire::Proof>(&frame.flatbuffer)?.mac();
        let side = if self.side == Side::Dialling { Side::Answering } else { Side::Dialling };
        if !secret.has_signed(&statement(side, &self.theirs, &self.ours), &mac.0) {
            return Err(PeerError::WrongSecret);
        }
        Ok(())
    }
}

/// What `signer` signs. The label keeps a proof from being sent back to where it came from.
fn statement<'a>(side: Side, signer: &'a Greeting, other: &'a Greeting) -> [&'a [u8]; 3] {
    let label: &[u8] = match side {
        Side::Dialling => b"corelog dials",
        Side::Answering => b"corelog answers",
    };
    [label, &signer.flatbuffer, &other.flatbuffer]
}
