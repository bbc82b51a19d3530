//! Vectors whose size follows the input. Rust's own ways to make them end the process if the system refuses.

#![allow(missing_docs, reason = "each is named for what it stands in for")]

use bytemuck::Zeroable;
use rayon::prelude::*;

use crate::Error;

/// The bytes that the system would not give. It needs no memory itself, as a message would.
#[derive(Clone, Copy, Debug)]
pub struct Refused(usize);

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

pub fn with_capacity<T>(len: usize) -> Result<Vec<T>, Refused> {
    let mut vector = Vec::new();
    vector.try_reserve_exact(len).map_err(|_| Refused::of::<T>(len))?;
    Ok(vector)
}

pub fn zeros<T: Zeroable>(len: usize) -> Result<Vec<T>, Refused> {
    bytemuck::try_zeroed_vec(len).map_err(|()| Refused::of::<T>(len))
}

pub fn reserve<T>(vector: &mut Vec<T>, more: usize) -> Result<(), Refused> {
    vector.try_reserve(more).map_err(|_| Refused::of::<T>(vector.len() + more.max(vector.len())))
}

pub fn push<T>(vector: &mut Vec<T>, item: T) -> Result<(), Refused> {
    reserve(vector, 1).map(|()| vector.push(item))
}

pub fn collect<T>(items: impl Iterator<Item = T>) -> Result<Vec<T>, Refused> {
    let (least, most) = items.size_hint();
    let mut vector = with_capacity(least)?;
    if most == Some(least) {
        vector.extend(items);
    } else {
        items.into_iter().try_for_each(|item| push(&mut vector, item))?;
    }
    Ok(vector)
}

pub fn par_collect<T: Send>(items: impl IndexedParallelIterator<Item = T>) -> Result<Vec<T>, Refused> {
    let mut vector = with_capacity(items.len())?;
    items.collect_into_vec(&mut vector);
    Ok(vector)
}

/// The error is the first in order, and not the first that a worker met.
pub fn try_par_collect<T: Send, E: From<Refused> + Send>(
    items: impl IndexedParallelIterator<Item = Result<T, E>>,
) -> Result<Vec<T>, E> {
    let mut vector = with_capacity(items.len())?;
    for item in par_collect(items)? {
        vector.push(item?);
    }
    Ok(vector)
}
