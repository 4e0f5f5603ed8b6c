//! Writing a sample. Every source and every set of fields goes through [`write_fields`], which has the order
//! of the ABI.
//!
//! The call chain can fault, so it is gathered before the reservation. The user stack is too large for that,
//! and its faults are tolerated inside.

use core::mem::MaybeUninit;

use super::Here;
use super::chain::{CHAIN_WORDS, call_chain};
use super::output::{Output, count_lost};
use crate::abi::{DATA_SRC_UNKNOWN, SampleType as S, misc, record_type, reg};
use crate::event::Event;
use crate::event::layout::{MIDDLE, TRAILING, push_fields};
use crate::pmu::{Payload, Precise};
use crate::ring::{MAX_RECORD_WORDS, Reservation};
use crate::trace::{Trace, WriteSample};
use crate::{platform::Platform, trace};

/// The fields that cannot be asked for.
pub(crate) const UNSUPPORTED: S = S::TRANSACTION.union(S::AUX).union(S::CGROUP);

/// `PERF_SAMPLE_REGS_ABI_64`.
const ABI_64: u64 = 2;

/// What most samples have.
pub(crate) const NO_PAYLOAD: &Payload<'_> = &Payload { branches: &[], hw_index: None, raw: (0, &[]) };

/// What a sample's source says.
pub(crate) struct SampleData<'a, P: Platform> {
    /// Where the event happened.
    pub at: &'a Precise<'a>,
    /// Where the CPU was interrupted, unless it is still there.
    pub regs: Option<&'a P::Regs>,
    pub time: u64,
    pub period: u64,
    pub payload: &'a Payload<'a>,
}

/// The place of a sample that has only the `regs` of the interrupted code.
#[inline(always)]
pub(crate) fn place<P: Platform>(regs: &P::Regs) -> Precise<'static> {
    Precise { ip: P::register(regs, reg::IP), user: P::is_user(regs), ..Precise::default() }
}

/// What the fields that are not at hand are written from.
struct Gathered<'a, P: Platform> {
    regs: &'a P::Regs,
    user: Option<&'a P::Regs>,
    chain: &'a [u64],
    stack_words: usize,
}

#[inline(always)]
pub(crate) fn write_sample<P: Platform>(here: Here<'_>, event: &Event, data: &SampleData<'_, P>) {
    if event.layout.gathers { gather_and_write(here, event, data) } else { write_at_hand(here, event, data) }
}

/// Writes a sample that has no field to gather. It leaves whatever is out of the ordinary to a call at its end, and so
/// keeps nothing on the stack.
#[inline(never)]
fn write_at_hand<P: Platform>(here: Here<'_>, event: &Event, data: &SampleData<'_, P>) {
    let Some(buffer) = event.shared.output.get(here.on()) else { return };
    let words = event.layout.words(data.payload);
    if WriteSample::is_on() || words > MAX_RECORD_WORDS || buffer.ring.unreported_lost() != 0 {
        return gather_and_write(here, event, data);
    }
    let out = Output::to(buffer, here, event, data.time);
    if let Some(record) = out.reserve(words) {
        write_fields(out, record, data, None, words);
    }
}

#[inline(never)]
fn gather_and_write<P: Platform>(here: Here<'_>, event: &Event, data: &SampleData<'_, P>) {
    let Some(buffer) = event.shared.output.get(here.on()) else { return };
    trace!(WriteSample { id: event.shared.id });
    let (attr, fields) = (&event.attr, event.layout.fields);
    let (current, entry);
    let (regs, user) = match data.regs {
        Some(regs) if P::is_user(regs) => (regs, Some(regs)),
        regs => {
            (current, entry) = (regs.cloned().unwrap_or_else(P::current_regs), P::user_regs());
            (&current, entry.as_ref())
        }
    };
    let mut room = [MaybeUninit::uninit(); CHAIN_WORDS];
    let (mut chain, mut stack_words) = (&[][..], 0);
    if fields.contains(S::CALLCHAIN) {
        chain = call_chain::<P>(event, regs, user, &mut room);
    }
    let mut words = event.layout.words(data.payload) + chain.len();
    if fields.intersects(S::READ | S::BRANCH_STACK | S::REGS_USER | S::STACK_USER) {
        words += if fields.contains(S::READ) { event.read_words(here.on()) } else { 0 };
        words += if fields.contains(S::BRANCH_STACK) { 3 * data.payload.branches.len() } else { 0 };
        if fields.contains(S::REGS_USER) && user.is_some() {
            words += attr.sample_regs_user.count_ones() as usize;
        }
        if fields.contains(S::STACK_USER) && user.is_some() {
            stack_words =
                (attr.sample_stack_user as usize / 8).min(MAX_RECORD_WORDS.saturating_sub(words + 1));
            words += stack_words + usize::from(stack_words > 0);
        }
    }
    let out = Output::to(buffer, here, event, data.time);
    if words > MAX_RECORD_WORDS {
        count_lost(event, buffer, 1);
    } else if let Some(record) = out.begin(words) {
        write_fields(out, record, data, Some(&Gathered::<P> { regs, user, chain, stack_words }), words);
    }
}

#[inline(always)]
fn write_fields<P: Platform>(
    out: Output<'_>,
    mut record: Reservation<'_>,
    data: &SampleData<'_, P>,
    gathered: Option<&Gathered<'_, P>>,
    words: usize,
) {
    let (event, SampleData { at, payload, .. }) = (out.event, data);
    let misc = if at.user { misc::USER } else { misc::KERNEL } | if at.exact { misc::EXACT_IP } else { 0 };
    record.header(record_type::SAMPLE, misc, words);
    let fields = event.layout.fields;
    push_fields!(|word| record.push(word), fields, {
        S::IDENTIFIER => event.shared.id,
        S::IP => at.ip,
        S::TID => out.here.cpu.current_ids.get(),
        S::TIME => event.stamp(data.time),
    });
    if fields.intersects(MIDDLE) {
        push_fields!(|word| record.push(word), fields, {
            S::ADDR => at.addr,
            S::ID => event.shared.id,
            S::STREAM_ID => event.stream_id,
            S::CPU => out.here.cpu.id.into(),
        });
    }
    push_fields!(|word| record.push(word), fields, { S::PERIOD => data.period, });
    let wants = |field| gathered.filter(|_| fields.intersects(field));
    if wants(S::READ).is_some() {
        event.read_out_own(out.here.on(), P::now(), |word| record.push(word));
    }
    if let Some(Gathered { chain, .. }) = wants(S::CALLCHAIN) {
        record.push(chain.len() as u64);
        record.push_all(chain);
    }
    if fields.intersects(TRAILING) {
        if fields.contains(S::RAW) {
            let (first, rest) = payload.raw;
            record.push((4 + 8 * rest.len() as u64) | u64::from(first) << 32);
            record.push_all(rest);
        }
        if wants(S::BRANCH_STACK).is_some() {
            record.push(payload.branches.len() as u64);
            let hw_index = event.layout.has_hw_index.then_some(payload.hw_index.unwrap_or(u64::MAX));
            record.push_all(hw_index.as_slice());
            for branch in payload.branches {
                record.push_all(&[branch.from.get(), branch.to.get(), branch.flags.get()]);
            }
        }
        if let Some(Gathered { user, .. }) = wants(S::REGS_USER) {
            push_registers(&mut record, *user, event.attr.sample_regs_user, P::register);
        }
        if let Some(gathered) = wants(S::STACK_USER) {
            gathered.push_stack(&mut record);
        }
        push_fields!(|word| record.push(word), fields, {
            S::WEIGHT | S::WEIGHT_STRUCT => at.weight,
            S::DATA_SRC => if at.data_src == 0 { DATA_SRC_UNKNOWN } else { at.data_src },
        });
        if let Some(Gathered { regs, .. }) = wants(S::REGS_INTR) {
            push_registers(&mut record, Some(*regs), event.attr.sample_regs_intr, |regs, number| {
                match at.regs.and_then(|own| own.get(number)) {
                    _ if number == reg::IP => at.ip,
                    Some(&own) if number != reg::CS && number != reg::SS => own,
                    _ => P::register(regs, number),
                }
            });
        }
        if gathered.is_some() {
            let translate =
                |address| (address != 0).then(|| P::translate(address)).flatten().unwrap_or_default();
            push_fields!(|word| record.push(word), fields, {
                S::PHYS_ADDR => translate(at.addr).0,
                S::DATA_PAGE_SIZE => translate(at.addr).1,
                S::CODE_PAGE_SIZE => translate(at.ip).1,
            });
        }
    }
    out.end::<P>(record);
}

#[inline(always)]
fn push_registers<R>(record: &mut Reservation, regs: Option<&R>, mask: u64, get: impl Fn(&R, usize) -> u64) {
    record.push(if regs.is_some() { ABI_64 } else { 0 });
    let mut rest = mask;
    while let Some(regs) = regs.filter(|_| rest != 0) {
        record.push(get(regs, rest.trailing_zeros() as usize));
        rest &= rest - 1;
    }
}

impl<P: Platform> Gathered<'_, P> {
    /// Writes the room for the user stack, copies as much as can be read, then says how many bytes that was.
    #[inline(always)]
    fn push_stack(&self, record: &mut Reservation<'_>) {
        record.push(self.stack_words as u64 * 8);
        if let Some(top) = self.user.filter(|_| self.stack_words > 0).map(|user| P::register(user, reg::SP)) {
            let read = |offset: usize, piece: &mut [u8]| P::read_user(top.wrapping_add(offset as u64), piece);
            let copied = record.push_with(self.stack_words, read);
            record.push(copied as u64);
        }
    }
}
