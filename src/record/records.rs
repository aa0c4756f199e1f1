//! The encoding of single records, as they lie in a batch once it is decompressed.

use std::ops::ControlFlow;

use super::{BatchError, BatchHeader, varint};
use crate::ids::Offset;

/// One record, borrowed from its batch.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    pub offset: Offset,
    /// The batch's timestamp, if that is a log append time.
    pub timestamp: i64,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    headers: &'a [u8],
}

/// One of a record's headers. Its key is meant to be UTF-8, which no broker checks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header<'a> {
    pub key: &'a [u8],
    pub value: Option<&'a [u8]>,
}

impl<'a> Record<'a> {
    pub fn headers(&self) -> impl Iterator<Item = Header<'a>> + use<'a> {
        let mut rest = self.headers;
        std::iter::from_fn(move || take_header(&mut rest))
    }
}

/// Visits the uncompressed `records` of a batch, each with the timestamp that its producer gave it.
#[inline]
pub fn walk<T>(
    header: &BatchHeader,
    mut records: &[u8],
    mut visit: impl FnMut(Record<'_>) -> ControlFlow<T>,
) -> Result<Option<T>, BatchError> {
    let count = header.record_count();
    for index in 0..count {
        let Some(record) = take_record(header, &mut records) else {
            return Err(BatchError::Record(index));
        };
        if let ControlFlow::Break(found) = visit(record) {
            return Ok(Some(found));
        }
    }
    if count < 0 || !records.is_empty() {
        return Err(BatchError::Count(count));
    }
    Ok(None)
}

#[inline(always)]
fn take_record<'a>(header: &BatchHeader, records: &mut &'a [u8]) -> Option<Record<'a>> {
    let mut body = take_field(records)??;
    let _attributes = body.split_off_first()?;
    let timestamp_delta = varint::take_i64(&mut body)?;
    let offset_delta = varint::take_i32(&mut body)?;
    let key = take_field(&mut body)?;
    let value = take_field(&mut body)?;
    let header_count = u32::try_from(varint::take_i32(&mut body)?).ok()?;
    let headers = body;
    for _ in 0..header_count {
        take_header(&mut body)?;
    }
    let sound = body.is_empty() && (0..=header.last_offset_delta()).contains(&offset_delta);
    sound.then(|| Record {
        offset: header.base_offset() + i64::from(offset_delta),
        timestamp: header.base_timestamp().wrapping_add(timestamp_delta),
        key,
        value,
        headers,
    })
}

#[inline(always)]
fn take_header<'a>(bytes: &mut &'a [u8]) -> Option<Header<'a>> {
    Some(Header { key: take_field(bytes)??, value: take_field(bytes)? })
}

/// Takes a length and that many bytes. The inner `None` is a null field.
#[inline(always)]
fn take_field<'a>(bytes: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match varint::take_i32(bytes)? {
        -1 => Some(None),
        length => bytes.split_off(..usize::try_from(length).ok()?).map(Some),
    }
}

/// Appends one record. The deltas count from the base offset and base timestamp of its batch.
pub fn put(
    out: &mut Vec<u8>,
    offset_delta: i32,
    timestamp_delta: i64,
    key: Option<&[u8]>,
    value: Option<&[u8]>,
    headers: &[Header<'_>],
) {
    let header_size = |header: &Header| field_size(Some(header.key)) + field_size(header.value);
    let body_size = 1
        + varint::size(timestamp_delta)
        + varint::size(offset_delta.into())
        + field_size(key)
        + field_size(value)
        + varint::size(headers.len() as i64)
        + headers.iter().map(header_size).sum::<usize>();
    varint::put(out, body_size as i64);
    out.reserve(body_size);
    // A record's attributes are unused.
    out.push(0);
    varint::put(out, timestamp_delta);
    varint::put(out, offset_delta.into());
    put_field(out, key);
    put_field(out, value);
    varint::put(out, headers.len() as i64);
    for header in headers {
        put_field(out, Some(header.key));
        put_field(out, header.value);
    }
}

fn put_field(out: &mut Vec<u8>, field: Option<&[u8]>) {
    varint::put(out, field.map_or(-1, |bytes| bytes.len() as i64));
    out.extend_from_slice(field.unwrap_or_default());
}

fn field_size(field: Option<&[u8]>) -> usize {
    field.map_or(1, |bytes| varint::size(bytes.len() as i64) + bytes.len())
}
