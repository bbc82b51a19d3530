//! The path that each kind of transfer takes, and that every plan moves each row once.

#![allow(clippy::single_range_in_vec_init)]

use bytemuck::Zeroable;
use fastrand::Rng;

use super::*;
use crate::describe::Direction::{Inward, Outward};
use crate::describe::Layout::{self, LayerFirst, PageFirst, PageMajor};
use crate::describe::{Code, Float, Place, Strip, Tiling};

const SLOTS: u64 = 32768;
const NVIDIA: Policy =
    Policy { block_quota: 4, is_users_quota: false, carrier: None, copy_costs: CopyCosts::new(true) };

/// Layers, buffers in each, and the bytes of a row.
type Model = (u64, u64, u64);
const LLAMA_8B: Model = (32, 2, 2048);
const LLAMA_70B: Model = (80, 2, 256);
const GPT_OSS: Model = (36, 2, 128);
const DEEPSEEK: Model = (61, 1, 656);

/// A dense cache, beside a host that has no padding.
fn geometry(direction: Direction, (layers, buffers, width): Model, layout: Layout, page_slots: u64) -> Geometry {
    let count = layers * buffers;
    let strip = |buffer, place| Strip { buffer, place, width, is_copied: true };
    let at = |base, slot_stride| Place { base, slot_stride, ..Place::zeroed() };
    let pair = |n: u64| {
        let host = match layout {
            PageFirst => at(n * width, count * width),
            LayerFirst => at(n * width * SLOTS, width),
            _ if page_slots == 1 => {
                at((n / (count / 8) * SLOTS * (count / 8) + n % (count / 8)) * width, count / 8 * width)
            }
            _ => Place { page_slots, page_stride: count * page_slots * width, ..at(n * page_slots * width, width) },
        };
        let (host, cache) = (Some(vec![strip(0, host)]), Some(strip(n as usize, at(0, width))));
        PairGeometry { layer: (n / buffers) as usize, link_bytes: width, code: Code::Plain, host, cache }
    };
    Geometry::new(direction, vec![buffers * width; layers as usize], (0..count).map(pair).collect(), false)
}

fn lossy4(direction: Direction, (layers, buffers, width): Model, layout: Layout, page_slots: u64) -> Geometry {
    let mut geometry = geometry(direction, (layers, buffers, width / 128 * 34), layout, page_slots);
    geometry.layer_bytes.fill(buffers * width);
    let code = Code::Lossy(Tiling { bits: 4, float: Float::BFLOAT16, values: 64 });
    geometry.pairs.iter_mut().for_each(|pair| (pair.code, pair.cache) = (code, None));
    geometry
}

/// `count` slots in runs of `run`, none of which continues another.
fn in_runs(count: i64, run: i64) -> Vec<i64> {
    (0..count).map(|n| n / run * 2 * run + n % run).collect()
}

/// For all layers, with the cache's indices on the GPU unless they are given.
fn plan(geometry: &Geometry, policy: Policy, host: &[i64], cache: Option<&[i64]>) -> Plan {
    let (layers, slots) = (&[0..geometry.layer_bytes.len()], geometry.direction.sides(Some(host), cache));
    let request = Request { layers, layer_by_layer: geometry.direction == Inward, count: host.len(), slots };
    Plan::new(geometry, policy, request)
}

/// The kinds of step that it has, but for signals.
fn path(plan: &Plan) -> String {
    let name = |step: &Step| format!("{step:?}").split(['(', ' ']).next().unwrap().to_lowercase();
    let names: Vec<_> = plan.steps.iter().map(name).collect();
    let kinds =
        ["gather", "copy", "scatter", "kernel"].into_iter().filter(|kind| names.iter().any(|name| name == kind));
    kinds.collect::<Vec<_>>().join(" ")
}

fn signals(plan: &Plan) -> Vec<Range<usize>> {
    plan.steps
        .iter()
        .filter_map(|step| if let Step::Signal(layers) = step { Some(layers.clone()) } else { None })
        .collect()
}

#[test]
fn page_major_sends_every_bulk_transfer_by_the_copy_engine() {
    let cases = [(LLAMA_8B, 64), (LLAMA_8B, 1), (LLAMA_70B, 16), (LLAMA_70B, 1), (GPT_OSS, 64), (DEEPSEEK, 64)];
    for (model, page) in cases {
        let host = in_runs(8192, if page == 1 { 256 } else { page });
        let [load, save] =
            [Inward, Outward].map(|way| plan(&geometry(way, model, PageMajor, page as u64), NVIDIA, &host, None));
        assert_eq!([path(&load), path(&save)], ["copy scatter", "gather copy"], "{model:?} {page}");
        assert_eq!(signals(&load).len(), 8);
        assert_eq!((load.carrier(), load.waits_its_turn, save.waits_its_turn), (Carrier::CopyEngine, false, true));
    }
}

#[test]
fn a_lossy_load_has_as_many_groups_as_leave_its_copies_long() {
    for (model, page, groups) in [(LLAMA_8B, 16, 8), (LLAMA_70B, 16, 2), (GPT_OSS, 64, 2), (LLAMA_8B, 1, 1)] {
        let geometry = lossy4(Inward, model, if page == 1 { PageFirst } else { PageMajor }, page);
        let load = plan(&geometry, NVIDIA, &in_runs(8192, if page == 1 { 256 } else { page as i64 }), None);
        assert_eq!((path(&load).as_str(), signals(&load).len()), ("copy scatter", groups), "{model:?} {page}");
    }
}

#[test]
fn a_large_coded_save_begins_with_a_short_chunk_and_such_a_load_ends_with_one() {
    let chunks = |geometry: Geometry, count| {
        let steps = plan(&geometry, NVIDIA, &in_runs(count, 64), None).steps.into_iter();
        Vec::from_iter(steps.filter_map(|step| match step {
            Step::Gather(chunk) | Step::Scatter(chunk) => Some(chunk.positions),
            _ => None,
        }))
    };
    assert_eq!(chunks(lossy4(Outward, GPT_OSS, PageMajor, 64), 8192), [0..1344, 1344..8192]);
    assert_eq!(chunks(lossy4(Inward, GPT_OSS, PageMajor, 64), 8192), [0..8192, 0..6848, 6848..8192]);
    // Their kernels are quick.
    assert_eq!(chunks(lossy4(Outward, GPT_OSS, PageMajor, 64), 2048), [0..2048]);
    assert_eq!(chunks(geometry(Outward, GPT_OSS, PageMajor, 64), 3840), [0..3840]);
}

#[test]
fn a_save_of_a_few_tokens_goes_by_the_copy_engine() {
    let path_of = |count| path(&plan(&geometry(Outward, LLAMA_70B, PageFirst, 1), NVIDIA, &in_runs(count, 64), None));
    assert_eq!([path_of(6), path_of(7)], ["kernel", "gather copy"]);
}

#[test]
fn a_loads_path_follows_the_length_of_its_runs() {
    for (model, layout, page, count, run, expected) in [
        (LLAMA_70B, PageMajor, 1, 8192, 1, "kernel"),
        (GPT_OSS, PageMajor, 64, 64, 64, "kernel"),
        // Strided copies need wide rows, and many.
        (LLAMA_8B, PageFirst, 1, 8192, 256, "kernel"),
        ((64, 2, 2048), PageFirst, 1, 8192, 32, "kernel"),
        ((64, 2, 2048), PageFirst, 1, 8192, 256, "copy scatter"),
        // So small a load is one group, of whole slots.
        (LLAMA_70B, PageFirst, 1, 400, 16, "copy scatter"),
        (LLAMA_8B, LayerFirst, 1, 8192, 64, "copy scatter"),
        (LLAMA_70B, LayerFirst, 1, 8192, 16, "kernel"),
        // Each run has a whole page, and parts of others.
        (LLAMA_70B, PageMajor, 64, 8100, 135, "copy scatter kernel"),
    ] {
        let found = plan(&geometry(Inward, model, layout, page), NVIDIA, &in_runs(count, run), None);
        assert_eq!(path(&found), expected, "{model:?} {layout:?} {run}");
    }
}

#[test]
fn long_runs_on_both_sides_go_straight() {
    let path_of = |direction, layout, count, cache_run| {
        let geometry = geometry(direction, LLAMA_8B, layout, 64);
        path(&plan(&geometry, NVIDIA, &in_runs(count, 1024), Some(&in_runs(count, cache_run))))
    };
    assert_eq!([path_of(Inward, LayerFirst, 8192, 1024), path_of(Outward, LayerFirst, 8192, 1024)], ["copy"; 2]);
    assert_eq!(path_of(Inward, LayerFirst, 8192, 1), "copy scatter");
    // Runs of 128 KiB are worth it only where the kernel's own delay would count.
    assert_eq!([path_of(Outward, PageMajor, 64, 64), path_of(Inward, PageMajor, 8192, 64)], ["copy", "copy scatter"]);
}

#[test]
fn a_large_save_takes_few_of_a_layer_first_pools_buffers_at_a_time() {
    let widest = |layout, count| {
        let plan = plan(&geometry(Outward, LLAMA_8B, layout, 1), NVIDIA, &in_runs(count, 64), None);
        plan.steps.iter().filter_map(Step::chunk).map(|chunk| chunk.pairs.len()).max().unwrap()
    };
    assert_eq!([widest(LayerFirst, 8192), widest(LayerFirst, 128), widest(PageMajor, 8192)], [8, 64, 64]);
}

#[test]
fn short_copies_go_in_the_hosts_order() {
    let host = Vec::from_iter(in_runs(8192, 64).chunks(64).rev().flatten().copied());
    let order = |model| plan(&geometry(Inward, model, PageMajor, 64), NVIDIA, &host, None).order;
    assert!(order(GPT_OSS).unwrap().into_iter().map(|n| host[n as usize]).is_sorted());
    assert_eq!(order(LLAMA_8B), None);
}

#[test]
fn a_driver_that_takes_no_batches_needs_longer_runs() {
    let (policy, host) = (Policy { copy_costs: CopyCosts::new(false), ..NVIDIA }, in_runs(8192, 64));
    let path_of = |model| path(&plan(&geometry(Inward, model, PageMajor, 64), policy, &host, None));
    assert_eq!([path_of(LLAMA_8B), path_of(GPT_OSS)], ["copy scatter", "kernel"]);
}

#[test]
fn a_carrier_is_used_wherever_it_can_be() {
    let forced = |carrier| Policy { carrier: Some(carrier), ..NVIDIA };
    let [load, save] = [Inward, Outward].map(|direction| geometry(direction, GPT_OSS, PageMajor, 64));
    assert_eq!(path(&plan(&load, forced(Carrier::Kernel), &in_runs(8192, 64), None)), "kernel");
    assert_eq!(path(&plan(&load, forced(Carrier::CopyEngine), &[5], None)), "copy scatter");
    // Copies of one batch may not have one destination, but they may have one source.
    assert_eq!(path(&plan(&save, forced(Carrier::CopyEngine), &[4, 5, 6, 2, 3, 4], None)), "kernel");
    let load = geometry(Inward, (1, 1, 128), LayerFirst, 1);
    assert_eq!(path(&plan(&load, forced(Carrier::CopyEngine), &[7, 7], Some(&[1, 2]))), "copy");
    assert_eq!(path(&plan(&load, forced(Carrier::CopyEngine), &[1, 2], Some(&[7, 7]))), "copy scatter");
    let on_gpu = Request { layers: &[0..1], layer_by_layer: true, count: 8192, slots: Sides::default() };
    assert_eq!(path(&Plan::new(&load, forced(Carrier::CopyEngine), on_gpu)), "kernel");
}

#[test]
fn a_load_by_the_kernel_starts_with_a_tenth_at_most_and_a_small_one_is_a_launch_or_two() {
    let groups = |model, count| {
        signals(&plan(&geometry(Inward, model, PageFirst, 1), NVIDIA.with_kernel_alone(), &in_runs(count, 1), None))
    };
    assert_eq!((groups(LLAMA_70B, 64).len(), groups(LLAMA_8B, 64).len()), (1, 2));
    for model in [LLAMA_8B, LLAMA_70B, GPT_OSS, DEEPSEEK] {
        assert!(groups(model, 8192)[0].len() * 10 <= model.0 as usize, "{model:?}");
    }
}

#[test]
fn only_a_kernel_that_stays_on_the_gpu_passes_a_quota_and_never_the_users() {
    for block_quota in 1..100 {
        let (ours, users) = (Policy { block_quota, ..NVIDIA }, Policy { block_quota, is_users_quota: true, ..NVIDIA });
        let crossing = [Inward, Outward].into_iter().flat_map(|way| [ours.link_grid(way), users.link_grid(way)]);
        for grid in crossing.chain([users.staging_grid()]) {
            assert!((1..=block_quota.into()).contains(&grid.blocks_for(u64::MAX)));
        }
        assert_eq!(ours.staging_grid().blocks_for(1 << 20), 4096);
    }
}

#[test]
fn every_plan_moves_each_row_once_before_its_signal_in_chunks_that_fit() {
    for seed in 0..300 {
        let random = &mut Rng::with_seed(seed);
        let direction = [Inward, Outward][random.usize(..2)];
        let model = (8 * random.u64(1..3), random.u64(1..3), [16, 656, 8192, 3 << 20][random.usize(..4)]);
        let layout = [PageFirst, LayerFirst, PageMajor][random.usize(..3)];
        let describe = if model.2 >= 128 && random.bool() { lossy4 } else { geometry };
        let geometry = describe(direction, model, layout, [1, 4, 64][random.usize(..3)]);
        let policy = Policy { carrier: random.bool().then_some(Carrier::CopyEngine), ..NVIDIA };
        let mut host = Vec::new();
        for _ in 0..random.usize(..6) {
            let first = host.last().unwrap_or(&0) + random.i64(2..70);
            host.extend(first..first + [1, 3, 150][random.usize(..3)]);
        }
        let cache = Some(in_runs(host.len() as i64, 50)).filter(|_| random.bool());
        let layers = [&[0..8][..], &[1..3, 4..7]][random.usize(..2)];
        let slots = direction.sides(Some(&host[..]), cache.as_deref());
        let plan = Plan::new(&geometry, policy, Request { layers, layer_by_layer: true, count: host.len(), slots });

        let order = plan.order.clone().unwrap_or_else(|| (0..host.len() as u32).collect());
        let ordered = slots.map(|list| list.map(|list| Vec::from_iter(order.iter().map(|&n| list[n as usize]))));
        let mut moves = vec![vec![0; host.len()]; geometry.pairs.len()];
        for step in &plan.steps {
            if let Step::Kernel(Chunk { pairs, positions, .. })
            | Step::Copy(Burst { chunk: Chunk { pairs, .. }, positions, .. }) = step
            {
                pairs
                    .clone()
                    .for_each(|pair| order[positions.clone()].iter().for_each(|&n| moves[pair][n as usize] += 1));
            }
            if let Step::Copy(burst) = step {
                let copies =
                    plan.copies(&geometry, policy.copy_costs, burst, ordered.as_ref().map(Option::as_deref)).unwrap();
                let bytes: u64 = copies.iter().map(|copy| copy.rows * copy.width).sum();
                assert_eq!(bytes, geometry.link_bytes(&burst.chunk.pairs) * burst.positions.len() as u64, "{seed}");
                let room = plan.layout_of(&burst.chunk).map_or(u64::MAX, |layout| layout.buffers as u64 * BURST_BYTES);
                let end = |copy: &LinkCopy| {
                    let spot = direction.cache(copy.spots);
                    spot.address + (copy.rows - 1) * spot.pitch + copy.width
                };
                assert!(bytes <= BURST_BYTES && copies.iter().all(|copy| end(copy) <= room), "{seed}");
            }
            if let Step::Signal(layers) = step {
                assert!(moves[geometry.pairs_of(layers)].iter().flatten().all(|&times| times == 1), "{seed}");
            }
        }
        assert!(signals(&plan).into_iter().flatten().eq(layers.iter().cloned().flatten()), "{seed}");
        let asked: usize = layers.iter().map(|layers| geometry.pairs_of(layers).len()).sum();
        assert_eq!(moves.iter().flatten().sum::<usize>(), asked * host.len(), "{seed}");
    }
}
