//! The runtime's examples check their own results; this runs them, and so the manual's Rust, which quotes them.

macro_rules! on_a_gpu {
    ($($name:ident: $path:literal),* $(,)?) => {
        const EXAMPLES: &[&str] = &[$(include_str!($path)),*];
        $(
        #[path = $path]
        mod $name;

        #[test]
        fn $name() {
            if longshore_testing::gpu().is_some() {
                $name::main().unwrap();
            }
        }
        )*
    };
}

on_a_gpu! {
    event_scopes: "../examples/event_scopes.rs",
    first_kernel: "../examples/first_kernel.rs",
    kernel_arguments: "../examples/kernel_arguments.rs",
    out_of_memory: "../examples/out_of_memory.rs",
    pointer_kinds: "../examples/pointer_kinds.rs",
    sampler: "../examples/sampler.rs",
    shared_memory: "../examples/shared_memory.rs",
}

#[test]
fn the_manuals_rust_is_quoted_from_the_examples() {
    let blocks: Vec<_> = include_str!("../../../docs/kernels.md").split("```rust\n").skip(1).collect();
    assert!(!blocks.is_empty());
    for (code, _) in blocks.iter().map(|block| block.split_once("```").unwrap()) {
        assert!(EXAMPLES.iter().any(|example| example.contains(code)), "no example has:\n{code}");
    }
}
