//! What exported bytes say of themselves. `docs/export.md` describes it.

use longshore_runtime::Error;
use xxhash_rust::xxh3::xxh3_128;

const MAGIC: [u8; 8] = *b"LSKVSLOT";

/// Raised whenever the same slots would be exported as other bytes. Every earlier version must still be read.
const VERSION: u32 = 1;

/// The header's bytes before its text.
const FIXED_BYTES: usize = 32;

/// An error shows no more of a foreign text than this beyond the length of our own.
const SHOWN_BYTES: usize = 400;

pub(super) type Checksum = [u8; 16];

pub(super) fn checksum(bytes: &[u8]) -> Checksum {
    xxh3_128(bytes).to_le_bytes()
}

/// Why bytes cannot be imported.
#[derive(Debug, thiserror::Error)]
pub(super) enum Refusal {
    #[error("it is not exported slots, or its start is damaged")]
    Foreign,
    #[error("it has version {0} of the format, but this release reads version {VERSION}")]
    Version(u32),
    #[error("it is cut short: its {0} bytes end within its header")]
    NoWholeHeader(usize),
    #[error("it is cut short: it has {found} bytes of {expected}")]
    CutShort { found: usize, expected: u64 },
    #[error("it is too long: it has {found} bytes, but was exported with {expected}")]
    TooLong { found: usize, expected: u64 },
    #[error("it is damaged: {0}")]
    Damaged(&'static str),
    #[error("it is of another format: it holds {theirs:?}, but this pool holds {ours:?}")]
    OtherFormat { theirs: String, ours: String },
    #[error("it holds {held} slots, but there are {given} host_indices")]
    OtherCount { held: u64, given: usize },
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Self::invalid("data", refusal)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Header<'a> {
    /// What a slot holds, and in which code.
    pub text: &'a str,
    pub slots: usize,
}

impl Header<'_> {
    pub fn len(&self) -> usize {
        FIXED_BYTES + self.text.len() + size_of::<Checksum>()
    }

    /// For an export of `total` bytes, these among them.
    pub fn to_bytes(self, total: usize) -> Vec<u8> {
        let (words, counts) = ([VERSION, self.text.len() as u32], [self.slots as u64, total as u64]);
        let (words, counts) = (words.map(u32::to_le_bytes), counts.map(u64::to_le_bytes));
        let mut bytes = [&MAGIC, words.as_flattened(), counts.as_flattened(), self.text.as_bytes()].concat();
        bytes.extend(checksum(&bytes));
        bytes
    }

    /// Says why, unless `data` starts with this header and is as long as it says.
    pub fn expect_in(self, data: &[u8]) -> Result<(), Refusal> {
        let found = data.len();
        if !data.iter().zip(MAGIC).all(|(&byte, own)| byte == own) {
            return Err(Refusal::Foreign);
        }
        let fixed = data.get(..FIXED_BYTES).ok_or(Refusal::NoWholeHeader(found))?;
        let [version, text_bytes] = [2, 3].map(|n| u32::from_le_bytes(fixed.as_chunks().0[n]));
        let [held, expected] = [2, 3].map(|n| u64::from_le_bytes(fixed.as_chunks().0[n]));
        if version != VERSION {
            return Err(Refusal::Version(version));
        }

        let end = FIXED_BYTES + text_bytes as usize;
        match data.get(end..end + size_of::<Checksum>()) {
            None if (found as u64) < expected => return Err(Refusal::NoWholeHeader(found)),
            Some(stated) if stated == checksum(&data[..end]) => {}
            _ => return Err(Refusal::Damaged("its header does not match its checksum")),
        }
        let text = &data[FIXED_BYTES..end];
        match found as u64 {
            len if len < expected => Err(Refusal::CutShort { found, expected }),
            len if len > expected => Err(Refusal::TooLong { found, expected }),
            _ if text != self.text.as_bytes() => {
                let theirs = String::from_utf8_lossy(&text[..text.len().min(self.text.len() + SHOWN_BYTES)]);
                Err(Refusal::OtherFormat { theirs: theirs.into(), ours: self.text.into() })
            }
            _ if held != self.slots as u64 => Err(Refusal::OtherCount { held, given: self.slots }),
            _ => Ok(()),
        }
    }
}
