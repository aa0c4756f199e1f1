//! The production runtime: on each core one pinned tokio executor, which watches the sockets, and
//! one io_uring for the files.

mod dial;
mod direct;
mod files;
mod residence;
mod ring;
mod shredder;
mod sockets;
mod turns;
mod watch;

use std::io;
use std::rc::Rc;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use tokio::io::Interest;
use tokio::runtime::{Builder, LocalOptions, LocalRuntime};

pub use files::{Durability, probe_direct_io};
pub use residence::keep_resident_size_within;
pub use sockets::{Acceptor, Socket, TcpStream};

use super::{Deadlines, Runtime, Sleep};
use ring::Ring;
use watch::watch;

/// Threads for the calls that io_uring lacks or is slow at, such as listing a directory.
const BLOCKING_THREADS: usize = 4;
const COLLECT_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Linux {
    deadlines: Rc<Deadlines>,
    ring: Rc<Ring>,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "cannot start an executor on CPU {cpu}: {cause}. corelog needs io_uring (Linux 5.8 or later). \
     In a container, allow the io_uring system calls (docker run --security-opt \
     seccomp=unconfined); on a host, check `sysctl kernel.io_uring_disabled` and `ulimit -l`"
)]
pub struct StartError {
    cpu: usize,
    cause: io::Error,
}

/// Starts `main` on a new thread that is pinned to `cpu`. The thread serves until the process ends,
/// since the kernel may be using its buffers at any time.
pub fn launch(
    name: &str,
    cpu: usize,
    main: impl AsyncFnOnce(Linux) + Send + 'static,
) -> Result<(), StartError> {
    let (report, started) = mpsc::channel();
    let run = move || {
        let serve = async {
            let runtime = Linux::new()?;
            let _ = report.send(Ok(()));
            // As a task it takes its turn with the others.
            runtime.spawn(main(runtime.clone()));
            std::future::pending().await
        };
        let failure = executor_on(cpu).and_then(|executor| executor.block_on(serve));
        let _ = report.send(failure);
    };
    let spawned = thread::Builder::new().name(name.into()).spawn(run);
    let outcome = spawned.and_then(|_| started.recv().map_err(io::Error::other)?);
    outcome.map_err(|cause| StartError { cpu, cause })
}

/// Pins the calling thread. Its blocking threads may run wherever it could before.
fn executor_on(cpu: usize) -> io::Result<LocalRuntime> {
    let (anywhere, mut here) = (sched_getaffinity(None)?, CpuSet::new());
    here.set(cpu);
    sched_setaffinity(None, &here)?;
    Builder::new_current_thread()
        .enable_io()
        .max_blocking_threads(BLOCKING_THREADS)
        .thread_name("blocking")
        .on_thread_start(move || _ = sched_setaffinity(None, &anywhere))
        .on_thread_unpark(turns::begin)
        .build_local(LocalOptions::default())
}

impl Linux {
    fn new() -> io::Result<Self> {
        // tokio's own timers round up to milliseconds.
        let flags = TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC;
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags)?;
        let timer = Rc::new(watch(timer, Interest::READABLE)?);
        let deadlines = Deadlines::new({
            let timer = timer.clone();
            move |deadline| {
                // Zero would turn the timer off.
                let delay = deadline.duration_since(Instant::now()).max(Duration::from_nanos(1));
                let setting = Itimerspec {
                    it_interval: Timespec::default(),
                    it_value: delay.try_into().expect("a deadline is within centuries"),
                };
                let flags = TimerfdTimerFlags::empty();
                rustix::time::timerfd_settime(timer.get_ref(), flags, &setting)
                    .expect("the timer and its setting are valid");
            }
        });
        let ring = Rc::new(Ring::new()?);
        let runtime = Self { deadlines: deadlines.clone(), ring: ring.clone() };
        runtime.spawn(async move {
            while let Ok(mut expiry) = timer.readable().await {
                expiry.clear_ready();
                let _ = rustix::io::read(timer.get_ref(), &mut [0; 8]);
                deadlines.expire(Instant::now());
            }
        });
        runtime.spawn(async move {
            let Err(error) = ring.drive().await;
            panic!("io_uring has failed: {error}");
        });
        runtime.spawn(runtime.clone().return_free_memory());
        Ok(runtime)
    }

    /// The allocator gives memory back to the system only while it is being called.
    #[allow(unsafe_code)]
    async fn return_free_memory(self) {
        loop {
            self.sleep(COLLECT_INTERVAL).await;
            // SAFETY: it may be called at any time, and frees nothing that is in use.
            unsafe { libmimalloc_sys::mi_collect(false) };
        }
    }
}

impl Runtime for Linux {
    type Stream = TcpStream;

    fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        // Tasks yield by the clock, as they do in the simulator, and not by tokio's count.
        tokio::task::spawn_local(tokio::task::unconstrained(task));
    }

    fn spawn_background(&self, task: impl Future<Output = ()> + 'static) {
        self.spawn(turns::in_background(task));
    }

    async fn yield_if_due(&self) {
        turns::yield_if_due().await;
    }

    fn now(&self) -> Instant {
        Instant::now()
    }

    fn wall_clock_ms(&self) -> i64 {
        SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as i64)
    }

    fn sleep_until(&self, deadline: Instant) -> Sleep {
        self.deadlines.sleep_until(deadline)
    }

    fn random(&self) -> u64 {
        let mut bits = [0; 8];
        rustix::rand::getrandom(&mut bits, rustix::rand::GetRandomFlags::empty())
            .expect("every kernel with io_uring has getrandom");
        u64::from_ne_bytes(bits)
    }

    async fn connect(&self, host: &str, port: u16) -> io::Result<TcpStream> {
        dial::connect(self, host, port).await
    }

    fn attach(&self, socket: Socket) -> TcpStream {
        TcpStream::new(socket)
    }
}
