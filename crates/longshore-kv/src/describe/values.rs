//! What a row's bytes are: values of a floating-point type, or bytes of which nothing is known.

use longshore_runtime::{Error, Result};

/// A floating-point type of one or two bytes, by the facts that converting it takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Float {
    /// As torch and numpy have it.
    pub name: &'static str,
    pub bytes: usize,
    pub mantissa_bits: u32,
    pub bias: u32,
    /// The bits of the highest finite value. An infinity, if the type has one, comes next.
    pub highest: u32,
    /// The bits of a NaN. Some types keep their only one in the place of -0.
    pub nan: u32,
}

impl Float {
    pub const BFLOAT16: Self = Self::ALL[0];
    pub const ALL: [Self; 6] = [
        Self { name: "bfloat16", bytes: 2, mantissa_bits: 7, bias: 127, highest: 0x7f7f, nan: 0x7fc0 },
        Self { name: "float16", bytes: 2, mantissa_bits: 10, bias: 15, highest: 0x7bff, nan: 0x7e00 },
        Self { name: "float8_e4m3fn", bytes: 1, mantissa_bits: 3, bias: 7, highest: 0x7e, nan: 0x7f },
        Self { name: "float8_e5m2", bytes: 1, mantissa_bits: 2, bias: 15, highest: 0x7b, nan: 0x7e },
        Self { name: "float8_e4m3fnuz", bytes: 1, mantissa_bits: 3, bias: 8, highest: 0x7f, nan: 0x80 },
        Self { name: "float8_e5m2fnuz", bytes: 1, mantissa_bits: 2, bias: 16, highest: 0x7f, nan: 0x80 },
    ];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|float| float.name == name)
    }

    /// The sign's bit.
    pub fn sign(self) -> u32 {
        1 << (8 * self.bytes - 1)
    }
}

/// Neighbouring bytes of a row that are of one kind: a head's key, say, or some scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Field {
    pub bytes: usize,
    /// `None` for bytes that no code may change.
    pub float: Option<Float>,
}

impl Field {
    /// More fields than any cache's row has, and few enough that a pool is made at once.
    const MOST: usize = 64;

    /// Reads the text of [`Rows::made_of`](super::Rows::made_of).
    pub(super) fn parse_all(text: &str, row_bytes: usize) -> Result<Vec<Self>> {
        let refuse = |cause: String| Error::invalid("fields", cause);
        if text.trim() == "bytes" {
            return Ok(vec![Self { bytes: row_bytes, float: None }]);
        }
        if text.split(',').nth(Self::MOST).is_some() {
            return Err(refuse(format!("there are more than {}; they need not be repeated", Self::MOST)));
        }
        let fields: Vec<_> = text.split(',').map(|field| Self::parse(field).map_err(refuse)).collect::<Result<_>>()?;
        match fields.iter().map(|field| field.bytes).fold(0, usize::saturating_add) {
            bytes if row_bytes.is_multiple_of(bytes) => Ok(fields),
            bytes => Err(refuse(format!("{text:?} takes {bytes} bytes, which do not divide a row of {row_bytes}"))),
        }
    }

    fn parse(text: &str) -> Result<Self, String> {
        let malformed = || format!("expected a count from 1 and a type, such as \"128 bfloat16\", found {text:?}");
        let [count, kind] = Vec::from_iter(text.split_whitespace())[..] else { return Err(malformed()) };
        let count = count.parse::<usize>().ok().filter(|&count| count > 0).ok_or_else(malformed)?;
        let unknown = || format!("expected {} or bytes, found {kind:?}", Float::ALL.map(|float| float.name).join(", "));
        let float = (kind != "bytes").then(|| Float::named(kind).ok_or_else(unknown)).transpose()?;
        Ok(Self { bytes: count.saturating_mul(float.map_or(1, |float| float.bytes)), float })
    }
}
