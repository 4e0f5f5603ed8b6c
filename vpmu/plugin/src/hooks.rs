//! Where QEMU calls the plugin: installation, the instrumentation of each block, and the callbacks.
//!
//! A run starts with the cheapest instrumentation. When the guest first asks for samples, for registers in PEBS
//! records, for a kind of instruction, for a simulated event or for branch records, all code is translated again with
//! the hooks that those need.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ffi::{CStr, c_char, c_int, c_uint};
use std::mem::offset_of;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use vpmu::timing::{Directory, Touch, decode};
use vpmu::{OptionError, Options, Profile, Ring};

use crate::block::{Block, Kind};
use crate::branches::Exit;
use crate::cpu::Cpu;
use crate::executed::{self, Translation};
use crate::guest;
use crate::icount_smp;
use crate::qemu::*;
use crate::scoreboard::{self, ATTENTION, INSIDE, INSTRUCTION, Scoreboard};
use crate::watchpoints::{self, WATCHED};

struct Plugin {
    id: u64,
    scoreboards: Handle,
    cpus: Box<[UnsafeCell<Cpu>]>,
}

// SAFETY: the scoreboards are QEMU's to share, and each `Cpu` is touched only by its own callbacks.
unsafe impl Sync for Plugin {}
// SAFETY: as above.
unsafe impl Send for Plugin {}

const EXECUTED: &str = "executed=";
const IRETQ: &[u8] = &[0x48, 0xcf];

static PLUGIN: OnceLock<Plugin> = OnceLock::new();
/// The last instruction of a block can call the plugin, to raise an NMI. The branch round that call makes QEMU save
/// every register, mostly between a comparison and its jump.
static SAMPLED: AtomicBool = AtomicBool::new(false);
/// So can every instruction.
static STEPPED: AtomicBool = AtomicBool::new(false);
/// Every block calls the plugin.
static FOLLOWED: AtomicBool = AtomicBool::new(false);
/// So does every memory access.
static SIMULATED: AtomicBool = AtomicBool::new(false);
/// Every block calls it once more, for the branch records.
static TRACED: AtomicBool = AtomicBool::new(false);

fn plugin() -> &'static Plugin {
    PLUGIN.get().expect("callbacks are registered after installation")
}

#[unsafe(no_mangle)]
#[allow(non_upper_case_globals)]
static qemu_plugin_version: c_int = 7;

/// # Safety
/// For QEMU to call, once, with `count` valid strings.
#[unsafe(no_mangle)]
unsafe extern "C" fn qemu_plugin_install(
    id: u64,
    info: &Info,
    count: c_int,
    arguments: *const *const c_char,
) -> c_int {
    // SAFETY: the caller's promise.
    let (target, arguments): (_, Vec<String>) = unsafe {
        let argument = |index| CStr::from_ptr(*arguments.add(index)).to_string_lossy().into_owned();
        (CStr::from_ptr(info.target), (0..count as usize).map(argument).collect())
    };
    if target != c"x86_64" || !info.system_emulation {
        crate::say(format_args!("this plugin is for qemu-system-x86_64"));
        return 1;
    }
    let (files, arguments): (Vec<_>, _) = arguments.into_iter().partition(|word| word.starts_with(EXECUTED));
    if let Some(Err(cause)) = files.last().map(|word| executed::write_to(&word[EXECUTED.len()..])) {
        crate::say(format_args!("the file of {EXECUTED} cannot be written: {cause}"));
        return 1;
    }
    let (profile, options) = match configuration(arguments) {
        Ok(configuration) => configuration,
        Err(error) => {
            crate::say(format_args!("{error}"));
            return 1;
        }
    };
    let count = info.most_cpus as usize;
    let directory = (count > 1).then(|| Directory::new(count));
    let cpus = Vec::from_iter((0..count).map(|index| Cpu::new(profile, index, &options, directory.clone())));
    // Translating again ends a CPU's turn, which would change how several are interleaved.
    SAMPLED.store(count > 1 || cpus.iter().any(Cpu::may_interrupt), Relaxed);
    let cpus = cpus.into_iter().map(UnsafeCell::new).collect();
    // SAFETY: it takes any size.
    let scoreboards = unsafe { qemu_plugin_scoreboard_new(size_of::<Scoreboard>()) };
    if PLUGIN.set(Plugin { id, scoreboards, cpus }).is_err() {
        crate::say(format_args!("the plugin was given twice"));
        return 1;
    }
    register(ptr::null());
    0
}

fn configuration(arguments: Vec<String>) -> Result<(Profile, Options), OptionError> {
    let named = arguments.iter().rev().find_map(|argument| argument.strip_prefix("profile="));
    let options = arguments.iter().filter(|argument| !argument.starts_with("profile="));
    let (profile, options) = (named.map_or(Ok(Profile::Icelake), str::parse)?, Options::parse(options)?);
    options.check(profile).map(|()| (profile, options))
}

extern "C" fn register(_: Data) {
    // SAFETY: the id is ours, and the callbacks have the types that QEMU calls.
    unsafe {
        qemu_plugin_register_vcpu_init_cb(plugin().id, on_new_cpu, ptr::null());
        qemu_plugin_register_vcpu_tb_trans_cb(plugin().id, translate, ptr::null());
        qemu_plugin_register_vcpu_discon_cb(plugin().id, RAISED | DELIVERED, on_trap, ptr::null());
    }
}

/// Has all code translated again if the PMU needs more hooks. This CPU runs no further block before that.
fn upgrade(cpu: &Cpu) {
    let newly = |flag: &AtomicBool, needed: bool| needed && !flag.swap(true, Relaxed);
    let (pmu, simulated) = (&cpu.pmu, cpu.pmu.needs_simulation());
    if newly(&SAMPLED, cpu.may_interrupt())
        | newly(&STEPPED, pmu.needs_stepping())
        | newly(&FOLLOWED, simulated || pmu.needs_kinds())
        | newly(&SIMULATED, simulated)
        | newly(&TRACED, pmu.records_branches())
    {
        // SAFETY: the id is ours. QEMU drops every callback and translation, and then calls `register`.
        unsafe { qemu_plugin_reset(plugin().id, register, ptr::null()) }
    }
}

extern "C" fn translate(handle: Handle, _: Data) {
    // SAFETY: the handles are valid during this callback, and the buffer has the length given.
    let (address, handles, code) = unsafe {
        let handles: Vec<_> =
            (0..qemu_plugin_tb_n_insns(handle)).map(|at| qemu_plugin_tb_get_insn(handle, at)).collect();
        let encoding = |&handle: &Handle| {
            let mut bytes = [0; 15];
            let len = qemu_plugin_insn_data(handle, bytes.as_mut_ptr(), bytes.len());
            (bytes, len as u8)
        };
        let code = handles.iter().map(encoding).collect();
        (qemu_plugin_tb_vaddr(handle), handles, code)
    };
    // SAFETY: they are the handles of this block and its instructions.
    unsafe { instrument(handle, &handles, Block::of(address, code, FOLLOWED.load(Relaxed))) };
    if let Some(index) = icount_smp::mark() {
        scoreboard(index).spend(u64::MAX);
    }
}

fn word(offset: usize) -> Word {
    Word { scoreboard: plugin().scoreboards, offset }
}

/// # Safety
/// The handles must be those of the block that is being translated.
unsafe fn instrument(handle: Handle, handles: &[Handle], block: &'static Block) {
    let translation = Translation::of(block);
    if let (&[only], Kind::Repeat { paired: false }) = (handles, block.last().kind)
        && block.ops.is_empty()
        && translation.is_none()
    {
        // SAFETY: passed on to the caller.
        return unsafe { instrument_rounds(handle, only, block) };
    }
    let (counts, watch) = (word(offset_of!(Scoreboard, counts)), word(offset_of!(Scoreboard, watch)));
    let (stepped, followed) = (STEPPED.load(Relaxed), !block.ops.is_empty());
    let (sampled, simulated) = (SAMPLED.load(Relaxed), followed && SIMULATED.load(Relaxed));
    let (len, last, data) = (handles.len(), block.last(), ptr::from_ref(block).cast());
    // Only a memory access makes QEMU leave a block without a trap.
    let may_abort = block.instructions[..len - 1].iter().any(|one| one.loads || one.stores);
    let inside = if may_abort { INSIDE } else { 0 };
    let matters = last.may_restart() || last.kind == Kind::FarTransfer || last.kind.has_aftermath();
    let may_be_watched = WATCHED.load(Relaxed) && (last.loads || last.stores);
    let at_last = if matters || may_be_watched { ATTENTION } else { 0 }.wrapping_sub(inside);

    // SAFETY: the caller vouches for the handles; each callback gets the kind of data that it expects.
    // QEMU runs the hooks of one place in the order of their registration.
    unsafe {
        let threshold = scoreboard::threshold(len);
        qemu_plugin_register_vcpu_tb_exec_cond_cb(
            handle, on_entry, REGISTERS, AT_LEAST, counts, threshold, data,
        );
        if followed {
            qemu_plugin_register_vcpu_tb_exec_cb(handle, on_block, REGISTERS, data);
        }
        if followed && TRACED.load(Relaxed) {
            let exit = ptr::from_ref(Exit::of(block)).cast();
            qemu_plugin_register_vcpu_tb_exec_cb(handle, on_traced, REGISTERS, exit);
        }
        qemu_plugin_register_vcpu_tb_exec_inline_per_vcpu(
            handle,
            STORE,
            word(offset_of!(Scoreboard, block)),
            data as u64,
        );
        qemu_plugin_register_vcpu_tb_exec_inline_per_vcpu(
            handle,
            ADD,
            counts,
            block.instructions[0].ahead + inside,
        );
        if let Some(translation) = translation {
            qemu_plugin_register_vcpu_tb_exec_cb(
                handle,
                on_executed,
                REGISTERS,
                ptr::from_ref(translation).cast(),
            );
        }

        for (index, (&handle, instruction)) in handles.iter().zip(&block.instructions).enumerate() {
            let position = ptr::without_provenance(index);
            if index > 0 && block.instructions[index - 1].kind.has_aftermath() {
                qemu_plugin_register_vcpu_insn_exec_cb(handle, on_step, REGISTERS, position);
            } else if index > 0 && (stepped || sampled && index == len - 1) {
                qemu_plugin_register_vcpu_insn_exec_cond_cb(
                    handle, on_step, REGISTERS, NOT_EQUAL, watch, 0, position,
                );
            }
            if index == len - 1 && at_last != 0 {
                qemu_plugin_register_vcpu_insn_exec_inline_per_vcpu(handle, ADD, counts, at_last);
            }
            let on_memory = |call, direction, data| {
                qemu_plugin_register_vcpu_mem_cb(handle, call, NO_REGISTERS, direction, data)
            };
            if simulated {
                follow_accesses(handle, block, index);
            }
            let data = ptr::from_ref(instruction).cast();
            match instruction.kind {
                Kind::Cpuid | Kind::Rdmsr | Kind::Wrmsr | Kind::Rdpmc => {
                    qemu_plugin_register_vcpu_insn_exec_cb(handle, on_special, REGISTERS, position);
                }
                Kind::Repeat { .. } => {
                    on_memory(on_element, if instruction.stores { WRITES } else { READS }, data)
                }
                Kind::Lidt => on_memory(on_lidt, READS, data),
                Kind::FarTransfer if WATCHED.load(Relaxed) && instruction.encoding.0.starts_with(IRETQ) => {
                    qemu_plugin_register_vcpu_insn_exec_cb(handle, on_iretq, REGISTERS, data);
                }
                Kind::Branch if may_be_watched => {
                    qemu_plugin_register_vcpu_insn_exec_cb(handle, on_branch, NO_REGISTERS, data);
                    on_memory(on_branch_access, if instruction.stores { WRITES } else { READS }, data)
                }
                _ => {}
            }
            if let Some(source) = watchpoints::address_source(instruction) {
                let source = ptr::without_provenance(source);
                qemu_plugin_register_vcpu_insn_exec_cb(handle, on_debug_address, REGISTERS, source);
            }
        }
    }
}

/// For a block that is one repeated string instruction. A round of it is one element under `-icount`, and otherwise up
/// to 2^16 (`REP_MAX` in QEMU). One that follows another, with nothing due, leaves the instruction counted as it is,
/// and makes no call.
///
/// # Safety
/// The handles must be those of the block that is being translated, and of its instruction.
unsafe fn instrument_rounds(handle: Handle, only: Handle, block: &'static Block) {
    let (counts, latest) = (word(offset_of!(Scoreboard, counts)), word(offset_of!(Scoreboard, block)));
    let (bias, elements) = (word(offset_of!(Scoreboard, bias)), word(offset_of!(Scoreboard, elements)));
    let (instruction, data) = (block.last(), ptr::from_ref(block).cast());
    let element = u64::from(instruction.loads) + scoreboard::STORED_ELEMENT * u64::from(instruction.stores);
    let direction = if instruction.stores { WRITES } else { READS };
    // SAFETY: the caller vouches for the handles, and `on_round` gets a block. Once it has run, `latest` is that block.
    unsafe {
        let due = ATTENTION + scoreboard::threshold(1);
        qemu_plugin_register_vcpu_tb_exec_cond_cb(handle, on_round, REGISTERS, AT_LEAST, counts, due, data);
        qemu_plugin_register_vcpu_tb_exec_cond_cb(
            handle,
            on_round,
            REGISTERS,
            NOT_EQUAL,
            latest,
            data as u64,
            data,
        );
        qemu_plugin_register_vcpu_mem_inline_per_vcpu(only, direction, ADD, elements, element);
        // An element uses up the allowance of an instruction, as in `Scoreboard::spend`.
        qemu_plugin_register_vcpu_mem_inline_per_vcpu(only, direction, ADD, counts, INSTRUCTION);
        qemu_plugin_register_vcpu_mem_inline_per_vcpu(only, direction, ADD, bias, 1);
    }
}

/// # Safety
/// The handle must be that of this instruction of the block that is being translated.
unsafe fn follow_accesses(handle: Handle, block: &Block, position: usize) {
    let (instruction, op) = (&block.instructions[position], block.ops[position].id());
    let (is_string, in_kernel) = (matches!(instruction.kind, Kind::Repeat { .. }), block.address >> 63 != 0);
    let on_load: MemoryCallback =
        if is_string { on_access::<true, false> } else { on_access::<false, false> };
    let on_store: MemoryCallback = match (is_string, in_kernel) {
        (_, false) => on_load,
        (false, true) => on_access::<false, true>,
        (true, true) => on_access::<true, true>,
    };
    let describe = |is_store: bool| {
        ptr::without_provenance(
            usize::from(op)
                | usize::from(instruction.piece) << 16
                | usize::from(is_store) << 24
                | usize::from(is_string && instruction.stores) << 25,
        )
    };
    let decoded = instruction.loads.then(|| instruction.decoded(block.address & !0xFFF));
    // SAFETY: the caller vouches for the handle; each callback gets the kind of data that it expects.
    unsafe {
        match decoded {
            Some(decoded) if decode::is_prefetch(&decoded) => {
                let data = ptr::from_ref(Box::leak(Box::new((decoded, op)))).cast();
                qemu_plugin_register_vcpu_insn_exec_cb(handle, on_prefetch, REGISTERS, data);
            }
            Some(_) => {
                qemu_plugin_register_vcpu_mem_cb(handle, on_load, NO_REGISTERS, READS, describe(false))
            }
            None => {}
        }
        if instruction.kind == Kind::FlushPages {
            qemu_plugin_register_vcpu_insn_exec_cb(handle, on_flush, NO_REGISTERS, ptr::null());
        }
        if instruction.stores {
            qemu_plugin_register_vcpu_mem_cb(handle, on_store, NO_REGISTERS, WRITES, describe(true));
        }
    }
}

/// The state of the CPU whose callback is running. To be called once per callback, by callbacks only.
#[inline]
fn cpu<'callback>(index: c_uint) -> &'callback mut Cpu {
    // SAFETY: QEMU runs one CPU's callbacks one at a time, and nothing that the plugin calls starts another.
    unsafe { &mut *plugin().cpus[index as usize].get() }
}

/// Likewise. The scoreboard moves when CPUs are added, so its address is never kept.
#[inline]
fn scoreboard<'callback>(index: c_uint) -> &'callback mut Scoreboard {
    // SAFETY: as above; the entry is a `Scoreboard`, whose `block` only ever gets a `&'static Block` or null.
    unsafe { &mut *qemu_plugin_scoreboard_find(plugin().scoreboards, index).cast() }
}

/// The block, translation, exit or instruction that [`instrument`] gave this callback.
#[inline]
fn given<T>(data: Data) -> &'static T {
    // SAFETY: none of them is ever freed, and each caller names the type that was registered for it.
    unsafe { &*data.cast() }
}

extern "C" fn on_new_cpu(_: c_uint, _: Data) {
    icount_smp::add_cpu();
}

#[inline(never)]
extern "C" fn on_entry(index: c_uint, block: Data) {
    icount_smp::unmark();
    if let Some(address) = cpu(index).enter(scoreboard(index), given(block)) {
        // SAFETY: nothing on the stack has a destructor. Between blocks QEMU's flags are up to date.
        unsafe { qemu_plugin_set_pc(address) }
    }
    if cpu(index).tidy() {
        upgrade(cpu(index));
    }
}

/// Does what generated code does on entering any other block.
extern "C" fn on_round(index: c_uint, block: Data) {
    if scoreboard(index).counts >= scoreboard::threshold(1) {
        on_entry(index, block);
    }
    let scoreboard = scoreboard(index);
    scoreboard.block = Some(given(block));
    scoreboard.counts += INSTRUCTION + ATTENTION;
}

extern "C" fn on_executed(index: c_uint, translation: Data) {
    let cpu = cpu(index);
    cpu.executed.enter(given(translation), cpu.pmu.ring() == Ring::User);
}

extern "C" fn on_traced(index: c_uint, exit: Data) {
    let cpu = cpu(index);
    cpu.branches.enter(given(exit), cpu.pmu.ring());
}

extern "C" fn on_step(index: c_uint, position: Data) {
    cpu(index).step(scoreboard(index), position.addr());
}

extern "C" fn on_special(index: c_uint, position: Data) {
    let cpu = cpu(index);
    cpu.special(scoreboard(index), position.addr());
    upgrade(cpu);
}

extern "C" fn on_trap(index: c_uint, kind: c_int, from: u64, _: u64, _: Data) {
    icount_smp::unmark();
    match kind {
        RAISED => cpu(index).exception_raised(),
        _ => cpu(index).trap_delivered(scoreboard(index), from),
    }
}

extern "C" fn on_element(index: c_uint, _: u32, _: u64, instruction: Data) {
    cpu(index).string_element(scoreboard(index), given(instruction));
}

extern "C" fn on_debug_address(_: c_uint, source: Data) {
    if Register(source.addr()).get() != 0 && !WATCHED.swap(true, Relaxed) {
        // SAFETY: as in `upgrade`.
        unsafe { qemu_plugin_reset(plugin().id, register, ptr::null()) }
    }
}

extern "C" fn on_iretq(index: c_uint, _: Data) {
    let [_, _, flags] = guest::read_words(RSP.get());
    cpu(index).last_access.resumes = flags & guest::RESUME_FLAG != 0;
}

extern "C" fn on_branch(index: c_uint, _: Data) {
    cpu(index).last_access.is_awaited = true;
}

extern "C" fn on_branch_access(index: c_uint, _: u32, _: u64, _: Data) {
    cpu(index).last_access.is_awaited = false;
}

extern "C" fn on_lidt(index: c_uint, info: u32, address: u64, _: Data) {
    if qemu_plugin_mem_size_shift(info) == 3 {
        cpu(index).emulation.follow_lidt(address);
    }
}

extern "C" fn on_flush(index: c_uint, _: Data) {
    cpu(index).simulation.flush_pages();
}

extern "C" fn on_block(index: c_uint, block: Data) {
    if !cpu(index).simulation.postpone(given(block)) {
        on_urgent_block(index, block);
    }
}

#[inline(never)]
extern "C" fn on_urgent_block(index: c_uint, block: Data) {
    if cpu(index).finish_block(given(block)) {
        on_entry(index, block);
    }
    cpu(index).simulation.begin(given(block));
}

extern "C" fn on_access<const STRING: bool, const KERNEL_STORE: bool>(
    index: c_uint,
    _: u32,
    address: u64,
    data: Data,
) {
    let (cpu, data) = (cpu(index), data.addr());
    let touch = Touch { address, op: data as u16, bytes: (data >> 16) as u8, is_store: data >> 24 & 1 != 0 };
    if KERNEL_STORE {
        cpu.simulation.note_kernel_store(touch);
    }
    if STRING {
        cpu.string_access(|| scoreboard(index), touch, data >> 25 != 0)
    } else {
        cpu.simulation.touch(touch)
    }
}

/// QEMU runs a prefetch as a `nop`, so its address has to be worked out.
extern "C" fn on_prefetch(index: c_uint, data: Data) {
    let &(instruction, op) = given::<(iced_x86::Instruction, u16)>(data);
    let value = |register: iced_x86::Register, _, _| {
        Some(if register.is_gpr() { Register(register.full_register().number()).get() } else { 0 })
    };
    if let Some(address) = instruction.virtual_address(0, 0, value) {
        cpu(index).simulation.touch(Touch { address, op, bytes: 1, is_store: false });
    }
}
