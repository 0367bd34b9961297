//! Scratch that starts on a cache line, so that no vector of it straddles two.

use std::ops::{Deref, DerefMut, Range};

const CACHE_LINE: usize = 64;

pub(super) struct Aligned<T> {
    storage: Vec<T>,
    used: Range<usize>,
}

impl<T: Copy> Aligned<T> {
    pub fn filled(value: T, len: usize) -> Self {
        let slack = CACHE_LINE / size_of::<T>();
        let storage = vec![value; len + slack];
        let start = storage.as_ptr().align_offset(CACHE_LINE).min(slack);
        Self { storage, used: start..start + len }
    }
}

impl<T> Deref for Aligned<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        &self.storage[self.used.clone()]
    }
}

impl<T> DerefMut for Aligned<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.storage[self.used.clone()]
    }
}
