//! What the instructions of a basic block count as, and which of them need the plugin.
//!
//! Loads and stores are decided from the encoding and not from QEMU's memory callbacks, which come once for each
//! piece of an access. All code is decoded as 64-bit.
//!
//! QEMU reuses a translation wherever its physical page is mapped, so the address at translation time may be
//! another process's. Offsets within the page always hold, and all instructions of a block start in one page.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, PoisonError};

use iced_x86::{
    Decoder, DecoderOptions, FlowControl, InstructionInfoFactory, InstructionInfoOptions, Mnemonic, Register,
};
use vpmu::timing::{Op, decode};

use crate::scoreboard::{BRANCH, INSTRUCTION, LOAD, STORE};

/// The bytes of one instruction, padded with zeros, and their number.
pub type Encoding = ([u8; 15], u8);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Plain,
    /// A near jump, call or return.
    Branch,
    /// May change the privilege level without a trap.
    FarTransfer,
    /// `int n` and `int3`, which retire although they raise an exception.
    SoftwareInterrupt,
    /// A string instruction with a repeat prefix. QEMU attempts it again and again, and `paired` ones
    /// report two accesses for each element.
    Repeat {
        paired: bool,
    },
    Cpuid,
    Rdmsr,
    Wrmsr,
    Rdpmc,
    Rdtsc,
    WriteCr3,
    /// `invlpg`, or a write to CR4.
    FlushPages,
    Wbinvd,
    Lidt,
}

impl Kind {
    /// Whether the plugin acts on what the instruction leaves behind.
    pub fn has_aftermath(self) -> bool {
        matches!(self, Kind::Cpuid | Kind::Rdmsr | Kind::Rdtsc | Kind::WriteCr3 | Kind::Wbinvd)
    }
}

pub struct Instruction {
    pub encoding: Encoding,
    /// Where it starts in its page.
    pub offset: u16,
    pub kind: Kind,
    pub loads: bool,
    pub stores: bool,
    /// The size of each piece in which QEMU reports its accesses.
    pub piece: u8,
    /// The packed counts of this instruction and the rest of the block.
    pub ahead: u64,
}

impl Instruction {
    /// The whole of it, in the page at `page`.
    pub fn decoded(&self, page: u64) -> iced_x86::Instruction {
        decoded(&self.encoding, page | u64::from(self.offset))
    }

    /// Whether QEMU may abandon it without a trap and attempt it again: for the next element of a string, after
    /// a store into the running block, or to make a misaligned locked access atomic.
    pub fn may_restart(&self) -> bool {
        matches!(self.kind, Kind::Repeat { .. }) || self.kind == Kind::Plain && self.stores
    }
}

pub struct Block {
    /// Where it was when first translated.
    pub address: u64,
    pub instructions: Box<[Instruction]>,
    /// The same instructions, as the timing model sees them. Empty unless the block is followed.
    pub ops: Box<[Op]>,
}

impl Block {
    /// The description of this code. Generated code points at it, so it lives for ever, and is shared between
    /// the translations of the same code.
    pub fn of(address: u64, code: Vec<Encoding>, is_followed: bool) -> &'static Block {
        type Known = (HashMap<u64, &'static Block>, InstructionInfoFactory);
        static KNOWN: LazyLock<Mutex<Known>> =
            LazyLock::new(|| Mutex::new((HashMap::new(), InstructionInfoFactory::new())));
        let (known, factory) = &mut *KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        let is_same = |block: &&Block| {
            (block.address, block.ops.is_empty()) == (address, !is_followed)
                && block.instructions.iter().map(|instruction| &instruction.encoding).eq(&code)
        };
        // Should two blocks have one digest, the later takes the other's place, and is only shared less.
        let digest = digest(address, &code);
        known.get(&digest).copied().filter(is_same).unwrap_or_else(|| {
            let block = Box::leak(Box::new(describe(address, &code, is_followed, factory)));
            known.insert(digest, block);
            block
        })
    }

    pub fn last(&self) -> &Instruction {
        self.instructions.last().expect("QEMU makes no empty block")
    }

    /// The index of the instruction that has the same offset in its page as `address`.
    pub fn position(&self, address: u64) -> Option<usize> {
        self.instructions.iter().position(|instruction| u64::from(instruction.offset) == address % 4096)
    }
}

fn decoded((bytes, len): &Encoding, address: u64) -> iced_x86::Instruction {
    Decoder::with_ip(64, &bytes[..usize::from(*len)], address, DecoderOptions::NONE).decode()
}

/// Hashing the code in the standard way would take longer than decoding it.
fn digest(address: u64, code: &[Encoding]) -> u64 {
    let words = code.iter().flat_map(|(bytes, _)| [bytes.first_chunk(), bytes.last_chunk()]).flatten();
    words.fold(address, |sum, word| {
        (sum.rotate_left(23) ^ u64::from_le_bytes(*word)).wrapping_mul(0x9E37_79B9_7F4A_7C15)
    })
}

fn describe(
    address: u64,
    code: &[Encoding],
    is_followed: bool,
    factory: &mut InstructionInfoFactory,
) -> Block {
    let (mut instructions, mut ops) = (Vec::with_capacity(code.len()), Vec::new());
    let mut bytes = 0;
    for &encoding in code {
        let decoded = decoded(&encoding, address.wrapping_add(bytes));
        ops.extend(is_followed.then(|| Op::new(&decoded, factory)));
        let info = factory.info_options(&decoded, InstructionInfoOptions::NO_REGISTER_USAGE);
        let (loads, stores) = decode::accesses(&decoded, info);
        instructions.push(Instruction {
            encoding,
            offset: (decoded.ip() % 4096) as u16,
            kind: kind(&decoded),
            loads,
            stores,
            piece: info.used_memory().first().map_or(1, |used| match used.memory_size().size() {
                0 => decoded.memory_size().size().clamp(1, 8),
                size => size.min(16),
            }) as u8,
            ahead: 0,
        });
        bytes += u64::from(encoding.1);
    }
    let mut ahead = 0;
    for instruction in instructions.iter_mut().rev() {
        use Kind::*;
        ahead += INSTRUCTION;
        match instruction.kind {
            Repeat { .. } => {} // its loads and stores are counted element by element
            kind => {
                let branches = matches!(kind, Branch | FarTransfer | SoftwareInterrupt);
                ahead += BRANCH * u64::from(branches);
                ahead += LOAD * u64::from(instruction.loads) + STORE * u64::from(instruction.stores);
            }
        }
        instruction.ahead = ahead;
    }
    Block { address, instructions: instructions.into(), ops: ops.into() }
}

fn kind(instruction: &iced_x86::Instruction) -> Kind {
    use Mnemonic::*;
    let repeats = instruction.has_rep_prefix() || instruction.has_repne_prefix();
    match (instruction.mnemonic(), instruction.flow_control()) {
        (mnemonic, _) if repeats && instruction.is_string_instruction() => {
            Kind::Repeat { paired: matches!(mnemonic, Cmpsb | Cmpsw | Cmpsd | Cmpsq | Insb | Insw | Insd) }
        }
        (Cpuid, _) => Kind::Cpuid,
        (Rdmsr, _) => Kind::Rdmsr,
        (Wrmsr, _) => Kind::Wrmsr,
        (Rdpmc, _) => Kind::Rdpmc,
        (Rdtsc | Rdtscp, _) => Kind::Rdtsc,
        (Wbinvd, _) => Kind::Wbinvd,
        (Lidt, _) => Kind::Lidt,
        (Mov, _) if instruction.op0_register() == Register::CR3 => Kind::WriteCr3,
        (Mov, _) if instruction.op0_register() == Register::CR4 => Kind::FlushPages,
        (Invlpg, _) => Kind::FlushPages,
        _ if decode::is_far_transfer(instruction) => Kind::FarTransfer,
        (
            _,
            FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch | FlowControl::IndirectBranch,
        )
        | (Call | Ret, _) => Kind::Branch,
        (_, FlowControl::Interrupt) => Kind::SoftwareInterrupt,
        _ => Kind::Plain,
    }
}
