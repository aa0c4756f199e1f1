//! Time slices for long-running tasks, in place of glommio's preemption timer.
//!
//! If that timer fires just as the executor is about to run its tasks, glommio 0.12 goes to sleep
//! with them still queued, and the core stalls until its next event. So the timer is set never to
//! fire. The executor then looks at I/O only when no task is ready, and a task yields by waiting for
//! something that this look finds at once.

use std::cell::Cell;
use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use glommio::io::PollableFd;
use glommio::{Latency, Shares, TaskQueueHandle};
use rustix::event::EventfdFlags;

pub const NEVER: Duration = Duration::from_hours(100 * 365 * 24);

/// A busy core notices I/O and messages from other cores about this often.
const FOREGROUND_TURN: Duration = Duration::from_micros(500);
const BACKGROUND_TURN: Duration = Duration::from_micros(100);

pub struct Turns {
    pub foreground: Class,
    pub background: Class,
    always_writable: PollableFd<OwnedFd>,
}

pub struct Class {
    queue: TaskQueueHandle,
    turn: Duration,
    turn_began: Cell<Instant>,
}

impl Class {
    fn new(queue: TaskQueueHandle, turn: Duration) -> Self {
        Self { queue, turn, turn_began: Cell::new(Instant::now()) }
    }

    /// Unlike `glommio::spawn_local`, this does not run the task inside the caller's borrows.
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        glommio::spawn_local_into(task, self.queue).expect("the queue is never removed").detach();
    }
}

impl Turns {
    pub fn new() -> io::Result<Self> {
        let executor = glommio::executor();
        let background =
            executor.create_task_queue(Shares::Static(200), Latency::NotImportant, "background");
        Ok(Self {
            foreground: Class::new(executor.current_task_queue(), FOREGROUND_TURN),
            background: Class::new(background, BACKGROUND_TURN),
            always_writable: PollableFd::new(rustix::event::eventfd(0, EventfdFlags::CLOEXEC)?)?,
        })
    }

    pub async fn yield_if_due(&self) {
        let in_background = glommio::executor().current_task_queue() == self.background.queue;
        let class = if in_background { &self.background } else { &self.foreground };
        if class.turn_began.get().elapsed() > class.turn {
            let _ = self.always_writable.writable().await;
            class.turn_began.set(Instant::now());
        }
    }
}
