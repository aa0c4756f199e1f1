//! The schedule of one connection at a set rate.

use std::io;
use std::time::{Duration, Instant};

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

/// The schedule never slips: a request that goes out late is still timed from when it was due.
pub struct Pace {
    due: Instant,
    interval: Duration,
    /// Tokio's timers tick in milliseconds, which would be most of the latency being measured.
    /// This is a timerfd, which reads like a pipe.
    timer: pipe::Receiver,
}

impl Pace {
    pub fn new(first: Instant, interval: Duration) -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = timerfd_create(TimerfdClockId::Monotonic, flags)?;
        Ok(Self { due: first, interval, timer: pipe::Receiver::from_owned_fd_unchecked(timer)? })
    }

    /// Waits until a request is due.
    pub async fn wait(&mut self) -> io::Result<()> {
        loop {
            let left = self.due.saturating_duration_since(Instant::now());
            if left.is_zero() {
                return Ok(());
            }
            let it_value = left.try_into().map_err(io::Error::other)?;
            let once = Itimerspec { it_value, it_interval: Default::default() };
            timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)?;
            // A read that leaves room tells tokio that no second one is worth trying.
            let _expiries = self.timer.read(&mut [0; 16]).await?;
        }
    }

    /// Takes the next request if it is due by `now`, and returns when it was.
    pub fn take(&mut self, now: Instant) -> Option<Instant> {
        let due = Some(self.due).filter(|&due| due <= now)?;
        self.due += self.interval;
        Some(due)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn late_requests_keep_the_times_at_which_they_were_due() {
        let (first, interval) = (Instant::now(), Duration::from_millis(2));
        let mut pace = Pace::new(first, interval).unwrap();
        let overdue: Vec<_> = std::iter::from_fn(|| pace.take(first + interval * 5 / 2)).collect();
        assert_eq!(overdue, [first, first + interval, first + interval * 2]);
        for request in 3..6 {
            pace.wait().await.unwrap();
            assert_eq!(pace.take(Instant::now()), Some(first + interval * request));
        }
    }
}
