//! The check of AMD's machine code finds each fault that is planted in a sound kernel.

use longshore_runtime::Source;
use longshore_testing::{Accesses, amd_machine_code};

/// Moves four rows. Each macro plants a fault.
const KERNEL: &str = "
    #if SPILLS
    #undef __launch_bounds__
    #define __launch_bounds__(threads) __attribute__((amdgpu_num_vgpr(24)))
    #endif
    struct Args { u64 from, to; };
    LS_KERNEL(k, Args, 1024) {
      const auto address = [](u64 first, u32 k) { return first + (k * 1024 + threadIdx.x) * 16; };
      ls::Bytes16 rows[4];
      _Pragma(\"unroll\") for (u32 k = 0; k < 4; ++k) {
        const auto* from = (const ls::Bytes16*)address(args.from, k);
    #if FLAT
        rows[k] = __builtin_nontemporal_load(from);
    #elif NARROW
        rows[k] = ls::Bytes16{ls::load_once((const u32*)from)};
    #else
        rows[k] = ls::load_once(from);
    #endif
    #if WAITS
        asm volatile(\"\" : \"+v\"(rows[k]) : : \"memory\");
    #endif
      }
    #if !STALLS
      ls::await_loads();
    #endif
    #if SCRATCH
      volatile u32 table[64];
      table[rows[0][0] % 64] = 1;
      rows[0][0] = table[rows[1][0] % 64];
    #elif SPILLS
      u32 held[56];
      _Pragma(\"unroll\") for (u32 n = 0; n < 56; ++n) asm volatile(\"\" : \"=v\"(held[n]));
      _Pragma(\"unroll\") for (u32 n = 0; n < 56; ++n) asm volatile(\"\" : : \"v\"(held[n]));
    #endif
      _Pragma(\"unroll\") for (u32 k = 0; k < 4; ++k) {
        ls::store_once((ls::Bytes16*)address(args.to, k), rows[k]);
        __builtin_amdgcn_sched_barrier(0);
      }
    }";

#[test]
fn planted_faults_are_found_on_every_architecture() {
    let meant = Accesses { batches: vec![vec![16; 4]], stores: vec![16] };
    let faults = |planted| {
        let code = amd_machine_code::<[u64; 2]>(&Source::new("k", KERNEL).define(planted, 1));
        Vec::from_iter(code.iter().map(|code| code.fault(Some(&meant)).unwrap_or_default()))
    };
    assert_eq!(faults("NOTHING").concat(), "");
    for (planted, words) in [
        ("FLAT", "flat"),
        ("NARROW", "widths"),
        ("WAITS", "between loads"),
        ("SCRATCH", "scratch"),
        ("SPILLS", "spills"),
    ] {
        faults(planted).iter().for_each(|fault| assert!(fault.contains(words), "{planted}: {fault}"));
    }
    // The first architecture is CDNA's, where alone it is a fault.
    faults("STALLS").first().inspect(|fault| assert!(fault.contains("between stores"), "{fault}"));
}
