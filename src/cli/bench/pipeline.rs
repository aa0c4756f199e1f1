//! One connection that keeps a window of requests in flight. They are encoded once, and sent again
//! and again with a few numbers changed.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::{pending, poll_fn};
use std::task::Poll;
use std::time::Instant;

use anyhow::Context;
use kafka_protocol::protocol::Request;

use super::pace::Pace;
use super::tally::Tally;
use crate::client::{Dialect, FrameReader, FrameWriter, Link};

/// Requests are joined into one write up to this size. Beyond it a system call costs little beside
/// the copying, and a small buffer stays in the processor's cache.
const WRITE_BYTES: usize = 256 << 10;

/// A frame begins with its length, API key and version.
const CORRELATION_ID_AT: usize = 8;

/// What a pipeline sends.
pub trait Load {
    type Request: Request;

    /// The request, with `number` in each of the places that vary.
    fn request(&self, number: i32) -> Self::Request;

    /// What to put into those places, one after another, without end.
    fn numbers(&self) -> Numbers;

    /// How many records a request counts for.
    fn records(&self) -> u64;

    fn is_answered(&self) -> bool;

    /// Takes in the reply to a request that was `due` then.
    fn on_reply(
        &self,
        reply: <Self::Request as Request>::Response,
        due: Instant,
        tally: &mut Tally,
    ) -> anyhow::Result<()>;
}

pub type Numbers = Box<dyn Iterator<Item = i32>>;

pub struct Pipeline<L> {
    sender: Sender,
    receiver: Receiver<L>,
}

/// When each unanswered request was due, oldest first.
type Window = RefCell<VecDeque<Instant>>;

struct Sender {
    writer: FrameWriter,
    requests: Requests,
    request_records: u64,
    in_flight: usize,
    is_answered: bool,
}

struct Receiver<L> {
    reader: FrameReader,
    dialect: Dialect,
    version: i16,
    load: L,
}

impl<L: Load> Pipeline<L> {
    pub fn new(link: Link, version: i16, load: L, in_flight: u32) -> anyhow::Result<Self> {
        let Link { dialect, writer, reader } = link;
        let encode = |number| dialect.encode(&load.request(number), version, 0);
        let in_flight = in_flight as usize;
        let requests = Requests::new(&encode(0)?, &encode(-1)?, load.numbers(), in_flight);
        let (request_records, is_answered) = (load.records(), load.is_answered());
        Ok(Self {
            sender: Sender { writer, requests, request_records, in_flight, is_answered },
            receiver: Receiver { reader, dialect, version, load },
        })
    }

    pub fn request_records(&self) -> u64 {
        self.sender.request_records
    }

    /// Returns only if it fails.
    pub async fn run(self, pace: Option<Pace>, tally: &RefCell<Tally>) -> anyhow::Result<()> {
        let window = Window::default();
        // All the replies that have come are taken first, so that one write replaces them all.
        tokio::select! {
            biased;
            failure = self.receiver.run(&window, tally) => failure,
            failure = self.sender.run(pace, &window, tally) => failure,
        }
    }
}

impl Sender {
    async fn run(
        mut self,
        mut pace: Option<Pace>,
        window: &Window,
        tally: &RefCell<Tally>,
    ) -> anyhow::Result<()> {
        let room = || self.in_flight - window.borrow().len();
        loop {
            // No waker is needed: only the receiver makes room, and this is polled right after it.
            poll_fn(|_| if room() > 0 { Poll::Ready(()) } else { Poll::Pending }).await;
            if let Some(pace) = &mut pace {
                pace.wait().await.context("cannot wait for the next request to be due")?;
            }
            let (now, most) = (Instant::now(), room().min(self.requests.capacity()));
            let mut count = 0;
            while count < most
                && let Some(due) = pace.as_mut().map_or(Some(now), |pace| pace.take(now))
                && tally.borrow_mut().admit(self.request_records)
            {
                window.borrow_mut().extend(self.is_answered.then_some(due));
                count += 1;
            }
            if count == 0 {
                return pending().await;
            }
            self.writer.write(self.requests.next(count)).await?;
        }
    }
}

impl<L: Load> Receiver<L> {
    async fn run(mut self, window: &Window, tally: &RefCell<Tally>) -> anyhow::Result<()> {
        let mut correlation_id = 0_i32;
        loop {
            let frame = self.reader.read().await?;
            let due = window.borrow_mut().pop_front();
            let due = due.context("the broker sent a reply to no request")?;
            let reply = self.dialect.decode::<L::Request>(frame, self.version, correlation_id)?;
            correlation_id = correlation_id.wrapping_add(1);

            let mut tally = tally.borrow_mut();
            self.load.on_reply(reply, due, &mut tally)?;
            tally.unanswered -= self.load.records();
        }
    }
}

/// Copies of one encoded request, side by side, so that several go out in one write. Only their
/// correlation ids and numbers ever change.
struct Requests {
    frames: Vec<u8>,
    frame_bytes: usize,
    /// Where in a frame the numbers lie.
    numbers_at: Vec<usize>,
    numbers: Numbers,
    correlation_id: i32,
}

impl Requests {
    /// Takes a request with the number 0 and the same with -1. They differ just where the numbers
    /// lie, whatever the version's layout.
    fn new(frame: &[u8], contrast: &[u8], numbers: Numbers, in_flight: usize) -> Self {
        let differing = (0..frame.len()).filter(|&at| frame[at] != contrast[at]);
        Self {
            frames: frame.repeat((WRITE_BYTES / frame.len()).clamp(1, in_flight)),
            frame_bytes: frame.len(),
            numbers_at: differing.step_by(size_of::<i32>()).collect(),
            numbers,
            correlation_id: 0,
        }
    }

    fn capacity(&self) -> usize {
        self.frames.len() / self.frame_bytes
    }

    fn next(&mut self, count: usize) -> &[u8] {
        let frames = &mut self.frames[..count * self.frame_bytes];
        for frame in frames.chunks_exact_mut(self.frame_bytes) {
            let mut put =
                |at, number: i32| frame[at..at + 4].copy_from_slice(&number.to_be_bytes());
            put(CORRELATION_ID_AT, self.correlation_id);
            self.correlation_id = self.correlation_id.wrapping_add(1);
            for (&at, number) in self.numbers_at.iter().zip(&mut self.numbers) {
                put(at, number);
            }
        }
        frames
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_differ_only_in_correlation_id_and_numbers() {
        let frame = |id: i32, first: i32, second: i32| {
            [7, 7, id, first, 7, second, 7].map(i32::to_be_bytes).concat()
        };
        let numbers = Box::new((3..=5).cycle());
        let mut requests = Requests::new(&frame(0, 0, 0), &frame(0, -1, -1), numbers, 2);
        assert_eq!(requests.capacity(), 2);
        assert_eq!(requests.next(2), [frame(0, 3, 4), frame(1, 5, 3)].concat());
        assert_eq!(requests.next(1), frame(2, 4, 5));
    }
}
