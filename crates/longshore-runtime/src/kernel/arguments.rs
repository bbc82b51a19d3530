//! How a kernel's arguments travel.

/// Steers how a kernel's arguments travel. The kernel's source is the same for every way.
///
/// | hint | by value | through constant memory | through global memory |
/// |---|---|---|---|
/// | `None` | under 512 B | under 32 KiB | the rest |
/// | `Light` | under 4 KiB | never | the rest |
/// | `Heavy` | never | under 32 KiB | the rest |
/// | `ForceGlobal` | never | never | always |
///
/// No way makes the host wait. While a graph is being captured, global memory stands in for constant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ArgumentHint {
    /// Go by the size.
    #[default]
    None,
    /// The kernel is short, so the cheapest launch matters most.
    Light,
    /// The kernel is long, and reads its arguments often.
    Heavy,
    /// Steps round a compiler's bug. `LONGSHORE_KERNEL_ARGUMENTS=global` does so for every launch.
    ForceGlobal,
}

/// Numbered as the prelude's `LS_ARGUMENT_PATH`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ArgumentPath {
    Value = 0,
    Constant = 1,
    Global = 2,
}

pub(super) fn argument_path(bytes: usize, hint: ArgumentHint) -> ArgumentPath {
    let (by_value_under, constant_under) = match hint {
        ArgumentHint::None => (512, 32 << 10),
        ArgumentHint::Light => (4 << 10, 0),
        ArgumentHint::Heavy => (0, 32 << 10),
        ArgumentHint::ForceGlobal => (0, 0),
    };
    match bytes {
        _ if bytes < by_value_under => ArgumentPath::Value,
        _ if bytes < constant_under => ArgumentPath::Constant,
        _ => ArgumentPath::Global,
    }
}

#[cfg(test)]
mod tests {
    use super::ArgumentPath::*;
    use super::*;

    #[test]
    fn the_path_follows_size_and_hint() {
        let paths = |hint| [8, 511, 512, 4095, 4096, 32_767, 32_768].map(|bytes| argument_path(bytes, hint));
        assert_eq!(paths(ArgumentHint::None), [Value, Value, Constant, Constant, Constant, Constant, Global]);
        assert_eq!(paths(ArgumentHint::Light), [Value, Value, Value, Value, Global, Global, Global]);
        assert_eq!(paths(ArgumentHint::Heavy), [Constant, Constant, Constant, Constant, Constant, Constant, Global]);
        assert_eq!(paths(ArgumentHint::ForceGlobal), [Global; 7]);
    }
}
