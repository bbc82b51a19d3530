//! The runtime's examples check their own results; this runs them.

macro_rules! on_a_gpu {
    ($($name:ident: $path:literal),* $(,)?) => {$(
        #[path = $path]
        mod $name;

        #[test]
        fn $name() {
            if longshore_testing::gpu().is_some() {
                $name::main().unwrap();
            }
        }
    )*};
}

on_a_gpu! {
    event_scopes: "../examples/event_scopes.rs",
    kernel_arguments: "../examples/kernel_arguments.rs",
    out_of_memory: "../examples/out_of_memory.rs",
    pointer_kinds: "../examples/pointer_kinds.rs",
    sampler: "../examples/sampler.rs",
    shared_memory: "../examples/shared_memory.rs",
}
