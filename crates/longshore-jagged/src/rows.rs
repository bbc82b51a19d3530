//! What `expand` and `sum_rows` take and give.

use longshore_runtime::{Device, Error, Result};

use crate::array::{Array, Element, View};
use crate::batch::{Argument, check_count, check_index_type};
use crate::output::{Allocate, Output};

/// Rows of floats that follow each other in someone else's memory.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Rows {
    pub address: u64,
    pub count: usize,
    pub width: usize,
    pub element: Element,
}

impl Rows {
    pub(crate) fn of(argument: Argument, array: &Array, width: usize, device: Device) -> Result<Self> {
        let View { address, len, element } = array.view(argument.name, device)?;
        if width == 0 || !len.is_multiple_of(width) {
            return Err(Error::invalid(argument.name, format!("its {len} entries are not whole rows of {width}")));
        }
        Ok(Self { address, count: len / width, width, element })
    }

    pub(crate) fn check(self, argument: Argument, reverse: View) -> Result<()> {
        if !matches!(self.element, Element::F32 | Element::F16 | Element::Bf16) {
            let cause = format!("expected float32, float16 or bfloat16, found {}", self.element);
            return Err(Error::invalid(argument.name, cause));
        }
        argument.check_len(self.count)?;
        check_count(argument.name, self.width, "values in a row")?;
        check_index_type("reverse", reverse)?;
        Argument::REVERSE.check_len(reverse.len)
    }

    /// An output of `count` such rows.
    pub(crate) fn allocate(self, count: usize, allocate: Allocate) -> Result<Self> {
        Ok(Self { address: allocate(Output::Rows, self.element, &[count, self.width])?, count, ..self })
    }

    pub(crate) fn view(self) -> View {
        View { address: self.address, len: self.count * self.width, element: self.element }
    }

    /// # Safety
    /// As [`View::as_slice`].
    pub(crate) unsafe fn as_bytes<'a>(self) -> &'a [u8] {
        // SAFETY: the caller vouches for the memory.
        bytemuck::cast_slice(unsafe { self.halves().as_slice::<half::f16>() })
    }

    /// # Safety
    /// As [`View::as_mut_slice`].
    pub(crate) unsafe fn as_mut_bytes<'a>(self) -> &'a mut [u8] {
        // SAFETY: the caller vouches for the memory.
        bytemuck::cast_slice_mut(unsafe { self.halves().as_mut_slice::<half::f16>() })
    }

    /// The same memory in the smallest element.
    fn halves(self) -> View {
        View { address: self.address, len: self.count * self.row_bytes() / 2, element: Element::F16 }
    }

    pub(crate) fn row_bytes(self) -> usize {
        self.width * self.element.bytes()
    }

    /// The widest access of a GPU's that every row is a whole, aligned number of.
    pub(crate) fn column_bytes(self) -> usize {
        1 << (self.address as usize | self.row_bytes() | 16).trailing_zeros()
    }
}
