//! Hashes of idempotency keys, and other ids. Each is a number, which is written in hex wherever people may read it.

use aws_lc_rs::digest::{Context, Digest, SHA256, digest};

macro_rules! hex_number {
    ($(#[$doc:meta])* $name:ident($number:ty), $digits:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, derive_more::Display)]
        #[display("{:01$x}", self.0, $digits)]
        pub struct $name(pub $number);

        impl std::str::FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                let is_hex = text.len() == $digits && text.bytes().all(|byte| byte.is_ascii_hexdigit());
                let number = <$number>::from_str_radix(text, 16).ok().filter(|_| is_hex);
                number.map(Self).ok_or_else(|| format!("an id has {} hex digits", $digits))
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                if serializer.is_human_readable() {
                    return serializer.collect_str(self);
                }
                // Bytes are copied in one step, and a varint would save nothing on a random number.
                serializer.serialize_bytes(&self.0.to_le_bytes()[..$digits / 2])
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                if deserializer.is_human_readable() {
                    return String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom);
                }
                let bytes = <&[u8]>::deserialize(deserializer)?.iter().take($digits / 2).rev();
                Ok(Self(bytes.fold(0, |number, &byte| number << 8 | <$number>::from(byte))))
            }
        }
    };
}

hex_number! {
    /// The first 8 bytes of a SHA-256. It has no salt, so every replica computes the same one.
    KeyHash(u64), 16
}

hex_number! {
    /// A hash of a key and its request. Under `repeats = "refuse"`, only one write with each claim is sent.
    Claim(u128), 32
}

hex_number! {
    /// An id has 48 bits of Unix time in milliseconds and then 48 bits of serial number, so ids sort by time.
    Id(u128), 24
}

hex_number! {
    TraceId(u128), 32
}

fn start<const BYTES: usize>(digest: Digest) -> [u8; BYTES] {
    digest.as_ref().first_chunk().copied().unwrap_or([0; BYTES])
}

impl KeyHash {
    pub fn of(key: &[u8]) -> Self {
        Self(u64::from_be_bytes(start(digest(&SHA256, key))))
    }
}

impl Claim {
    pub fn of(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        let mut hash = Context::new(&SHA256);
        for part in parts {
            hash.update(&(part.as_ref().len() as u64).to_be_bytes());
            hash.update(part.as_ref());
        }
        Self(u128::from_be_bytes(start(hash.finish())))
    }
}

impl Id {
    const SERIAL_BITS: u32 = 48;

    /// Makes an id whose serial number starts with the microseconds, so that two replicas' ids sort by time even
    /// within one millisecond.
    pub fn at(unix_time: std::time::Duration, count: u64) -> Self {
        const COUNT_BITS: u32 = 38;
        let serial = u64::from(unix_time.subsec_micros() % 1000) << COUNT_BITS | count & ((1 << COUNT_BITS) - 1);
        Self::new(unix_time.as_millis() as u64, serial)
    }

    pub fn new(millis: u64, serial: u64) -> Self {
        Self(u128::from(millis) << Self::SERIAL_BITS | u128::from(serial) & ((1 << Self::SERIAL_BITS) - 1))
    }

    pub fn random() -> Self {
        Self::new(std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64, fastrand::u64(..))
    }

    pub fn millis(self) -> u64 {
        (self.0 >> Self::SERIAL_BITS) as u64
    }
}

impl TraceId {
    /// Returns the trace id in a W3C `traceparent` header, which reads `00-<trace id>-<parent id>-<flags>`.
    pub fn in_traceparent(traceparent: &[u8]) -> Option<Self> {
        let mut fields = str::from_utf8(traceparent).ok()?.split('-');
        let mut hex = |digits| {
            fields.next().filter(|field| field.len() == digits && field.bytes().all(|byte| byte.is_ascii_hexdigit()))
        };
        let (_version, id, _parent, _flags) = (hex(2)?, hex(32)?, hex(16)?, hex(2)?);
        id.parse().ok().filter(|&id| id != Self(0))
    }
}
