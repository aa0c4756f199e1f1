//! Decompresses a batch's records into memory that each thread reuses, within a fixed limit.
//!
//! Whatever passes here is stored as it came, so a stream that a consumer could not read is refused.

use std::cell::Cell;
use std::fmt::Display;

use flate2::{Decompress, FlushDecompress, Status};
use twox_hash::XxHash32;
use zstd::zstd_safe::{DCtx, InBuffer, OutBuffer, ResetDirective, get_error_name};

use super::codec::{XERIAL_MAGIC, XERIAL_VERSIONS};
use super::{BatchError, Codec};

/// The most that one batch's records may decompress to. It bounds the memory and time for a batch.
pub const MAX_DECOMPRESSED_BYTES: usize = 128 << 20;

/// A thread keeps no more than this between batches.
const KEPT_BYTES: usize = 16 << 20;

/// The least room that a streaming decoder is given for a step.
const STEP_BYTES: usize = 64 << 10;

thread_local! {
    static SCRATCH: Cell<Scratch> = Cell::default();
}

/// Lends `read` the decompressed form of `stored`, unless that has more than `limit` bytes.
#[inline]
pub fn with_decompressed<T>(
    codec: Codec,
    stored: &[u8],
    limit: usize,
    read: impl FnOnce(&[u8]) -> T,
) -> Result<T, BatchError> {
    if codec == Codec::None {
        return Ok(read(stored));
    }
    // The scratch is taken and not borrowed, so that `read` may decompress another batch.
    let mut scratch = SCRATCH.take();
    scratch.output.limit = limit;
    let result = scratch.decompress(codec, stored).map(read);
    // A frame may ask for a huge window. That alone must not have the output grow anew each time.
    if scratch.memory_bytes() > KEPT_BYTES {
        scratch.zstd = None;
    }
    if scratch.memory_bytes() <= KEPT_BYTES {
        SCRATCH.set(scratch);
    }
    result
}

#[derive(Default)]
struct Scratch {
    output: Output,
    zstd: Option<DCtx<'static>>,
}

impl Scratch {
    fn decompress<'a>(
        &'a mut self,
        codec: Codec,
        stored: &'a [u8],
    ) -> Result<&'a [u8], BatchError> {
        let output = &mut self.output;
        output.filled = 0;
        let outcome = match codec {
            Codec::None => return Ok(stored),
            Codec::Gzip => gzip(stored, output),
            Codec::Snappy => snappy(stored, output),
            Codec::Lz4 => lz4(stored, output),
            Codec::Zstd => zstd(self.zstd.get_or_insert_with(DCtx::create), stored, output),
        };
        match outcome {
            Ok(()) => Ok(output.bytes()),
            Err(Fault::Oversized) => Err(BatchError::Oversized(output.limit)),
            Err(Fault::Invalid(reason)) => Err(BatchError::Compression { codec, reason }),
        }
    }

    fn memory_bytes(&self) -> usize {
        self.output.buffer.capacity() + self.zstd.as_ref().map_or(0, DCtx::sizeof)
    }
}

enum Fault {
    Oversized,
    Invalid(String),
}

impl<T: Display> From<T> for Fault {
    fn from(reason: T) -> Self {
        Self::Invalid(reason.to_string())
    }
}

const CUT_SHORT: &str = "the stream is cut short";
const SURPLUS: &str = "bytes follow the end of the stream";

/// A buffer that stays initialised, so that decoders write into it without its being zeroed again.
#[derive(Default)]
struct Output {
    buffer: Vec<u8>,
    filled: usize,
    limit: usize,
}

impl Output {
    fn bytes(&self) -> &[u8] {
        &self.buffer[..self.filled]
    }

    /// At least `bytes` of room after what is filled.
    fn room(&mut self, bytes: usize) -> &mut [u8] {
        let needed = self.filled + bytes;
        if needed > self.buffer.len() {
            // Doubling stops at the limit, which is then passed by one step at most.
            let size = needed.next_power_of_two().min(self.limit).max(needed);
            self.buffer.reserve_exact(size - self.buffer.len());
            self.buffer.resize(size, 0);
        }
        let end = self.buffer.len().min(self.limit).max(needed);
        &mut self.buffer[self.filled..end]
    }

    fn check_fits(&self, bytes: usize) -> Result<(), Fault> {
        if self.filled + bytes > self.limit { Err(Fault::Oversized) } else { Ok(()) }
    }

    fn advance(&mut self, bytes: usize) -> Result<(), Fault> {
        self.check_fits(bytes)?;
        self.filled += bytes;
        Ok(())
    }
}

fn gzip(stored: &[u8], output: &mut Output) -> Result<(), Fault> {
    // Resetting a gzip decoder builds it anew, so there is nothing to gain by keeping one.
    let mut decoder = Decompress::new_gzip(15);
    loop {
        let rest = &stored[decoder.total_in() as usize..];
        let status = decoder.decompress(rest, output.room(STEP_BYTES), FlushDecompress::None)?;
        output.advance(decoder.total_out() as usize - output.filled)?;
        match status {
            Status::Ok => {}
            Status::BufError => return Err(CUT_SHORT.into()),
            Status::StreamEnd if decoder.total_in() as usize == stored.len() => return Ok(()),
            Status::StreamEnd => return Err(SURPLUS.into()),
        }
    }
}

fn zstd(context: &mut DCtx, stored: &[u8], output: &mut Output) -> Result<(), Fault> {
    context.reset(ResetDirective::SessionOnly).map_err(get_error_name)?;
    let mut input = InBuffer::around(stored);
    loop {
        let mut room = OutBuffer::around(output.room(STEP_BYTES));
        let wanted = context.decompress_stream(&mut room, &mut input).map_err(get_error_name)?;
        let (written, full) = (room.pos(), room.pos() == room.capacity());
        output.advance(written)?;
        match (input.pos() == stored.len(), wanted) {
            (true, 0) => return Ok(()),
            (true, _) if !full => return Err(CUT_SHORT.into()),
            _ => {}
        }
    }
}

/// Java's clients frame their blocks as snappy-java does; librdkafka sends one bare block.
fn snappy(stored: &[u8], output: &mut Output) -> Result<(), Fault> {
    let Some(mut rest) = stored.strip_prefix(XERIAL_MAGIC) else {
        return snappy_block(stored, output);
    };
    take(&mut rest, XERIAL_VERSIONS.len())?;
    while !rest.is_empty() {
        let length = u32::from_be_bytes(take_array(&mut rest)?);
        snappy_block(take(&mut rest, length as usize)?, output)?;
    }
    Ok(())
}

fn snappy_block(block: &[u8], output: &mut Output) -> Result<(), Fault> {
    /// At best, three bytes of snappy stand for 64.
    const MAX_RATIO: usize = 22;

    let size = snap::raw::decompress_len(block)?;
    if size > block.len() * MAX_RATIO {
        return Err("a block states a size that it cannot hold".into());
    }
    output.check_fits(size)?;
    let written = snap::raw::Decoder::new().decompress(block, output.room(size))?;
    output.advance(written)
}

/// Walks one LZ4 frame. The library's frame reader would copy every byte twice more, zero a whole
/// block for each batch, and accept linked blocks, which Java's consumer cannot read.
fn lz4(mut rest: &[u8], output: &mut Output) -> Result<(), Fault> {
    const MAGIC: u32 = 0x184d_2204;
    const VERSION_1_INDEPENDENT_BLOCKS: u8 = 0b0110_0000;
    const BLOCK_CHECKSUMS: u8 = 1 << 4;
    const CONTENT_SIZE: u8 = 1 << 3;
    const CONTENT_CHECKSUM: u8 = 1 << 2;
    const UNCOMPRESSED_BLOCK: u32 = 1 << 31;

    let take_u32 = |rest: &mut &[u8]| take_array(rest).map(u32::from_le_bytes);
    let hash = |bytes: &[u8]| XxHash32::oneshot(0, bytes);
    let require = |holds: bool, reason: &str| if holds { Ok(()) } else { Err(Fault::from(reason)) };

    require(take_u32(&mut rest)? == MAGIC, "the frame's magic number is wrong")?;
    let descriptor = rest;
    let [flags, block_size_code] = take_array(&mut rest)?;
    require(
        flags & !(BLOCK_CHECKSUMS | CONTENT_SIZE | CONTENT_CHECKSUM)
            == VERSION_1_INDEPENDENT_BLOCKS,
        "the frame must have version 1, independent blocks and no dictionary",
    )?;
    require(matches!(block_size_code, 0x40 | 0x50 | 0x60 | 0x70), "the block size is unknown")?;
    let max_block_bytes = 1 << (8 + block_size_code / 8);
    let stated_size = (flags & CONTENT_SIZE != 0).then(|| take_array(&mut rest)).transpose()?;
    let descriptor_hash = hash(&descriptor[..descriptor.len() - rest.len()]);
    require(take_array(&mut rest)? == [(descriptor_hash >> 8) as u8], "the header is corrupt")?;

    while let length @ 1.. = take_u32(&mut rest)? {
        let block = take(&mut rest, (length & !UNCOMPRESSED_BLOCK) as usize)?;
        require((1..=max_block_bytes).contains(&block.len()), "a block is empty or too large")?;
        if flags & BLOCK_CHECKSUMS != 0 {
            require(take_u32(&mut rest)? == hash(block), "a block is corrupt")?;
        }
        let room = &mut output.room(max_block_bytes)[..max_block_bytes];
        let written = if length & UNCOMPRESSED_BLOCK != 0 {
            room[..block.len()].copy_from_slice(block);
            block.len()
        } else {
            lz4_flex::block::decompress_into(block, room)?
        };
        output.advance(written)?;
    }

    if flags & CONTENT_CHECKSUM != 0 {
        require(take_u32(&mut rest)? == hash(output.bytes()), "the content is corrupt")?;
    }
    // The reference library writes a size of 0 for "unknown".
    let stated_size = stated_size.map_or(0, u64::from_le_bytes);
    require([0, output.filled as u64].contains(&stated_size), "the stated size is wrong")?;
    require(rest.is_empty(), SURPLUS)
}

fn take<'a>(rest: &mut &'a [u8], bytes: usize) -> Result<&'a [u8], Fault> {
    Ok(rest.split_off(..bytes).ok_or(CUT_SHORT)?)
}

fn take_array<const N: usize>(rest: &mut &[u8]) -> Result<[u8; N], Fault> {
    Ok(take(rest, N)?.try_into()?)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use lz4_flex::frame::{BlockMode, BlockSize, FrameEncoder, FrameInfo};

    use super::*;

    const CODECS: [Codec; 4] = [Codec::Gzip, Codec::Snappy, Codec::Lz4, Codec::Zstd];

    fn text() -> Vec<u8> {
        (0..40_000).flat_map(|number| format!("order {number} ").into_bytes()).collect()
    }

    fn compressed(codec: Codec, plain: &[u8]) -> Vec<u8> {
        let mut stored = Vec::new();
        codec.compress(plain, &mut stored).unwrap();
        stored
    }

    fn lz4_frame(frame: FrameInfo, plain: &[u8]) -> Vec<u8> {
        let mut encoder = FrameEncoder::with_frame_info(frame, Vec::new());
        encoder.write_all(plain).unwrap();
        encoder.finish().unwrap()
    }

    fn decompressed(codec: Codec, stored: &[u8]) -> Result<Vec<u8>, BatchError> {
        with_decompressed(codec, stored, MAX_DECOMPRESSED_BYTES, <[u8]>::to_vec)
    }

    fn is_invalid(codec: Codec, stored: &[u8]) -> bool {
        matches!(decompressed(codec, stored), Err(BatchError::Compression { .. }))
    }

    #[test]
    fn the_framings_of_other_clients_are_read() {
        let text = text();
        let every_option = FrameInfo::new()
            .block_size(BlockSize::Max4MB)
            .block_checksums(true)
            .content_checksum(true)
            .content_size(Some(text.len() as u64));
        for (codec, stored) in [
            (Codec::Snappy, snap::raw::Encoder::new().compress_vec(&text).unwrap()),
            (Codec::Lz4, lz4_frame(every_option, &text)),
            (Codec::Zstd, zstd::stream::encode_all(&text[..], 3).unwrap()),
        ] {
            assert!(decompressed(codec, &stored).unwrap() == text, "{codec}");
        }
    }

    #[test]
    fn snappy_is_written_in_xerial_framing() {
        assert!(compressed(Codec::Snappy, b"x").starts_with(b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01"));
    }

    #[test]
    fn linked_lz4_blocks_are_refused() {
        let linked = FrameInfo::new().block_mode(BlockMode::Linked);
        assert!(is_invalid(Codec::Lz4, &lz4_frame(linked, &text())));
    }

    #[test]
    fn a_cut_or_padded_stream_is_refused_and_does_not_affect_the_next() {
        let text = text();
        for codec in CODECS {
            let stored = compressed(codec, &text);
            for kept in [0, 3, stored.len() / 2, stored.len() - 1] {
                assert!(is_invalid(codec, &stored[..kept]), "{codec} cut to {kept}");
            }
            assert!(is_invalid(codec, &[&stored[..], &[0]].concat()), "{codec} padded");
            assert!(decompressed(codec, &stored).unwrap() == text, "{codec}");
        }
    }

    #[test]
    fn a_bomb_is_refused_and_its_memory_is_given_back() {
        let zeros = vec![0; MAX_DECOMPRESSED_BYTES + 1];
        for codec in CODECS {
            let outcome = with_decompressed(
                codec,
                &compressed(codec, &zeros),
                MAX_DECOMPRESSED_BYTES,
                <[u8]>::len,
            );
            assert_eq!(outcome, Err(BatchError::Oversized(MAX_DECOMPRESSED_BYTES)), "{codec}");
            assert_eq!(SCRATCH.take().memory_bytes(), 0);
        }
        let largest = compressed(Codec::Zstd, &zeros[1..]);
        let outcome = with_decompressed(Codec::Zstd, &largest, MAX_DECOMPRESSED_BYTES, <[u8]>::len);
        assert_eq!(outcome, Ok(MAX_DECOMPRESSED_BYTES));
    }

    #[test]
    fn a_false_snappy_size_reserves_nothing() {
        assert!(is_invalid(Codec::Snappy, &[0x80, 0x80, 0x80, 0x02, 0]));
        assert_eq!(SCRATCH.take().memory_bytes(), 0);
    }

    #[test]
    fn a_reader_may_decompress_another_batch() {
        let (outer, inner) = (compressed(Codec::Zstd, b"outer"), compressed(Codec::Zstd, b"inner"));
        let both = with_decompressed(Codec::Zstd, &outer, 5, |outer| {
            [&decompressed(Codec::Zstd, &inner).unwrap(), outer].concat()
        });
        assert_eq!(both.unwrap(), b"innerouter");
    }
}
