//! Reading what a loader needs from an ELF file, and saying what is wrong with one that cannot run.

use alloc::{vec, vec::Vec};

use linux_raw_sys::general::{PROT_EXEC, PROT_READ, PROT_WRITE};
use object::{
    LittleEndian as Le,
    elf::{self, FileHeader64, ProgramHeader64},
    pod,
    read::elf::NoteIterator,
};

use crate::{
    fs::{Data, when},
    kernel::USER_END,
    limits,
    memory::PAGE,
};

/// Why a file is not a program for this machine.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unfit {
    #[error("it is empty")]
    Empty,
    #[error("it is neither an ELF executable nor a script that starts with #!")]
    Unknown,
    #[error("it is {0}; only x86-64 Linux programs can run")]
    Foreign(&'static str),
    #[error("it is an ELF file but not an executable")]
    NotExecutable,
    #[error("it is truncated: it has {has} bytes and needs {needs}")]
    Truncated { has: u64, needs: u64 },
    #[error("it is damaged: {0}")]
    Damaged(&'static str),
}

pub struct Segment {
    pub address: u64,
    pub offset: u64,
    pub file_size: u64,
    pub memory_size: u64,
    pub protection: u32,
}

pub struct Elf {
    pub movable: bool,
    pub entry: u64,
    /// Not empty. Each lies inside the file and below [`USER_END`].
    pub segments: Vec<Segment>,
    /// A power of two, and at least a page.
    pub align: u64,
    /// The address and number of the program headers.
    pub headers: (u64, u64),
    pub interpreter: Option<Vec<u8>>,
    pub executable_stack: bool,
}

impl Elf {
    pub fn parse(file: &Data) -> Result<Elf, Unfit> {
        let (header, programs) = headers(file)?;
        let mut parsed = Elf {
            movable: header.e_type.get(Le) == elf::ET_DYN,
            entry: header.e_entry.get(Le),
            segments: Vec::new(),
            align: PAGE,
            headers: (0, programs.len() as u64),
            interpreter: None,
            executable_stack: false,
        };
        for program in programs {
            let flag = |bit, protection| when(program.p_flags.get(Le) & bit == bit, protection);
            let segment = Segment {
                address: program.p_vaddr.get(Le),
                offset: program.p_offset.get(Le),
                file_size: program.p_filesz.get(Le),
                memory_size: program.p_memsz.get(Le),
                protection: flag(elf::PF_R, PROT_READ)
                    | flag(elf::PF_W, PROT_WRITE)
                    | flag(elf::PF_X, PROT_EXEC),
            };
            match program.p_type.get(Le) {
                elf::PT_LOAD if segment.memory_size > 0 => {
                    segment.check(file)?;
                    let inside = header.e_phoff.get(Le).wrapping_sub(segment.offset);
                    if inside < segment.file_size {
                        parsed.headers.0 = segment.address + inside;
                    }
                    let align = program.p_align.get(Le);
                    if align.is_power_of_two() && align <= 1 << 30 {
                        parsed.align = parsed.align.max(align);
                    }
                    parsed.segments.push(segment);
                }
                elf::PT_INTERP => {
                    sound(segment.file_size <= limits::PATH as u64, "its loader's name is too long")?;
                    let mut name = bytes(file, segment.offset, segment.file_size as usize)?;
                    name.truncate(name.iter().position(|&byte| byte == 0).unwrap_or(name.len()));
                    parsed.interpreter = Some(name);
                }
                elf::PT_GNU_STACK => parsed.executable_stack = segment.protection & PROT_EXEC != 0,
                _ => {}
            }
        }
        sound(!parsed.segments.is_empty(), "it has nothing to load")?;
        let holds_entry =
            |segment: &Segment| parsed.entry.wrapping_sub(segment.address) < segment.memory_size;
        sound(parsed.segments.iter().any(holds_entry), "its entry point is outside it")?;
        Ok(parsed)
    }
}

impl Segment {
    fn check(&self, file: &Data) -> Result<(), Unfit> {
        sound(self.file_size <= self.memory_size, "a segment is smaller than its contents")?;
        sound(self.address.saturating_add(self.memory_size) <= USER_END, "a segment is outside user space")?;
        if self.file_size > 0 {
            sound(self.address % PAGE == self.offset % PAGE, "a segment is misaligned")?;
            inside(file, self.offset, self.file_size)?;
        }
        Ok(())
    }
}

/// The file's GNU build id, if it is an ELF file that has one.
pub fn build_id(file: &Data) -> Option<Vec<u8>> {
    let (_, programs) = headers(file).ok()?;
    programs.iter().filter(|program| program.p_type.get(Le) == elf::PT_NOTE).find_map(|program| {
        let notes =
            bytes(file, program.p_offset.get(Le), program.p_filesz.get(Le).min(PAGE) as usize).ok()?;
        let notes = NoteIterator::<FileHeader64<Le>>::new(Le, program.p_align.get(Le), &notes).ok()?;
        let mut notes = notes.map_while(Result::ok);
        let note =
            notes.find(|note| note.name() == elf::ELF_NOTE_GNU && note.n_type(Le) == elf::NT_GNU_BUILD_ID)?;
        Some(note.desc().into())
    })
}

fn headers(file: &Data) -> Result<(FileHeader64<Le>, Vec<ProgramHeader64<Le>>), Unfit> {
    match bytes(file, 0, file.size().min(20) as usize)?[..] {
        [] => return Err(Unfit::Empty),
        [0xce | 0xcf, 0xfa, 0xed, 0xfe, ..] | [0xca, 0xfe, 0xba, 0xbe, 0, 0, 0, 0..=30, ..] => {
            return Err(Unfit::Foreign("a Mach-O program, for macOS"));
        }
        [b'M', b'Z', ..] => return Err(Unfit::Foreign("a Windows program")),
        [0x7f, b'E', b'L', b'F', class, order, _, _, _, _, _, _, _, _, _, _, _, _, low, high] => {
            let foreign = match (class, order, u16::from_le_bytes([low, high])) {
                (2, 1, 62) => None,
                (_, 1, 40) => Some("a 32-bit Arm program"),
                (_, 1, 183) => Some("a 64-bit Arm program"),
                (_, 1, 243) => Some("a RISC-V program"),
                (1, 1, 3 | 62) => Some("a 32-bit x86 program"),
                _ => Some("a program for another kind of CPU"),
            };
            foreign.map_or(Ok(()), |what| Err(Unfit::Foreign(what)))?;
        }
        [0x7f, b'E', b'L', b'F', ..] => {}
        _ => return Err(Unfit::Unknown),
    }
    let unreadable = |()| Unfit::Damaged("its headers cannot be read");
    let header = bytes(file, 0, size_of::<FileHeader64<Le>>())?;
    let header: FileHeader64<Le> = *pod::from_bytes(&header).map_err(unreadable)?.0;
    if ![elf::ET_EXEC, elf::ET_DYN].contains(&header.e_type.get(Le)) {
        return Err(Unfit::NotExecutable);
    }
    let (count, size) = (usize::from(header.e_phnum.get(Le)), size_of::<ProgramHeader64<Le>>());
    sound(
        usize::from(header.e_phentsize.get(Le)) == size && count <= 1024,
        "its program headers are malformed",
    )?;
    let programs = bytes(file, header.e_phoff.get(Le), count * size)?;
    Ok((header, pod::slice_from_all_bytes(&programs).map_err(unreadable)?.into()))
}

fn bytes(file: &Data, offset: u64, length: usize) -> Result<Vec<u8>, Unfit> {
    inside(file, offset, length as u64)?;
    let mut bytes = vec![0; length];
    file.read(offset, &mut bytes);
    Ok(bytes)
}

fn inside(file: &Data, offset: u64, length: u64) -> Result<(), Unfit> {
    let (has, needs) = (file.size(), offset.saturating_add(length));
    if needs <= has { Ok(()) } else { Err(Unfit::Truncated { has, needs }) }
}

fn sound(condition: bool, otherwise: &'static str) -> Result<(), Unfit> {
    if condition { Ok(()) } else { Err(Unfit::Damaged(otherwise)) }
}
