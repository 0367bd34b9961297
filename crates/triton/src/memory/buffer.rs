//! The bytes of one tensor's storage.

use lastbit_core::Format;

use crate::memory::races::Marks;

pub struct Buffer<'a> {
    /// For messages.
    pub name: String,
    /// The address that the kernel sees.
    pub address: u64,
    pub bytes: &'a mut [u8],
    /// The bytes of an element, as the kernel sees it.
    pub element_size: usize,
    /// For an exact run: the kernel sees elements of this format, but `bytes` holds float64 numbers.
    pub widened: Option<Format>,
    /// The bits that `bytes` has for an element that nothing has written.
    pub poison: Option<u64>,
}

pub struct Watched<'a> {
    pub buffer: Buffer<'a>,
    /// None if races on it are not looked for.
    pub marks: Option<Marks>,
    /// The bytes that one mark stands for are two to this power.
    pub mark_shift: u32,
}

/// Calls `$body` with the constant `$n` as the size.
macro_rules! with_size {
    ($size:expr, $n:ident => $body:expr) => {
        with_size!($size, $n => $body, 1 2 4)
    };
    ($size:expr, $n:ident => $body:expr, $($each:literal)*) => {
        match $size {
            $($each => {
                const $n: usize = $each;
                $body
            })*
            _ => {
                const $n: usize = 8;
                $body
            }
        }
    };
}
pub(super) use with_size;

#[inline(always)]
pub fn word_of<const N: usize>(bytes: [u8; N]) -> u64 {
    let mut word = [0; 8];
    word[..N].copy_from_slice(&bytes);
    u64::from_le_bytes(word)
}

impl Buffer<'_> {
    /// In bytes, as the kernel sees it.
    pub fn len(&self) -> usize {
        if self.widened.is_some() { self.bytes.len() / 8 * self.element_size } else { self.bytes.len() }
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn contains(&self, address: u64) -> bool {
        address.wrapping_sub(self.address) < self.len() as u64
    }

    /// The stored elements from a byte on. `N` is 8 for a widened buffer.
    #[inline(always)]
    pub(super) fn elements<const N: usize>(&mut self, offset: usize, count: usize) -> &mut [[u8; N]] {
        let first = if self.widened.is_some() { (offset >> self.element_size.trailing_zeros()) * 8 } else { offset };
        &mut self.bytes[first..].as_chunks_mut().0[..count]
    }
}
