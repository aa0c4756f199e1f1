//! Hosts and the wires between them, which delay bytes, hold them back and break connections.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice};
use std::rc::{Rc, Weak};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use corelog::runtime::{Sleep, Stream};
use tokio::sync::Notify;

use super::world::OUTSIDE;
use super::{Process, Socket, World};

const USUAL_LATENCY: Duration = Duration::from_millis(2);
/// Now and then a packet is lost and sent again.
const RESEND: Duration = Duration::from_millis(200);
/// What one direction of a connection has under way at most.
const WINDOW_BYTES: usize = 256 << 10;

#[derive(Default)]
pub struct Network {
    hosts: RefCell<BTreeMap<String, Host>>,
    /// Nothing gets from the first host to the second.
    cuts: RefCell<BTreeSet<(String, String)>>,
    /// Added to the way of all that a host sends or receives.
    delays: RefCell<BTreeMap<String, Duration>>,
    noise: RefCell<Option<(String, Noise)>>,
    ends: RefCell<Vec<Weak<End>>>,
    changed: Notify,
}

#[derive(Default)]
struct Host {
    process: Option<Process>,
    is_off: bool,
    power_cuts: usize,
    listener: Option<(u16, Listener)>,
}

type Listener = Rc<dyn Fn(Socket)>;
type Noise = Box<dyn Fn(&mut [u8]) -> bool>;

/// Where a connection meets a host. The host's process has the counterpart of `socket`.
struct End {
    socket: Socket,
    host: String,
    /// The host's count when the connection was made.
    power_cuts: usize,
}

impl Network {
    pub(super) fn boot(&self, host: &str, process: Process) {
        self.change(host, |host| (host.process, host.is_off) = (Some(process), false));
    }

    pub fn listen(&self, host: &str, port: u16, accept: impl Fn(Socket) + 'static) {
        self.change(host, |host| host.listener = Some((port, Rc::new(accept))));
    }

    /// Closes the host's sockets, as the end of its process does.
    pub fn close_all(&self, host: &str) {
        self.change(host, |host| host.listener = None);
        self.ends_at(host).iter().for_each(|end| end.socket.close());
    }

    /// The host falls silent. Those connected to it find out only by sending once it is back.
    pub fn cut_power(&self, host: &str) {
        self.change(host, |host| {
            *host = Host { is_off: true, power_cuts: host.power_cuts + 1, ..Host::default() };
        });
    }

    /// Silently holds back what goes in this direction, until [`Network::heal`].
    pub fn cut(&self, from: &str, to: &str) {
        self.cuts.borrow_mut().insert((from.into(), to.into()));
    }

    /// Lasts until [`Network::heal`].
    pub fn delay(&self, host: &str, delay: Duration) {
        self.delays.borrow_mut().insert(host.into(), delay);
    }

    /// Lets `noise` change the bytes on their way to a host, until it says that it has.
    pub fn garble(&self, to: &str, noise: impl Fn(&mut [u8]) -> bool + 'static) {
        self.noise.replace(Some((to.into(), Box::new(noise))));
    }

    pub fn is_garbling(&self) -> bool {
        self.noise.borrow().is_some()
    }

    pub fn heal(&self) {
        self.delays.take();
        self.cuts.take();
        self.changed.notify_waiters();
    }

    /// Breaks about half of a host's connections. Their other ends find out as soon as they can.
    pub fn reset(&self, world: &World, host: &str) {
        self.ends_at(host).iter().filter(|_| world.one_in(2)).for_each(|end| end.socket.reset());
    }

    pub(super) fn host_of(&self, process: Process) -> String {
        let hosts = self.hosts.borrow();
        let home = hosts.iter().find(|(_, host)| host.process == Some(process));
        home.expect("the process has a host").0.clone()
    }

    pub(super) fn dismantle(&self) {
        drop(self.hosts.take());
    }

    fn change(&self, host: &str, change: impl FnOnce(&mut Host)) {
        change(self.hosts.borrow_mut().entry(host.into()).or_default());
        self.changed.notify_waiters();
    }

    fn ends_at(&self, host: &str) -> Vec<Rc<End>> {
        self.ends.borrow().iter().filter_map(Weak::upgrade).filter(|end| end.host == host).collect()
    }

    fn power_cuts(&self, host: &str) -> usize {
        self.hosts.borrow().get(host).map_or(0, |host| host.power_cuts)
    }

    fn is_forgotten(&self, end: &End) -> bool {
        self.power_cuts(&end.host) != end.power_cuts
    }

    fn is_open(&self, from: &str, to: &str) -> bool {
        !self.hosts.borrow().get(to).is_some_and(|host| host.is_off)
            && !self.cuts.borrow().iter().any(|cut| cut.0 == from && cut.1 == to)
    }

    /// Returns the socket for the host's process, too.
    fn new_end(&self, world: &World, host: &str) -> (Socket, Rc<End>) {
        let (outer, socket) = Socket::pair(world);
        let end = Rc::new(End { socket, host: host.into(), power_cuts: self.power_cuts(host) });
        let mut ends = self.ends.borrow_mut();
        ends.retain(|end| end.strong_count() > 0);
        ends.push(Rc::downgrade(&end));
        (outer, end)
    }
}

impl World {
    /// Hangs while either direction is cut or the host is off.
    pub async fn connect(self: &Rc<Self>, from: &str, to: &str, port: u16) -> io::Result<Socket> {
        let network = &self.network;
        self.travel(from, to).await;
        self.travel(to, from).await;
        let listener = network.hosts.borrow().get(to).and_then(|host| host.listener.clone());
        let (_, accept) = listener.filter(|it| it.0 == port).ok_or(ErrorKind::ConnectionRefused)?;
        let [(dialled, near), (accepted, far)] = [from, to].map(|host| network.new_end(self, host));
        self.spawn_in(OUTSIDE, self.clone().carry(near.clone(), far.clone()));
        self.spawn_in(OUTSIDE, self.clone().carry(far, near));
        accept(accepted);
        Ok(dialled)
    }

    fn latency(&self, hosts: [&str; 2]) -> Sleep {
        let delays = self.network.delays.borrow();
        let delay: Duration = hosts.into_iter().filter_map(|host| delays.get(host)).sum();
        self.sleep(
            delay + self.draw_duration(if self.one_in(200) { RESEND } else { USUAL_LATENCY }),
        )
    }

    async fn travel(&self, from: &str, to: &str) {
        self.latency([from, to]).await;
        while !self.network.is_open(from, to) {
            self.network.changed.notified().await;
        }
    }

    /// One direction of a connection.
    async fn carry(self: Rc<Self>, from: Rc<End>, to: Rc<End>) {
        let mut bytes = BytesMut::new();
        loop {
            let _ = poll_fn(|cx| from.socket.poll_readable(cx)).await;
            self.travel(&from.host, &to.host).await;
            if self.network.is_forgotten(&from) {
                return;
            }
            bytes.reserve(WINDOW_BYTES);
            match poll_fn(|cx| from.socket.poll_read(cx, &mut bytes)).await {
                Ok(0) => return to.socket.close(),
                Err(_) => return to.socket.reset(),
                Ok(_) => {}
            }
            self.network
                .noise
                .borrow_mut()
                .take_if(|(host, noise)| *host == to.host && noise(&mut bytes));
            while !bytes.is_empty() {
                match poll_fn(|cx| to.socket.poll_write(cx, &[IoSlice::new(&bytes)])).await {
                    Ok(count) => bytes.advance(count),
                    Err(_) if self.network.is_forgotten(&to) => {
                        self.travel(&from.host, &to.host).await;
                        self.travel(&to.host, &from.host).await;
                        return from.socket.reset();
                    }
                    // The other direction brings the news, after what it still holds.
                    Err(_) => return,
                }
            }
        }
    }
}
