//! Asks for huge pages under large outputs.
#![cfg_attr(target_os = "linux", expect(unsafe_code, reason = "madvise is a system call"))]

/// Faulting in fresh 4 KiB pages costs several times more than any kernel here. This is only a hint.
#[cfg(target_os = "linux")]
pub(super) fn prefer_huge_pages(bytes: &mut [u8]) {
    const HUGE_PAGE: usize = 2 << 20;
    let aligned = bytes.as_ptr().align_offset(HUGE_PAGE).min(bytes.len());
    let interior = &mut bytes[aligned..];
    let length = interior.len() / HUGE_PAGE * HUGE_PAGE;
    if length > 0 {
        // SAFETY: the range lies inside `bytes`, and this advice does not change its contents.
        unsafe { libc::madvise(interior.as_mut_ptr().cast(), length, libc::MADV_HUGEPAGE) };
    }
}

#[cfg(not(target_os = "linux"))]
pub(super) fn prefer_huge_pages(_bytes: &mut [u8]) {}
