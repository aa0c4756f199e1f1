//! Walks through a segment file, batch by batch, for as long as they are intact.

use std::io;
use std::path::Path;

use crate::ids::Position;
use crate::record::{Batch, BatchError, BatchHeader};
use crate::runtime::{BLOCK_BYTES, DirectFile, Runtime};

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

/// Has zeros for the blocks that the disk cannot read, and the first such error.
pub async fn read_despite_errors(
    runtime: &impl Runtime,
    path: &Path,
    size: u64,
) -> io::Result<(Vec<u8>, Option<io::Error>)> {
    let file = runtime.open_direct(path, false).await?;
    let (mut contents, mut first_error) = (vec![0; size as usize], None);
    for (start, part) in
        (0..).step_by(LARGEST_READ_BYTES).zip(contents.chunks_mut(LARGEST_READ_BYTES))
    {
        if let Ok(read) = file.read(start, part.len()).await {
            part[..read.len()].copy_from_slice(&read);
            continue;
        }
        for (start, block) in (start..).step_by(BLOCK_BYTES).zip(part.chunks_mut(BLOCK_BYTES)) {
            match file.read(start, block.len()).await {
                Ok(read) => block[..read.len()].copy_from_slice(&read),
                Err(error) => _ = first_error.get_or_insert(error),
            }
        }
    }
    Ok((contents, first_error))
}
