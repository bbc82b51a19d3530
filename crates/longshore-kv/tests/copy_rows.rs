//! `copy_rows` against plain indexing, on every device.

mod common;

use common::{Memory, Shadowed, Shape, any_form, on_gpu, pick, rows_of};
use fastrand::Rng;
use longshore_kv::{RowLayout, Rows, copy_rows, copy_rows_with_quota};
use longshore_runtime::{Device, Stream};
use longshore_testing::{all_gpus, devices, on_device};

const DIRECTIONS: [(Memory, Memory); 6] = [
    (Memory::Device, Memory::Pinned),
    (Memory::Pinned, Memory::Device),
    (Memory::Device, Memory::Device),
    (Memory::Pinned, Memory::Pinned),
    (Memory::Device, Memory::Pieces),
    (Memory::Pieces, Memory::Device),
];

/// Rows in any of the engines' arrangements, with gaps of whole `unit`s between all parts.
fn random_shape(random: &mut Rng, slots: usize, segments: usize, segment_bytes: usize, unit: usize) -> Shape {
    let (page_slots, by_head, offset) = (random.usize(1..6), random.bool(), unit * random.usize(..3));
    let mut padded = |bytes: usize| bytes + unit * [0, 0, 1, 3 * bytes / unit][random.usize(..4)];
    let inner = padded(segment_bytes);
    let outer = padded(inner * if by_head { page_slots } else { segments });
    let page_stride = padded(outer * if by_head { segments } else { page_slots });
    let (slot_stride, segment_stride) = if by_head { (inner, outer) } else { (outer, inner) };
    Shape { offset, slots, slot_stride, page_slots, page_stride, segments, segment_bytes, segment_stride }
}

#[test]
fn any_layout_matches_plain_indexing() {
    for device in devices() {
        let stream = Stream::new(device).unwrap();
        for seed in 0..90 {
            let random = &mut Rng::with_seed(seed);
            let (dst_memory, src_memory) = DIRECTIONS[seed as usize % DIRECTIONS.len()];
            let (dst_slots, src_slots) = (random.usize(1..90), random.usize(1..90));
            let (mut dst, mut src) = (Vec::new(), Vec::new());
            for _ in 0..random.usize(1..4) {
                let unit = [1, 2, 4, 8, 16, 16, 16, 16][random.usize(..8)];
                let (segments, segment_bytes) = (random.usize(1..4), unit * random.usize(1..8));
                let shape = random_shape(random, dst_slots, segments, segment_bytes, unit);
                dst.push(Shadowed::new(&stream, dst_memory, shape, random));
                let shape = match random.bool() {
                    true => random_shape(random, src_slots, segments, segment_bytes, unit),
                    false => random_shape(random, src_slots, 1, segments * segment_bytes, unit),
                };
                src.push(Shadowed::new(&stream, src_memory, shape, random));
            }
            let count = random.usize(..=dst_slots);
            let to = pick(random, dst_slots, count, 4);
            let from: Vec<i64> = (0..count).map(|_| random.i64(0..src_slots as i64)).collect();

            let (to_list, from_list) = (any_form(&stream, &to, random), any_form(&stream, &from, random));
            let quota = Some(random.u32(1..6));
            let transfer =
                copy_rows_with_quota(&rows_of(&dst), to_list, &rows_of(&src), from_list, quota, &stream).unwrap();
            transfer.synchronize().unwrap();
            assert_eq!(transfer.bytes() as usize, count * dst.iter().map(|side| side.shape.row_bytes()).sum::<usize>());
            for (dst, src) in dst.iter_mut().zip(&src) {
                dst.expect_copy(&to, src, &from);
                dst.check(&stream, seed);
                src.check(&stream, seed);
            }
        }
    }
}

fn check_every_direction(shape: Shape, count: usize, run: usize) {
    for device in devices() {
        let (stream, random) = (Stream::new(device).unwrap(), &mut Rng::with_seed(1));
        for (dst_memory, src_memory) in &DIRECTIONS[..4] {
            let mut dst = Shadowed::new(&stream, *dst_memory, shape, random);
            let src = Shadowed::new(&stream, *src_memory, shape, random);
            let (to, from) = (pick(random, shape.slots, count, run), pick(random, shape.slots, count, run));
            copy_rows(&[dst.rows.clone()], &to, std::slice::from_ref(&src.rows), on_gpu(&stream, &from), &stream)
                .unwrap();
            dst.expect_copy(&to, &src, &from);
            dst.check(&stream, (dst_memory, src_memory));
        }
    }
}

#[test]
fn rows_of_any_size_are_copied() {
    for row_bytes in [1, 576, 584, 656] {
        check_every_direction(Shape::strided(40, row_bytes, row_bytes), 21, 1);
    }
}

#[test]
fn padding_between_rows_is_untouched() {
    check_every_direction(Shape::strided(40, 576, 640), 21, 8);
    // Wide enough for the copy engine.
    check_every_direction(Shape::strided(8, 300_000, 300_064), 5, 4);
}

#[test]
fn sixty_thousand_small_runs_are_copied() {
    check_every_direction(Shape::strided(70_000, 16, 16), 60_000, 1);
}

#[test]
fn a_row_past_4_gib_is_copied() {
    const ROW: usize = 4096;
    let slots = (4 << 30) / ROW + 10;
    for device in devices() {
        let (stream, random) = (Stream::new(device).unwrap(), &mut Rng::with_seed(2));
        let big = [Rows::dense(device.allocate(slots * ROW).unwrap(), ROW).unwrap()];
        let [src, mut dst] = [(); 2].map(|()| Shadowed::dense(&stream, Memory::Pinned, 2, ROW, random));
        // Slot 5 is where 32-bit arithmetic would put the other.
        let far = [slots as i32 - 5, 5];
        copy_rows(&big, &far, std::slice::from_ref(&src.rows), &[0, 1], &stream).unwrap();
        assert!(stream.read::<u8>(&big[0].buffer().slice((slots - 5) * ROW, ROW).unwrap()).unwrap() == src.row(0));
        copy_rows(&[dst.rows.clone()], &[1, 0], &big, &far, &stream).unwrap();
        dst.expect_copy(&[1, 0], &src, &[0, 1]);
        dst.check(&stream, ());
    }
}

#[test]
fn rows_may_be_cut_along_several_axes_and_run_backward() {
    for device in devices() {
        let stream = Stream::new(device).unwrap();
        let src = on_device(&stream, &Vec::from_iter(0..24u8));
        let dst = on_device(&stream, &[0u8; 12]);
        // Slots run backward, and each is a (2, 3, 2) array read as its transpose.
        let layout = RowLayout::new(2, 12).offset(12).slot_stride(-12).segments(2, 1).segments(3, 2).segments(2, 6);
        copy_rows(&[Rows::dense(dst.clone(), 12).unwrap()], &[0], &[Rows::new(src, layout).unwrap()], &[1], &stream)
            .unwrap();
        assert_eq!(stream.read::<u8>(&dst).unwrap(), [0, 6, 2, 8, 4, 10, 1, 7, 3, 9, 5, 11]);
    }
}

#[test]
fn a_repeated_destination_holds_bytes_of_its_sources_alone() {
    for device in devices() {
        let stream = Stream::new(device).unwrap();
        let (dst, src) = (on_device(&stream, &[[0u8; 64]; 3]), on_device(&stream, &[[1u8; 64], [2; 64]]));
        copy_rows(
            &[Rows::dense(dst.clone(), 64).unwrap()],
            &[1, 1],
            &[Rows::dense(src, 64).unwrap()],
            &[0, 1],
            &stream,
        )
        .unwrap();
        let rows = stream.read::<[u8; 64]>(&dst).unwrap();
        assert_eq!([rows[0], rows[2]], [[0; 64]; 2]);
        assert!(rows[1].iter().all(|byte| [1, 2].contains(byte)));
    }
}

#[test]
fn every_gpu_reads_memory_that_was_pinned_for_the_first() {
    let gpus = all_gpus();
    for &gpu in &gpus {
        let (first, stream, random) =
            (Stream::new(gpus[0]).unwrap(), Stream::new(gpu).unwrap(), &mut Rng::with_seed(3));
        let src = Shadowed::dense(&first, Memory::Pieces, 100, 128, random);
        let mut dst = Shadowed::dense(&stream, Memory::Device, 2, 128, random);
        copy_rows(&[dst.rows.clone()], &[0, 1], std::slice::from_ref(&src.rows), &[99, 3], &stream).unwrap();
        dst.expect_copy(&[0, 1], &src, &[99, 3]);
        dst.check(&stream, ());
    }
    let cpu = Stream::new(Device::cpu()).unwrap();
    assert!(copy_rows(&[], &[0], &[], &[0], &cpu).unwrap().done().unwrap());
}
