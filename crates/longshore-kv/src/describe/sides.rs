//! The two ends of a transfer.

/// Something that the destination and the source each have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Sides<T> {
    pub dst: T,
    pub src: T,
}

impl<T> Sides<T> {
    pub fn as_ref(&self) -> Sides<&T> {
        Sides { dst: &self.dst, src: &self.src }
    }

    pub fn map<U>(self, mut change: impl FnMut(T) -> U) -> Sides<U> {
        Sides { dst: change(self.dst), src: change(self.src) }
    }

    pub fn try_map<U, E>(self, mut change: impl FnMut(T) -> Result<U, E>) -> Result<Sides<U>, E> {
        Ok(Sides { dst: change(self.dst)?, src: change(self.src)? })
    }

    pub fn zip<U>(self, other: Sides<U>) -> Sides<(T, U)> {
        Sides { dst: (self.dst, other.dst), src: (self.src, other.src) }
    }

    pub fn both(self) -> impl Iterator<Item = T> {
        [self.dst, self.src].into_iter()
    }
}

/// Which way rows travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Direction {
    /// From the host to a GPU.
    Inward,
    /// From a GPU to the host.
    Outward,
    /// Within one memory, or several ways at once. The source then counts as the host.
    Other,
}

impl Direction {
    pub fn sides<T>(self, host: T, cache: T) -> Sides<T> {
        if self == Self::Outward { Sides { dst: host, src: cache } } else { Sides { dst: cache, src: host } }
    }

    pub fn host<T>(self, sides: Sides<T>) -> T {
        if self == Self::Outward { sides.dst } else { sides.src }
    }

    pub fn cache<T>(self, sides: Sides<T>) -> T {
        if self == Self::Outward { sides.src } else { sides.dst }
    }
}
