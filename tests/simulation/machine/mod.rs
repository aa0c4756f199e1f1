//! The simulated hardware. A [`Machine`] is what one process sees of it, on any of its cores.

mod contents;
mod disk;
mod files;
mod harm;
pub mod log;
mod network;
mod socket;
mod world;
mod znodes;
pub mod zookeeper;

use std::io;
use std::rc::Rc;
use std::time::Instant;

use corelog::runtime::{Runtime, Sleep};

pub use disk::{Disk, Step};
pub use harm::{Backup, READ_ERROR};
pub use socket::Socket;
pub use world::{Process, World, simulate};

#[derive(Clone)]
pub struct Machine {
    pub world: Rc<World>,
    pub disk: Rc<Disk>,
    pub process: Process,
}

impl Runtime for Machine {
    type Stream = Socket;

    fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.world.spawn_in(self.process, task);
    }

    fn spawn_background(&self, task: impl Future<Output = ()> + 'static) {
        let delay = self.latency();
        self.spawn(async {
            delay.await;
            task.await;
        });
    }

    async fn yield_if_due(&self) {
        if self.world.one_in(4) {
            futures_lite::future::yield_now().await;
        }
    }

    fn now(&self) -> Instant {
        self.world.now()
    }

    fn wall_clock_ms(&self) -> i64 {
        self.world.wall_clock_ms() + self.world.skew_ms(self.process)
    }

    fn sleep_until(&self, deadline: Instant) -> Sleep {
        self.world.sleep_until(deadline)
    }

    fn random(&self) -> u64 {
        self.world.random()
    }

    async fn connect(&self, host: &str, port: u16) -> io::Result<Socket> {
        self.world.connect(&self.world.network.host_of(self.process), host, port).await
    }

    fn attach(&self, socket: Socket) -> Socket {
        socket
    }
}
