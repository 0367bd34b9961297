//! Zeroed memory, on huge pages when it is large: faulting in small ones costs more than filling them.

use std::ops::{Deref, DerefMut, Range};

use bytemuck::Pod;
use memmap2::MmapMut;

/// Above the tiles of a matrix product, which the allocator recycles.
const LARGE: usize = 24 << 20;
/// Two huge pages.
const LARGE_AND_LASTING: usize = 4 << 20;
const CACHE_LINE: usize = 64;

#[derive(Debug)]
pub(crate) enum Zeroed<T> {
    /// With where the elements lie, from the start of a cache line on.
    Small(Vec<T>, Range<usize>),
    Large(MmapMut),
}

impl<T: Pod> Zeroed<T> {
    pub fn new(len: usize) -> Self {
        Self::mapped_from(LARGE, len)
    }

    /// For memory that is kept, and so cannot be recycled.
    pub fn lasting(len: usize) -> Self {
        Self::mapped_from(LARGE_AND_LASTING, len)
    }

    fn mapped_from(large: usize, len: usize) -> Self {
        let bytes = len.saturating_mul(size_of::<T>());
        let Some(map) = (bytes >= large).then(|| MmapMut::map_anon(bytes).ok()).flatten() else {
            let elements = vec![T::zeroed(); len + CACHE_LINE / size_of::<T>()];
            let start = elements.as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<T>();
            return Self::Small(elements, start..start + len);
        };
        #[cfg(target_os = "linux")]
        let _only_a_hint = map.advise(memmap2::Advice::HugePage);
        Self::Large(map)
    }
}

impl<T> Default for Zeroed<T> {
    fn default() -> Self {
        Self::Small(Vec::new(), 0..0)
    }
}

impl<T: Pod> Deref for Zeroed<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        match self {
            Self::Small(elements, used) => &elements[used.clone()],
            Self::Large(map) => bytemuck::cast_slice(map),
        }
    }
}

impl<T: Pod> DerefMut for Zeroed<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        match self {
            Self::Small(elements, used) => &mut elements[used.clone()],
            Self::Large(map) => bytemuck::cast_slice_mut(map),
        }
    }
}

impl AsRef<[u8]> for Zeroed<u8> {
    fn as_ref(&self) -> &[u8] {
        self
    }
}
