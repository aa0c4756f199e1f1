//! The production runtime: one pinned glommio executor a core. No other module names glommio.

mod dial;
mod files;
mod loans;
mod residence;
mod sockets;
mod turns;

use std::ffi::CString;
use std::io;
use std::rc::Rc;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use glommio::io::PollableFd;
use glommio::{LocalExecutorBuilder, Placement, PoolPlacement};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

pub use files::{Durability, probe_direct_io};
pub use residence::keep_resident_size_within;
pub use sockets::{Acceptor, Socket, TcpStream};

use super::{Deadlines, Runtime, Sleep};
use turns::Turns;

/// Memory registered with io_uring. Buffers beyond it come from the allocator.
const REGISTERED_BYTES: usize = 2 << 20;
/// Threads for the calls that io_uring lacks or is slow at, such as listing a directory.
const BLOCKING_THREADS: usize = 4;
const COLLECT_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Linux {
    deadlines: Rc<Deadlines>,
    turns: Rc<Turns>,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "cannot start an executor on CPU {cpu}: {cause}. corelog needs io_uring (Linux 5.8 or later) \
     and 512 KiB of lockable memory. In a container, allow the io_uring system calls \
     (docker run --security-opt seccomp=unconfined); on a host, check \
     `sysctl kernel.io_uring_disabled` and `ulimit -l`"
)]
pub struct StartError {
    cpu: usize,
    cause: io::Error,
}

/// Starts `main` on a new thread that is pinned to `cpu`. The thread serves until the process ends,
/// since other cores may hold its wakers and buffers at any time.
pub fn launch(
    name: &str,
    cpu: usize,
    main: impl AsyncFnOnce(Linux) + Send + 'static,
) -> Result<(), StartError> {
    let name = CString::new(name).expect("a thread's name has no NUL");
    let (report, started) = mpsc::channel();
    let run = move || {
        let executor = LocalExecutorBuilder::new(Placement::Fixed(cpu))
            .blocking_thread_pool_placement(PoolPlacement::Unbound(BLOCKING_THREADS))
            .preempt_timer(turns::NEVER)
            .io_memory(REGISTERED_BYTES)
            .make();
        let _ = rustix::thread::set_name(&name);
        let serve = async {
            let runtime = Linux::new()?;
            let _ = report.send(Ok(()));
            main(runtime).await;
            std::future::pending::<io::Result<()>>().await
        };
        let failure = executor.map_err(io::Error::from).and_then(|executor| executor.run(serve));
        let _ = report.send(failure);
    };
    // The executor's blocking threads inherit the name that the thread has at first.
    let spawned = thread::Builder::new().name("blocking".into()).spawn(run);
    let outcome = spawned.and_then(|_| started.recv().map_err(io::Error::other)?);
    outcome.map_err(|cause| StartError { cpu, cause })
}

impl Linux {
    fn new() -> io::Result<Self> {
        // glommio's own timers get slower with every poll, so the deadlines run on a timerfd.
        let flags = TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC;
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags)?;
        let timer = Rc::new(PollableFd::new(timer)?);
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
        let runtime = Self { deadlines: deadlines.clone(), turns: Rc::new(Turns::new()?) };
        runtime.spawn(async move {
            loop {
                let _ = timer.readable().await;
                let _ = rustix::io::read(timer.get_ref(), &mut [0; 8]);
                deadlines.expire(Instant::now());
            }
        });
        runtime.spawn(loans::collect_returns());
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
        self.turns.foreground.spawn(task);
    }

    fn spawn_background(&self, task: impl Future<Output = ()> + 'static) {
        self.turns.background.spawn(task);
    }

    async fn yield_if_due(&self) {
        self.turns.yield_if_due().await;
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
