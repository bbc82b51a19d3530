//! Vectors whose size follows the input. Rust's own ways to make them end the process if the system refuses.

use bytemuck::Zeroable;
use longshore_runtime::Error;
use rayon::prelude::*;

/// The bytes that the system would not give. It needs no memory itself, as a message would.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Refused(usize);

impl Refused {
    fn of<T>(len: usize) -> Self {
        Self(len.saturating_mul(size_of::<T>()))
    }
}

impl From<Refused> for Error {
    fn from(Refused(bytes): Refused) -> Self {
        Self::OutOfMemory(format!("could not allocate {bytes} bytes of host memory"))
    }
}

pub(crate) fn with_capacity<T>(len: usize) -> Result<Vec<T>, Refused> {
    let mut vector = Vec::new();
    vector.try_reserve_exact(len).map_err(|_| Refused::of::<T>(len))?;
    Ok(vector)
}

pub(crate) fn zeros<T: Zeroable>(len: usize) -> Result<Vec<T>, Refused> {
    bytemuck::try_zeroed_vec(len).map_err(|()| Refused::of::<T>(len))
}

pub(crate) fn push<T>(vector: &mut Vec<T>, item: T) -> Result<(), Refused> {
    vector.try_reserve(1).map_err(|_| Refused::of::<T>(2 * vector.len()))?;
    vector.push(item);
    Ok(())
}

pub(crate) fn collect<T>(items: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>, Refused> {
    let mut vector = with_capacity(items.len())?;
    vector.extend(items);
    Ok(vector)
}

pub(crate) fn par_collect<T: Send>(items: impl IndexedParallelIterator<Item = T>) -> Result<Vec<T>, Refused> {
    let mut vector = with_capacity(items.len())?;
    items.collect_into_vec(&mut vector);
    Ok(vector)
}

/// The error is the first in order, and not the first that a worker met.
pub(crate) fn try_par_collect<T: Send, E: From<Refused> + Send>(
    items: impl IndexedParallelIterator<Item = Result<T, E>>,
) -> Result<Vec<T>, E> {
    let mut vector = with_capacity(items.len())?;
    for item in par_collect(items)? {
        vector.push(item?);
    }
    Ok(vector)
}
