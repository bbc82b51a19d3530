//! A kernel's argument struct as the compiler laid it out, for a language that has no twin of it.

use std::collections::BTreeSet;
use std::fmt::Write;

use bytemuck::{Pod, Zeroable, pod_read_unaligned};

use super::Source;
use super::words::words;
use crate::{Error, Result, Vendor};

const PROBES: &str = include_str!("../../kernels/layout.cuh");

/// What the table starts with.
const MARK: u64 = 0x9d3a_51c7_e86b_f024;
/// The mark, then the struct's size, its alignment and `ls::layout::Elements`.
const HEAD_BYTES: usize = 32;

/// The words that cannot follow `Args::`, beside those that are reserved for compilers.
const KEYWORDS: &str = "alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t \
    char32_t class co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue \
    decltype default defined delete do double dynamic_cast else enum explicit export extern false float for friend \
    goto if inline int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected \
    public register reinterpret_cast requires return short signed sizeof static static_assert static_cast struct \
    switch template this thread_local throw true try typedef typeid typename typeof union unsigned using virtual void \
    volatile wchar_t while xor xor_eq";

/// A type of number that the prelude knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Scalar {
    Bool,
    Int { bits: u8, signed: bool },
    Float,
    Double,
    F16,
    Bf16,
    E4M3,
    E5M2,
}

impl Scalar {
    /// Numbered as in `layout.cuh`.
    const ALL: [Self; 15] = [
        Self::Bool,
        Self::Int { bits: 8, signed: true },
        Self::Int { bits: 8, signed: false },
        Self::Int { bits: 16, signed: true },
        Self::Int { bits: 16, signed: false },
        Self::Int { bits: 32, signed: true },
        Self::Int { bits: 32, signed: false },
        Self::Int { bits: 64, signed: true },
        Self::Int { bits: 64, signed: false },
        Self::Float,
        Self::Double,
        Self::F16,
        Self::Bf16,
        Self::E4M3,
        Self::E5M2,
    ];
}

/// What a field holds, or each element of one that is an array.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum FieldKind {
    Number(Scalar),
    /// `to` is `None` for `void` and for any type that is no [`Scalar`].
    Pointer {
        to: Option<Scalar>,
        alignment: u32,
        is_const: bool,
    },
    Sampler,
    /// A struct, say.
    Other,
}

/// A member of the struct.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Field {
    pub name: String,
    pub kind: FieldKind,
    pub offset: usize,
    /// Of one element.
    pub bytes: usize,
    /// An array's elements, over all its dimensions.
    pub count: Option<usize>,
}

/// The struct's size, and its fields in order. They lie within it, and do not overlap.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Layout {
    pub bytes: usize,
    pub fields: Vec<Field>,
}

/// The twin of `ls::layout::Entry`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    offset: u64,
    kind: u32,
    scalar: u32,
    alignment: u32,
    count: u32,
    bytes: u64,
}

impl Layout {
    /// Asks the compiler, or the disk cache. It needs no GPU. The source must be [`Source::with_samplers`].
    pub fn of(source: &Source, vendor: Vendor, architecture: &str) -> Result<Self> {
        let keywords = BTreeSet::from_iter(KEYWORDS.split(' '));
        let names = source.texts().chain(source.defines()).flat_map(words).map(|(word, _)| word);
        let names = BTreeSet::from_iter(
            names.filter(|name| !keywords.contains(name) && is_portable(name) && !is_reserved(name)),
        );
        let code = source.build_without_kernel(
            vendor,
            architecture,
            &format!("#line 1 \"layout.cuh\"\n{PROBES}"),
            &table(&source.name, &names),
        )?;
        Self::read(&code, &names).map_err(|cause| Error::invalid(format_args!("{}'s arguments", source.name), cause))
    }

    fn read(code: &[u8], names: &BTreeSet<&str>) -> Result<Self, String> {
        let start = code.windows(8).position(|word| word == MARK.to_le_bytes());
        let (head, entries) = start
            .and_then(|start| code.get(start..start + HEAD_BYTES + names.len() * size_of::<Entry>()))
            .ok_or("the compiler left no description of them")?
            .split_at(HEAD_BYTES);
        let [_, bytes, alignment, elements] = pod_read_unaligned::<[u64; 4]>(head).map(|word| word as usize);
        let entries = names.iter().zip(entries.chunks(size_of::<Entry>()).map(pod_read_unaligned::<Entry>));
        let mut fields: Vec<_> = entries.filter_map(|(name, entry)| entry.field(name)).collect::<Result<_, _>>()?;
        fields.sort_by_key(|field| field.offset);

        let mut end = 0;
        let spans = fields.iter().map(|field| (&*field.name, field.offset, field.bytes * field.count.unwrap_or(1)));
        for (name, offset, len) in spans.chain([("the end", bytes, 0)]) {
            // A compiler may give a second base's members their offsets within that base.
            let overlap = || format!("{name} overlaps a field, as in a union or a struct with two bases");
            let gap = offset.checked_sub(end).ok_or_else(overlap)?;
            // Padding is shorter than the alignment that it makes. An empty struct has one byte.
            if gap >= 1 << (offset | alignment).trailing_zeros() && bytes > 1 {
                return Err(format!(
                    "the {gap} bytes before {name} are in no public field of a struct whose name the source spells out"
                ));
            }
            end = offset + len;
        }
        if elements > fields.iter().map(|field| field.count.unwrap_or(1)).sum() {
            return Err("what looks like padding holds a field whose name the source does not spell out".into());
        }
        Ok(Self { bytes, fields })
    }
}

impl Entry {
    fn field(self, name: &str) -> Option<Result<Field, String>> {
        let scalar = Scalar::ALL.get((self.scalar as usize).wrapping_sub(1)).copied();
        let kind = match self.kind {
            0 => return None,
            1 => scalar.map_or(FieldKind::Other, FieldKind::Number),
            2 | 3 => FieldKind::Pointer { to: scalar, alignment: self.alignment, is_const: self.kind == 3 },
            4 => FieldKind::Sampler,
            _ => return Some(Err(format!("{name} is a bit-field or a reference, which has no offset"))),
        };
        let count = (self.count > 0).then_some(self.count as usize);
        Some(Ok(Field { name: name.into(), kind, offset: self.offset as usize, bytes: self.bytes as usize, count }))
    }
}

/// Whether every compiler takes it for one name. Other words may stand where none reads them, as after `#if 0`.
fn is_portable(name: &str) -> bool {
    name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

/// For the compilers, or for the prelude's macros.
fn is_reserved(name: &str) -> bool {
    name.starts_with("LS_") || matches!(name.as_bytes(), [b'_', b'_' | b'A'..=b'Z', ..])
}

/// What follows the source: a table with an entry for each of `names`.
fn table(kernel: &str, names: &BTreeSet<&str>) -> String {
    let mut text = format!("typedef LsIsKernel<struct {kernel}_name>::LsArguments LsArguments;\n");
    let mut for_each = |line: &dyn Fn(&str) -> String| names.iter().for_each(|name| text += &line(name));
    for_each(&|name| format!("#undef {name}\n"));
    for_each(&|name| format!("LS_PROBE({name})\n"));
    let entries = String::from_iter(names.iter().map(|name| format!("LS_ENTRY({name})\n")));
    let _ = write!(
        text,
        "struct LsLayout {{\nLS_HEAD({MARK}ull)\n{entries}}};\n\
         extern \"C\" {{ __device__ LsLayout ls_layout = {{}}; }}\n"
    );
    text
}
