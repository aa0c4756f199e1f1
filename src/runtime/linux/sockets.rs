//! TCP by plain non-blocking calls. The executor only reports readiness.

use std::cell::Cell;
use std::io::{self, IoSlice};
use std::net::{self, SocketAddr};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::BytesMut;
use socket2::SockRef;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::turns::poll_turn;
use super::watch::watch;
use crate::runtime::Stream;

/// A write of this size waits for a new turn, since a fast reader would otherwise keep the core.
const LARGE_WRITE_BYTES: usize = 64 << 10;

/// Takes connections from a bound socket.
pub struct Acceptor {
    listener: AsyncFd<net::TcpListener>,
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
        Ok(Self { listener: watch(listener, Interest::READABLE)?, permits })
    }

    /// The connection gets a permit if one is left. None is lost when the future is dropped.
    pub async fn accept(&self) -> io::Result<Socket> {
        let (socket, _) = self.listener.async_io(Interest::READABLE, |it| it.accept()).await?;
        Socket::new(socket, self.permits.clone().try_acquire_owned().ok())
    }
}

pub struct TcpStream {
    /// An error if the kernel would not watch the socket, which then counts as broken.
    socket: Result<AsyncFd<net::TcpStream>, net::TcpStream>,
    permit: Option<OwnedSemaphorePermit>,
    has_yielded: Cell<bool>,
}

impl TcpStream {
    pub(super) fn new(Socket { socket, permit }: Socket) -> Self {
        let watched = watch(socket, Interest::READABLE | Interest::WRITABLE).map_err(|refusal| {
            let (socket, cause) = refusal.into_parts();
            tracing::warn!("cannot serve a connection: {cause}");
            socket
        });
        Self { socket: watched, permit, has_yielded: Cell::new(false) }
    }

    fn watched(&self) -> io::Result<&AsyncFd<net::TcpStream>> {
        self.socket.as_ref().map_err(|_| io::ErrorKind::OutOfMemory.into())
    }
}

// After a short read or write the next would fail. Waiting first saves that call.
impl Stream for TcpStream {
    type Detached = Socket;

    fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.watched()?.poll_read_ready(cx).map_ok(drop)
    }

    #[allow(unsafe_code)]
    fn poll_read(&self, cx: &mut Context<'_>, buffer: &mut BytesMut) -> Poll<io::Result<usize>> {
        loop {
            let mut readiness = ready!(self.watched()?.poll_read_ready(cx))?;
            let room = buffer.spare_capacity_mut();
            let Ok(read) = readiness.try_io(|it| SockRef::from(it).recv(room)) else { continue };
            let count = read?;
            // SAFETY: `recv` has initialised that many bytes of the spare capacity.
            unsafe { buffer.set_len(buffer.len() + count) };
            if count > 0 && buffer.len() < buffer.capacity() {
                readiness.clear_ready();
            }
            return Poll::Ready(Ok(count));
        }
    }

    fn poll_write(&self, cx: &mut Context<'_>, parts: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        let send = |it: &_| SockRef::from(it).send_vectored_with_flags(parts, libc::MSG_NOSIGNAL);
        let bytes: usize = parts.iter().map(|part| part.len()).sum();
        loop {
            let mut readiness = ready!(self.watched()?.poll_write_ready(cx))?;
            if bytes >= LARGE_WRITE_BYTES {
                ready!(poll_turn(cx, &self.has_yielded));
            }
            let Ok(sent) = readiness.try_io(send) else { continue };
            let count = sent?;
            if count < bytes {
                readiness.clear_ready();
            }
            return Poll::Ready(Ok(count));
        }
    }

    fn peer(&self) -> Option<SocketAddr> {
        self.watched().and_then(|socket| socket.get_ref().peer_addr()).ok()
    }

    fn detach(self) -> Socket {
        let socket = self.socket.map_or_else(|unwatched| unwatched, AsyncFd::into_inner);
        Socket { socket, permit: self.permit }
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
