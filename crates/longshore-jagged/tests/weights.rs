//! `acc_weights_and_counts` on valid input.

mod common;

use common::*;
use half::{bf16, f16};
use longshore_jagged::{Array, Element, Scalar, acc_weights_and_counts};
use longshore_runtime::Stream;

fn totals<W: Scalar>(stream: &Stream, weights: &[W], reverse: &Array, unique: usize) -> Vec<f32> {
    let weights = Array::from_slice(stream, weights).unwrap();
    acc_weights_and_counts(stream, &weights, reverse, unique).unwrap().to_vec(stream).unwrap()
}

fn check_random<W: Scalar + Into<f64>>(stream: &Stream, element: Element, round: fn(f64) -> W) {
    const UNIQUE: usize = 3000;
    let mut rng = fastrand::Rng::with_seed(1);
    let reverse: Vec<_> = (0..7000).map(|_| (rng.f64().powi(6) * UNIQUE as f64) as i64).collect();
    let weights: Vec<_> = reverse.iter().map(|_| round(8.0 * rng.f64() - 4.0)).collect();
    let mut of_id = vec![Vec::new(); UNIQUE];
    reverse.iter().zip(&weights).for_each(|(&rank, &weight)| of_id[rank as usize].push(weight.into()));

    let found = totals(stream, &weights, &array(stream, &reverse, element), UNIQUE);
    assert_eq!(found.len(), 2 * UNIQUE);
    for (total, weights) in found.chunks(2).zip(of_id) {
        let tolerance = weights.len() as f64 * 0.5_f64.powi(24) * weights.iter().map(|w: &f64| w.abs()).sum::<f64>();
        assert!((f64::from(total[0]) - weights.iter().sum::<f64>()).abs() <= tolerance, "{}", W::ELEMENT);
        assert_eq!(total[1], weights.len() as f32);
    }
}

#[test]
fn sums_of_every_type_are_within_the_stated_tolerance() {
    for stream in streams() {
        check_random(&stream, Element::I64, f16::from_f64);
        check_random(&stream, Element::I32, bf16::from_f64);
        check_random(&stream, Element::I64, |weight| weight as f32);
        check_random(&stream, Element::I64, |weight| weight);
    }
}

#[test]
fn every_half_is_read_exactly() {
    let weights: Vec<_> = (0..=u16::MAX).map(f16::from_bits).collect();
    for stream in streams() {
        let reverse = array(&stream, &(0..1 << 16).collect::<Vec<_>>(), Element::I64);
        for (total, weight) in totals(&stream, &weights, &reverse, 1 << 16).chunks(2).zip(&weights) {
            assert!(
                total[0] == weight.to_f32() || total[0].is_nan() && weight.is_nan(),
                "{weight} became {}",
                total[0]
            );
        }
    }
}

#[test]
fn no_weights_give_zeros() {
    for stream in streams() {
        let reverse = array(&stream, &[], Element::I64);
        assert_eq!(totals::<f32>(&stream, &[], &reverse, 0), []);
        assert_eq!(totals::<f32>(&stream, &[], &reverse, 2), [0.0; 4]);
    }
}

#[test]
fn counts_do_not_stall_at_2_pow_24() {
    let len = (1 << 24) + 6;
    for stream in streams() {
        if !stream.device().is_cpu() && longshore_virtual_gpu::VirtualGpu::is_present() {
            return longshore_testing::skip("its GPU half would take minutes on the virtual GPU");
        }
        let reverse = Array::from_slice(&stream, &vec![1_i32; len]).unwrap();
        assert_eq!(totals(&stream, &vec![bf16::ZERO; len], &reverse, 2), [0.0, 0.0, 0.0, len as f32]);
    }
}
