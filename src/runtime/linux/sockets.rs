//! TCP by plain non-blocking calls. io_uring only reports readiness.

use std::cell::{Cell, RefCell};
use std::io::{self, ErrorKind, IoSlice};
use std::net::{self, SocketAddr};
use std::task::{Context, Poll, ready};

use bytes::BytesMut;
use glommio::io::{PollState, PollableFd};
use socket2::SockRef;

use crate::runtime::Stream;

/// Takes connections from a bound socket.
pub struct Acceptor(PollableFd<net::TcpListener>);

impl Acceptor {
    pub fn new(listener: net::TcpListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        Ok(Self(PollableFd::new(listener)?))
    }

    /// No connection is lost when the future is dropped.
    pub async fn accept(&self) -> io::Result<net::TcpStream> {
        loop {
            match self.0.get_ref().accept() {
                Ok((socket, _)) => {
                    socket.set_nonblocking(true)?;
                    socket.set_nodelay(true)?;
                    SockRef::from(&socket).set_keepalive(true)?;
                    return Ok(socket);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.0.readable().await?,
                Err(error) => return Err(error),
            }
        }
    }
}

pub struct TcpStream {
    // Declared before the socket, so that their polls are cancelled before it closes.
    reading: RefCell<PollState>,
    writing: RefCell<PollState>,
    /// A read or write came up short, so the next would fail. Waiting first saves that call.
    drained: Cell<bool>,
    full: Cell<bool>,
    socket: PollableFd<net::TcpStream>,
}

impl TcpStream {
    pub(super) fn new(socket: net::TcpStream) -> Self {
        Self {
            reading: RefCell::default(),
            writing: RefCell::default(),
            drained: Cell::new(false),
            full: Cell::new(false),
            socket: PollableFd::new(socket).expect("wrapping a descriptor does no I/O"),
        }
    }
}

impl Stream for TcpStream {
    type Detached = net::TcpStream;

    fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.drained.get() {
            ready!(self.socket.poll_readable(cx, &mut self.reading.borrow_mut()))?;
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
                ready!(self.socket.poll_writable(cx, &mut self.writing.borrow_mut()))?;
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

    fn detach(self) -> net::TcpStream {
        self.socket.into_inner()
    }
}
