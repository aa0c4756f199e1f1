//! Keeps what the brokers of this thread's simulation log, for tests to search and failures to print.

use std::cell::{Cell, RefCell};
use std::io;
use std::sync::Once;
use std::time::Duration;

thread_local! {
    static LINES: RefCell<String> = RefCell::default();
    /// The time, and the number of the process that is running.
    static SPEAKER: Cell<(Duration, usize)> = Cell::default();
}

pub fn set_speaker(elapsed: Duration, process: usize) {
    SPEAKER.set((elapsed, process));
}

pub fn append(line: &str) {
    let (elapsed, process) = SPEAKER.get();
    let prefix = format!("{:.6} [{process}] ", elapsed.as_secs_f64());
    LINES.with_borrow_mut(|lines| lines.extend([&prefix, line]));
}

/// Whether one line has all of `parts`.
pub fn has_line_with(parts: &[&str]) -> bool {
    count_lines_with(parts) > 0
}

pub fn count_lines_with(parts: &[&str]) -> usize {
    let has_all = |line: &&str| parts.iter().all(|part| line.contains(part));
    LINES.with_borrow(|log| log.lines().filter(has_all).count())
}

pub struct Capture {
    seed: u64,
}

impl Capture {
    pub fn begin(seed: u64) -> Self {
        static SUBSCRIBE: Once = Once::new();
        SUBSCRIBE.call_once(|| {
            tracing_subscriber::fmt().without_time().with_ansi(false).with_writer(|| Sink).init();
        });
        LINES.take();
        Self { seed }
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}the simulation failed with seed {}", LINES.take(), self.seed);
        }
    }
}

struct Sink;

impl io::Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        append(&String::from_utf8_lossy(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
