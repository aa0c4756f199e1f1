//! What a stranger says in a handshake, on either side of it. None of it may pass for a proof.

use std::rc::Rc;
use std::sync::LazyLock;

use corelog::ids::{BrokerId, BrokerRun, ClusterId, Incarnation, ShardId};
use corelog::peer::{self, Credentials, PeerError, Purpose, Secret};
use corelog::transport::FrameReader;
use futures_lite::future::zip;
use tokio::sync::mpsc;

use super::wire::{WORLD_SEED, Wire, machine, rehearse};
use super::{Parts, Target, mutation, peer_frames};
use crate::broker::PORT;
use crate::machine::{Socket, World, simulate};

pub static TARGET: Target =
    Target { name: "handshake", seeds: LazyLock::new(seeds), mutate_part: mutation::bytes, check };

const MARK_BYTES: usize = 4;

/// What both sides have said in other handshakes, under the right secret.
fn seeds() -> Vec<Parts> {
    rehearse(async |world| {
        let hello = to_dialler(&world, &[]).await.1;
        let answer = to_answerer(&world, &hello).await.1;
        let call = to_dialler(&world, &answer).await.1;
        assert_eq!((call.len(), answer.len()), (2, 2), "each side greets and proves");
        vec![call, answer]
    })
}

fn check(mut frames: Parts) {
    for frame in &mut frames {
        let start = if peer::is_hello(frame) { MARK_BYTES } else { 0 };
        peer_frames::repair(&mut frame[start..]);
    }
    // Other dice, and so other nonces.
    simulate(WORLD_SEED + 1, async move |world| {
        assert!(world.expect("dialling", to_dialler(&world, &frames)).await.0.is_err());
        assert!(world.expect("answering", to_answerer(&world, &frames)).await.0.is_err());
    });
}

fn credentials(id: i32) -> Credentials {
    let run = BrokerRun { id: BrokerId(id), incarnation: Incarnation(1) };
    Credentials { cluster: ClusterId::generate(|| 1), secret: Secret::generate(|| 2), run }
}

/// Returns the handshake's outcome, and what the broker has said.
async fn to_dialler(world: &Rc<World>, frames: &[Vec<u8>]) -> (Result<(), PeerError>, Parts) {
    let ([near, _], me) = (["near", "far"].map(|host| machine(world, host)), credentials(1));
    let (accept, mut accepted) = mpsc::unbounded_channel();
    world.network.listen("far", PORT, move |socket| _ = accept.send(socket));
    let purpose = Purpose::Replication(ShardId(1));
    let dial = async { peer::dial(&near, &me, BrokerId(2), "far", PORT, purpose).await.map(drop) };
    zip(dial, async { talk(Wire::new(world, accepted.recv().await.unwrap()), frames).await }).await
}

async fn to_answerer(world: &Rc<World>, frames: &[Vec<u8>]) -> (Result<(), PeerError>, Parts) {
    let ((near, far), runtime, me) = (Socket::pair(world), machine(world, "far"), credentials(2));
    let (hello, reader) = (frames[0].clone().into(), FrameReader::default());
    let answer = async { peer::answer(&runtime, &me, far, reader, hello).await.map(drop) };
    zip(answer, talk(Wire::new(world, near), &frames[1..])).await
}

async fn talk(mut wire: Wire, frames: &[Vec<u8>]) -> Parts {
    for frame in frames {
        wire.send(frame).await;
    }
    let mut heard = Parts::new();
    while let Some(frame) = wire.receive().await {
        heard.push(frame.into());
    }
    heard
}
