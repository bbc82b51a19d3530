//! `expand` and `sum_rows`, against a loop over the ids.

mod common;

use common::*;
use half::{bf16, f16};
use longshore_jagged::{Array, Element, Scalar, expand, sum_rows};
use longshore_runtime::{Error, Stream};
use longshore_testing::{Graph, alone, gpu};

trait Float: Scalar + PartialEq + std::fmt::Debug + Into<f64> {
    fn of(value: f64) -> Self;
}

impl Float for f32 {
    fn of(value: f64) -> Self {
        value as Self
    }
}

impl Float for f16 {
    fn of(value: f64) -> Self {
        Self::from_f64(value)
    }
}

impl Float for bf16 {
    fn of(value: f64) -> Self {
        Self::from_f64(value)
    }
}

/// Small whole numbers. Their sums are exact in an `f32` in any order, but not in 16 bits.
fn whole<T: Float>(len: usize) -> Vec<T> {
    let mut rng = fastrand::Rng::with_seed(len as u64);
    (0..len).map(|_| T::of(rng.i8(-20..100).into())).collect()
}

/// A few hot rows, many rare ones, and some that never come.
fn skewed(ids: usize, rows: usize) -> Vec<i64> {
    let mut rng = fastrand::Rng::with_seed(ids as u64);
    (0..ids).map(|_| ((rows as f64).powf(rng.f64().powi(2)) as usize * 7919 % rows) as i64).collect()
}

fn expanded<T: Float>(rows: &[T], width: usize, reverse: &[i64]) -> Vec<T> {
    let zeros = vec![T::of(0.0); width];
    reverse.iter().flat_map(|&row| rows.chunks(width).nth(row as usize).unwrap_or(&zeros)).copied().collect()
}

fn summed<T: Float>(values: &[T], width: usize, reverse: &[i64], rows: usize) -> Vec<T> {
    let mut sums = vec![0.0; rows * width];
    for (values, &row) in values.chunks(width).zip(reverse).filter(|(_, row)| (**row as usize) < rows) {
        sums[row as usize * width..].iter_mut().zip(values).for_each(|(sum, &value)| *sum += value.into());
    }
    sums.into_iter().map(T::of).collect()
}

#[track_caller]
fn check<T: Float>(stream: &Stream, reverse: &[i64], index: Element, rows: usize, width: usize) {
    let case = format!("{}: {} ids, {rows} rows of {width} {}", stream.device(), reverse.len(), T::ELEMENT);
    let (table, values) = (whole::<T>(rows * width), whole::<T>(reverse.len() * width));
    let (on_device, indices) = (|values| Array::from_slice(stream, values).unwrap(), array(stream, reverse, index));
    let found = expand(stream, &on_device(&table), width, &indices).unwrap();
    assert!(found.to_vec::<T>(stream).unwrap() == expanded(&table, width, reverse), "expand on {case}");
    let found = sum_rows(stream, &on_device(&values), width, &indices, rows).unwrap();
    assert!(found.to_vec::<T>(stream).unwrap() == summed(&values, width, reverse, rows), "sum_rows on {case}");
}

#[test]
fn rows_of_every_type_and_any_width() {
    let reverse = skewed(700, 90);
    for stream in streams() {
        for width in [1, 6, 132] {
            check::<f32>(&stream, &reverse, Element::I64, 90, width);
        }
        for width in [3, 4, 72] {
            check::<bf16>(&stream, &reverse, Element::I64, 90, width);
        }
        check::<f16>(&stream, &reverse, Element::I32, 90, 72);
    }
}

#[test]
fn sums_are_whole_wherever_a_row_meets_the_edge_of_a_chunk_or_tile() {
    let runs = |lengths: &[usize]| Vec::from_iter((0..).zip(lengths).flat_map(|(row, &len)| vec![row; len]));
    for stream in streams() {
        for lengths in [&[][..], &[1], &[64], &[65], &[64, 64], &[63, 2, 63, 0, 1], &[1, 2047, 2048, 1], &[9000]] {
            let mut reverse = runs(lengths);
            fastrand::Rng::with_seed(0).shuffle(&mut reverse);
            check::<bf16>(&stream, &reverse, Element::I64, lengths.len(), 8);
        }
        check::<f32>(&stream, &[], Element::I64, 5, 4);
    }
}

#[test]
fn any_number_of_rows_is_sorted() {
    for stream in streams() {
        for (ids, rows) in [(300, 255), (300, 256), (5000, 3000), (20_000, 70_000)] {
            check::<f32>(&stream, &skewed(ids, rows), Element::I64, rows, 4);
        }
    }
}

#[test]
fn millions_of_ids_take_longer_chunks_and_several_rounds_of_the_scan() {
    for stream in streams() {
        if !stream.device().is_cpu() && longshore_virtual_gpu::VirtualGpu::find().is_some() {
            return longshore_testing::skip("its GPU half would take minutes on the virtual GPU");
        }
        // Few enough to a row for exact sums.
        let reverse = Vec::from_iter((0..).zip(skewed(4_500_000, 300_000)).map(|(n, row)| row + n % 32));
        check::<f32>(&stream, &reverse, Element::I64, 300_032, 1);
    }
}

#[test]
fn rows_need_only_the_alignment_of_their_type() {
    let (reverse, values) = (skewed(100, 100), whole::<f32>(1 + 100 * 4));
    for stream in streams() {
        let buffer = longshore_testing::on_device(&stream, &values).slice(4, 1600).unwrap();
        // SAFETY: nothing writes it.
        let (rows, indices) =
            (unsafe { Array::from_buffer(buffer, Element::F32) }.unwrap(), array(&stream, &reverse, Element::I64));
        let read = |found: Result<Array, _>| found.unwrap().to_vec::<f32>(&stream).unwrap();
        assert_eq!(read(expand(&stream, &rows, 4, &indices)), expanded(&values[1..], 4, &reverse));
        assert_eq!(read(sum_rows(&stream, &rows, 4, &indices, 100)), summed(&values[1..], 4, &reverse, 100));
    }
}

#[test]
fn sums_that_depend_on_their_order_are_the_same_in_every_run() {
    let (reverse, mut rng) = (skewed(12_000, 40), fastrand::Rng::with_seed(0));
    let values = Vec::from_iter((0..4 * reverse.len()).map(|_| rng.f32()));
    for stream in streams() {
        let arrays = (Array::from_slice(&stream, &values).unwrap(), array(&stream, &reverse, Element::I64));
        let run = || sum_rows(&stream, &arrays.0, 4, &arrays.1, 40).unwrap().to_vec::<f32>(&stream).unwrap();
        let (first, exact) = (run(), summed(&values, 4, &reverse, 40));
        assert!(first != exact && first.iter().zip(exact).all(|(sum, exact)| (sum - exact).abs() <= 1e-5 * exact));
        assert_eq!([run(), run()], [first.clone(), first]);
    }
}

#[test]
fn a_nan_or_an_overflow_stays_in_its_own_row() {
    let values = [f32::NAN, 1.0, 60_000.0, 60_000.0, 60_000.0, 60_000.0, -60_000.0, 2.0].map(f16::from_f32);
    for stream in streams() {
        let reverse = array(&stream, &[0, 0, 1, 1, 2, 2, 2, 3], Element::I64);
        let sums = sum_rows(&stream, &Array::from_slice(&stream, &values).unwrap(), 1, &reverse, 4).unwrap();
        assert_eq!(format!("{:?}", sums.to_vec::<f16>(&stream).unwrap()), "[NaN, inf, 60000.0, 2.0]");
    }
}

#[test]
fn an_entry_out_of_range_is_an_error_at_once_on_the_cpu() {
    let stream = streams().next().unwrap();
    let rows = Array::from_slice(&stream, &[1.0_f32; 3]).unwrap();
    for bad in [-1, 3, 1 << 32] {
        let reverse = array(&stream, &[0, bad, 7], Element::I64);
        let error = Error::OutOfRange(format!("reverse: entry 1 is {bad}, but there are 3 rows"));
        assert_eq!(expand(&stream, &rows, 1, &reverse).unwrap_err(), error);
        assert_eq!(sum_rows(&stream, &rows, 1, &reverse, 3).unwrap_err(), error);
    }
}

#[test]
fn on_a_gpu_it_gives_zeros_and_adds_nothing_and_the_next_call_says_so() {
    let Some(gpu) = gpu() else { return };
    alone(&[], || {
        let stream = Stream::new(gpu).unwrap();
        let values = whole::<f32>(200 * 4);
        let rows = Array::from_slice(&stream, &values).unwrap();
        let message = format!("reverse: in an earlier call on {gpu}, entry 150 was outside the 200 rows");
        for bad in [-1, 200, 1 << 32] {
            let mut reverse = skewed(200, 200);
            let good = array(&stream, &reverse, Element::I64);
            reverse[150] = bad;
            let indices = array(&stream, &reverse, Element::I64);
            let found = expand(&stream, &rows, 4, &indices).unwrap();
            assert_eq!(found.to_vec::<f32>(&stream).unwrap(), expanded(&values, 4, &reverse));
            assert_eq!(sum_rows(&stream, &rows, 4, &good, 200).unwrap_err(), Error::OutOfRange(message.clone()));
            let found = sum_rows(&stream, &rows, 4, &indices, 200).unwrap();
            assert_eq!(found.to_vec::<f32>(&stream).unwrap(), summed(&values, 4, &reverse, 200));
            assert_eq!(expand(&stream, &rows, 4, &good).unwrap_err(), Error::OutOfRange(message.clone()));
        }
        check::<f32>(&stream, &skewed(200, 200), Element::I64, 200, 4);
    });
}

#[test]
fn even_the_first_calls_can_be_captured_in_a_graph() {
    let Some(gpu) = gpu().filter(|&gpu| !longshore_testing::is_hip(gpu, 5)) else { return };
    alone(&[], || {
        let (stream, table) = (Stream::new(gpu).unwrap(), whole::<f32>(50 * 4));
        let (rows, indices) = (Array::from_slice(&stream, &table).unwrap(), array(&stream, &[0; 300], Element::I64));
        let mut sums = None;
        let graph = Graph::capture(&stream, || {
            sums = Some(sum_rows(&stream, &expand(&stream, &rows, 4, &indices).unwrap(), 4, &indices, 50).unwrap());
        });
        for reverse in [skewed(300, 50), skewed(300, 9)] {
            overwrite(&stream, &indices, &reverse);
            graph.replay(&stream);
            let found = sums.as_ref().unwrap().to_vec::<f32>(&stream).unwrap();
            assert_eq!(found, summed(&expanded(&table, 4, &reverse), 4, &reverse, 50));
        }
    });
}

#[test]
fn shapes_and_types_that_do_not_fit_are_named() {
    let stream = streams().next().unwrap();
    let (rows, reverse) = (Array::from_slice(&stream, &[1.0_f32; 6]).unwrap(), array(&stream, &[0, 1], Element::I64));
    let doubles = Array::from_slice(&stream, &[1.0_f64; 2]).unwrap();
    for (result, message) in [
        (expand(&stream, &rows, 4, &reverse), "rows: its 6 entries are not whole rows of 4"),
        (expand(&stream, &rows, 0, &reverse), "rows: its 6 entries are not whole rows of 0"),
        (expand(&stream, &doubles, 1, &reverse), "rows: expected float32, float16 or bfloat16, found float64"),
        (expand(&stream, &rows, 3, &rows), "reverse: expected int32 or int64, found float32"),
        (sum_rows(&stream, &rows, 2, &reverse, 2), "values: it has 3 rows, but reverse has 2 entries"),
        (sum_rows(&stream, &rows, 3, &reverse, 1 << 31), "num_unique: 2147483648 unique ids are too many"),
    ] {
        assert!(result.unwrap_err().to_string().starts_with(message), "{message}");
    }
}
