//! What the compilers say of an argument struct.

use longshore_runtime::internal::{FieldKind, Layout, Scalar};
use longshore_runtime::{Platform, Result, Source, Vendor};
use longshore_testing::skip;

/// From each compiler that is present.
fn layouts(declarations: &str) -> Vec<Result<Layout>> {
    let text = format!("{declarations}\nLS_KERNEL(k, Args, 1) {{}}");
    let source = Source::new("k", text).with_samplers().define("N", 3).define("NAMED", "by_macro");
    // The probes have this name too.
    let source = source.define("entry", 1);
    let has_compiler = |(vendor, _): &(Vendor, &str)| {
        Platform::compiler(*vendor).inspect_err(|_| skip(&format!("its {vendor} half needs that compiler"))).is_ok()
    };
    let targets = [(Vendor::Nvidia, "sm_90"), (Vendor::Nvidia, "sm_100"), (Vendor::Amd, "gfx90a")];
    targets.into_iter().filter(has_compiler).map(|(vendor, target)| Layout::of(&source, vendor, target)).collect()
}

#[test]
fn every_kind_of_field_is_found_on_every_architecture() {
    let declarations = "
        enum class Mode : u16 { On };
        struct Unknown;
        struct Base { i8 small; double inherited; };
        struct Args : Base {
          const bf16* __restrict__ x;  // not_a_field;
          LS_GLOBAL float* const out;
          const float4* vectors;
          void *any, *table[2];
          Unknown* unknown;
          bool flag;
          Mode mode;
          f16 grid[2][N];
          alignas(32) size_t NAMED;
          ls::Sampler image;
          struct Pair { u32 left, right; } pair;
          static constexpr int constant = 1;
          enum { listed };
          __device__ int method() const { return listed; }
        };";
    let pointer = |to, alignment, is_const| FieldKind::Pointer { to, alignment, is_const };
    let int = |bits, signed| FieldKind::Number(Scalar::Int { bits, signed });
    let expected = [
        ("small", int(8, true), 0, 1, None),
        ("inherited", FieldKind::Number(Scalar::Double), 8, 8, None),
        ("x", pointer(Some(Scalar::Bf16), 2, true), 16, 8, None),
        ("out", pointer(Some(Scalar::Float), 4, false), 24, 8, None),
        ("vectors", pointer(None, 16, true), 32, 8, None),
        ("any", pointer(None, 1, false), 40, 8, None),
        ("table", pointer(None, 1, false), 48, 8, Some(2)),
        ("unknown", pointer(None, 1, false), 64, 8, None),
        ("flag", FieldKind::Number(Scalar::Bool), 72, 1, None),
        ("mode", int(16, false), 74, 2, None),
        ("grid", FieldKind::Number(Scalar::F16), 76, 2, Some(6)),
        ("by_macro", int(64, false), 96, 8, None),
        ("image", FieldKind::Sampler, 104, 32, None),
        ("pair", FieldKind::Other, 136, 8, None),
    ];
    for layout in layouts(declarations) {
        let Layout { bytes, fields } = layout.unwrap_or_else(|error| panic!("{error}"));
        let found = fields.iter().map(|field| (&*field.name, field.kind, field.offset, field.bytes, field.count));
        assert_eq!((bytes, Vec::from_iter(found)), (160, expected.to_vec()));
    }
}

#[test]
fn no_text_around_the_struct_disturbs_it_on_every_architecture() {
    let declarations = "\u{feff}#if 0\r\n m² isn't Ⓐ\r\n#endif\r\n\
        constexpr char raw[] = R\"(\n½ /*)\", escaped[] = \"\\\"/*\"; struct Empty {};
        constexpr char quote = '\"'; struct Args : Empty { u64 a; u8 b[2000]; u32 c = 1'000; };";
    for layout in layouts(declarations) {
        let fields = layout.unwrap_or_else(|error| panic!("{error}")).fields;
        assert_eq!(Vec::from_iter(fields.iter().map(|field| &*field.name)), ["a", "b", "c"]);
    }
}

#[test]
fn a_field_with_parts_counts_as_one_on_every_architecture() {
    let declarations = "struct P { u32 a, b; }; struct Args { ls::Bytes16 c; float4 d; P e[2]; float2 f; };";
    for layout in layouts(declarations) {
        assert_eq!(layout.unwrap_or_else(|error| panic!("{error}")).fields.len(), 4);
    }
}

#[test]
fn a_struct_that_cannot_be_filled_by_name_is_refused_on_every_architecture() {
    let cases = [
        ("struct Args { union { u32 a; float b; }; };", "b overlaps a field"),
        ("struct Args { u32 a : 3; };", "a is a bit-field"),
        ("#define IN(x) float* x##_in\nstruct Args { IN(a); u32 b; };", "the 8 bytes before b are in no public field"),
        ("#define IN(x) u32 x, x##_len\nstruct Args { float* p; IN(a); };", "what looks like padding holds a field"),
        ("struct B { f16 a[3]; }; struct Args : B { u8 _Flag; u64 b; };", "what looks like padding holds a field"),
        ("typedef u64 Args;", "the 8 bytes before the end"),
    ];
    for (declarations, cause) in cases {
        for layout in layouts(declarations) {
            let message = layout.unwrap_err().to_string();
            assert!(message.starts_with("k's arguments: ") && message.contains(cause), "{message}");
        }
    }
}
