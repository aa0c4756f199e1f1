//! The zigzag variable-length integers of the record format.

/// Takes a 32-bit number, of at most five bytes, off the front of `bytes`.
#[inline(always)]
pub fn take_i32(bytes: &mut &[u8]) -> Option<i32> {
    take::<5>(bytes)?.try_into().ok()
}

/// Takes a 64-bit number, of at most ten bytes, off the front of `bytes`.
#[inline(always)]
pub fn take_i64(bytes: &mut &[u8]) -> Option<i64> {
    take::<10>(bytes)
}

#[inline(always)]
fn take<const MAX_BYTES: u32>(bytes: &mut &[u8]) -> Option<i64> {
    let mut zigzag = 0;
    for place in 0..MAX_BYTES {
        let byte = *bytes.split_off_first()?;
        zigzag |= u64::from(byte & 0x7f) << (7 * place);
        if byte < 0x80 {
            return Some((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64));
        }
    }
    None
}

pub fn put(out: &mut Vec<u8>, number: i64) {
    let mut rest = zigzag(number);
    while rest >= 0x80 {
        out.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    out.push(rest as u8);
}

/// How many bytes [`put`] writes for `number`.
pub fn size(number: i64) -> usize {
    (zigzag(number) | 1).ilog2() as usize / 7 + 1
}

fn zigzag(number: i64) -> u64 {
    ((number << 1) ^ (number >> 63)) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_at_every_change_of_width_round_trip() {
        let powers = (0..63).map(|bit| 1_i64 << bit);
        for number in powers.flat_map(|p| [p - 1, p, -p, -p - 1]).chain([i64::MIN, i64::MAX]) {
            let mut bytes = Vec::new();
            put(&mut bytes, number);
            assert_eq!(bytes.len(), size(number));
            assert_eq!(take_i64(&mut &bytes[..]), Some(number));
            assert_eq!(take_i32(&mut &bytes[..]), number.try_into().ok());
        }
    }

    #[test]
    fn an_unfinished_or_overlong_number_is_refused() {
        assert_eq!(take_i32(&mut &[0x80][..]), None);
        assert_eq!(take_i32(&mut &[0x80, 0x80, 0x80, 0x80, 0x80, 0][..]), None);
        assert_eq!(take_i64(&mut &[0x80; 11][..]), None);
    }
}
