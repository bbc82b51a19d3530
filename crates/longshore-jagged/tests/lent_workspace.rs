//! A binding whose own pool holds the free memory, as torch's may.

mod common;

use common::*;
use longshore_jagged::internal::{Made, Output, UniqueInputs, Verdict, View, unique_indices};
use longshore_jagged::{Array, Element};
use longshore_runtime::Stream;
use longshore_testing::{alone, gpu};
use longshore_virtual_gpu::VirtualGpu;

#[test]
fn it_lends_the_workspace_that_the_driver_refuses_and_the_driver_is_asked_once() {
    let (Some(rig), Some(gpu)) = (VirtualGpu::find(), gpu()) else { return };
    alone(&[], || {
        let stream = Stream::new(gpu).unwrap();
        Batch::of(&[0, 1 << 40], &[&[5, 5]]).check(&stream, Element::I64);
        let batch = Batch::of(&[0, 1 << 40], &[&Vec::from_iter((0..3000).map(|n| n % 700 * 999))]);
        let arrays = [&batch.bases, &batch.groups, &batch.offsets, &batch.ids].map(|v| array(&stream, v, Element::I64));
        let view = |array: &Array| View {
            // SAFETY: only the address is read.
            address: unsafe { array.buffer() }.address(),
            len: array.len(),
            element: Element::I64,
        };
        let [hash_size_cumsum, hash_size_offsets, offsets, indices] = arrays.each_ref().map(view);
        let inputs = UniqueInputs { hash_size_cumsum, hash_size_offsets, offsets, indices, batch_sizes: None };
        let pool = gpu.allocate(8 << 20).unwrap();

        rig.refuse_sizes_from(1);
        let refusals = [None, Some(&[1][..])].map(|batch_sizes| {
            let inputs = UniqueInputs { batch_sizes, ..inputs };
            stream.fill(&pool, 0x55).unwrap();
            let (mut made, mut used) = (Made::default(), 0);
            let mut allocate = |name, element: Element, shape: &[usize]| {
                let buffer = pool.slice(used, shape[0] * element.bytes())?;
                used += buffer.len();
                made.0.push((name, buffer.clone()));
                Ok(buffer.address())
            };
            // SAFETY: the arrays and the pool outlive the work, which `read` waits for.
            let unique =
                unsafe { unique_indices(&stream, None, inputs, everything(), Verdict::Returned, &mut allocate) };
            assert_eq!(stream.read::<i64>(&made.take(Output::Reverse)).unwrap(), batch.expected().reverse);
            assert!(unique == Ok(700) && made.optional(Output::Workspace).is_some());
            rig.refusals()
        });
        assert!(refusals[0] > 0 && refusals[0] == refusals[1]);
    });
}
