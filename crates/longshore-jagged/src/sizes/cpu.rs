//! On the CPU.

use longshore_runtime::internal::parallel;
use longshore_runtime::internal::vectors;
use longshore_runtime::{Error, Result, Stream};
use rayon::prelude::*;

use crate::batch::Batch;
use crate::cpu::{Index, changed_meanwhile, check_offsets, for_index, largest, output};
use crate::fault::{Fault, Kind};
use crate::output::{Allocate, Output};

/// # Safety
/// As [`super::raw`].
pub unsafe fn hash_size_cumsum(batch: &Batch, allocate: Allocate) -> Result<()> {
    unsafe fn run<I: Index, O: Index>(batch: &Batch, allocate: Allocate) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        unsafe {
            let bases = bases::<I, O>(batch.offsets.as_slice(), batch.ids.as_slice(), batch.batch_size)?;
            output(allocate, Output::HashSizeCumsum, bases.len())?.copy_from_slice(&bases);
            let groups = output(allocate, Output::HashSizeOffsets, bases.len())?;
            groups.iter_mut().zip(0..).for_each(|(start, group)| *start = I::of(group));
        }
        Ok(())
    }
    // SAFETY: as above.
    unsafe { for_index!(batch.index(), batch.offsets.element, run(batch, allocate)) }
}

/// Names the fault that a GPU has found.
///
/// # Safety
/// The batch is valid memory of the stream's device.
pub unsafe fn explain_sizes(stream: &Stream, batch: &Batch) -> Error {
    unsafe fn run<I: Index, O: Index>(stream: &Stream, batch: &Batch) -> Result<()> {
        // SAFETY: the caller vouches for the memory.
        let (offsets, ids) = unsafe { (batch.offsets.download::<O>(stream)?, batch.ids.download::<I>(stream)?) };
        bases(&offsets, &ids, batch.batch_size).map(drop)
    }
    // SAFETY: as above.
    unsafe { for_index!(batch.index(), batch.offsets.element, run(stream, batch)) }
        .err()
        .unwrap_or_else(changed_meanwhile)
}

fn bases<I: Index, O: Index>(offsets: &[O], ids: &[I], batch_size: usize) -> Result<Vec<I>> {
    let ids_of = |t: usize| &ids[offsets[t * batch_size].unsigned()..offsets[(t + 1) * batch_size].unsigned()];
    let largest_ids = parallel(|| {
        check_offsets(offsets, ids.len())?;
        let features = (0..(offsets.len() - 1) / batch_size).into_par_iter();
        vectors::par_collect(features.map(|feature| largest(ids_of(feature)))).map_err(Error::from)
    })??;

    let mut bases = vectors::zeros::<I>(largest_ids.len() + 1)?;
    for (place, largest) in largest_ids.into_iter().enumerate() {
        let room = I::MAX - bases[place].get();
        if largest.is_some_and(|id| id >= room as usize) {
            let value = ids_of(place).iter().find(|id| id.unsigned() >= room as usize).map_or(0, |id| id.get());
            let kind = if value < 0 { Kind::NegativeId } else { Kind::KeyOverflow };
            return Err(Fault { kind, place, value, limit: room - 1 }.into());
        }
        bases[place + 1] = I::of(bases[place].unsigned() + largest.map_or(0, |id| id + 1));
    }
    Ok(bases)
}
