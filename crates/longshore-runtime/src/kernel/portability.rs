//! Names that only one vendor's compiler knows, and what to write in their place.

use std::collections::BTreeSet;

use super::words::words;

/// How such names start, whose they are, and what is portable.
const NAMES: [(&[&str], &str, &str); 14] = [
    (&["__shfl_sync", "__shfl_xor_sync", "__shfl_up_sync", "__shfl_down_sync"], "NVIDIA", "ls::shuffle"),
    (&["__shfl"], "AMD", "ls::shuffle"),
    (&["__ballot_sync", "__any_sync", "__all_sync", "__activemask"], "NVIDIA", "ls::ballot"),
    (&["__ballot", "__any", "__all"], "AMD", "ls::ballot"),
    (&["__syncwarp"], "NVIDIA", "ls::sync_wave"),
    (&["__reduce_add_sync"], "NVIDIA", "ls::wave_sum"),
    (&["__ldcs", "__stcs"], "NVIDIA", "ls::load_once or ls::store_once"),
    (&["__builtin_nontemporal_"], "AMD", "ls::load_once or ls::store_once"),
    (&["__nv_bfloat16", "nv_bfloat16", "__nv_fp8_"], "NVIDIA", "bf16, f8e4m3 or f8e5m2"),
    (&["__bf16", "__hip_bfloat16", "hip_bfloat16", "__hip_fp8_"], "AMD", "bf16, f8e4m3 or f8e5m2"),
    (&["_Float16", "__fp16", "__half", "__float2half"], "AMD", "f16"),
    (&["int8_t", "int16_t", "int32_t", "int64_t"], "AMD", "i8, i16, i32 or i64"),
    (&["uint8_t", "uint16_t", "uint32_t", "uint64_t"], "AMD", "u8, u16, u32 or u64"),
    (&["__builtin_amdgcn_"], "AMD", "a twin for NVIDIA"),
];

/// A hint for each such name that stands outside every `#if`.
pub(super) fn hints<'a>(texts: impl Iterator<Item = &'a str>) -> Vec<String> {
    let unguarded = texts.flat_map(words).filter(|(_, is_in_branch)| !is_in_branch).map(|(word, _)| word);
    let hint = |word: &str| {
        let (_, vendor, portable) = NAMES.iter().find(|(starts, ..)| starts.iter().any(|s| word.starts_with(s)))?;
        Some(format!("only {vendor}'s compiler may know `{word}`: write {portable}, or choose with `#if LS_NVIDIA`"))
    };
    BTreeSet::from_iter(unguarded).into_iter().filter_map(hint).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vendors_name_gets_one_hint_unless_it_is_guarded() {
        let text = "__shfl_xor_sync __shfl_xor __shfl_xor // __half\n#if LS_NVIDIA\n__syncwarp\n#endif";
        let found = hints([text].into_iter());
        assert_eq!(found.len(), 2);
        assert!(found[0].starts_with("only AMD's compiler may know `__shfl_xor`: write ls::shuffle"));
        assert!(found[1].starts_with("only NVIDIA's compiler may know `__shfl_xor_sync`"));
    }
}
