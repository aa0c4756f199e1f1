//! Changes that favour the values at which programs go wrong.

use fastrand::Rng;
use serde_json::Value;

const SMALL_NUMBERS: [i64; 10] = [0, 0, 1, 2, 3, 7, -1, -1, -2, -3];
const WORDS: [&str; 16] = [
    "",
    ".",
    "../x",
    "é\0",
    "events",
    "compacted",
    "__consumer_offsets",
    "group",
    "0",
    "1",
    "-1",
    "14",
    "2147483647",
    "9223372036854775807",
    "NaN",
    "compact,delete",
];

/// A small number, or one at the edge of what so many bytes hold.
pub fn number(bytes: usize, rng: &mut Rng) -> i64 {
    let largest = i64::MAX >> (64 - 8 * bytes);
    match rng.u8(..8) {
        0 | 1 => largest,
        2 => largest - rng.i64(1..4),
        3 => -largest - rng.i64(0..2),
        4 => largest >> rng.u32(1..=4 * bytes as u32),
        _ => SMALL_NUMBERS[rng.usize(..SMALL_NUMBERS.len())],
    }
}

pub fn word(rng: &mut Rng) -> String {
    match rng.u8(..12) {
        0 => "x".repeat([249, 250, 32_767, 32_768][rng.usize(..4)]),
        _ => WORDS[rng.usize(..WORDS.len())].into(),
    }
}

pub fn varint(mut number: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
    bytes
}

/// Knows nothing of the format.
pub fn bytes(part: &mut Vec<u8>, rng: &mut Rng) {
    if part.is_empty() {
        return part.push(rng.u8(..));
    }
    let at = rng.usize(..part.len());
    let stretch = at..rng.usize(at..part.len().min(at + 64)) + 1;
    match rng.u8(..12) {
        0 => part.truncate(at),
        1 => drop(part.drain(stretch)),
        2 => drop(part.splice(at..at, part[stretch].to_vec())),
        3 => part[stretch].fill(0),
        4 | 5 => part[at] ^= 1 << rng.u8(..8),
        6 => part[at] = rng.u8(..),
        7 => varints(part, rng),
        _ => {
            let width = 1 << rng.u8(..4);
            let value = number(width, rng).to_be_bytes();
            overwrite(part, at, &value[8 - width..]);
        }
    }
}

/// For numbers that are little-endian and aligned.
pub fn aligned(part: &mut [u8], rng: &mut Rng) {
    let width = 4 << rng.u8(..2);
    let at = width * rng.usize(..=part.len() / width);
    overwrite(part, at, &number(width, rng).to_le_bytes()[..width]);
}

/// For a series of varints, signed or not.
pub fn varints(part: &mut Vec<u8>, rng: &mut Rng) {
    let mut numbers: Vec<_> = part.split_inclusive(|byte| byte & 0x80 == 0).collect();
    let value = number(4 << rng.u8(..2), rng);
    let encoded = varint(if rng.bool() { (value << 1) ^ (value >> 63) } else { value } as u64);
    if let Some(chosen) = rng.choice(&mut numbers) {
        *chosen = &encoded;
    }
    *part = numbers.concat();
}

/// Changes one value of a JSON text, and keeps its type.
pub fn json(part: &mut Vec<u8>, rng: &mut Rng) {
    let Ok(mut root) = serde_json::from_slice::<Value>(part) else { return bytes(part, rng) };
    let mut pointers = Vec::new();
    list_values(&root, String::new(), &mut pointers);
    match rng.choice(pointers).and_then(|pointer| root.pointer_mut(&pointer)) {
        Some(Value::Array(items)) if rng.bool() => items.clear(),
        Some(Value::Array(items)) => items.extend(items.first().cloned()),
        Some(Value::Bool(flag)) => *flag ^= true,
        Some(Value::String(text)) => *text = word(rng),
        Some(value) if rng.u8(..8) == 0 => *value = (u64::MAX >> (32 * rng.u8(..2))).into(),
        Some(value) => *value = number(2 << rng.u8(..3), rng).into(),
        None => {}
    }
    *part = root.to_string().into_bytes();
}

fn list_values(value: &Value, pointer: String, pointers: &mut Vec<String>) {
    if let Value::Object(fields) = value {
        return fields.iter().for_each(|(name, it)| {
            list_values(it, format!("{pointer}/{name}"), pointers);
        });
    }
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        list_values(item, format!("{pointer}/{index}"), pointers);
    }
    pointers.push(pointer);
}

/// Writes as much of `bytes` as fits.
pub fn overwrite(part: &mut [u8], at: usize, bytes: &[u8]) {
    part.iter_mut().skip(at).zip(bytes).for_each(|(old, new)| *old = *new);
}
