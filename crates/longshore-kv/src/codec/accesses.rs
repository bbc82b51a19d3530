//! What each transfer kernel means to do with rows. The tests hold AMD's machine code to it.

use longshore_testing::Accesses;

use super::Variant;
use crate::describe::{Code, Tiling};

/// A lane's mantissas, its digits and its two words of the extras.
const EXACT_RECORD: [usize; 5] = [16, 16, 8, 4, 4];

/// A kernel that is not here is checked only for what no kernel may do.
pub(super) fn meant(kernel: &str, variant: Variant) -> Option<Accesses> {
    let unit = variant.unit as usize;
    let (batches, stores) = match (kernel, variant.code) {
        ("copy_rows" | "stage_rows", _) => (vec![vec![unit; 4]], vec![unit]),
        ("pack_rows", _) => (vec![vec![16; 4]], vec![16, 8, 1]),
        // The overflow comes with the rest, or after it.
        ("unpack_rows", _) => (vec![[&[1][..], &[16; 4], &[8; 8]].concat(), vec![8; 4]], vec![16]),
        ("move_overflow", _) => (vec![vec![16]], vec![16]),
        ("encode_rows", Code::Lossy(tiling)) => {
            // In staging memory, a bad index's row gets what the pool has.
            let kept = variant.staged.map(|_| share(tiling));
            ([vec![group(tiling); 2]].into_iter().chain(kept).collect(), share(tiling))
        }
        ("decode_rows", Code::Lossy(tiling)) => (vec![share(tiling).repeat(2)], vec![group(tiling)]),
        ("shrink_rows", _) => {
            let kept = variant.staged.map(|_| EXACT_RECORD.to_vec());
            ([vec![16; 4]].into_iter().chain(kept).collect(), EXACT_RECORD.to_vec())
        }
        // A block of the reserve comes after the record that names it.
        ("expand_rows", _) => (vec![EXACT_RECORD.to_vec(), vec![16; 2]], vec![16]),
        _ => return None,
    };
    Some(Accesses { batches, stores })
}

fn group(tiling: Tiling) -> usize {
    8 * tiling.float.bytes
}

/// A lane's codes, its fifth bits if it has any, and the scale.
fn share(tiling: Tiling) -> Vec<usize> {
    match tiling.bits {
        4 => vec![8, 2],
        5 => vec![8, 2, 2],
        _ => vec![16, 2],
    }
}
