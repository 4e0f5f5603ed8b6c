//! Writing a sample.
//!
//! Whatever can fault is done outside the reservation where it can be, and tolerated where it cannot. A
//! sample of only the common fields tries the ring's short way first.

use arrayvec::ArrayVec;

use crate::{
    Platform,
    abi::{
        Attr, AttrFlags, CONTEXT_KERNEL, CONTEXT_USER, DATA_SRC_UNKNOWN, MAX_STACK, SampleType as S, misc,
        record_type, reg,
    },
    output::Output,
    pmu::Precise,
    ring::{MAX_RECORD_WORDS, Push, Reservation},
    trace,
    trace::{Trace, WriteSample},
};

/// The fields before `READ`, each one word.
const LEADING: S = S::ID_FIELDS.union(S::IP).union(S::ADDR).union(S::PERIOD);
/// The fields of one word each that say what a precise event cost.
const COSTS: S = S::WEIGHT.union(S::WEIGHT_STRUCT).union(S::DATA_SRC);
/// The fields that the short way can write, besides a call chain.
const QUICK: S = LEADING.union(COSTS).union(S::RAW);
/// The fields that come from the page tables.
const PAGES: S = S::PHYS_ADDR.union(S::DATA_PAGE_SIZE).union(S::CODE_PAGE_SIZE);
/// Every field that can be asked for.
pub(crate) const SUPPORTED: S = LEADING
    .union(COSTS)
    .union(PAGES)
    .union(S::READ.union(S::CALLCHAIN).union(S::RAW))
    .union(S::REGS_USER.union(S::STACK_USER).union(S::REGS_INTR));

/// `PERF_SAMPLE_REGS_ABI_64`.
const ABI_64: u64 = 2;

/// With nothing to say, the raw field is a length of 4 and as many zeros.
const NO_RAW: &[u64] = &[4];

type Chain = ArrayVec<u64, { MAX_STACK as usize + 2 }>;

/// The header, and the first word of every field but `READ`.
pub(crate) fn fixed_words(attr: &Attr) -> usize {
    1 + (attr.sample_type - S::READ).bits().count_ones() as usize
}

/// Whether every field of a sample is at hand when it is taken.
pub(crate) fn is_plain(attr: &Attr) -> bool {
    QUICK.contains(attr.sample_type)
}

/// What happened.
pub(crate) struct Occurrence<'a, P: Platform> {
    /// Where the CPU was interrupted.
    pub regs: &'a P::Regs,
    pub ip: u64,
    pub period: u64,
    pub addr: u64,
    /// A tracepoint's data, with its length in front.
    pub raw: &'a [u64],
    pub precise: Option<&'a Precise<'a>>,
}

impl<'a, P: Platform> Occurrence<'a, P> {
    #[inline(always)]
    pub fn at(regs: &'a P::Regs, period: u64) -> Self {
        Self { regs, ip: P::register(regs, reg::IP), period, addr: 0, raw: NO_RAW, precise: None }
    }

    #[inline(always)]
    pub fn precise(regs: &'a P::Regs, period: u64, record: &'a Precise<'a>) -> Self {
        Self { regs, ip: record.ip, period, addr: record.addr, raw: NO_RAW, precise: Some(record) }
    }

    #[inline(always)]
    fn misc(&self) -> u16 {
        let user = self.precise.map_or_else(|| P::is_user(self.regs), |precise| precise.user);
        let exact = if self.precise.is_some_and(|precise| precise.exact) { misc::EXACT_IP } else { 0 };
        exact | if user { misc::USER } else { misc::KERNEL }
    }

    #[inline(always)]
    fn push_leading(&self, out: Output<'_, P>, fields: S, record: &mut impl Push) {
        let event = out.event;
        // The usual three come after one test, and the others are skipped by another.
        if fields & (S::IDENTIFIER | S::IP | S::TID | S::TIME) == S::IP | S::TID | S::TIME {
            record.push(self.ip);
            record.push(out.ids);
            record.push(out.now);
        } else {
            push_if(record, fields, S::IDENTIFIER, || event.family.id);
            push_if(record, fields, S::IP, || self.ip);
            push_if(record, fields, S::TID, || out.ids);
            push_if(record, fields, S::TIME, || out.now);
        }
        let rest = S::ID | S::STREAM_ID | S::CPU | S::PERIOD;
        if self.precise.is_none() && !fields.intersects(S::ADDR | rest) {
            return;
        }
        push_if(record, fields, S::ADDR, || self.addr);
        if fields.intersects(rest) {
            push_if(record, fields, S::ID, || event.family.id);
            push_if(record, fields, S::STREAM_ID, || event.stream_id);
            push_if(record, fields, S::CPU, || out.cpu.id.into());
            push_if(record, fields, S::PERIOD, || self.period);
        }
    }

    #[inline(always)]
    fn push_costs(&self, fields: S, record: &mut impl Push) {
        if fields.intersects(COSTS) {
            let (weight, source) = self.precise.map_or((0, 0), |precise| (precise.weight, precise.data_src));
            push_if(record, fields, S::WEIGHT | S::WEIGHT_STRUCT, || weight);
            push_if(record, fields, S::DATA_SRC, || if source == 0 { DATA_SRC_UNKNOWN } else { source });
        }
    }

    /// The words of the raw field after its first.
    #[inline(always)]
    fn more_raw_words(&self, fields: S) -> usize {
        if fields.contains(S::RAW) { self.raw.len() - 1 } else { 0 }
    }

    /// Writes a sample whose fields [are all plain](is_plain), if it can go the short way.
    #[inline(always)]
    pub fn try_write(&self, out: Output<'_, P>) -> bool {
        !WriteSample::is_on() && self.write_quickly(out, None)
    }

    #[inline(always)]
    fn write_quickly(&self, out: Output<'_, P>, chain: Option<&Chain>) -> bool {
        let fields = out.event.attr.sample_type;
        let words = out.event.sample_words + self.more_raw_words(fields) + chain.map_or(0, Chain::len);
        out.buffer.ring.write_quickly(
            out.on,
            (record_type::SAMPLE, self.misc(), words),
            #[inline(always)]
            |record| {
                self.push_leading(out, fields, record);
                if let Some(chain) = chain {
                    push_chain(record, chain);
                }
                if fields.intersects(COSTS | S::RAW) {
                    if fields.contains(S::RAW) {
                        record.push_all(self.raw);
                    }
                    self.push_costs(fields, record);
                }
            },
        )
    }

    /// Writes any sample.
    #[inline(always)]
    pub fn write(&self, out: Output<'_, P>) {
        let (attr, id) = (&out.event.attr, &out.event.family.id);
        trace!(WriteSample { id: *id });
        let saved;
        let user = if P::is_user(self.regs) {
            Some(self.regs)
        } else if attr.sample_type.intersects(S::CALLCHAIN | S::REGS_USER | S::STACK_USER) {
            saved = P::user_regs();
            saved.as_ref()
        } else {
            None
        };
        let mut chain = Chain::new();
        let with_chain = attr.sample_type.contains(S::CALLCHAIN);
        if with_chain {
            self.walk(attr, user, &mut chain);
        }
        let quick = attr.sample_type.bits() & !(QUICK | S::CALLCHAIN).bits() == 0;
        if !(quick && self.write_quickly(out, with_chain.then_some(&chain))) {
            self.write_slowly(out, user, &chain);
        }
    }

    #[inline(never)]
    fn write_slowly(&self, out: Output<'_, P>, user: Option<&P::Regs>, chain: &Chain) {
        let (event, attr) = (out.event, &out.event.attr);
        let has = |field| attr.sample_type.intersects(field);
        let mut words = event.sample_words + self.more_raw_words(attr.sample_type) + chain.len();
        if has(S::READ) {
            words += event.read_words(out.on);
        }
        if has(S::REGS_USER) && user.is_some() {
            words += attr.sample_regs_user.count_ones() as usize;
        }
        if has(S::REGS_INTR) {
            words += attr.sample_regs_intr.count_ones() as usize;
        }
        let mut stack_words = 0;
        if has(S::STACK_USER) && user.is_some() {
            stack_words = (attr.sample_stack_user as usize / 8).min(MAX_RECORD_WORDS - 1 - words);
            words += stack_words + usize::from(stack_words > 0);
        }

        out.write(record_type::SAMPLE, self.misc(), words, |record| {
            self.push_leading(out, attr.sample_type, record);
            if has(S::READ) {
                event.read_out(out.on, P::now(), |word| record.push(word));
            }
            if has(S::CALLCHAIN) {
                push_chain(record, chain);
            }
            if has(S::RAW) {
                record.push_all(self.raw);
            }
            if has(S::REGS_USER) {
                match user {
                    Some(user) => push_registers(record, attr.sample_regs_user, |n| P::register(user, n)),
                    None => record.push(0),
                }
            }
            if has(S::STACK_USER) {
                record.push(stack_words as u64 * 8);
                if let Some(user) = user.filter(|_| stack_words > 0) {
                    push_stack::<P>(record, P::register(user, reg::SP), stack_words);
                }
            }
            self.push_costs(attr.sample_type, record);
            if has(S::REGS_INTR) {
                push_registers(record, attr.sample_regs_intr, |number| self.register_at_event(number));
            }
            if has(PAGES) {
                let translate =
                    |address| if address == 0 { (0, 0) } else { P::translate(address).unwrap_or((0, 0)) };
                let (physical, size) =
                    translate(if has(S::PHYS_ADDR | S::DATA_PAGE_SIZE) { self.addr } else { 0 });
                push_if(record, attr.sample_type, S::PHYS_ADDR, || physical);
                push_if(record, attr.sample_type, S::DATA_PAGE_SIZE, || size);
                push_if(record, attr.sample_type, S::CODE_PAGE_SIZE, || translate(self.ip).1);
            }
        });
    }

    fn register_at_event(&self, number: usize) -> u64 {
        match self.precise.and_then(|precise| precise.regs?.get(number)) {
            _ if number == reg::IP => self.ip,
            Some(&value) if number != reg::CS && number != reg::SS => value,
            _ => P::register(self.regs, number),
        }
    }

    /// Collects the call chain. It uses only the interrupt's registers: the stack has moved on since a
    /// precise record was written, so that record's registers would find false frames in it.
    #[inline(always)]
    fn walk(&self, attr: &Attr, user: Option<&P::Regs>, chain: &mut Chain) {
        let mut limit =
            usize::from(if attr.sample_max_stack == 0 { MAX_STACK } else { attr.sample_max_stack });
        let no_kernel =
            attr.flags.intersects(AttrFlags::EXCLUDE_CALLCHAIN_KERNEL | AttrFlags::EXCLUDE_KERNEL);
        if !P::is_user(self.regs) && !no_kernel {
            limit += 1;
            walk_from::<P>(self.regs, CONTEXT_KERNEL, limit, chain);
        }
        if let Some(user) = user
            && !attr.has(AttrFlags::EXCLUDE_CALLCHAIN_USER)
            && chain.len() < limit
        {
            walk_from::<P>(user, CONTEXT_USER, limit + 1, chain);
        }
    }
}

/// Adds `marker` and the frames from `regs` up, until `chain` has `limit` entries.
#[inline(always)]
fn walk_from<P: Platform>(regs: &P::Regs, marker: u64, limit: usize, chain: &mut Chain) {
    if chain.try_push(marker).and(chain.try_push(P::register(regs, reg::IP))).is_ok() && chain.len() < limit {
        P::call_chain(
            regs,
            #[inline(always)]
            |frame| chain.try_push(frame).is_ok() && chain.len() < limit,
        );
    }
}

#[inline(always)]
fn push_chain(record: &mut impl Push, chain: &[u64]) {
    record.push(chain.len() as u64);
    record.push_all(chain);
}

#[inline(always)]
fn push_if(record: &mut impl Push, fields: S, field: S, word: impl FnOnce() -> u64) {
    if fields.intersects(field) {
        record.push(word());
    }
}

fn push_registers(record: &mut Reservation<'_>, mut mask: u64, register: impl Fn(usize) -> u64) {
    record.push(ABI_64);
    while mask != 0 {
        record.push(register(mask.trailing_zeros() as usize));
        mask &= mask - 1;
    }
}

/// Copies up to `words` of the stack at `top`, then says how many bytes that was.
#[inline(never)]
fn push_stack<P: Platform>(record: &mut Reservation<'_>, top: u64, words: usize) {
    let (mut piece, mut copied) = ([0; 256], 0);
    while copied < words * 8 {
        let wanted = piece.len().min(words * 8 - copied);
        let got = P::read_user(top.wrapping_add(copied as u64), &mut piece[..wanted]).min(wanted);
        record.push_bytes(&piece[..got]);
        copied += got;
        if got < wanted {
            break;
        }
    }
    record.skip(words - copied.div_ceil(8));
    record.push(copied as u64);
}
