//! What the targets that run a simulation have in common.

use std::future::poll_fn;
use std::rc::Rc;
use std::sync::LazyLock;
use std::time::Duration;

use bytes::Bytes;
use corelog::config::BrokerConfig;
use corelog::runtime::Budget;
use corelog::transport::{Frame, FrameReader, FrameWriter};

use crate::broker::{Broker, HOST};
use crate::machine::zookeeper::Ensemble;
use crate::machine::{Machine, Socket, World, simulate};

/// The same for every input, so that the ids in a target's seeds are those of each of its runs.
pub const WORLD_SEED: u64 = 1;
/// A checkpoint, retention and compaction have each had a turn after this.
pub const BACKGROUND_WORK: Duration = Duration::from_millis(1500);

pub static CONFIG: LazyLock<BrokerConfig> = LazyLock::new(|| config(&[]));

pub fn config(more: &[&str]) -> BrokerConfig {
    let usual = ["offsets.topic.num.partitions=1", "log.cleaner.backoff.ms=500"];
    let settings = Vec::from_iter(usual.iter().chain(more).map(|it| it.to_string()));
    BrokerConfig::load(None, &settings).unwrap().0
}

pub fn single_node(world: &Rc<World>) -> Rc<Broker> {
    small(Broker::on(HOST, world, &Ensemble::new(world), CONFIG.clone()))
}

/// Filling a journal of the usual size would take most of a run.
pub fn small(broker: Rc<Broker>) -> Rc<Broker> {
    broker.limits.borrow_mut().store.journal_bytes = 256 << 10;
    broker.limits.borrow_mut().store.bypass_bytes = 4 << 10;
    broker
}

/// A process that is no broker.
pub fn machine(world: &Rc<World>, host: &str) -> Machine {
    let process = world.new_process();
    world.boot(host, process);
    Machine { world: world.clone(), disk: Rc::default(), process }
}

/// What `scene` returns in the world that every run has.
pub fn rehearse<T: 'static>(scene: impl AsyncFnOnce(Rc<World>) -> T + 'static) -> T {
    let (result, outcome) = std::sync::mpsc::channel();
    simulate(WORLD_SEED, async move |world| _ = result.send(scene(world).await));
    outcome.recv().unwrap()
}

/// A connection that carries frames with any contents.
pub struct Wire {
    world: Rc<World>,
    pub socket: Socket,
    pub reader: FrameReader,
}

impl Wire {
    pub fn new(world: &Rc<World>, socket: Socket) -> Self {
        Self { world: world.clone(), socket, reader: FrameReader::default() }
    }

    /// A closed connection shows only in `receive`.
    pub async fn send(&self, frame: &[u8]) {
        let (mut writer, length) = (FrameWriter::default(), (frame.len() as u32).to_be_bytes());
        writer.push(Frame::from([Bytes::from([&length, frame].concat())]));
        let _ = poll_fn(|cx| writer.poll_send(cx, &self.socket)).await;
    }

    pub async fn receive(&mut self) -> Option<Bytes> {
        let length = self.reader.length(&self.socket, usize::MAX).await.ok()?;
        let (unlimited, sleep) = (Budget::new(usize::MAX), |duration| self.world.sleep(duration));
        Some(self.reader.body(&self.socket, length, &unlimited, sleep).await.ok()?.0)
    }
}
