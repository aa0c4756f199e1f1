//! The fields of which the offsets topic's records and a consumer's subscription are made.

use bytes::{BufMut, Bytes};

pub const MAX_STRING_BYTES: usize = i16::MAX as usize;
const NULL: i16 = -1;

/// Each method returns `None` if the field is cut short or malformed.
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn i16(&mut self) -> Option<i16> {
        self.array().map(i16::from_be_bytes)
    }

    pub fn i32(&mut self) -> Option<i32> {
        self.array().map(i32::from_be_bytes)
    }

    pub fn i64(&mut self) -> Option<i64> {
        self.array().map(i64::from_be_bytes)
    }

    pub fn string(&mut self) -> Option<&'a str> {
        self.nullable_string()?
    }

    pub fn nullable_string(&mut self) -> Option<Option<&'a str>> {
        match self.i16()? {
            NULL => Some(None),
            length => str::from_utf8(self.take(length.into())?).ok().map(Some),
        }
    }

    pub fn bytes(&mut self) -> Option<Bytes> {
        let length = self.i32()?;
        self.take(length).map(Bytes::copy_from_slice)
    }

    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    fn take(&mut self, length: i32) -> Option<&'a [u8]> {
        self.0.split_off(..usize::try_from(length).ok()?)
    }
}

pub fn put_string(out: &mut Vec<u8>, text: &str) {
    out.put_i16(text.len().try_into().expect("handlers refuse longer strings"));
    out.put_slice(text.as_bytes());
}

pub fn put_nullable_string(out: &mut Vec<u8>, text: Option<&str>) {
    match text {
        Some(text) => put_string(out, text),
        None => out.put_i16(NULL),
    }
}

pub fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    out.put_u32(bytes.len() as u32);
    out.put_slice(bytes);
}
