//! On a GPU.

use bytemuck::{Pod, Zeroable};
use longshore_runtime::internal::fill;
use longshore_runtime::{Result, Stream};

use super::cpu;
use crate::array::{Element, View};
use crate::gpu::{Step, Workspace, step, type_name, variant};
use crate::output::Allocate;

/// `WeightArgs` in `weights.cuh`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct WeightArgs {
    weights: u64,
    reverse: u64,
    totals: u64,
    verdict: u64,
    progress: u64,
    id_count: u32,
    unique_count: u32,
    whole_counts: u32,
    unused: u32,
}

fn adder((index, weight): (Element, Element)) -> Step<WeightArgs> {
    step!("weights_add", ["cache.cuh", "weights.cuh"], index, 256, 4).define("WEIGHT", type_name(weight))
}

fn rounder(index: Element) -> Step<WeightArgs> {
    step!("weights_round", ["weights.cuh"], index, 256, 1)
}

/// Up to here a float holds every whole number, so it can count without rounding.
const EXACT_IN_A_FLOAT: usize = 1 << f32::MANTISSA_DIGITS;

/// # Safety
/// As [`super::raw`].
pub unsafe fn acc_weights_and_counts(
    stream: &Stream,
    workspace: &mut Workspace,
    weights: View,
    reverse: View,
    totals: View,
    allocate: Allocate,
) -> Result<()> {
    // SAFETY: the caller vouches for the memory.
    unsafe { add_up(stream, workspace, [weights, reverse, totals], reverse.len > EXACT_IN_A_FLOAT, allocate) }
}

unsafe fn add_up(
    stream: &Stream,
    workspace: &mut Workspace,
    arrays: [View; 3],
    whole_counts: bool,
    allocate: Allocate,
) -> Result<()> {
    let [weights, reverse, totals] = arrays;
    let add = variant(stream.device(), (reverse.element, weights.element), adder);
    let unique = totals.len / 2;
    let mut lease = workspace.lease(stream, (0, 8), true, allocate)?;
    let args = WeightArgs {
        weights: weights.address,
        reverse: reverse.address,
        totals: totals.address,
        verdict: lease.mailbox.address_on_device,
        progress: lease.zeros,
        id_count: reverse.len as u32,
        unique_count: unique as u32,
        whole_counts: whole_counts.into(),
        unused: 0,
    };
    lease.mailbox.clear();
    // SAFETY: the caller vouches for the inputs and the output, and the rest is leased.
    unsafe {
        fill(stream, &totals.as_buffer(stream.device())?, 0)?;
        add.launch(stream, add.tiles(reverse.len), &args)?;
        if whole_counts {
            let round = variant(stream.device(), reverse.element, rounder);
            round.launch(stream, round.tiles(unique), &args)?;
        }
    }
    lease.record()?;
    let valid = reverse.len == 0 || lease.mailbox.receive(stream)?[0] == 0;
    lease.finish();
    // SAFETY: the caller vouches for the input.
    if valid { Ok(()) } else { Err(unsafe { cpu::explain_reverse(stream, reverse, unique) }) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Array;

    #[test]
    fn every_kernel_compiles_for_every_architecture() {
        for index in [Element::I32, Element::I64] {
            for weight in [Element::F16, Element::Bf16, Element::F32, Element::F64] {
                adder((index, weight)).compile_everywhere();
            }
            rounder(index).compile_everywhere();
        }
    }

    /// A batch that needs them is too large for the virtual GPU. This one still passes its grid's cap.
    #[test]
    fn whole_counts_are_rounded_to_floats() {
        const UNIQUE: usize = 65 * 256;
        let Some(gpu) = longshore_testing::gpu() else { return };
        let stream = Stream::new(gpu).unwrap();
        let reverse: Vec<_> = (0..3 * UNIQUE).map(|n| (n % UNIQUE) as i64).collect();
        let arrays = [
            Array::from_slice(&stream, &vec![0.5_f32; reverse.len()]).unwrap(),
            Array::from_slice(&stream, &reverse).unwrap(),
            Array::from_slice(&stream, &vec![f32::NAN; 2 * UNIQUE]).unwrap(),
        ];
        let views = arrays.each_ref().map(|array| array.view("array", gpu).unwrap());
        // SAFETY: the arrays outlive the work, which `to_vec` waits for.
        unsafe { add_up(&stream, &mut Workspace::default(), views, true, &mut |_, _, _| unreachable!()) }.unwrap();
        assert!(arrays[2].to_vec::<f32>(&stream).unwrap() == [1.5, 3.0].repeat(UNIQUE));
    }
}
