//! The secret that a cluster's brokers share, and the proofs that they know it.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use sha2::Sha256;

#[derive(Clone)]
pub struct Secret([u8; 32]);

pub(super) fn random_bits(mut random: impl FnMut() -> u64) -> [u8; 32] {
    let mut bits = [0; 32];
    bits.as_chunks_mut().0.fill_with(|| random().to_le_bytes());
    bits
}

impl Secret {
    pub fn generate(random: impl FnMut() -> u64) -> Self {
        Self(random_bits(random))
    }

    pub(super) fn sign(&self, parts: &[&[u8]]) -> [u8; 32] {
        self.mac(parts).finalize().into_bytes().into()
    }

    /// Takes the same time wherever the signature differs.
    pub(super) fn has_signed(&self, parts: &[&[u8]], signature: &[u8]) -> bool {
        self.mac(parts).verify_slice(signature).is_ok()
    }

    fn mac(&self, parts: &[&[u8]]) -> Hmac<Sha256> {
        let mut mac = Hmac::new_from_slice(&self.0).expect("HMAC takes a key of any length");
        for part in parts {
            // Without the lengths, bytes could move from one part to the next.
            mac.update(&(part.len() as u64).to_be_bytes());
            mac.update(part);
        }
        mac
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

impl Serialize for Secret {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&STANDARD.encode(self.0))
    }
}

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = STANDARD.decode(String::deserialize(deserializer)?).ok();
        let bits = bytes.and_then(|bytes| bytes.try_into().ok());
        bits.map(Self).ok_or_else(|| de::Error::custom("the secret is not 32 bytes in base64"))
    }
}
