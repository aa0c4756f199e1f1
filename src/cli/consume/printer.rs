//! Writes fetched records to standard output in large blocks, and counts them.

use std::fs::File;
use std::io::{self, Write};
use std::ops::ControlFlow;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};

use super::formatter::Formatter;
use crate::cli::warn;
use crate::client::consumer::Fetched;
use crate::record::{BatchHeader, Record};

const BLOCK_BYTES: usize = 128 << 10;

pub struct Printer {
    formatter: Formatter,
    skip_on_error: bool,
    limit: u64,
    count: u64,
    /// The count as of the last write, which can be read while a write is stuck.
    written: Arc<AtomicU64>,
    block: Vec<u8>,
    /// Not `Stdout`, which would search every block for the ends of lines.
    out: File,
}

impl Printer {
    pub fn new(formatter: Formatter, skip_on_error: bool, limit: u64) -> Result<Printer> {
        let out = io::stdout().as_fd().try_clone_to_owned()?.into();
        let (written, block) = (Arc::default(), Vec::new());
        Ok(Printer { formatter, skip_on_error, limit, count: 0, written, block, out })
    }

    pub fn written(&self) -> Arc<AtomicU64> {
        self.written.clone()
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn is_done(&self) -> bool {
        self.count >= self.limit
    }

    /// Prints up to the limit, and leaves nothing in the buffer.
    pub fn print(&mut self, fetched: &[Fetched]) -> Result<()> {
        let printed = fetched.iter().try_for_each(|fetched| {
            let stopped = fetched.for_each_record(|batch, record| {
                if self.is_done() {
                    return ControlFlow::Break(Ok(()));
                }
                match self.print_record(fetched, batch, &record) {
                    Ok(()) => ControlFlow::Continue(()),
                    failure => ControlFlow::Break(failure),
                }
            });
            if self.is_done() && stopped.is_err() { Ok(()) } else { stopped?.unwrap_or(Ok(())) }
        });
        printed.and(self.flush())
    }

    fn print_record(&mut self, from: &Fetched, batch: &BatchHeader, record: &Record) -> Result<()> {
        let (topic, index) = &from.partition;
        let line_start = self.block.len();
        if let Err(error) = self.formatter.write(&mut self.block, *index, batch, record) {
            self.block.truncate(line_start);
            let place = format!("{}-{index} at offset {}", topic.as_str(), record.offset);
            anyhow::ensure!(self.skip_on_error, "cannot print {place}: {error}");
            warn(&format!("skipped {place}: {error}"));
        }
        self.count += 1;
        if self.block.len() >= BLOCK_BYTES { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        let written = self.out.write_all(&self.block);
        self.block.clear();
        written.context("cannot write to standard output")?;
        self.written.store(self.count, Ordering::Relaxed);
        Ok(())
    }
}
