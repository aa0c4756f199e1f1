//! Walks through a segment file, batch by batch, for as long as they are intact.

use std::io;

use crate::ids::Position;
use crate::record::{Batch, BatchError, BatchHeader};
use crate::runtime::{DirectFile, Runtime};

/// Most scans find only padding, so reads start small and double.
const FIRST_READ_BYTES: usize = 16 << 10;
const LARGEST_READ_BYTES: usize = 4 << 20;

/// What follows the last batch that was accepted.
#[derive(Debug, PartialEq, Eq)]
pub enum Rest {
    Nothing,
    /// Zeros, as far as was read.
    Padding,
    Damage,
}

/// Offers `accept` each batch with a right checksum between `start` and `file_size`, until it
/// declines one.
pub async fn scan_segment(
    runtime: &impl Runtime,
    file: &impl DirectFile,
    start: Position,
    file_size: u64,
    mut accept: impl AsyncFnMut(Batch<'_>) -> io::Result<bool>,
) -> io::Result<Rest> {
    let mut position = u64::from(start.0);
    let mut read_bytes = FIRST_READ_BYTES;
    while position < file_size {
        let left = (file_size - position) as usize;
        let window = file.read(position, read_bytes.min(left)).await?;
        let mut rest = &window[..];
        let stopped_by = loop {
            match Batch::parse(rest) {
                Ok(batch) if batch.verify_checksum().is_ok() && accept(batch).await? => {
                    rest = &rest[batch.header().size()..];
                }
                Ok(_) => return Ok(Rest::Damage),
                Err(error) => break error,
            }
        };
        let consumed = window.len() - rest.len();
        position += consumed as u64;
        let needed = BatchHeader::parse(rest).map_or(0, BatchHeader::size);
        let more_to_read = matches!(stopped_by, BatchError::Truncated)
            && window.len() == read_bytes
            && window.len() < left
            && needed <= left - consumed;
        if !more_to_read && position < file_size {
            let zeros = !rest.is_empty() && rest.iter().all(|&byte| byte == 0);
            return Ok(if zeros { Rest::Padding } else { Rest::Damage });
        }
        read_bytes = (2 * read_bytes).min(LARGEST_READ_BYTES).max(needed);
        runtime.yield_if_due().await;
    }
    Ok(Rest::Nothing)
}
