//! Reads a `.log` file a batch at a time.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use crate::record::{Batch, BatchHeader, HEADER_BYTES};

/// A running broker may cut the file's padding meanwhile, so no read relies on `size`.
pub struct Segment {
    file: BufReader<File>,
    size: u64,
    /// The end of the last batch that was read.
    position: u64,
    batch: Vec<u8>,
}

impl Segment {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let size = file.metadata()?.len();
        Ok(Self { file: BufReader::new(file), size, position: 0, batch: Vec::new() })
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    pub fn seek(&mut self, position: u64) -> io::Result<()> {
        self.position = self.file.seek(SeekFrom::Start(position))?;
        Ok(())
    }

    /// Steps over the next batch, if there is a whole one.
    pub fn next_header(&mut self) -> io::Result<Option<BatchHeader>> {
        let Some(header) = self.read_header(self.size)? else { return Ok(None) };
        self.file.seek_relative((header.size() - HEADER_BYTES) as i64)?;
        self.position += header.size() as u64;
        Ok(Some(header))
    }

    /// Reads the next batch, if there is a whole one that ends within `limit` bytes of the file.
    pub fn next_batch(&mut self, limit: u64) -> io::Result<Option<Batch<'_>>> {
        let Some(header) = self.read_header(limit.min(self.size))? else { return Ok(None) };
        self.read(header.size() - HEADER_BYTES)?;
        let batch = Batch::parse(&self.batch).ok();
        self.position += batch.map_or(0, |batch| batch.bytes().len() as u64);
        Ok(batch)
    }

    /// Whether only zeros follow the last batch, as in a segment that is still being written.
    pub fn rest_is_padding(&mut self) -> io::Result<bool> {
        self.seek(self.position)?;
        loop {
            match self.file.fill_buf()? {
                [] => return Ok(true),
                // Unlike `any`, this is vectorised.
                block if block.iter().fold(0, |bits, byte| bits | byte) != 0 => return Ok(false),
                block => {
                    let bytes = block.len();
                    self.file.consume(bytes);
                }
            }
        }
    }

    fn read_header(&mut self, limit: u64) -> io::Result<Option<BatchHeader>> {
        self.batch.clear();
        self.read(HEADER_BYTES)?;
        let header = BatchHeader::parse(&self.batch).ok().copied();
        Ok(header.filter(|header| self.position + header.size() as u64 <= limit))
    }

    fn read(&mut self, bytes: usize) -> io::Result<()> {
        self.file.by_ref().take(bytes as u64).read_to_end(&mut self.batch).map(drop)
    }
}
