//! A binding whose own pool holds the free memory, as torch's may.

mod common;

use common::*;
use longshore_jagged::internal::{Made, Output, UniqueInputs, Verdict, View, unique_indices};
use longshore_jagged::{Array, Element, unique_indices_with_batch_sizes};
use longshore_runtime::Stream;
use longshore_runtime::internal::pinned_scratch;
use longshore_testing::{alone, gpu};
use longshore_virtual_gpu::VirtualGpu;

#[test]
fn it_lends_the_workspace_that_the_driver_refuses_and_the_driver_is_asked_once() {
    let (Some(rig), Some(gpu)) = (VirtualGpu::find(), gpu()) else { return };
    alone(&[], || {
        let stream = Stream::new(gpu).unwrap();
        // The first feature has both samples.
        let of = |ids: &[i64]| Batch::of(&[0, 1 << 40, 1 << 41], &[ids, &[]]);
        let (small, batch, sizes) = (of(&[5, 5]), of(&Vec::from_iter((0..3000).map(|n| n % 700 * 999))), [2, 0]);
        let ([offsets, ids], tables) = (small.arrays(&stream, Element::I64), small.tables(&stream, Element::I64));
        unique_indices_with_batch_sizes(&stream, &tables, &offsets, &ids, &sizes, everything()).unwrap();
        let arrays = [&batch.bases, &batch.groups, &batch.offsets, &batch.ids].map(|v| array(&stream, v, Element::I64));
        let view = |array: &Array| View {
            // SAFETY: only the address is read.
            address: unsafe { array.buffer() }.address(),
            len: array.len(),
            element: Element::I64,
        };
        let [hash_size_cumsum, hash_size_offsets, offsets, indices] = arrays.each_ref().map(view);
        let inputs = UniqueInputs { hash_size_cumsum, hash_size_offsets, offsets, indices, batch_sizes: Some(&sizes) };
        let pool = gpu.allocate(8 << 20).unwrap();

        // Running out frees the pinned scratch memory too. A real driver would give more, but the rig would not.
        let restock = || {
            rig.refuse_sizes_from(u64::MAX);
            drop(pinned_scratch(gpu, 8).unwrap());
            rig.refuse_sizes_from(256 << 10);
        };
        let refusals = [(); 2].map(|()| {
            restock();
            stream.fill(&pool, 0x55).unwrap();
            let (mut made, mut used) = (Made::default(), 0);
            let mut allocate = |name, element: Element, shape: &[usize]| {
                restock();
                let buffer = pool.slice(used, shape[0] * element.bytes())?;
                used += buffer.len();
                made.0.push((name, buffer.clone()));
                Ok(buffer.address())
            };
            // SAFETY: the arrays and the pool outlive the work, which `read` waits for.
            let unique =
                unsafe { unique_indices(&stream, None, inputs, everything(), Verdict::Returned, &mut allocate) };
            assert_eq!(stream.read::<i64>(&made.take(Output::Reverse)).unwrap(), batch.expected_with(&sizes).reverse);
            assert!(unique == Ok(700) && made.optional(Output::Workspace).is_some());
            rig.refusals()
        });
        assert!(refusals[0] > 0 && refusals[0] == refusals[1]);
    });
}
