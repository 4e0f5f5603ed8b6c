//! Positional arguments: counts and sizes, each with a default and a range.

use core::ffi::CStr;
use core::fmt;
use core::ops::RangeInclusive;

/// Why a workload did not run.
#[derive(Debug)]
pub enum Failure {
    /// The argument is not a number within the range.
    OutOfRange(&'static str, RangeInclusive<u64>),
    /// The argument is not a page size of x86-64.
    PageSize(&'static str),
    /// There are more arguments than the workload takes.
    Extra(&'static str),
    /// The kernel refused the mapping.
    NoMemory {
        /// Bytes asked for.
        size: u64,
        /// Bytes per page.
        page_size: u64,
    },
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::OutOfRange(word, range) => {
                write!(f, "'{word}' is not a whole number from {} to {}", range.start(), range.end())
            }
            Self::PageSize(word) => write!(f, "'{word}' is not a page size: use 4K, 2M or 1G"),
            Self::Extra(word) => write!(f, "unexpected argument '{word}'"),
            Self::NoMemory { size, page_size } => {
                write!(f, "not enough free pages of {page_size} bytes to map {size} bytes")
            }
        }
    }
}

/// The arguments not yet read.
#[derive(Clone)]
pub struct Arguments(&'static [*const u8]);

impl Arguments {
    /// # Safety
    /// `words` must point to `count` C strings, and all must live as long as the process.
    pub unsafe fn new(count: usize, words: *const *const u8) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { core::slice::from_raw_parts(words, count) }.get(1..).unwrap_or_default())
    }

    /// Whether every argument has been read.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn word(&mut self) -> Option<&'static str> {
        let word = self.0.split_off_first()?;
        // SAFETY: `new` was promised a C string that lives for ever.
        Some(unsafe { CStr::from_ptr(word.cast()) }.to_str().unwrap_or("?"))
    }

    /// Reads a decimal number.
    pub fn count(&mut self, default: u64, range: RangeInclusive<u64>) -> Result<u64, Failure> {
        let Some(word) = self.word() else { return Ok(default) };
        word.parse().ok().filter(|count| range.contains(count)).ok_or(Failure::OutOfRange(word, range))
    }

    /// Reads a number of bytes, such as `4096`, `32K` or `2MiB`.
    pub fn size(&mut self, default: u64, range: RangeInclusive<u64>) -> Result<u64, Failure> {
        let Some(word) = self.word() else { return Ok(default) };
        bytes(word).filter(|size| range.contains(size)).ok_or(Failure::OutOfRange(word, range))
    }

    /// Reads a page size; the default is 4 KiB.
    pub fn page_size(&mut self) -> Result<u64, Failure> {
        let Some(word) = self.word() else { return Ok(4096) };
        bytes(word).filter(|size| [1 << 12, 1 << 21, 1 << 30].contains(size)).ok_or(Failure::PageSize(word))
    }

    /// Refuses any argument that is left.
    pub fn end(mut self) -> Result<(), Failure> {
        self.word().map_or(Ok(()), |word| Err(Failure::Extra(word)))
    }
}

fn bytes(word: &str) -> Option<u64> {
    let (digits, unit) = word.split_at(word.bytes().take_while(u8::is_ascii_digit).count());
    let units = [["", "B", ""], ["K", "KB", "KiB"], ["M", "MB", "MiB"], ["G", "GB", "GiB"]];
    let power = units.iter().position(|names| names.iter().any(|name| name.eq_ignore_ascii_case(unit)))?;
    digits.parse::<u64>().ok()?.checked_mul(1 << (10 * power))
}
