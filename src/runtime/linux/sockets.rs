//! TCP by plain non-blocking calls. io_uring only reports readiness.

use std::cell::{Cell, RefCell};
use std::io::{self, ErrorKind, IoSlice};
use std::net::{self, SocketAddr};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::BytesMut;
use glommio::io::{PollState, PollableFd};
use socket2::SockRef;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::runtime::Stream;

/// Takes connections from a bound socket.
pub struct Acceptor {
    listener: PollableFd<net::TcpListener>,
    /// One for each connection that may yet be opened, so that files never lack descriptors.
    permits: Arc<Semaphore>,
}

/// A connection that belongs to no core.
pub struct Socket {
    socket: net::TcpStream,
    /// Connections between brokers need none.
    permit: Option<OwnedSemaphorePermit>,
}

impl Socket {
    pub(super) fn new(
        socket: net::TcpStream,
        permit: Option<OwnedSemaphorePermit>,
    ) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        socket.set_nodelay(true)?;
        SockRef::from(&socket).set_keepalive(true)?;
        Ok(Self { socket, permit })
    }

    pub fn has_permit(&self) -> bool {
        self.permit.is_some()
    }
}

impl Acceptor {
    pub fn new(listener: net::TcpListener, permits: Arc<Semaphore>) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        Ok(Self { listener: PollableFd::new(listener)?, permits })
    }

    /// The connection gets a permit if one is left. None is lost when the future is dropped.
    pub async fn accept(&self) -> io::Result<Socket> {
        let socket = loop {
            match self.listener.get_ref().accept() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.listener.readable().await?
                }
                accepted => break accepted?.0,
            }
        };
        Socket::new(socket, self.permits.clone().try_acquire_owned().ok())
    }
}

pub struct TcpStream {
    // Declared before the socket, so that their polls are cancelled before it closes.
    reading: RefCell<Wait>,
    writing: RefCell<Wait>,
    /// A read or write came up short, so the next would fail. Waiting first saves that call.
    drained: Cell<bool>,
    full: Cell<bool>,
    socket: PollableFd<net::TcpStream>,
    permit: Option<OwnedSemaphorePermit>,
}

/// A wait for a socket. glommio keeps one more waker each time that it is polled, and a connection
/// is polled for much else, so a long wait is begun anew now and then.
#[derive(Default)]
struct Wait {
    state: PollState,
    polls: u8,
}

impl Wait {
    const MAX_POLLS: u8 = 64;

    fn poll<T>(&mut self, mut poll: impl FnMut(&mut PollState) -> Poll<T>) -> Poll<T> {
        let outcome = poll(&mut self.state);
        self.polls = if outcome.is_ready() { 0 } else { self.polls + 1 };
        if self.polls < Self::MAX_POLLS {
            return outcome;
        }
        *self = Self::default();
        poll(&mut self.state)
    }
}

impl TcpStream {
    pub(super) fn new(Socket { socket, permit }: Socket) -> Self {
        Self {
            reading: RefCell::default(),
            writing: RefCell::default(),
            drained: Cell::new(false),
            full: Cell::new(false),
            socket: PollableFd::new(socket).expect("wrapping a descriptor does no I/O"),
            permit,
        }
    }
}

impl Stream for TcpStream {
    type Detached = Socket;

    fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.drained.get() {
            ready!(self.reading.borrow_mut().poll(|it| self.socket.poll_readable(cx, it)))?;
            self.drained.set(false);
        }
        Poll::Ready(Ok(()))
    }

    #[allow(unsafe_code)]
    fn poll_read(&self, cx: &mut Context<'_>, buffer: &mut BytesMut) -> Poll<io::Result<usize>> {
        loop {
            ready!(self.poll_readable(cx))?;
            match SockRef::from(self.socket.get_ref()).recv(buffer.spare_capacity_mut()) {
                Ok(count) => {
                    // SAFETY: `recv` has initialised that many bytes of the spare capacity.
                    unsafe { buffer.set_len(buffer.len() + count) };
                    self.drained.set(buffer.len() < buffer.capacity());
                    return Poll::Ready(Ok(count));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.drained.set(true),
                Err(error) => return Poll::Ready(Err(error)),
            }
        }
    }

    fn poll_write(&self, cx: &mut Context<'_>, parts: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        loop {
            if self.full.get() {
                ready!(self.writing.borrow_mut().poll(|it| self.socket.poll_writable(cx, it)))?;
                self.full.set(false);
            }
            let socket = SockRef::from(self.socket.get_ref());
            match socket.send_vectored_with_flags(parts, libc::MSG_NOSIGNAL) {
                Ok(count) => {
                    self.full.set(count < parts.iter().map(|part| part.len()).sum());
                    return Poll::Ready(Ok(count));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.full.set(true),
                Err(error) => return Poll::Ready(Err(error)),
            }
        }
    }

    fn peer(&self) -> Option<SocketAddr> {
        self.socket.get_ref().peer_addr().ok()
    }

    fn detach(self) -> Socket {
        Socket { socket: self.socket.into_inner(), permit: self.permit }
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;
    use std::io::Write;
    use std::sync::mpsc;
    use std::task::{Wake, Waker};
    use std::time::Duration;

    use super::*;
    use crate::runtime::{Runtime, linux};

    struct Counted;

    impl Wake for Counted {
        fn wake(self: Arc<Self>) {}
    }

    #[test]
    fn a_wait_that_is_polled_often_keeps_few_wakers_and_still_ends() {
        let listener = net::TcpListener::bind("127.0.0.1:0").unwrap();
        let mut far = net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let near = Socket::new(listener.accept().unwrap().0, None).unwrap();
        let (report, outcome) = mpsc::channel();
        linux::launch("test", rustix::thread::sched_getcpu(), async move |runtime| {
            let (stream, mut buffer) = (runtime.attach(near), BytesMut::with_capacity(8));
            let counted = Arc::new(Counted);
            let waker = Waker::from(counted.clone());
            for _ in 0..100 {
                for _ in 0..100 {
                    let _ = stream.poll_read(&mut Context::from_waker(&waker), &mut buffer);
                }
                runtime.sleep(Duration::ZERO).await;
            }
            let kept = Arc::strong_count(&counted);
            far.write_all(b"late").unwrap();
            poll_fn(|cx| stream.poll_read(cx, &mut buffer)).await.unwrap();
            report.send((kept, buffer)).unwrap();
        })
        .unwrap();
        let (kept, read) = outcome.recv_timeout(Duration::from_secs(60)).unwrap();
        assert!(kept < 1000, "{kept} of 10,000 wakers are kept");
        assert_eq!(read, &b"late"[..]);
    }
}
