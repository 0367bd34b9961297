//! Zeroed memory, on huge pages when it is large: faulting in small ones costs more than filling them.

use std::ops::{Deref, DerefMut};

use bytemuck::Pod;
use memmap2::MmapMut;

const LARGE: usize = 4 << 20;

#[derive(Debug)]
pub(crate) enum Zeroed<T> {
    Small(Vec<T>),
    Large(MmapMut),
}

impl<T: Pod> Zeroed<T> {
    pub fn new(len: usize) -> Self {
        let bytes = len.saturating_mul(size_of::<T>());
        let Some(map) = (bytes >= LARGE).then(|| MmapMut::map_anon(bytes).ok()).flatten() else {
            return Self::Small(vec![T::zeroed(); len]);
        };
        #[cfg(target_os = "linux")]
        let _only_a_hint = map.advise(memmap2::Advice::HugePage);
        Self::Large(map)
    }
}

impl<T> Default for Zeroed<T> {
    fn default() -> Self {
        Self::Small(Vec::new())
    }
}

impl<T: Pod> Deref for Zeroed<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        match self {
            Self::Small(elements) => elements,
            Self::Large(map) => bytemuck::cast_slice(map),
        }
    }
}

impl<T: Pod> DerefMut for Zeroed<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        match self {
            Self::Small(elements) => elements,
            Self::Large(map) => bytemuck::cast_slice_mut(map),
        }
    }
}

impl AsRef<[u8]> for Zeroed<u8> {
    fn as_ref(&self) -> &[u8] {
        self
    }
}
