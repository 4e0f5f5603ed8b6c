//! The three Linux system calls that the workloads need.

use core::fmt::{self, Write};

use crate::Failure;

const WRITE: u64 = 1;
const MMAP: u64 = 9;
const EXIT_GROUP: u64 = 231;

/// # Safety
/// The call, with these arguments, must not invalidate memory that Rust code still uses.
unsafe fn syscall(number: u64, arguments: [u64; 6]) -> i64 {
    let result;
    // SAFETY: this is Linux's calling convention; the caller vouches for the call itself.
    unsafe {
        core::arch::asm!(
            "syscall",
            inlateout("rax") number => result,
            in("rdi") arguments[0], in("rsi") arguments[1], in("rdx") arguments[2],
            in("r10") arguments[3], in("r8") arguments[4], in("r9") arguments[5],
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    result
}

/// Ends the process.
pub fn exit(status: u64) -> ! {
    loop {
        // SAFETY: nothing runs afterwards.
        unsafe { syscall(EXIT_GROUP, [status, 0, 0, 0, 0, 0]) };
    }
}

/// Maps `size` bytes of zeroed memory, for good, in pages of `page_size` bytes.
pub fn map(size: u64, page_size: u64) -> Result<&'static mut [u64], Failure> {
    const READ_WRITE: u64 = 0x3;
    const PRIVATE_ANONYMOUS: u64 = 0x22;
    const HUGETLB: u64 = 0x4_0000;
    const HUGE_SHIFT: u32 = 26;
    let huge = if page_size > 4096 { HUGETLB | u64::from(page_size.ilog2()) << HUGE_SHIFT } else { 0 };
    let length = size.next_multiple_of(page_size);
    // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
    let address = unsafe { syscall(MMAP, [0, length, READ_WRITE, PRIVATE_ANONYMOUS | huge, u64::MAX, 0]) };
    if address < 0 {
        return Err(Failure::NoMemory { size, page_size });
    }
    // SAFETY: the mapping is zeroed, aligned, at least `size` long and never unmapped.
    Ok(unsafe { core::slice::from_raw_parts_mut(address as *mut u64, size as usize / 8) })
}

struct Line {
    bytes: [u8; 256],
    length: usize,
}

impl Write for Line {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        // The last byte is kept for the newline.
        let taken = text.len().min(self.bytes.len() - 1 - self.length);
        self.bytes[self.length..][..taken].copy_from_slice(&text.as_bytes()[..taken]);
        self.length += taken;
        Ok(())
    }
}

/// Writes one line, cut at 255 bytes, to a file descriptor.
pub fn print_line(descriptor: u64, text: fmt::Arguments) {
    let mut line = Line { bytes: [b'\n'; 256], length: 0 };
    _ = line.write_fmt(text);
    // SAFETY: `write` only reads the buffer, which is longer than `length`.
    unsafe { syscall(WRITE, [descriptor, line.bytes.as_ptr() as u64, line.length as u64 + 1, 0, 0, 0]) };
}
