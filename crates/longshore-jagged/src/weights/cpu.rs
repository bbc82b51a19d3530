//! On the CPU.

use half::{bf16, f16};
use longshore_runtime::internal::vectors;
use longshore_runtime::{Error, Result, Stream};

use crate::array::View;
use crate::cpu::{Index, changed_meanwhile, for_index};
use crate::{Element, Scalar};

/// # Safety
/// As [`super::raw`].
pub unsafe fn acc_weights_and_counts(weights: View, reverse: View, totals: View) -> Result<()> {
    unsafe fn run<I: Index>(weights: View, reverse: View, totals: View) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        unsafe {
            let (reverse, totals) = (reverse.as_slice::<I>(), totals.as_mut_slice());
            match weights.element {
                Element::F16 => add_up::<f16, I>(weights.as_slice(), reverse, totals),
                Element::Bf16 => add_up::<bf16, I>(weights.as_slice(), reverse, totals),
                Element::F32 => add_up::<f32, I>(weights.as_slice(), reverse, totals),
                _ => add_up::<f64, I>(weights.as_slice(), reverse, totals),
            }
        }
    }
    // SAFETY: as above.
    unsafe { for_index!(reverse.element, run(weights, reverse, totals)) }
}

/// Names the index out of range that a GPU has found.
///
/// # Safety
/// `reverse` is valid memory of the stream's device.
pub unsafe fn explain_reverse(stream: &Stream, reverse: View, unique: usize) -> Error {
    unsafe fn run<I: Index>(stream: &Stream, reverse: View, unique: usize) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        let reverse = unsafe { reverse.download::<I>(stream) }?;
        let place = reverse.iter().position(|rank| rank.unsigned() >= unique);
        place.map_or(Ok(()), |place| Err(out_of_range(place, reverse[place].get(), unique)))
    }
    // SAFETY: as above.
    unsafe { for_index!(reverse.element, run(stream, reverse, unique)) }.err().unwrap_or_else(changed_meanwhile)
}

fn add_up<W: Scalar + Into<f64>, I: Index>(weights: &[W], reverse: &[I], totals: &mut [f32]) -> Result<()> {
    let unique = totals.len() / 2;
    let too_many = |refused| Error::OutOfMemory(format!("num_unique: {}", Error::from(refused)));
    let mut exact = vectors::with_capacity(unique).map_err(too_many)?;
    exact.resize(unique, (0.0, 0_u32));
    for (place, (&weight, rank)) in weights.iter().zip(reverse).enumerate() {
        let (sum, count) = exact.get_mut(rank.unsigned()).ok_or_else(|| out_of_range(place, rank.get(), unique))?;
        *sum += weight.into();
        *count += 1;
    }
    for (total, (sum, count)) in totals.chunks_exact_mut(2).zip(exact) {
        total.copy_from_slice(&[sum as f32, count as f32]);
    }
    Ok(())
}

fn out_of_range(place: usize, value: i64, unique: usize) -> Error {
    Error::OutOfRange(format!("reverse: entry {place} is {value}, but there are {unique} unique ids"))
}
