//! Buffers with a shadow on the host, which plain indexing keeps up to date.

#![allow(dead_code, unused_imports)] // Each test file uses its own part.

mod rig;

use fastrand::Rng;
use longshore_kv::{Carrier, Indices, Layout, PoolOptions, RowLayout, Rows};
use longshore_runtime::internal::registered;
use longshore_runtime::{Buffer, Stream};
use longshore_testing::on_device;
pub use rig::Rig;

pub const LAYOUTS: [Layout; 3] = [Layout::PageFirst, Layout::LayerFirst, Layout::PageMajor];

/// A test's transfers are small, so unless it is asked for, the copy engine would hardly see one.
pub fn any_carrier(options: PoolOptions, random: &mut Rng) -> PoolOptions {
    options.carrier([Carrier::Kernel, Carrier::CopyEngine, Carrier::CopyEngine][random.usize(..3)])
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Memory {
    Device,
    Pinned,
    /// Registered a page at a time.
    Pieces,
}

impl Memory {
    pub fn holding(self, stream: &Stream, bytes: &[u8]) -> Buffer {
        let device = stream.device();
        let buffer = match self {
            Self::Device => device.allocate(bytes.len()),
            Self::Pinned => device.allocate_pinned(bytes.len()),
            Self::Pieces => registered(device, "len", bytes.len(), 4096, &|_| ()),
        };
        let buffer = buffer.unwrap();
        stream.write(&buffer, bytes).unwrap();
        buffer
    }
}

/// A layout, spelled out for the oracle.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub offset: usize,
    pub slots: usize,
    pub slot_stride: usize,
    pub page_slots: usize,
    pub page_stride: usize,
    pub segments: usize,
    pub segment_bytes: usize,
    pub segment_stride: usize,
}

impl Shape {
    pub fn strided(slots: usize, row_bytes: usize, slot_stride: usize) -> Self {
        let (page_slots, page_stride) = (1, slot_stride);
        Self {
            offset: 0,
            slots,
            slot_stride,
            page_slots,
            page_stride,
            segments: 1,
            segment_bytes: row_bytes,
            segment_stride: 0,
        }
    }

    pub fn row_bytes(&self) -> usize {
        self.segments * self.segment_bytes
    }

    pub fn position(&self, slot: usize, byte: usize) -> usize {
        self.offset
            + slot / self.page_slots * self.page_stride
            + slot % self.page_slots * self.slot_stride
            + byte / self.segment_bytes * self.segment_stride
            + byte % self.segment_bytes
    }

    fn layout(&self) -> RowLayout {
        RowLayout::new(self.slots, self.row_bytes())
            .offset(self.offset)
            .slot_stride(self.slot_stride as isize)
            .pages(self.page_slots, self.page_stride as isize)
            .segments(self.segments, self.segment_stride as isize)
    }
}

/// Rows of random bytes, and what their whole buffer should hold.
pub struct Shadowed {
    pub rows: Rows,
    pub shape: Shape,
    pub expected: Vec<u8>,
}

impl Shadowed {
    pub fn new(stream: &Stream, memory: Memory, shape: Shape, random: &mut Rng) -> Self {
        let mut expected = vec![0; shape.position(shape.slots - 1, shape.row_bytes() - 1) + 1];
        random.fill(&mut expected);
        Self { rows: Rows::new(memory.holding(stream, &expected), shape.layout()).unwrap(), shape, expected }
    }

    pub fn dense(stream: &Stream, memory: Memory, slots: usize, row_bytes: usize, random: &mut Rng) -> Self {
        Self::new(stream, memory, Shape::strided(slots, row_bytes, row_bytes), random)
    }

    pub fn row(&self, slot: i64) -> Vec<u8> {
        (0..self.shape.row_bytes()).map(|byte| self.expected[self.shape.position(slot as usize, byte)]).collect()
    }

    pub fn expect_row(&mut self, slot: i64, row: &[u8]) {
        for (byte, &value) in row.iter().enumerate() {
            self.expected[self.shape.position(slot as usize, byte)] = value;
        }
    }

    /// `self[dst] = other[src]`.
    pub fn expect_copy(&mut self, dst: &[i64], other: &Self, src: &[i64]) {
        dst.iter().zip(src).for_each(|(&dst, &src)| self.expect_row(dst, &other.row(src)));
    }

    #[track_caller]
    pub fn check(&self, stream: &Stream, context: impl std::fmt::Debug) {
        let found = stream.read::<u8>(self.rows.buffer()).unwrap();
        let wrong = found.iter().zip(&self.expected).position(|(found, expected)| found != expected);
        assert_eq!(wrong, None, "first wrong byte on {}: {:?}, {context:?}", stream.device(), self.shape);
    }
}

pub fn rows_of(buffers: &[Shadowed]) -> Vec<Rows> {
    buffers.iter().map(|buffer| buffer.rows.clone()).collect()
}

/// `count` distinct slots of `slots`, in random runs of `run`.
pub fn pick(random: &mut Rng, slots: usize, count: usize, run: usize) -> Vec<i64> {
    let all: Vec<i64> = (0..slots as i64).collect();
    let mut runs: Vec<_> = all.chunks(run).collect();
    random.shuffle(&mut runs);
    runs.concat()[..count].to_vec()
}

pub fn on_gpu(stream: &Stream, slots: &[i64]) -> Indices<'static> {
    Indices::in_buffer::<i64>(on_device(stream, slots)).unwrap()
}

/// The slots in any of the forms that a caller may give them.
pub fn any_form<'a>(stream: &Stream, slots: &'a [i64], random: &mut Rng) -> Indices<'a> {
    let memory = [Memory::Device, Memory::Pinned][random.usize(..2)];
    let narrow: Vec<i32> = slots.iter().map(|&slot| slot as i32).collect();
    let gap = [1, 31][random.usize(..2)];
    let backward: Vec<i32> = narrow.iter().rev().flat_map(|&slot| [&[slot][..], &vec![-1; gap]].concat()).collect();
    let holding = |bytes| memory.holding(stream, bytes);
    match random.usize(..6) {
        0..3 => slots.into(),
        3 => Indices::in_buffer::<i64>(holding(bytemuck::cast_slice(slots))).unwrap(),
        4 => Indices::in_buffer::<i32>(holding(bytemuck::cast_slice(&narrow))).unwrap(),
        _ => Indices::strided::<i32>(
            holding(bytemuck::cast_slice(&backward)),
            slots.len().saturating_sub(1) * 4 * (gap + 1),
            -4 * (gap as isize + 1),
            slots.len(),
        )
        .unwrap(),
    }
}
