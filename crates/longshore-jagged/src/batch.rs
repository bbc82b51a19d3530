//! The operators' arguments, and the checks that need only their types and lengths.

use longshore_runtime::internal::vectors;
use longshore_runtime::{Error, Result};

use crate::array::{Array, Element, View};

/// The embedding tables of `T` features. Both arrays have `T + 1` entries, and the same type.
#[derive(Clone, Debug)]
pub struct Tables {
    /// Each feature's first key, and the end of the last table. Features that share a table have
    /// the same first key. The last table may hold ids past its end.
    pub hash_size_cumsum: Array,
    /// Where each group of features starts, from 0 to `T`. Spare groups are empty.
    pub hash_size_offsets: Array,
}

/// An operator's array, and how long it may be.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct Argument {
    pub name: &'static str,
    /// What its length counts, and how many entries it has beyond those.
    counts: (&'static str, usize),
}

#[allow(missing_docs)]
impl Argument {
    pub const HASH_SIZE_CUMSUM: Self = Self { name: "hash_size_cumsum", counts: ("entries", 0) };
    pub const HASH_SIZE_OFFSETS: Self = Self { name: "hash_size_offsets", counts: ("entries", 0) };
    pub const OFFSETS: Self = Self { name: "offsets", counts: ("samples", 1) };
    pub const INDICES: Self = Self { name: "indices", counts: ("ids", 0) };
    pub const WEIGHTS: Self = Self { name: "weights", counts: ("weights", 0) };
    pub const ROWS: Self = Self { name: "rows", counts: ("rows", 0) };
    pub const VALUES: Self = Self { name: "values", counts: ("rows", 0) };
    pub const REVERSE: Self = Self { name: "reverse", counts: ("ids", 0) };

    /// The operators check this themselves. A binding asks first, so as not to copy what they would refuse.
    pub fn check_len(self, len: usize) -> Result<()> {
        let (of, spare) = self.counts;
        check_count(self.name, len.saturating_sub(spare), of)
    }
}

/// Positions and ranks have 31 bits.
pub(crate) fn check_count(name: &str, count: usize, of: &str) -> Result<()> {
    if count > i32::MAX as usize {
        return Err(Error::invalid(name, format!("{count} {of} are too many; there must be fewer than 2^31")));
    }
    Ok(())
}

pub(crate) fn check_index_type(name: &str, array: View) -> Result<()> {
    if !array.element.is_index() {
        return Err(Error::invalid(name, format!("expected int32 or int64, found {}", array.element)));
    }
    Ok(())
}

/// Returns the number of features.
pub(crate) fn check_tables(bases: View, group_starts: View) -> Result<usize> {
    check_index_type("hash_size_cumsum", bases)?;
    if group_starts.element != bases.element {
        let cause = format!("it is {}, but hash_size_cumsum is {}", group_starts.element, bases.element);
        return Err(Error::invalid("hash_size_offsets", cause));
    }
    if bases.len < 2 {
        return Err(Error::invalid("hash_size_cumsum", "there is no table; it needs two entries or more"));
    }
    if group_starts.len != bases.len {
        let cause = format!("it has {} entries, but hash_size_cumsum has {}", group_starts.len, bases.len);
        return Err(Error::invalid("hash_size_offsets", cause));
    }
    Argument::HASH_SIZE_CUMSUM.check_len(bases.len).map(|()| bases.len - 1)
}

/// Ids and their offsets, whose types and lengths fit together. Their values are not yet checked.
pub(crate) struct Batch {
    pub offsets: View,
    pub ids: View,
    pub features: usize,
    /// Each feature's number of samples, unless they differ.
    pub batch_size: usize,
    /// If they do: each feature's first sample, and the end of the last.
    pub first_samples: Option<Vec<u32>>,
}

impl Batch {
    pub fn of_features(offsets: View, ids: View, features: usize, batch_sizes: Option<&[usize]>) -> Result<Self> {
        let samples = Self::check(offsets, ids)?;
        let even = Self { offsets, ids, features, batch_size: samples / features, first_samples: None };
        let Some(sizes) = batch_sizes else {
            let cause = || format!("its {samples} samples are not a multiple of the {features} features");
            return if samples.is_multiple_of(features) { Ok(even) } else { Err(Error::invalid("offsets", cause())) };
        };
        if sizes.len() != features {
            let cause = format!("it has {} entries, but there are {features} features", sizes.len());
            return Err(Error::invalid("batch_sizes", cause));
        }
        let total: u128 = sizes.iter().map(|&size| size as u128).sum();
        if total != samples as u128 {
            return Err(Error::invalid(
                "batch_sizes",
                format!("they add up to {total}, but offsets has {samples} samples"),
            ));
        }
        if sizes.iter().all(|&size| size == even.batch_size) {
            return Ok(even);
        }
        let mut starts = vectors::zeros(features + 1)?;
        sizes.iter().enumerate().for_each(|(feature, &size)| starts[feature + 1] = starts[feature] + size as u32);
        Ok(Self { batch_size: 0, first_samples: Some(starts), ..even })
    }

    pub fn of_size(offsets: View, ids: View, batch_size: usize) -> Result<Self> {
        let samples = Self::check(offsets, ids)?;
        if !(1..=samples).contains(&batch_size) {
            return Err(Error::invalid("batch_size", format!("{batch_size} is not from 1 to the {samples} samples")));
        }
        if !samples.is_multiple_of(batch_size) {
            let cause = format!("its {samples} samples are not a multiple of the batch size, {batch_size}");
            return Err(Error::invalid("offsets", cause));
        }
        Ok(Self { offsets, ids, features: samples / batch_size, batch_size, first_samples: None })
    }

    /// Returns the number of samples.
    fn check(offsets: View, ids: View) -> Result<usize> {
        check_index_type("indices", ids)?;
        check_index_type("offsets", offsets)?;
        Argument::INDICES.check_len(ids.len)?;
        let samples = offsets.len.checked_sub(1).ok_or_else(|| Error::invalid("offsets", "it has no entries"))?;
        Argument::OFFSETS.check_len(offsets.len).map(|()| samples)
    }

    pub fn samples(&self) -> usize {
        self.offsets.len - 1
    }

    pub fn first_sample(&self, feature: usize) -> usize {
        self.first_samples.as_ref().map_or(feature * self.batch_size, |starts| starts[feature] as usize)
    }

    pub fn index(&self) -> Element {
        self.ids.element
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_stop_short_of_2_pow_31() {
        let view = |len| View { address: 0, len, element: Element::I64 };
        let message = |offsets, ids| Batch::of_size(view(offsets), view(ids), 1).err().map(|error| error.to_string());
        assert_eq!(message(1 << 31, (1 << 31) - 1), None);
        assert_eq!(message(2, 1 << 31).unwrap(), "indices: 2147483648 ids are too many; there must be fewer than 2^31");
        assert!(message((1 << 31) + 1, 1).unwrap().starts_with("offsets: 2147483648 samples are too many"));
        assert_eq!(check_tables(view((1 << 31) - 1), view((1 << 31) - 1)), Ok((1 << 31) - 2));
        assert!(check_tables(view(1 << 31), view(1 << 31)).unwrap_err().to_string().contains("entries are too many"));
    }
}
