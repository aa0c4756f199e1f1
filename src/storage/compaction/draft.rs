//! Writes the file that is to replace some segments.

use std::io;
use std::path::PathBuf;

use crate::ids::Offset;
use crate::record::BatchHeader;
use crate::runtime::{BLOCK_BYTES, Blocks, DirectFile, Flush, Runtime};
use crate::storage::layout;
use crate::storage::log::Log;
use crate::storage::segment::Segment;
use crate::storage::store::Store;

const WRITE_BYTES: usize = 1 << 20;
/// A draft leaves a quarter of the disk free for appends, or this much if that is less.
const MAX_RESERVE_BYTES: u64 = 4 << 30;

pub struct Draft<'a, R: Runtime> {
    pub path: PathBuf,
    runtime: &'a R,
    file: R::File,
    segment: Segment,
    end: Offset,
    index_interval_bytes: u32,
    written_bytes: u64,
    unwritten: Vec<u8>,
}

impl<'a, R: Runtime> Draft<'a, R> {
    /// Begins the next revision of the segment at `base`.
    pub async fn create(store: &'a Store<R>, log: &Log, base: Offset) -> io::Result<Self> {
        // While this is held, the directory cannot become another topic's.
        let _files = log.files.lock().await;
        let revision = log.state.borrow().summary.segment(base).map(|it| it.revision + 1);
        let revision =
            revision.filter(|_| store.may_reshape(log)).ok_or(io::ErrorKind::Interrupted)?;
        let path = layout::draft_file(&log.directory, base, revision);
        let runtime = &store.runtime;
        let file = runtime.open_direct(&path, true).await?;
        runtime.flush_directory(&log.directory).await?;
        let mut segment = Segment::new(base);
        segment.revision = revision;
        let index_interval_bytes = log.state.borrow().config.index_interval_bytes;
        let unwritten = Vec::new();
        Ok(Self {
            path,
            runtime,
            file,
            segment,
            end: base,
            index_interval_bytes,
            written_bytes: 0,
            unwritten,
        })
    }

    pub async fn push(&mut self, batch: &[u8]) -> io::Result<()> {
        let header = BatchHeader::parse(batch).map_err(io::Error::other)?;
        if !self.segment.can_index(header.last_offset(), batch.len()) {
            return Err(layout::invalid(&self.path, "the segment would exceed 2 GiB"));
        }
        self.segment.push_after(self.end, header, self.index_interval_bytes, 0);
        self.end = header.next_offset();
        self.unwritten.extend_from_slice(batch);
        if self.unwritten.len() >= WRITE_BYTES {
            self.check_space().await?;
            self.write(self.unwritten.len() / BLOCK_BYTES * BLOCK_BYTES).await?;
        }
        Ok(())
    }

    /// Returns the segment that the file now durably holds.
    pub async fn finish(&mut self) -> io::Result<Segment> {
        if !self.unwritten.is_empty() {
            self.unwritten.resize(self.unwritten.len().next_multiple_of(BLOCK_BYTES), 0);
            self.write(self.unwritten.len()).await?;
        }
        self.file.truncate(self.segment.size.0.into()).await?;
        self.segment.index_peak();
        Ok(self.segment.clone())
    }

    async fn check_space(&self) -> io::Result<()> {
        let space = self.runtime.space(self.path.parent().expect("it is in a directory")).await?;
        let reserve_bytes = (space.total_bytes / 4).min(MAX_RESERVE_BYTES);
        if space.usable_bytes >= reserve_bytes {
            return Ok(());
        }
        let problem = format!("the disk's last {} MiB are kept for appends", reserve_bytes >> 20);
        Err(layout::invalid(&self.path, problem))
    }

    async fn write(&mut self, bytes: usize) -> io::Result<()> {
        let mut blocks = Blocks::with_room(bytes);
        blocks.put(self.unwritten.drain(..bytes).as_slice());
        self.file.write(self.written_bytes, blocks, Flush::No).await?;
        self.written_bytes += bytes as u64;
        Ok(())
    }
}
