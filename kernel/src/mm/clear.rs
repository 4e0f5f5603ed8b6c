//! Zeroing frames, which is the larger part of most page faults.
//!
//! A processor with ERMS does it best by `rep stos`. Any other gets plain stores. QEMU's is one of those: under
//! `-icount` it leaves its generated code after each element of a string instruction.

use super::{PAGE, direct};
use core::arch::asm;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};
use raw_cpuid::CpuId;

static HAS_ERMS: AtomicBool = AtomicBool::new(false);

pub fn init() {
    let features = CpuId::new().get_extended_feature_info();
    HAS_ERMS.store(features.is_some_and(|features| features.has_rep_movsb_stosb()), Relaxed);
}

/// # Safety
/// The `count` frames at the physical `address` are the caller's, and in the direct map.
#[inline]
pub unsafe fn frames(address: u64, count: u64) {
    let (start, bytes) = (direct::<u8>(address), (count * PAGE) as usize);
    if HAS_ERMS.load(Relaxed) {
        // SAFETY: the caller's promise.
        return unsafe { start.write_bytes(0, bytes) };
    }
    for offset in (0..bytes).step_by(512) {
        // SAFETY: as above; a frame is a whole number of these pieces.
        unsafe {
            asm!(
                ".irp line, 0, 1, 2, 3, 4, 5, 6, 7",
                ".irp word, 0, 1, 2, 3, 4, 5, 6, 7",
                r"mov [{piece} + 64 * \line + 8 * \word], {zero}",
                ".endr",
                ".endr",
                piece = in(reg) start.add(offset),
                zero = in(reg) 0u64,
                options(nostack, preserves_flags),
            );
        }
    }
}
