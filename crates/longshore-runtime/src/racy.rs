//! The CPU's accesses to a buffer's bytes, which another thread may be writing: buffers are shared, and safe code
//! can copy into one from anywhere.
//!
//! Rust's own copies promise the compiler that no such thread exists. These are atomic, or call the C library's
//! routines through pointers that the compiler cannot see through, so it knows no more than of assembly. The machine code
//! does what relaxed atomic accesses to each byte could do, and a race leaves a mix of the bytes that were written.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicU32, Ordering};

use bytemuck::Pod;

static MEMMOVE: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void = libc::memmove;
static MEMSET: unsafe extern "C" fn(*mut c_void, c_int, usize) -> *mut c_void = libc::memset;

/// # Safety
/// Both are the addresses of `len` valid bytes, which may overlap.
#[inline]
pub unsafe fn copy(dst: u64, src: u64, len: usize) {
    // SAFETY: a static can be read, and the caller vouches for the bytes.
    unsafe { (&raw const MEMMOVE).read_volatile()(dst as _, src as _, len) };
}

/// # Safety
/// `dst` is the address of `len` valid bytes.
pub(crate) unsafe fn fill(dst: u64, byte: u8, len: usize) {
    // SAFETY: as above.
    unsafe { (&raw const MEMSET).read_volatile()(dst as _, byte.into(), len) };
}

/// # Safety
/// `src` is the address of as many valid bytes as a `T` has. They need not be aligned.
#[inline]
pub unsafe fn read<T: Pod>(src: u64) -> T {
    // A word needs no call, so more reads that miss the caches can be under way at once.
    if size_of::<T>() == size_of::<u32>() && (src as *mut u32).is_aligned() {
        // SAFETY: the caller vouches for the bytes, and they are aligned.
        return bytemuck::cast(unsafe { AtomicU32::from_ptr(src as *mut u32) }.load(Ordering::Relaxed));
    }
    let mut value = T::zeroed();
    // SAFETY: the caller vouches for the bytes, and any are a `T`.
    unsafe { copy(&raw mut value as u64, src, size_of::<T>()) };
    value
}

/// # Safety
/// As [`read`].
#[inline]
pub unsafe fn write<T: Pod>(dst: u64, value: &T) {
    // SAFETY: the caller vouches for the bytes.
    unsafe { copy(dst, std::ptr::from_ref(value) as u64, size_of::<T>()) };
}
