//! Writes fetched records to standard output in large blocks, and counts them. A group is told of
//! a record only once its block has been written.

use std::fs::File;
use std::io::{self, Write};
use std::ops::ControlFlow;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};

use super::formatter::Formatter;
use crate::cli::warn;
use crate::client::TopicPartition;
use crate::client::consumer::Fetched;
use crate::client::group::Tenure;
use crate::ids::Offset;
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
    /// How far the block takes each partition.
    reached: Vec<(TopicPartition, Offset)>,
    /// Not `Stdout`, which would search every block for the ends of lines.
    out: File,
}

impl Printer {
    pub fn new(formatter: Formatter, skip_on_error: bool, limit: u64) -> Result<Printer> {
        let out = io::stdout().as_fd().try_clone_to_owned()?.into();
        let (written, block, reached) = Default::default();
        Ok(Printer { formatter, skip_on_error, limit, count: 0, written, block, reached, out })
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

    /// Prints up to the limit or the end of `tenure`, and leaves nothing in the buffer.
    pub fn print(&mut self, fetched: &[Fetched], tenure: Option<&Tenure>) -> Result<()> {
        let printed = fetched.iter().try_for_each(|fetched| self.print_partition(fetched, tenure));
        printed.and(self.flush(tenure))
    }

    fn print_partition(&mut self, fetched: &Fetched, tenure: Option<&Tenure>) -> Result<()> {
        // The offset after the last record that is in the block.
        let mut next = None;
        let stopped = fetched.for_each_record(|batch, record| {
            if self.is_done() || tenure.is_some_and(Tenure::has_ended) {
                return ControlFlow::Break(Ok(()));
            }
            let printed = self.print_record(fetched, batch, &record).and_then(|()| {
                if self.block.len() < BLOCK_BYTES {
                    next = Some(record.offset + 1);
                    return Ok(());
                }
                next = None;
                self.reached.push((fetched.partition.clone(), record.offset + 1));
                self.flush(tenure)
            });
            if printed.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(printed) }
        });
        // Markers and aborted records at the end have been dealt with too.
        let next = if matches!(stopped, Ok(None)) { Some(fetched.next_offset()) } else { next };
        self.reached.extend(next.map(|next| (fetched.partition.clone(), next)));
        if self.is_done() && stopped.is_err() { Ok(()) } else { stopped?.unwrap_or(Ok(())) }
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
        Ok(())
    }

    fn flush(&mut self, tenure: Option<&Tenure>) -> Result<()> {
        let written = self.out.write_all(&self.block);
        self.block.clear();
        let reached = self.reached.drain(..);
        written.context("cannot write to standard output")?;
        self.written.store(self.count, Ordering::Relaxed);
        if let Some(tenure) = tenure {
            reached.for_each(|(partition, next)| tenure.advance(partition, next));
        }
        Ok(())
    }
}
