//! The prelude's narrow floats and its sums over a wave.

use bytemuck::{Pod, Zeroable};
use longshore_runtime::{Device, Kernel, Launch, Source, Stream};
use longshore_testing::{compile_everywhere, gpu, on_device, skip};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Args {
    words: u64,
    count: u64,
}

/// A kernel that puts `result` in the place of each `word`.
fn mapping(declarations: &str, result: &str) -> Source {
    let text = format!(
        "{declarations}
        struct Args {{ u32* words; u64 count; }};
        LS_KERNEL(map, Args, 256) {{
          for (u64 i = ls::grid_thread(); i < args.count; i += ls::grid_threads()) {{
            const u32 word = args.words[i];
            args.words[i] = {result};
          }}
        }}"
    );
    Source::new("map", text)
}

fn map(gpu: Device, source: &Source, words: &[u32]) -> Vec<u32> {
    let stream = Stream::new(gpu).unwrap();
    let buffer = on_device(&stream, words);
    let args = Args { words: buffer.address_on(gpu).unwrap(), count: words.len() as u64 };
    let kernel = Kernel::compile(gpu, source).unwrap();
    // SAFETY: the kernel touches `count` words.
    unsafe { kernel.launch(&stream, Launch::over(args.count, 256), &args) }.unwrap();
    stream.read(&buffer).unwrap()
}

/// A type of the prelude, the arithmetic that defines it, and its bits.
struct Format {
    name: &'static str,
    arithmetic: &'static str,
    width: u32,
    mantissa: u32,
    highest: u32,
}

const FORMATS: [Format; 4] = [
    Format { name: "f16", arithmetic: "Half", width: 16, mantissa: 10, highest: 0x7bff },
    Format { name: "bf16", arithmetic: "Brain", width: 16, mantissa: 7, highest: 0x7f7f },
    Format { name: "f8e4m3", arithmetic: "E4M3", width: 8, mantissa: 3, highest: 0x7e },
    Format { name: "f8e5m2", arithmetic: "E5M2", width: 8, mantissa: 2, highest: 0x7b },
];

impl Format {
    fn sign(&self) -> u32 {
        1 << (self.width - 1)
    }

    /// What bits without a sign are worth, as if none stood for an infinity or a NaN.
    fn worth(&self, bits: u32) -> f64 {
        let (one, bias) = (1 << self.mantissa, (1 << (self.width - self.mantissa - 2)) - 1);
        let significand = if bits < one { bits } else { one + bits % one };
        f64::from(significand) * 2f64.powi((bits / one).max(1) as i32 - bias - self.mantissa as i32)
    }

    fn source(&self, narrows: bool) -> Source {
        let widen = "static_assert(__is_trivially_copyable(T) && sizeof(T) == sizeof(T::bits), \"\");
            LS_DEVICE u32 widen(u32 bits) { T value; value.bits = bits; return __float_as_uint(float(value)); }";
        mapping(widen, if narrows { "T(__uint_as_float(word)).bits" } else { "widen(word)" }).define("T", self.name)
    }

    /// Counts the floats with this upper half for which the type and its arithmetic differ.
    fn comparison(&self) -> Source {
        let count = "LS_DEVICE u32 differences(u32 upper) {
              u32 count = 0;
              for (u32 lower = 0; lower < 1 << 16; ++lower) {
                const float value = __uint_as_float(upper << 16 | lower);
                count += T(value).bits != ls::floats::ARITHMETIC::narrow(value);
              }
              return count;
            }";
        mapping(count, "differences(word)").define("T", self.name).define("ARITHMETIC", self.arithmetic)
    }
}

#[test]
fn every_bit_pattern_widens_exactly() {
    let Some(gpu) = gpu() else { return };
    for format in FORMATS {
        let patterns = Vec::from_iter(0..1 << format.width);
        for (bits, found) in map(gpu, &format.source(false), &patterns).into_iter().enumerate() {
            let (size, found) = (bits as u32 % format.sign(), f32::from_bits(found));
            let expected = match size {
                _ if size <= format.highest => format.worth(size) as f32,
                _ if size % (1 << format.mantissa) == 0 => f32::INFINITY,
                _ => f32::NAN,
            };
            let expected = if bits as u32 >= format.sign() { -expected } else { expected };
            let same = found.to_bits() == expected.to_bits() || found.is_nan() && expected.is_nan();
            assert!(same, "{} {bits:#x} gave {found}, not {expected}", format.name);
        }
    }
}

#[test]
fn narrowing_turns_at_every_midpoint_and_a_tie_goes_to_the_even() {
    let Some(gpu) = gpu() else { return };
    for format in FORMATS {
        let mut cases = vec![(1, 0), (f32::MAX.to_bits(), format.highest + 1), (0x7f80_0000, format.highest + 1)];
        for bits in 0..=format.highest {
            let [own, next] = [bits, bits + 1].map(|bits| format.worth(bits));
            let [own, middle] = [own, (own + next) / 2.0].map(|value| (value as f32).to_bits());
            cases.extend([(own, bits), (middle - 1, bits), (middle, bits + bits % 2), (middle + 1, bits + 1)]);
        }
        cases.extend(cases.clone().into_iter().map(|(float, bits)| (float | 1 << 31, bits | format.sign())));
        cases.extend([0x7f80_0001, 0x7fc0_0000, 0xff80_0001, u32::MAX].map(|nan| (nan, format.sign() - 1)));

        let floats = Vec::from_iter(cases.iter().map(|case| case.0));
        for (found, (float, expected)) in map(gpu, &format.source(true), &floats).into_iter().zip(cases) {
            assert_eq!(found, expected, "{} of {float:#x}", format.name);
        }
    }
}

#[test]
fn the_instructions_match_the_arithmetic_for_every_float() {
    let Some(gpu) = gpu() else { return };
    if std::env::var_os("VGPU_ARCH").is_some() {
        return skip("the virtual GPU has only the arithmetic");
    }
    for format in FORMATS {
        let differences = map(gpu, &format.comparison(), &Vec::from_iter(0..1 << 16));
        assert_eq!(differences.iter().position(|&count| count > 0), None, "{}", format.name);
    }
}

const SUMS: [&str; 4] = [
    "ls::wave_sum(word)",
    "u32(ls::wave_sum(float(word)))",
    "u32(ls::wave_sum(u64(word) << 32) >> 32)",
    "-ls::wave_sum(-i32(word))",
];

#[test]
fn a_wave_sums_its_own_lanes() {
    let Some(gpu) = gpu() else { return };
    let wave = map(gpu, &mapping("", "ls::WAVE"), &[0])[0] as usize;
    let words = Vec::from_iter((0..512).map(|n| n * n % 1009));
    let sums = |last: &dyn Fn(usize) -> usize| {
        Vec::from_iter((0..words.len()).map(|n| words[n / wave * wave..=last(n)].iter().sum::<u32>()))
    };
    for sum in SUMS {
        assert_eq!(map(gpu, &mapping("", sum), &words), sums(&|n| n | (wave - 1)), "{sum}");
    }
    assert_eq!(map(gpu, &mapping("", "ls::wave_prefix_sum(word)"), &words), sums(&|n| n));
}

/// Each gives its word and one.
fn with_names_of_their_own() -> [Source; 5] {
    [
        mapping("typedef u16 f16; struct bf16 { u32 one = 1; };", "f16(word) + bf16().one"),
        mapping("using namespace ls; template <class T> LS_DEVICE T wave_sum(T x) { return x + 1; }", "wave_sum(word)"),
        mapping("using namespace ls; LS_DEVICE u64 wave_sum(u64 x) { return x + 1; }", "wave_sum(word)"),
        mapping("#include \"own.cuh\"", "word + f8e4m3").header("own.cuh", "constexpr u32 f8e4m3 = 1;"),
        mapping("", "word + bf16").define("bf16", 1),
    ]
}

#[test]
fn a_source_keeps_names_of_its_own() {
    let Some(gpu) = gpu() else { return };
    for source in with_names_of_their_own() {
        assert_eq!(map(gpu, &source, &[4, 9]), [5, 10]);
    }
}

#[test]
fn numbers_compile_for_every_architecture() {
    let round_trips = FORMATS.map(|format| format!("u32(float({}(float(word))))", format.name));
    let all = format!("{} + {} + ls::wave_prefix_sum(word)", round_trips.join(" + "), SUMS.join(" + "));
    compile_everywhere::<Args>(&mapping("", &all));
    compile_everywhere::<Args>(&FORMATS[2].comparison());
    compile_everywhere::<Args>(&FORMATS[2].source(false));
    with_names_of_their_own().iter().for_each(compile_everywhere::<Args>);
}
