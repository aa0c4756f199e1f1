//! The handshake and the channel between two brokers, with nothing above them.

use std::future::poll_fn;
use std::io::IoSlice;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use corelog::ids::{BrokerId, BrokerRun, ClusterId, Incarnation, MetadataVersion, ShardId};
use corelog::peer::{self, Channel, Credentials, Message, PeerError, Purpose, Secret};
use corelog::runtime::{Budget, Runtime, Stream};
use corelog::transport::FrameReader;
use futures_lite::FutureExt;
use futures_lite::future::zip;
use tokio::sync::mpsc;

use crate::broker::PORT;
use crate::machine::{Machine, Socket, World, simulate};

const PURPOSE: Purpose = Purpose::Replication(ShardId(3));
const NEAR: &str = "near";
const FAR: &str = "far";

type Outcome = Result<Channel<Machine>, PeerError>;

struct Pair {
    world: Rc<World>,
    near: Machine,
    far: Machine,
    accepted: mpsc::UnboundedReceiver<Socket>,
}

fn with_pair(test: impl AsyncFn(&mut Pair) + Copy + 'static) {
    for seed in 0..8 {
        simulate(seed, async move |world| {
            let [near, far] = [NEAR, FAR].map(|host| {
                let process = world.new_process();
                world.boot(host, process);
                Machine { world: world.clone(), disk: Rc::default(), process }
            });
            let (accept, accepted) = mpsc::unbounded_channel();
            world.network.listen(FAR, PORT, move |socket| _ = accept.send(socket));
            test(&mut Pair { world, near, far, accepted }).await;
        });
    }
}

fn credentials(id: i32) -> Credentials {
    let run = BrokerRun { id: BrokerId(id), incarnation: Incarnation(10 + id as u64) };
    Credentials { cluster: ClusterId::generate(|| 1), secret: Secret::generate(|| 2), run }
}

/// Broker 1 dials broker 2.
async fn dial(near: &Machine) -> Outcome {
    peer::dial(near, &credentials(1), BrokerId(2), FAR, PORT, PURPOSE).await
}

impl Pair {
    async fn shake_hands(&mut self, answering: &Credentials) -> [Outcome; 2] {
        let answer = async {
            let (socket, mut reader) =
                (self.accepted.recv().await.unwrap(), FrameReader::default());
            let length = reader.length(&socket, 1 << 20).await?;
            let (budget, sleep) = (Budget::new(1 << 20), |duration| self.far.sleep(duration));
            let (hello, _) = reader.body(&socket, length, &budget, sleep).await?;
            let (channel, purpose) =
                peer::answer(&self.far, answering, socket, reader, hello).await?;
            assert_eq!(purpose, PURPOSE);
            Ok(Channel::attach(&self.far, channel.detach()))
        };
        zip(dial(&self.near), answer).await.into()
    }

    async fn channels(&mut self) -> [Channel<Machine>; 2] {
        self.shake_hands(&credentials(2)).await.map(Result::unwrap)
    }
}

fn message(version: u64, bytes: usize) -> Message {
    let changes = Bytes::from(vec![version as u8; bytes]);
    Message::Metadata { version: MetadataVersion(version), is_snapshot: false, changes }
}

#[test]
fn both_sides_send_more_than_the_network_holds_while_they_receive() {
    with_pair(async |pair| {
        let channels = pair.channels().await.map(Rc::new);
        assert_eq!(channels.each_ref().map(|it| it.peer()), [2, 1].map(|id| credentials(id).run));
        let messages = Vec::from_iter((0..12).map(|it| message(it, pair.world.scale(1..=4 << 20))));
        let ends = channels.each_ref().map(|channel| {
            let (channel, messages) = (channel.clone(), messages.clone());
            pair.world.spawn(pair.near.process, async move {
                for expected in messages {
                    assert!(channel.receive().await.unwrap() == expected);
                }
                channel.flush().await.unwrap();
            })
        });
        for message in messages {
            channels.iter().for_each(|channel| channel.send(message.clone()));
            pair.world.pause(Duration::from_millis(100)).await;
        }
        pair.world.expect("the exchange", futures_util::future::join_all(ends)).await;
    });
}

#[test]
fn a_last_word_is_flushed_while_another_task_receives() {
    with_pair(async |pair| {
        let [near, far] = pair.channels().await.map(Rc::new);
        let (waiting, process) = (near.clone(), pair.world.new_process());
        pair.world.spawn_in(process, async move { _ = waiting.receive().await });
        let heard = pair.world.spawn(pair.far.process, async move {
            assert!(far.receive().await.unwrap() == message(1, 4 << 20));
            far.receive().await.unwrap_err()
        });
        near.send(message(1, 4 << 20));
        pair.world.expect("a flush", near.flush()).await.unwrap();
        assert_eq!(near.unsent_bytes(), 0);
        pair.world.kill(process);
        drop(near);
        assert!(matches!(heard.await, PeerError::Closed));
    });
}

#[test]
fn part_of_a_frame_counts_as_received() {
    with_pair(async |pair| {
        let [near, far] = pair.channels().await;
        let before = far.bytes_received();
        near.send(message(1, 8 << 20));
        // Writes what the socket takes at once, and no more.
        futures_lite::future::poll_once(near.flush()).await;
        assert!(pair.world.within(Duration::from_secs(5), far.receive()).await.is_none());
        assert!(far.bytes_received() > before);
    });
}

#[test]
fn both_sides_name_what_keeps_them_apart() {
    with_pair(async |pair| {
        let strangers = [
            (Credentials { cluster: ClusterId::generate(|| 5), ..credentials(2) }, "to cluster"),
            (credentials(3), "the address of broker 2 leads to broker 3"),
            (Credentials { secret: Secret::generate(|| 5), ..credentials(2) }, "another secret"),
        ];
        for (stranger, cause) in strangers {
            for error in pair.shake_hands(&stranger).await.map(|it| it.err().unwrap()) {
                assert!(error.to_string().contains(cause) && !error.is_routine(), "{error}");
            }
        }
    });
}

#[test]
fn another_kind_of_server_is_recognised() {
    with_pair(async |pair| {
        for mut reply in [&b"HTTP/1.1 400 Bad Request\r\n"[..], b"\0\0\0\x04\0\0\0\x01", b""] {
            let is_silent = reply.is_empty();
            let serve = async {
                let socket = pair.accepted.recv().await.unwrap();
                while !reply.is_empty() {
                    let sent = poll_fn(|cx| socket.poll_write(cx, &[IoSlice::new(reply)])).await;
                    reply = &reply[sent.unwrap()..];
                }
            };
            let error = zip(dial(&pair.near), serve).await.0.err().unwrap();
            assert!(error.to_string().contains("not a corelog broker"), "{error}");
            assert_eq!(error.is_routine(), is_silent);
        }
    });
}

#[test]
fn a_dead_process_refuses_and_a_frozen_one_or_a_dead_host_is_silent() {
    with_pair(async |pair| {
        assert!(matches!(dial(&pair.near).await, Err(PeerError::TimedOut)));
        pair.world.network.close_all(FAR);
        assert!(dial(&pair.near).await.is_err_and(|it| it.is_refused() && it.is_routine()));
        pair.world.network.cut_power(FAR);
        assert!(matches!(dial(&pair.near).await, Err(PeerError::TimedOut)));
    });
}

#[test]
fn a_connection_to_a_host_without_power_ends_only_when_the_host_is_back() {
    with_pair(async |pair| {
        let ([near, far], world) = (pair.channels().await, &pair.world);
        world.network.cut_power(FAR);
        drop(far);
        near.send(message(1, 1));
        let too_early = async {
            world.sleep(Duration::from_secs(10)).await;
            world.boot(FAR, pair.far.process);
            std::future::pending().await
        };
        let began = world.now();
        assert!(near.receive().or(too_early).await.unwrap_err().is_routine());
        assert!(world.now() - began >= Duration::from_secs(10));
    });
}
