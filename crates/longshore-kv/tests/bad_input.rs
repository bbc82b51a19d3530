//! Each mistake gets an error that names it, and nothing is written.

mod common;

use common::{Memory, Shadowed, on_gpu};
use fastrand::Rng;
use longshore_kv::{HostPool, Indices, Layout, PoolOptions, RowLayout, Rows, copy_rows, copy_rows_with_quota};
use longshore_runtime::{Device, Error, Result, Stream};
use longshore_testing::{all_gpus, alone, child, devices, gpu, in_fork, is_child};

#[track_caller]
fn assert_refused<T>(result: Result<T>, expected: &str) {
    let message = result.err().expect("an error").to_string();
    assert!(message.contains(expected), "{message}");
}

/// A destination on the device and a pinned source, of 4 rows of 32 bytes.
fn pair(stream: &Stream) -> (Shadowed, Shadowed, [Rows; 1], [Rows; 1]) {
    let random = &mut Rng::with_seed(0);
    let [dst, src] = [Memory::Device, Memory::Pinned].map(|memory| Shadowed::dense(stream, memory, 4, 32, random));
    let (to, from) = ([dst.rows.clone()], [src.rows.clone()]);
    (dst, src, to, from)
}

#[test]
fn arguments_that_do_not_match_are_refused() {
    for device in devices() {
        let stream = &Stream::new(device).unwrap();
        let (dst, _, to, from) = &pair(stream);
        let narrow = [Rows::dense(from[0].buffer().clone(), 16).unwrap()];
        let broadcast = [Rows::new(to[0].buffer().clone(), RowLayout::new(4, 32).slot_stride(0)).unwrap()];
        assert_refused(copy_rows(to, &[0], &[], &[0], stream), "dst: it has 1 buffers, but src has 0");
        assert_refused(
            copy_rows(to, &[0], &narrow, &[0], stream),
            "dst: its rows have 32 bytes, but those of src have 16",
        );
        assert_refused(copy_rows(to, &[0, 1], from, &[0], stream), "dst_indices: there are 2, but 1 src_indices");
        assert_refused(copy_rows(&broadcast, &[0], from, &[0], stream), "dst: it has a stride of 0");
        assert_refused(copy_rows_with_quota(to, &[0], from, &[0], Some(0), stream), "block_quota");
        assert_refused(copy_rows(to, &[0, 4], from, &[0, 1], stream), "dst_indices[1] is 4, but there are 4 slots");
        assert_refused(copy_rows(to, &[0, 1], from, &[0, -1], stream), "src_indices[1] is -1");
        let none: &[i64] = &[];
        copy_rows(to, none, from, none, stream).unwrap().synchronize().unwrap();
        dst.check(stream, ());
    }
}

#[test]
fn layouts_and_indices_that_leave_their_buffer_are_refused() {
    let buffer = Device::cpu().allocate(128).unwrap();
    let rows = |layout| Rows::new(buffer.clone(), layout);
    assert!(rows(RowLayout::new(4, 32)).is_ok());
    assert_refused(rows(RowLayout::new(4, 32).offset(1)), "span bytes 1 to 129 of a buffer of 128");
    assert_refused(rows(RowLayout::new(2, 32).slot_stride(-1)), "span bytes -1");
    assert_refused(rows(RowLayout::new(1, 32).segments(2, 113)), "to 129");
    // The last whole page reaches further than the last page.
    assert_refused(rows(RowLayout::new(5, 1).slot_stride(100).pages(2, 28)), "to 129");
    assert_refused(rows(RowLayout::new(1 << 62, 8).slot_stride(isize::MAX)), "span bytes");
    assert_refused(rows(RowLayout::new(1, 32).segments(3, 0)), "do not divide");
    assert_refused(rows(RowLayout::new(1, 32).pages(0, 0)), "no slots");
    assert_refused(Rows::dense(buffer.clone(), 0), "row_bytes");
    assert_refused(Indices::strided::<i64>(buffer.clone(), 0, 8, 17), "do not all lie");
    assert_refused(Indices::strided::<i64>(buffer.clone(), 0, -8, 2), "do not all lie");
}

#[test]
fn memory_that_the_gpu_cannot_reach_is_refused() {
    let Some(gpu) = gpu() else { return };
    let stream = &Stream::new(gpu).unwrap();
    let (dst, _, to, from) = &pair(stream);
    let ordinary = [Rows::dense(Device::cpu().allocate(128).unwrap(), 32).unwrap()];
    assert_refused(copy_rows(to, &[0], &ordinary, &[0], stream), "src: it is ordinary host memory");
    assert_refused(copy_rows(to, &[0], from, &[0], &Stream::new(Device::cpu()).unwrap()), "stream: it is on cpu");
    for &other in &all_gpus()[1..] {
        let theirs = &Stream::new(other).unwrap();
        assert_refused(copy_rows(to, &[0], &pair(theirs).2, &[0], stream), &format!("src: it is on {other}"));
        assert_refused(
            copy_rows(to, on_gpu(theirs, &[0]), from, &[0], stream),
            &format!("dst_indices: it is on {other}"),
        );
    }
    dst.check(stream, ());
}

#[test]
fn a_bad_index_on_the_gpu_skips_its_row_and_is_reported() {
    let Some(gpu) = gpu() else { return };
    let stream = &Stream::new(gpu).unwrap();
    for bad in [4, -1, 1 << 32, i64::MIN, i64::MAX] {
        for (name, lists) in [("dst_indices", [[2, bad], [1, 0]]), ("src_indices", [[2, 0], [1, bad]])] {
            let (mut dst, src, to, from) = pair(stream);
            let transfer = copy_rows(&to, on_gpu(stream, &lists[0]), &from, on_gpu(stream, &lists[1]), stream).unwrap();
            assert_refused(transfer.synchronize(), &format!("{name} holds {bad}, but there are 4 slots"));
            assert!(matches!(transfer.done(), Err(Error::OutOfRange(_))));
            dst.expect_copy(&[2], &src, &[1]);
            dst.check(stream, bad);
        }
    }
}

#[test]
fn a_failure_nobody_asked_about_is_raised_once_by_the_next_call() {
    let Some(gpu) = gpu() else { return };
    let stream = &Stream::new(gpu).unwrap();
    let (mut dst, src, to, from) = pair(stream);
    copy_rows(&to, on_gpu(stream, &[9]), &from, &[0], stream).unwrap();
    stream.synchronize().unwrap();
    assert_refused(copy_rows(&to, &[0], &from, &[0], stream), "an earlier transfer failed: dst_indices holds 9");
    copy_rows(&to, &[1], &from, &[3], stream).unwrap().synchronize().unwrap();
    dst.expect_copy(&[1], &src, &[3]);
    dst.check(stream, ());
}

#[test]
fn bad_pools_are_refused() {
    for device in devices() {
        let stream = &Stream::new(device).unwrap();
        let (_, _, to, _) = pair(stream);
        let (layers, options) = ([to.clone()], PoolOptions::new(8));
        let longer = [Rows::dense(to[0].buffer().clone(), 16).unwrap()];
        assert_refused(HostPool::new(&layers, &PoolOptions::new(0)), "slots: it must be at least 1");
        assert_refused(HostPool::new(&layers, &PoolOptions::new(1 << 44)), "GiB of host memory are needed");
        assert_refused(HostPool::new(&layers, &PoolOptions::new(usize::MAX)), "slots: the pool would be larger");
        assert_refused(HostPool::new(&layers, &options.clone().block_quota(0)), "block_quota");
        assert_refused(HostPool::new(&layers[..0], &options), "layers: there are no buffers");
        assert_refused(HostPool::new(&[to, longer], &options), "layers[1]: it has 8 slots, but layers[0] has 4");
        assert_refused("page_head".parse::<Layout>(), "layout: expected");

        let pool = HostPool::new(&layers, &options).unwrap();
        assert_refused(pool.save(&[0], &[8], stream), "host_indices[0] is 8, but there are 8 slots");
        assert_refused(pool.load_layers(&[0], &[0], [1], stream), "layers holds 1, but the pool has 1 layers");
        assert_refused(pool.load(&[0], &[0], stream).unwrap().wait_layer(1, stream), "layer: 1 is not part");
    }
}

#[test]
fn the_quota_comes_from_the_argument_the_environment_or_the_vendor() {
    let quota = |device, options: &PoolOptions| {
        let layers = [pair(&Stream::new(device).unwrap()).2];
        HostPool::new(&layers, options).map(|pool| pool.block_quota())
    };
    let options = PoolOptions::new(1);
    if is_child() {
        assert_eq!(quota(Device::cpu(), &options.clone().block_quota(3)), Ok(3));
        return match std::env::var("LONGSHORE_BLOCK_QUOTA").unwrap().as_str() {
            "7" => assert_eq!(quota(Device::cpu(), &options), Ok(7)),
            _ => assert_refused(quota(Device::cpu(), &options), "LONGSHORE_BLOCK_QUOTA: expected"),
        };
    }
    for value in ["7", "0", "many"] {
        assert!(child().env("LONGSHORE_BLOCK_QUOTA", value).output().unwrap().status.success(), "{value}");
    }
    if let Some(&gpu) = all_gpus().first() {
        assert_eq!(quota(gpu, &options), Ok(if gpu.to_string().starts_with("hip") { 32 } else { 4 }));
    }
}

#[test]
fn a_forked_child_is_refused_its_parents_pinned_memory() {
    let Some(gpu) = gpu() else { return };
    alone(&[], || {
        let cpu = &Stream::new(Device::cpu()).unwrap();
        let pinned = gpu.allocate_registered(64).unwrap();
        let [lost, kept] = [pinned.clone(), cpu.device().allocate(64).unwrap()].map(|b| [Rows::dense(b, 8).unwrap()]);
        let pool = HostPool::new(&[&lost], &PoolOptions::new(8)).unwrap();
        let indices = Indices::in_buffer::<i64>(pinned.slice(0, 8).unwrap()).unwrap();
        assert!(in_fork(|| {
            assert_refused(copy_rows(&lost, &[0], &kept, &[0], cpu), "forked");
            assert_refused(copy_rows(&kept, &indices, &kept, &[1], cpu), "forked");
            assert_refused(pool.save(&[0], &[0], cpu), "forked");
            assert_refused(pool.load(&[0], &[0], cpu), "forked");
            copy_rows(&kept, &[0], &kept, &[1], cpu).is_ok()
        }));
    });
}
