//! Tracepoints: one declaration gives the typed fields, their layout, and the description that tools read.
//!
//! ```
//! use bareperf_core::{trace, trace::{Hex, Trace}, tracepoint};
//!
//! tracepoint! {
//!     /// A thread took a lock.
//!     pub struct LockAcquire("lock", "lock_acquire") { address: Hex, waiters: u32 }
//! }
//!
//! trace!(LockAcquire { address: Hex(0x1000), waiters: 0 });
//! assert!(LockAcquire::TRACEPOINT.format().contains("field:unsigned int waiters;\toffset:16;"));
//! ```
//!
//! The fields are computed only while the tracepoint is on, in a closure that is `Fn`. Such a closure can
//! borrow nothing mutably, so it cannot reach the token that sleeping needs:
//!
//! ```compile_fail,E0596
//! use bareperf_core::{OnCpu, trace, tracepoint};
//! tracepoint! { struct Queried("ib", "queried") { port: u32 } }
//! fn query_and_sleep(_: &mut OnCpu) -> u32 { 1 }
//!
//! fn driver(thread: &mut OnCpu) {
//!     trace!(Queried { port: query_and_sleep(thread) });
//! }
//! ```

use alloc::string::String;
use core::{
    fmt::{self, Write},
    mem::MaybeUninit,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use spin::Once;
use zerocopy::IntoBytes;

use crate::word::Word;

/// The bytes of `common_type`, `common_flags`, `common_preempt_count` and `common_pid`.
const COMMON_SIZE: usize = 8;
/// The bytes before the first field in a sample's raw part: its length, then the common fields.
const PREFIX_SIZE: usize = 4 + COMMON_SIZE;
/// The most bytes that a tracepoint's own fields can take.
pub const MAX_FIELDS_SIZE: usize = 128;
/// The most words in a sample's raw part.
pub(crate) const MAX_RAW_WORDS: usize = (PREFIX_SIZE + MAX_FIELDS_SIZE).div_ceil(8);

/// How a field is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Style {
    /// A signed number.
    Signed,
    /// An unsigned number.
    Unsigned,
    /// One or more 64-bit numbers in hexadecimal.
    Hex,
    /// Text, padded with zero bytes.
    Text,
}

/// A type that a tracepoint can record.
pub trait Field {
    /// The C type of one element.
    const C_TYPE: &'static str;
    /// How many elements an array has, or zero.
    const ELEMENTS: usize = 0;
    /// How it is shown.
    const STYLE: Style;

    /// Writes the value to `out`, which has its size.
    fn encode(&self, out: &mut [u8]);
}

macro_rules! integer_fields {
    ($($rust:ty = $c:literal $style:ident,)*) => {$(
        impl Field for $rust {
            const C_TYPE: &'static str = $c;
            const STYLE: Style = Style::$style;

            #[inline]
            fn encode(&self, out: &mut [u8]) {
                out.copy_from_slice(&self.to_le_bytes());
            }
        }
    )*};
}

integer_fields! {
    u8 = "unsigned char" Unsigned,
    u16 = "unsigned short" Unsigned,
    u32 = "unsigned int" Unsigned,
    u64 = "unsigned long" Unsigned,
    i32 = "int" Signed,
    i64 = "long" Signed,
}

/// An address, or any other number best read in hexadecimal.
#[derive(Clone, Copy, Debug)]
pub struct Hex(pub u64);

impl Field for Hex {
    const C_TYPE: &'static str = "unsigned long";
    const STYLE: Style = Style::Hex;

    #[inline]
    fn encode(&self, out: &mut [u8]) {
        self.0.encode(out);
    }
}

impl<const N: usize> Field for [u64; N] {
    const C_TYPE: &'static str = "unsigned long";
    const ELEMENTS: usize = N;
    const STYLE: Style = Style::Hex;

    #[inline]
    fn encode(&self, out: &mut [u8]) {
        out.copy_from_slice(self.as_bytes());
    }
}

/// Up to `N - 1` bytes of text, such as a task's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Text<const N: usize>(pub [u8; N]);

impl<const N: usize> Text<N> {
    /// As much of `text` as fits.
    #[inline]
    pub fn new(text: impl AsRef<[u8]>) -> Self {
        let (text, mut bytes) = (text.as_ref(), [0; N]);
        let length = text.len().min(N - 1);
        bytes[..length].copy_from_slice(&text[..length]);
        Self(bytes)
    }

    /// The text without its padding.
    pub fn as_bytes(&self) -> &[u8] {
        unpadded(&self.0)
    }
}

fn unpadded(text: &[u8]) -> &[u8] {
    text.split(|&byte| byte == 0).next().unwrap_or_default()
}

impl<const N: usize> Field for Text<N> {
    const C_TYPE: &'static str = "char";
    const ELEMENTS: usize = N;
    const STYLE: Style = Style::Text;

    #[inline]
    fn encode(&self, out: &mut [u8]) {
        out.copy_from_slice(&self.0);
    }
}

/// Where a field lies in a sample's raw data.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct FieldInfo {
    /// As declared.
    pub name: &'static str,
    /// From the start of the raw data.
    pub offset: usize,
    /// Bytes.
    pub size: usize,
    /// How it is shown.
    pub style: Style,
    c_type: &'static str,
    elements: usize,
}

impl FieldInfo {
    #[doc(hidden)]
    pub const fn new<F: Field>(name: &'static str, offset: usize) -> Self {
        assert!(offset + size_of::<F>() <= MAX_FIELDS_SIZE, "a tracepoint's fields are too large");
        let (c_type, elements) = (F::C_TYPE, F::ELEMENTS);
        Self { name, offset: COMMON_SIZE + offset, size: size_of::<F>(), style: F::STYLE, c_type, elements }
    }

    fn describe(&self, out: &mut String) -> fmt::Result {
        write!(out, "\tfield:{} {}", self.c_type, self.name)?;
        if self.elements > 0 {
            write!(out, "[{}]", self.elements)?;
        }
        let signed = u8::from(self.style == Style::Signed);
        writeln!(out, ";\toffset:{};\tsize:{};\tsigned:{signed};", self.offset, self.size)
    }

    /// Adds the field to a `printf` format and its arguments, so that tools show it as `show` does.
    fn print_format(&self, format: &mut String, arguments: &mut String) -> fmt::Result {
        let long = if self.size == 8 { "l" } else { "" };
        write!(format, " {}=", self.name)?;
        match self.style {
            Style::Signed => write!(format, "%{long}d")?,
            Style::Unsigned => write!(format, "%{long}u")?,
            Style::Text => format.push_str("%s"),
            Style::Hex if self.elements == 0 => format.push_str("0x%lx"),
            Style::Hex => {
                return (0..self.elements).try_for_each(|index| {
                    format.push_str(if index == 0 { "0x%lx" } else { ",0x%lx" });
                    write!(arguments, ", REC->{}[{index}]", self.name)
                });
            }
        }
        write!(arguments, ", REC->{}", self.name)
    }

    fn show(&self, bytes: &[u8], out: &mut String) -> fmt::Result {
        let number = |bytes: &[u8]| bytes.iter().rev().fold(0, |high, &byte| high << 8 | u64::from(byte));
        let unused = 64usize.saturating_sub(8 * self.size);
        write!(out, " {}=", self.name)?;
        match self.style {
            Style::Signed => write!(out, "{}", ((number(bytes) << unused) as i64) >> unused),
            Style::Unsigned => write!(out, "{}", number(bytes)),
            Style::Text => out.write_str(&String::from_utf8_lossy(unpadded(bytes))),
            Style::Hex => bytes.chunks(8).enumerate().try_for_each(|(index, word)| {
                write!(out, "{}{:#x}", if index == 0 { "" } else { "," }, number(word))
            }),
        }
    }
}

/// Writes a sample's raw part, given the thread, and returns as much as that took.
pub(crate) type Fill<'a> = &'a dyn Fn(&mut [MaybeUninit<u64>; MAX_RAW_WORDS], u32) -> &[u64];

/// A place in the kernel that events can watch. [`tracepoint!`](crate::tracepoint) declares one.
#[derive(Debug)]
#[repr(C)]
pub struct Tracepoint {
    /// How many events watch it. This comes first, for the test in [`tracepoint!`](crate::tracepoint).
    pub(crate) watchers: AtomicU32,
    pub(crate) id: Word,
    pub(crate) handler: Once<fn(&'static Tracepoint, u64, Fill<'_>)>,
    pub(crate) dropped: Word,
    system: &'static str,
    name: &'static str,
    fields: &'static [FieldInfo],
}

impl Tracepoint {
    #[doc(hidden)]
    pub const fn new(system: &'static str, name: &'static str, fields: &'static [FieldInfo]) -> Self {
        Self {
            watchers: AtomicU32::new(0),
            id: Word::new(0),
            handler: Once::new(),
            dropped: Word::new(0),
            system,
            name,
            fields,
        }
    }

    /// The part of its name before the colon.
    pub fn system(&self) -> &'static str {
        self.system
    }

    /// The part of its name after the colon.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The `config` that opens it. Zero until it is registered.
    #[inline]
    pub fn id(&self) -> u64 {
        self.id.get()
    }

    /// Its fields, without the common ones.
    pub fn fields(&self) -> &'static [FieldInfo] {
        self.fields
    }

    /// Whether any event watches it.
    #[inline(always)]
    pub fn is_on(&self) -> bool {
        self.watchers.load(Relaxed) != 0
    }

    /// How many of its hits were dropped as recursion, since boot.
    pub fn dropped(&self) -> u64 {
        self.dropped.get()
    }

    /// Its `format` file, as Linux's tracefs would give it.
    pub fn format(&self) -> String {
        let mut out = String::new();
        self.write_format(&mut out).expect("a string accepts every write");
        out
    }

    fn write_format(&self, out: &mut String) -> fmt::Result {
        const fn common<F: Field>(name: &'static str, offset: usize) -> FieldInfo {
            FieldInfo { offset, ..FieldInfo::new::<F>(name, 0) }
        }
        writeln!(out, "name: {}\nID: {}\nformat:", self.name, self.id())?;
        common::<u16>("common_type", 0).describe(out)?;
        common::<u8>("common_flags", 2).describe(out)?;
        common::<u8>("common_preempt_count", 3).describe(out)?;
        common::<i32>("common_pid", 4).describe(out)?;
        out.push('\n');
        let (mut format, mut arguments) = (String::new(), String::new());
        for field in self.fields {
            field.describe(out)?;
            field.print_format(&mut format, &mut arguments)?;
        }
        writeln!(out, "\nprint fmt: \"{}\"{arguments}", format.trim_start())
    }

    /// A sample's raw data as `name=value` pairs, or `None` if it is too short.
    pub fn render(&self, raw: &[u8]) -> Option<String> {
        let mut out = String::new();
        for field in self.fields {
            field.show(raw.get(field.offset..field.offset + field.size)?, &mut out).ok()?;
        }
        Some(out.trim_start().into())
    }
}

impl fmt::Display for Tracepoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.system, self.name)
    }
}

/// The fields of a tracepoint. [`tracepoint!`](crate::tracepoint) implements this.
pub trait Trace: Sized {
    /// The tracepoint, to register or to open.
    const TRACEPOINT: &'static Tracepoint;

    /// Whether any event watches it. In a kernel on x86-64 this is two instructions.
    fn is_on() -> bool;

    /// Writes each field at its offset in `Self`.
    fn encode(&self, out: &mut [u8]);

    /// Records a hit at the address `ip`, at any level. [`trace!`](crate::trace!) calls this if the tracepoint is on.
    #[cold]
    #[inline(never)]
    fn hit(ip: u64, fields: impl Fn() -> Self) {
        if let Some(handler) = Self::TRACEPOINT.handler.get() {
            handler(Self::TRACEPOINT, ip, &|buffer, tid| {
                let words = (PREFIX_SIZE + size_of::<Self>()).div_ceil(8);
                let raw = buffer[..words].write_copy_of_slice(&[0; MAX_RAW_WORDS][..words]);
                let (prefix, rest) = raw.as_mut_bytes().split_at_mut(PREFIX_SIZE);
                prefix.copy_from_slice([8 * words as u32 - 4, Self::TRACEPOINT.id() as u32, tid].as_bytes());
                fields().encode(rest);
                raw
            });
        }
    }
}

/// The caller's own address, or zero on other processors than x86-64.
#[doc(hidden)]
#[inline(always)]
#[allow(unsafe_code, unused_assignments)]
pub fn here() -> u64 {
    let mut ip = 0;
    // SAFETY: this only reads the instruction pointer.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        core::arch::asm!("lea {}, [rip]", out(reg) ip, options(nomem, nostack, preserves_flags));
    }
    ip
}

/// Declares tracepoints: for each, a struct of [fields](crate::trace::Field) that implements
/// [`Trace`](crate::trace::Trace). See [the module](mod@crate::trace) for an example.
#[macro_export]
macro_rules! tracepoint {
    ($($(#[$meta:meta])* $vis:vis struct $name:ident($system:literal, $event:literal) {
        $($(#[$field_meta:meta])* $field:ident: $type:ty),* $(,)?
    })*) => {$(
        $(#[$meta])*
        #[repr(C)]
        #[allow(missing_docs)]
        $vis struct $name { $($(#[$field_meta])* pub $field: $type),* }

        const _: () = {
            use $crate::trace::{Field, FieldInfo, Trace, Tracepoint};
            use ::core::mem::{offset_of, size_of};

            static TRACEPOINT: Tracepoint = Tracepoint::new($system, $event, &[
                $(FieldInfo::new::<$type>(stringify!($field), offset_of!($name, $field))),*
            ]);

            impl Trace for $name {
                const TRACEPOINT: &'static Tracepoint = &TRACEPOINT;

                // The compiler does not fold an atomic load into the comparison.
                #[cfg(all(target_arch = "x86_64", target_os = "none"))]
                #[inline(always)]
                #[allow(unsafe_code)]
                fn is_on() -> bool {
                    // SAFETY: this reads the aligned atomic word at the start of the static.
                    unsafe {
                        ::core::arch::asm!(
                            "cmp dword ptr [rip + {}], 0",
                            "jne {}",
                            sym TRACEPOINT,
                            label { return true },
                            options(nostack),
                        );
                    }
                    false
                }

                #[cfg(not(all(target_arch = "x86_64", target_os = "none")))]
                #[inline(always)]
                fn is_on() -> bool {
                    TRACEPOINT.is_on()
                }

                #[inline]
                fn encode(&self, _out: &mut [u8]) {
                    $(Field::encode(&self.$field, &mut _out[offset_of!($name, $field)..][..size_of::<$type>()]);)*
                }
            }
        };
    )*};
}

/// Hits a tracepoint: `trace!(Name { field: value })`. The values are computed only if it is on.
#[macro_export]
macro_rules! trace {
    ($($name:ident)::+ { $($fields:tt)* }) => {
        if <$($name)::+ as $crate::trace::Trace>::is_on() {
            <$($name)::+ as $crate::trace::Trace>::hit($crate::trace::here(), || $($name)::+ { $($fields)* });
        }
    };
}

tracepoint! {
    /// Entry to a function. The core hits it as it begins to write any record but a sample, and a kernel
    /// may add functions of its own. `parent_ip` is the caller, or zero if that is not known.
    pub struct Function("ftrace", "function") { ip: Hex, parent_ip: Hex }

    /// The core begins to write a sample of the event `id`.
    pub struct WriteSample("perf", "write_sample") { id: u64 }
}
