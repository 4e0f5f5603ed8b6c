//! The part of QEMU's plugin interface (version 7) that is used here.
//!
//! The safe functions act on the CPU whose callback is running. Registers can be read only in callbacks that
//! were registered with [`REGISTERS`], and in those for traps.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

pub type Handle = *mut c_void;
pub type Data = *const c_void;
pub type CpuCallback = extern "C" fn(cpu: c_uint, data: Data);
pub type MemoryCallback = extern "C" fn(cpu: c_uint, info: u32, address: u64, data: Data);
pub type TrapCallback = extern "C" fn(cpu: c_uint, kind: c_int, from: u64, to: u64, data: Data);

/// What a callback may touch.
pub const NO_REGISTERS: c_int = 0;
pub const REGISTERS: c_int = 3;
/// Conditions, which are unsigned.
pub const NOT_EQUAL: c_int = 3;
pub const AT_LEAST: c_int = 7;
/// Inline operations.
pub const ADD: c_int = 0;
pub const STORE: c_int = 1;
/// Directions of a memory access.
pub const READS: c_int = 1;
pub const WRITES: c_int = 2;
/// Trap callbacks. A fault gives `RAISED` and then `DELIVERED`; an interrupt gives only the latter.
pub const DELIVERED: c_int = 1;
pub const RAISED: c_int = 2;

#[repr(C)]
pub struct Info {
    pub target: *const c_char,
    pub versions: [c_int; 2],
    pub system_emulation: bool,
    pub cpus_at_start: c_int,
    pub most_cpus: c_int,
}

/// One word of each CPU's entry in a scoreboard.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Word {
    pub scoreboard: Handle,
    pub offset: usize,
}

/// The public head of GLib's `GArray` and `GByteArray`.
#[repr(C)]
struct Array<T> {
    data: *mut T,
    len: c_uint,
}

#[repr(C)]
struct RegisterDescriptor {
    handle: Handle,
    name: *const c_char,
    feature: *const c_char,
    read_only: bool,
}

#[rustfmt::skip]
unsafe extern "C" {
    pub fn qemu_plugin_reset(id: u64, done: extern "C" fn(Data), data: Data);
    pub fn qemu_plugin_register_vcpu_init_cb(id: u64, call: CpuCallback, data: Data);
    pub fn qemu_plugin_register_vcpu_tb_trans_cb(id: u64, call: extern "C" fn(Handle, Data), data: Data);
    pub fn qemu_plugin_register_vcpu_discon_cb(id: u64, kind: c_int, call: TrapCallback, data: Data);
    pub fn qemu_plugin_scoreboard_new(entry_size: usize) -> Handle;
    pub fn qemu_plugin_scoreboard_find(scoreboard: Handle, cpu: c_uint) -> *mut c_void;

    pub fn qemu_plugin_tb_n_insns(block: Handle) -> usize;
    pub fn qemu_plugin_tb_vaddr(block: Handle) -> u64;
    pub fn qemu_plugin_tb_get_insn(block: Handle, index: usize) -> Handle;
    pub fn qemu_plugin_insn_data(instruction: Handle, bytes: *mut u8, most: usize) -> usize;

    pub fn qemu_plugin_register_vcpu_tb_exec_cb(block: Handle, call: CpuCallback, flags: c_int, data: Data);
    pub fn qemu_plugin_register_vcpu_tb_exec_cond_cb(block: Handle, call: CpuCallback, flags: c_int, condition: c_int, word: Word, value: u64, data: Data);
    pub fn qemu_plugin_register_vcpu_tb_exec_inline_per_vcpu(block: Handle, operation: c_int, word: Word, value: u64);
    pub fn qemu_plugin_register_vcpu_insn_exec_cb(instruction: Handle, call: CpuCallback, flags: c_int, data: Data);
    pub fn qemu_plugin_register_vcpu_insn_exec_cond_cb(instruction: Handle, call: CpuCallback, flags: c_int, condition: c_int, word: Word, value: u64, data: Data);
    pub fn qemu_plugin_register_vcpu_insn_exec_inline_per_vcpu(instruction: Handle, operation: c_int, word: Word, value: u64);
    pub fn qemu_plugin_register_vcpu_mem_cb(instruction: Handle, call: MemoryCallback, flags: c_int, direction: c_int, data: Data);
    pub fn qemu_plugin_register_vcpu_mem_inline_per_vcpu(instruction: Handle, direction: c_int, operation: c_int, word: Word, value: u64);
    pub safe fn qemu_plugin_mem_size_shift(info: u32) -> c_uint;

    /// Leaves by `longjmp`.
    pub fn qemu_plugin_set_pc(address: u64) -> !;
    fn qemu_plugin_get_registers() -> *mut Array<RegisterDescriptor>;
    fn qemu_plugin_read_register(register: Handle, bytes: *mut Array<u8>) -> bool;
    fn qemu_plugin_write_register(register: Handle, bytes: *mut Array<u8>) -> bool;
    fn qemu_plugin_read_memory_vaddr(address: u64, bytes: *mut Array<u8>, len: usize) -> bool;
    fn qemu_plugin_write_memory_vaddr(address: u64, bytes: *mut Array<u8>) -> bool;
    fn qemu_plugin_read_memory_hwaddr(address: u64, bytes: *mut Array<u8>, len: usize) -> c_int;
    fn qemu_plugin_write_memory_hwaddr(address: u64, bytes: *mut Array<u8>) -> c_int;

    safe fn g_byte_array_new() -> *mut Array<u8>;
    fn g_byte_array_set_size(array: *mut Array<u8>, len: c_uint) -> *mut Array<u8>;
    fn g_byte_array_append(array: *mut Array<u8>, bytes: *const u8, len: c_uint) -> *mut Array<u8>;
}

/// An index into [`NAMES`]. The first 16 are the general registers, in the order of their encoding.
#[derive(Clone, Copy)]
pub struct Register(pub usize);

const NAMES: &str = "rax rcx rdx rbx rsp rbp rsi rdi r8 r9 r10 r11 r12 r13 r14 r15 rip eflags cs ss cr3 cr4 \
    xmm0 xmm1 xmm2 xmm3 xmm4 xmm5 xmm6 xmm7 xmm8 xmm9 xmm10 xmm11 xmm12 xmm13 xmm14 xmm15";
pub const RAX: Register = Register(0);
pub const RCX: Register = Register(1);
pub const RDX: Register = Register(2);
pub const RBX: Register = Register(3);
pub const RSP: Register = Register(4);
/// Right at the start of a block; within one, only its page is.
pub const RIP: Register = Register(16);
/// Without the arithmetic flags and DF, which QEMU keeps elsewhere.
pub const FLAGS: Register = Register(17);
pub const CS: Register = Register(18);
pub const SS: Register = Register(19);
pub const CR3: Register = Register(20);
pub const CR4: Register = Register(21);
pub const XMM0: Register = Register(22);

/// Lends `call` a GLib array that holds `input`, then copies what it holds into `output`.
fn exchange(input: &[u8], output: &mut [u8], call: impl FnOnce(*mut Array<u8>) -> bool) -> bool {
    thread_local!(static BUFFER: *mut Array<u8> = g_byte_array_new());
    let buffer = BUFFER.with(|buffer| *buffer);
    // SAFETY: the array is this thread's, is never freed, and holds `len` bytes at `data`.
    unsafe {
        g_byte_array_set_size(buffer, 0);
        if !input.is_empty() {
            g_byte_array_append(buffer, input.as_ptr(), input.len() as c_uint);
        }
        let succeeded = call(buffer);
        output.as_mut_ptr().copy_from((*buffer).data, output.len().min((*buffer).len as usize));
        succeeded
    }
}

impl Register {
    fn handle(self) -> Handle {
        static HANDLES: OnceLock<Vec<usize>> = OnceLock::new();
        let find_all = || {
            // SAFETY: QEMU returns an array of descriptors with static names, which is left unfreed.
            let known: Vec<(&CStr, usize)> = unsafe {
                let array = &*qemu_plugin_get_registers();
                let descriptors = std::slice::from_raw_parts(array.data, array.len as usize);
                descriptors.iter().map(|one| (CStr::from_ptr(one.name), one.handle as usize)).collect()
            };
            let find = |name: &str| known.iter().find(|(known, _)| known.to_bytes() == name.as_bytes());
            NAMES.split_whitespace().map(|name| find(name).expect("an x86-64 register").1).collect()
        };
        HANDLES.get_or_init(find_all)[self.0] as Handle
    }

    pub fn get_wide(self) -> u128 {
        let mut bytes = [0; 16];
        // SAFETY: the handle is QEMU's and the array is valid.
        let read =
            exchange(&[], &mut bytes, |array| unsafe { qemu_plugin_read_register(self.handle(), array) });
        assert!(read, "this callback cannot read registers");
        u128::from_le_bytes(bytes)
    }

    pub fn get(self) -> u64 {
        self.get_wide() as u64
    }

    /// Not for RIP.
    pub fn set(self, value: u64) {
        // SAFETY: the handle is QEMU's, and the array is as long as any register but an XMM one.
        let write = |array| unsafe { qemu_plugin_write_register(self.handle(), array) };
        assert!(exchange(&value.to_le_bytes(), &mut [], write), "this callback cannot write registers");
    }
}

/// Reads through the page tables, whatever their permissions.
pub fn read_linear(address: u64, bytes: &mut [u8]) -> bool {
    let len = bytes.len();
    // SAFETY: the array is valid, and QEMU checks the address.
    exchange(&[], bytes, |array| unsafe { qemu_plugin_read_memory_vaddr(address, array, len) })
}

/// Writes through the page tables, whatever their permissions.
pub fn write_linear(address: u64, bytes: &[u8]) -> bool {
    // SAFETY: as above.
    exchange(bytes, &mut [], |array| unsafe { qemu_plugin_write_memory_vaddr(address, array) })
}

pub fn read_physical(address: u64, bytes: &mut [u8]) -> bool {
    let len = bytes.len();
    // SAFETY: as above.
    exchange(&[], bytes, |array| unsafe { qemu_plugin_read_memory_hwaddr(address, array, len) == 0 })
}

pub fn write_physical(address: u64, bytes: &[u8]) -> bool {
    // SAFETY: as above.
    exchange(bytes, &mut [], |array| unsafe { qemu_plugin_write_memory_hwaddr(address, array) == 0 })
}
