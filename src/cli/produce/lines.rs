//! Standard input, cut into lines. Only `\n` ends a line, and every other byte is kept.

use std::io::{self, Read};
use std::thread;

use tokio::sync::mpsc;

const CHUNK_BYTES: usize = 256 << 10;

/// Reads on a thread of its own, since a file or a terminal cannot be polled like a socket.
pub fn read_stdin() -> mpsc::Receiver<io::Result<Vec<u8>>> {
    let (chunks, receiver) = mpsc::channel(8);
    thread::spawn(move || {
        let mut buffer = vec![0; CHUNK_BYTES];
        loop {
            let chunk = match io::stdin().read(&mut buffer) {
                Ok(0) => return,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                read => read.map(|length| buffer[..length].to_vec()),
            };
            if chunks.blocking_send(chunk).is_err() {
                return;
            }
        }
    });
    receiver
}

/// A line that was longer than the limit, and has been dropped.
#[derive(Debug, PartialEq)]
pub struct TooLong;

/// Joins the lines that straddle chunks, in bounded memory.
pub struct Lines {
    max_bytes: usize,
    /// The start of a line whose end is yet to come, up to just past the limit.
    partial: Vec<u8>,
    /// The line that was last put together from several chunks.
    joined: Vec<u8>,
}

impl Lines {
    pub fn new(max_bytes: usize) -> Lines {
        Lines { max_bytes, partial: Vec::new(), joined: Vec::new() }
    }

    /// Takes the next line off `chunk`, or keeps its rest for later and returns `None`.
    pub fn take<'a, 'c: 'a>(
        &'a mut self,
        chunk: &mut &'c [u8],
    ) -> Option<Result<&'a [u8], TooLong>> {
        let Some(end) = memchr::memchr(b'\n', chunk) else {
            self.keep(std::mem::take(chunk));
            return None;
        };
        let mut line: &[u8] = &chunk[..end];
        *chunk = &chunk[end + 1..];
        if self.is_mid_line() {
            self.keep(line);
            self.joined = std::mem::take(&mut self.partial);
            line = &self.joined;
        }
        Some(if line.len() <= self.max_bytes { Ok(line) } else { Err(TooLong) })
    }

    pub fn is_mid_line(&self) -> bool {
        !self.partial.is_empty()
    }

    fn keep(&mut self, bytes: &[u8]) {
        let room = self.max_bytes + 1 - self.partial.len();
        self.partial.extend_from_slice(&bytes[..room.min(bytes.len())]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_the_same_however_the_input_is_cut() {
        let input = b"one\n\n\xff\r\nmuch too long\nexact\nrest";
        let expected = [Ok(&b"one"[..]), Ok(b""), Ok(b"\xff\r"), Err(TooLong), Ok(b"exact")];
        for chunk_bytes in 1..=input.len() {
            let (mut lines, mut expected) = (Lines::new(5), expected.iter());
            for mut chunk in input.chunks(chunk_bytes) {
                while let Some(line) = lines.take(&mut chunk) {
                    assert_eq!(Some(&line), expected.next());
                }
                assert!(lines.partial.len() <= 6);
            }
            assert!(expected.next().is_none() && lines.is_mid_line());
        }
    }
}
