//! The two ways in. Both end in [`crate::start`], in long mode with interrupts off, physical
//! memory mapped at [`DIRECT_MAP`](crate::mem::DIRECT_MAP) and a [`Handover`] in hand.

mod loader;
mod pvh;

use bootloader_api::info::FrameBuffer;
use core::ops::Range;

/// What the firmware and the loader found out.
pub struct Handover<'a> {
    /// Calls its argument with each range of physical memory that is ours to use.
    pub usable: &'a dyn Fn(&mut dyn FnMut(Range<u64>)),
    /// The physical address of ACPI's root pointer.
    pub rsdp: Option<u64>,
    /// The screen, already mapped.
    pub framebuffer: Option<FrameBuffer>,
    /// The user's files and commands.
    pub bundle: &'static [u8],
}
