//! Side-band records, which tell a profile's reader who was running what.

use crate::abi::{AttrFlags as F, Mmap, misc, record_type};
use crate::event::{Event, State};
use crate::{
    platform::Platform, ring::Reservation, sample::output::Output, sched::access::Access, trace::Text,
};

const PROT_EXEC: u32 = 4;
/// Longer paths are cut, so that the record fits its header.
const MAX_PATH: usize = 4095;

fn pair(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

/// The words that `text` takes with its terminator.
fn text_words(text: &[u8]) -> usize {
    text.len() / 8 + 1
}

fn push_text(record: &mut Reservation<'_>, text: &[u8]) {
    record.push_bytes(text);
    if text.len().is_multiple_of(8) {
        record.push(0);
    }
}

/// Calls `write` for each event of this CPU or of the accessed task that has any of `wanted`.
fn announce<P: Platform>(access: &mut Access<'_, '_, P>, wanted: F, write: impl Fn(Output<'_>)) {
    let (here, now) = (access.cpu.here(), access.now);
    let ids = access.context().context().ids();
    let tell = |event: &Event| {
        if event.attr.flags.intersects(wanted)
            && event.is(State::On)
            && event.may_run_on(here.cpu.id)
            && let Some(out) = Output::of(here, event, now)
        {
            write(Output { ids, ..out });
        }
    };
    access.cpu.scheduler.own.side_band.iter().for_each(|event| tell(event));
    access.context().side_band.iter().for_each(|event| tell(event));
}

/// Writes FORK or EXIT, which any event with side-band records gets. Each of `pids` and `tids` is the task's,
/// then its parent's.
pub(super) fn task<P: Platform>(access: &mut Access<'_, '_, P>, type_: u32, pids: [u32; 2], tids: [u32; 2]) {
    let (pids, tids) = (pair(pids[0], pids[1]), pair(tids[0], tids[1]));
    announce(access, F::all(), |out| _ = out.record_words::<P>(type_, &[pids, tids, out.stamp()]));
}

/// Renames the task, and writes COMM.
pub(super) fn comm<P: Platform>(access: &mut Access<'_, '_, P>, name: &[u8], misc: u16) {
    let name = Text::new(name);
    access.context().context().set_name(name);
    announce(access, F::COMM, |out| {
        out.record::<P>(record_type::COMM, misc, 1 + text_words(name.as_bytes()), &|record| {
            record.push(out.ids);
            push_text(record, name.as_bytes());
        });
    });
}

/// Writes MMAP or MMAP2.
pub(super) fn mmap<P: Platform>(access: &mut Access<'_, '_, P>, map: &Mmap<'_>) {
    let is_code = map.prot & PROT_EXEC != 0;
    let (wanted, misc) =
        if is_code { (F::MMAP | F::MMAP2, misc::USER) } else { (F::MMAP_DATA, misc::USER | misc::MMAP_DATA) };
    let path = &map.path[..map.path.len().min(MAX_PATH)];
    announce(access, wanted, |out| {
        let second = out.event.attr.has(F::MMAP2);
        let with_id = second && out.event.attr.has(F::BUILD_ID) && (1..=20).contains(&map.build_id.len());
        let mut file = [0; 24];
        if with_id {
            file[0] = map.build_id.len() as u8;
            file[4..][..map.build_id.len()].copy_from_slice(map.build_id);
        } else {
            file[8..16].copy_from_slice(&map.inode.to_le_bytes());
        }
        let (type_, words) = if second { (record_type::MMAP2, 8) } else { (record_type::MMAP, 4) };
        let misc = if with_id { misc | misc::MMAP_BUILD_ID } else { misc };
        out.record::<P>(type_, misc, words + text_words(path), &|record| {
            record.push_all(&[out.ids, map.addr, map.len, map.pgoff]);
            if second {
                record.push_bytes(&file);
                record.push(pair(map.prot, map.flags));
            }
            push_text(record, path);
        });
    });
}

/// Writes READ for a copy that has exited, on the CPU that it is bound to.
pub(super) fn read<P: Platform>(access: &mut Access<'_, '_, P>, event: &Event) {
    if let Some(out) = Output::of(access.cpu.here(), event, access.now) {
        let out = Output { ids: event.context.ids(), ..out };
        out.record::<P>(record_type::READ, 0, 1 + event.read_words(out.here.on()), &|record| {
            record.push(out.ids);
            event.read_out_own(out.here.on(), out.time, |word| record.push(word));
        });
    }
}
