extern crate std;

use alloc::{string::ToString, vec::Vec};

use fastrand::Rng;

use super::kernel;
use crate::{
    clock,
    exec::elf::{Elf, Unfit, build_id},
    fs::Data,
};

fn parse(bytes: &[u8]) -> Result<Elf, Unfit> {
    Elf::parse(&Data::new(kernel(0), Vec::from(bytes).into()))
}

#[test]
fn this_very_program_is_understood() {
    let file = Data::new(kernel(0), std::fs::read("/proc/self/exe").unwrap().into());
    let program = Elf::parse(&file).unwrap();
    assert!(program.movable && !program.executable_stack && program.headers.0 == 64);
    assert!(program.interpreter.unwrap().ends_with(b"ld-linux-x86-64.so.2"));
    assert!(build_id(&file).is_some_and(|id| id.len() >= 8));
}

#[test]
fn what_cannot_run_is_refused_with_the_reason() {
    let changed = |at: usize, bytes: &[u8]| {
        let mut file = Vec::from(clock::vdso());
        file[at..][..bytes.len()].copy_from_slice(bytes);
        file
    };
    assert!(parse(clock::vdso()).is_ok());
    for (file, reason) in [
        (Vec::new(), "it is empty"),
        (b"echo hello\n".into(), "neither an ELF executable nor a script"),
        (b"\xcf\xfa\xed\xfe\x0c\0\0\x01".into(), "Mach-O"),
        (b"\xca\xfe\xba\xbe\0\0\0\x02".into(), "Mach-O"),
        (b"MZ\x90\0".into(), "Windows"),
        (changed(18, &[183]), "64-bit Arm"),
        (changed(4, &[1]), "32-bit x86"),
        (changed(16, &[1]), "not an executable"),
        (changed(26, &[1]), "entry point"),
        (changed(56, &[0]), "nothing to load"),
        (changed(80, &[1]), "misaligned"),
        (changed(111, &[0xff]), "outside user space"),
        (clock::vdso()[..10].into(), "truncated: it has 10 bytes and needs 64"),
        (clock::vdso()[..5000].into(), "truncated: it has 5000 bytes and needs 8704"),
    ] {
        let refusal = parse(&file).err().expect(reason).to_string();
        assert!(refusal.contains(reason), "{refusal}");
    }
}

#[test]
fn damaged_headers_are_refused_or_stay_inside_the_file() {
    let (mut random, mut accepted) = (Rng::with_seed(1), 0);
    for _ in 0..20_000 {
        let mut bytes = Vec::from(clock::vdso());
        for _ in 0..random.u8(1..4) {
            let (at, width) = (random.usize(..176), random.usize(1..=8));
            bytes[at..at + width].fill([0, 1, 3, 4, 0x80, 0xff][random.usize(..6)]);
        }
        let file = Data::new(kernel(0), bytes.into());
        build_id(&file);
        for segment in Elf::parse(&file).into_iter().flat_map(|program| program.segments) {
            assert!(segment.file_size == 0 || segment.offset + segment.file_size <= file.size());
            accepted += 1;
        }
    }
    assert!(accepted > 1000);
}
