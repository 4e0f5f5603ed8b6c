//! One CPU: turns what QEMU attempted into what retired, and raises the NMIs.
//!
//! A block is counted whole as it is entered. Every way of not finishing it (a fault, a device access under
//! `-icount`, a store into the block itself, an atomic retry, watched data, the next round of a `rep`) ends with QEMU
//! going on from one of the block's own instructions, so one rule serves for all: take back that one and the rest.
//!
//! Under `-icount` an NMI can be raised only at a block's entry or last instruction, and is taken at the block's
//! end. That is the PMI's skid. An overflow of cycles is known only when its block has been timed, as the next one
//! is entered; that one is then begun again, so that the NMI comes first.

use std::sync::Arc;

use vpmu::timing::{Directory, Touch};
use vpmu::{Event, Options, Pmu, Power, Profile, Ring, Tally};

use crate::block::{Block, Instruction, Kind};
use crate::branches::Branches;
use crate::clock_reads;
use crate::executed::Counts;
use crate::guest::{self, Frame, Guest, Next};
use crate::qemu::{self, CS, RAX, RIP};
use crate::scoreboard::{self, ATTENTION, INSTRUCTION, Scoreboard};
use crate::simulation::Simulation;
use crate::soft_tlb;
use crate::special::Emulation;
use crate::watchpoints::LastAccess;

/// The slots before a record of time from which blocks are seen one by one. Hardly any block takes as long.
const APPROACH: u64 = 4096;
/// More events than a counter sees between two turns of [`Cpu::tidy`].
const FAR: u64 = 1 << 40;

/// An NMI that a test has asked for.
#[derive(Clone, Copy)]
pub struct Injection {
    /// The value of `retired` at which it is taken.
    pub at: u64,
    pub masks_lvtpc: bool,
}

pub struct Cpu {
    pub index: usize,
    pub pmu: Pmu,
    pub power: Power,
    pub emulation: Emulation,
    pub executed: Counts,
    pub branches: Branches,
    pub injection: Option<Injection>,
    /// The instructions that the model has been told of.
    pub retired: u64,
    /// The value of `retired` from which [`Cpu::tidy`] has work.
    tidy_at: u64,
    pub trace: bool,
    /// The value of `retired` from which the pending PMI may be taken.
    pmi_due: Option<u64>,
    /// Exceptions raised since the last delivery.
    faults: u32,
    /// The page of the current block, if a PEBS record may name it.
    page: Option<u64>,
    /// Whether the model must be told of the block's instructions one by one.
    is_watched: bool,
    /// The slots left at which the next block calls [`Cpu::enter`].
    margin: u64,
    /// Whether a counter of time has had its turn since that was last called.
    timed_out: bool,
    half_element: bool,
    pub last_access: LastAccess,
    pub simulation: Simulation,
    directory: Option<Arc<Directory>>,
    /// For each ring, the reference cycles since its last bus cycle. `wbinvd` clears them, so that runs start alike.
    bus_phase: [u64; 2],
}

fn ring_of(cs: u64) -> Ring {
    if cs & 3 == 0 { Ring::Kernel } else { Ring::User }
}

impl Cpu {
    pub fn new(profile: Profile, index: usize, options: &Options, directory: Option<Arc<Directory>>) -> Cpu {
        let mut pmu = Pmu::new(profile, index, options);
        pmu.set_ring(Ring::Kernel);
        let mut branches = Branches::default();
        branches.serve(&pmu);
        Cpu {
            index,
            power: Power::new(&pmu, index),
            pmu,
            emulation: Emulation::default(),
            executed: Counts::default(),
            branches,
            injection: None,
            retired: 0,
            tidy_at: 0,
            trace: options.trace,
            pmi_due: None,
            faults: 0,
            page: None,
            is_watched: false,
            margin: 0,
            timed_out: false,
            half_element: false,
            last_access: LastAccess::default(),
            simulation: Simulation::default(),
            directory,
            bus_phase: [0; 2],
        }
    }

    /// Before a block that may be eventful, or after one that was. Returns where to go instead, if anywhere.
    pub fn enter(&mut self, scoreboard: &mut Scoreboard, next: &Block) -> Option<u64> {
        let len = next.instructions.len();
        // Watched data can stop a string instruction between the two accesses of an element.
        self.half_element = false;
        if let Some(block) = scoreboard.block
            && let Kind::Repeat { .. } = block.last().kind
            && block.last().offset == next.instructions[0].offset
            && scoreboard.counts ^ ATTENTION < scoreboard::threshold(len)
            && scoreboard.instructions() > 0
        {
            // The next round of a string instruction with nothing due: the general case, done quickly.
            scoreboard.counts -= ATTENTION + INSTRUCTION;
            self.executed.stop(block, block.instructions.len() - 1);
            self.branches.abandon();
            self.simulation.end_round();
            return None;
        }
        if let Some(address) = self.emulation.resume() {
            return Some(address);
        }
        self.timed_out = false;
        self.close(scoreboard, next.address, Next::Block);
        let is_prompt = self.pmu.pmi_skid() == Some(0);
        self.plan(scoreboard, len as u64, true);
        (self.timed_out && is_prompt && self.pmu.pmi_skid() != Some(0)).then(|| RIP.get())
    }

    /// After [`Cpu::enter`]: does what is needed only now and then, and says whether that was now.
    #[inline]
    pub fn tidy(&mut self) -> bool {
        let is_due = self.retired >= self.tidy_at;
        if is_due {
            self.tidy_at = soft_tlb::flush(self.retired);
        }
        is_due
    }

    /// Whether an NMI or a PEBS record may come due, short of billions of instructions or a write to an MSR.
    pub fn may_interrupt(&self) -> bool {
        self.injection.is_some() || self.pmu.pmi_pending() || self.pmu.may_overflow_within(FAR)
    }

    /// Before every block that is followed, after [`Cpu::enter`] if that was called. Returns whether to call it now.
    #[inline(always)]
    pub fn finish_block(&mut self, next: &Block) -> bool {
        self.simulation.finish(next.address, self.margin)
    }

    /// Before an instruction of the current block, other than the first.
    pub fn step(&mut self, scoreboard: &mut Scoreboard, position: usize) {
        let Some(block) = scoreboard.block else { return };
        self.aftermath(block, position - 1);
        self.account_before(scoreboard, position);
        self.plan_from(scoreboard, position);
    }

    pub fn exception_raised(&mut self) {
        self.faults += 1;
        self.half_element = false;
        self.emulation.undo_fault_request();
    }

    /// After the CPU has pushed a frame that returns to `from`.
    pub fn trap_delivered(&mut self, scoreboard: &mut Scoreboard, from: u64) {
        let is_interrupt = self.faults == 0;
        if let Some(block) = scoreboard.block.filter(|_| is_interrupt) {
            self.last_access.restore_resume_flag(block, from);
        }
        // After these two exceptions the instruction has retired, even if it is the next to run again.
        if self.emulation.rdpmc_retired() || self.faults == 1 && Frame::current().is_between_instructions() {
            self.faults = 0;
        }
        self.close(scoreboard, from, Next::Trap(from));
        self.faults = 0;
        if is_interrupt && self.pmu.is_like_silicon() {
            guest::follow_lvtpc(&mut self.pmu);
            self.pmu.interrupt(ring_of(Frame::current().cs));
        }
        if !self.emulation.intercept_trap() {
            self.follow_ring();
            if self.branches.is_on() {
                self.record_trap();
            }
        }
        scoreboard.allow(0);
    }

    fn record_trap(&mut self) {
        const DEBUG: u64 = 1;
        let (frame, handler) = (Frame::current(), self.emulation.destination());
        if handler == self.emulation.handler(DEBUG) {
            self.pmu.debug_exception();
            self.serve_counters();
        } else {
            self.branches.trap(frame.ip, ring_of(frame.cs), handler);
            self.deliver_branches();
        }
    }

    /// For a block that [`Cpu::close`] ends.
    fn close_branch(&mut self, is_finished: bool, next: Next) {
        let ring = self.pmu.ring();
        match next {
            _ if !is_finished => self.branches.abandon(),
            Next::Trap(to) => self.branches.finish(to, [ring, ring_of(Frame::current().cs)]),
            _ => self.branches.finish(RIP.get(), [ring, ring_of(CS.get())]),
        }
    }

    fn deliver_branches(&mut self) {
        if self.branches.is_on() {
            self.simulation.take_branches(&mut self.branches.outcomes);
            self.branches.deliver(&mut self.pmu);
        }
    }

    /// Ends the block that was entered last, given that execution goes on at the page offset of `address`.
    fn close(&mut self, scoreboard: &mut Scoreboard, address: u64, next: Next) {
        let inside = scoreboard.leave_block();
        let Some(block) = scoreboard.block.take() else { return };
        let (len, last_access) = (block.instructions.len(), std::mem::take(&mut self.last_access));
        let stop = block.position(address).filter(|&position| {
            let instruction = &block.instructions[position];
            let is_unfinished = inside
                || position == len - 1
                    && (instruction.may_restart() || last_access.was_abandoned(instruction))
                || self.has_faulted(instruction, address);
            is_unfinished && scoreboard.instructions() >= (len - position) as u64
        });
        self.replay(scoreboard, block, stop.unwrap_or(len), address);
        self.simulation.end();
        if self.branches.is_on() {
            self.close_branch(stop.is_none(), next);
        }
        match stop {
            Some(position) => {
                scoreboard.counts -= block.instructions[position].ahead;
                self.executed.stop(block, position);
            }
            None => self.aftermath(block, len - 1),
        }
        let is_string = |position: usize| matches!(block.instructions[position].kind, Kind::Repeat { .. });
        let latest = stop.filter(|&stop| is_string(stop)).unwrap_or(stop.unwrap_or(len).saturating_sub(1));
        self.account(scoreboard, 0, Some(self.address(block, latest)), next);
        (self.page, self.is_watched) = (None, false);
        if block.last().kind == Kind::FarTransfer && next == Next::Block {
            self.follow_ring();
        }
    }

    /// Where an instruction of the current block is.
    fn address(&self, block: &Block, position: usize) -> u64 {
        self.page.unwrap_or(block.address & !0xFFF) | u64::from(block.instructions[position].offset)
    }

    /// Whether the exception at `address` is this instruction's, and not that of a fetch from another page.
    fn has_faulted(&self, instruction: &Instruction, address: u64) -> bool {
        let ((expected, len), mut found) = (instruction.encoding, [0; 15]);
        self.faults > u32::from(instruction.kind == Kind::SoftwareInterrupt)
            && qemu::read_linear(address, &mut found[..len.into()])
            && found == expected
    }

    fn aftermath(&mut self, block: &Block, position: usize) {
        let kind = block.instructions[position].kind;
        self.emulation.aftermath(kind, &self.pmu, &self.power);
        let reads_clock = || match kind {
            Kind::Rdtsc => clock_reads::is_fenced(block, position),
            _ => kind == Kind::FarTransfer && clock_reads::SYSTEM_CALLS.contains(&RAX.get()),
        };
        if self.pmu.ring() == Ring::User && reads_clock() {
            clock_reads::note(self.emulation.tsc());
        }
        if kind == Kind::WriteCr3 {
            self.simulation.switch_space(qemu::CR3.get());
        } else if kind == Kind::Wbinvd {
            self.deliver_branches();
            self.branches.forget_cycles();
            self.simulation.stop(&mut self.pmu);
            self.serve_counters();
            self.bus_phase = [0; 2];
            self.pmu.reseed();
            self.executed.write_back(self.index);
        }
    }

    /// After a write to the PMU.
    pub fn serve_counters(&mut self) {
        self.power.follow(&self.pmu);
        self.simulation.serve(&mut self.pmu, &self.power, self.index, self.directory.as_ref());
        self.branches.serve(&self.pmu);
    }

    fn follow_ring(&mut self) {
        self.pmu.set_ring(ring_of(CS.get()));
        self.simulation.enter_ring(self.pmu.ring());
    }

    /// Tells the model of everything before this instruction of the current block.
    pub fn account_before(&mut self, scoreboard: &mut Scoreboard, position: usize) {
        let Some(block) = scoreboard.block else { return };
        self.replay(scoreboard, block, position, 0);
        // At position 0 nothing can be due, or the block's entry would have called the plugin.
        let [from, to] = [position.saturating_sub(1), position].map(|at| block.instructions[at].offset);
        self.account(scoreboard, block.instructions[position].ahead, None, Next::Within { from, to });
    }

    /// Times a block that has run up to `end` unobserved, and then gone to `next`. On the way it tells the model of
    /// each instruction that a PEBS record may have to name, other than the latest: all those of a watched block, and
    /// any with which a counter of time comes due.
    fn replay(&mut self, scoreboard: &mut Scoreboard, block: &Block, end: usize, next: u64) {
        loop {
            let first = block.instructions.len().saturating_sub(scoreboard.instructions() as usize);
            let reached =
                self.simulation.advance(if self.is_watched { end.min(first + 1) } else { end }, next);
            if reached >= end {
                return;
            }
            let [ip, after] = [reached - 1, reached].map(|position| self.address(block, position));
            self.account(scoreboard, block.instructions[reached].ahead, Some(ip), Next::Passed(after));
        }
    }

    fn account(&mut self, scoreboard: &mut Scoreboard, ahead: u64, ip: Option<u64>, next: Next) {
        self.deliver_branches();
        self.timed_out |= self.simulation.slots_left() == 0;
        let mut tally = Tally::default();
        scoreboard.take(ahead, &mut tally);
        let accesses = self.simulation.take(&mut tally, self.pmu.ring());
        let instructions = tally[Event::Instructions];
        self.retired += instructions;
        tally[Event::ReferenceCycles] = instructions;
        let phase = &mut self.bus_phase[self.pmu.ring() as usize];
        tally[Event::BusCycles] = (*phase + instructions) / Event::REFERENCE_CYCLES_PER_BUS_CYCLE;
        *phase = (*phase + instructions) % Event::REFERENCE_CYCLES_PER_BUS_CYCLE;

        let tsc = self.emulation.advance_tsc(instructions);
        if self.pmu.is_like_silicon() && self.pmu.lvtpc_masked() {
            guest::follow_lvtpc(&mut self.pmu);
        }
        self.pmu.retire(&tally, &mut Guest::after(ip, next, tsc, accesses));
        self.simulation.settle_if_due(&mut self.pmu);
        self.simulation.allow(|| self.pmu.slot_headroom());
        self.report_violations();
    }

    pub fn report_violations(&mut self) {
        for violation in self.pmu.take_violations() {
            crate::say(format_args!("violation: CPU {}: {violation}", self.index));
        }
    }

    pub fn plan_from(&mut self, scoreboard: &mut Scoreboard, position: usize) {
        let left = scoreboard.block.map_or(0, |block| block.instructions.len() - position) as u64;
        self.plan(scoreboard, left, left == 1);
    }

    /// Raises what is due by the end of the block, `left` instructions away, and says when to be called next.
    fn plan(&mut self, scoreboard: &mut Scoreboard, left: u64, may_interrupt: bool) {
        self.pmi_due = self.pmu.pmi_skid().map(|skid| self.pmi_due.unwrap_or(self.retired + skid));
        let is_due = |at: u64| may_interrupt && self.retired + left >= at;
        if self.pmi_due.take_if(|due| is_due(*due)).is_some() {
            guest::follow_lvtpc(&mut self.pmu);
            if self.pmu.take_pmi() {
                guest::interrupt_through_lvtpc(&self.pmu, self.pmu.lvtpc());
                self.log(format_args!("PMI"));
            } else {
                self.log(format_args!("PMI lost: LVTPC is masked"));
            }
            self.pmi_due = self.pmu.pmi_skid().map(|skid| self.retired + left + skid);
        }
        match self.injection.take_if(|injection| is_due(injection.at)) {
            Some(Injection { masks_lvtpc: true, .. }) => {
                guest::interrupt_through_lvtpc(&self.pmu, guest::NMI)
            }
            Some(_) => guest::interrupt_self(guest::NMI),
            None => {}
        }
        let interrupts = self.pmi_due.into_iter().chain(self.injection.map(|injection| injection.at));
        let slots = self.pmu.slot_headroom();
        self.simulation.allow(|| slots);
        let writes_records = self.pmu.writes_records();
        self.margin = if writes_records { APPROACH } else { 0 };
        let is_near = writes_records && slots <= APPROACH;
        // Registers can be recorded only as they are, so each instruction has to be timed before the next runs.
        let headroom = if is_near && self.pmu.needs_stepping() { 0 } else { self.pmu.instruction_headroom() };
        let nearest = interrupts.map(|at| at.saturating_sub(self.retired)).fold(headroom, u64::min);
        scoreboard.allow(nearest.saturating_sub(1));
        scoreboard.watch = u64::from(nearest <= left);
        self.is_watched = nearest <= left && writes_records;
        self.page = (self.is_watched || is_near).then(|| RIP.get() & !0xFFF);
    }

    pub fn string_element(&mut self, scoreboard: &mut Scoreboard, instruction: &Instruction) {
        self.half_element = instruction.kind == Kind::Repeat { paired: true } && !self.half_element;
        if !self.half_element {
            self.simulation.elements[0] += u64::from(instruction.loads);
            self.simulation.elements[1] += u64::from(instruction.stores);
            scoreboard.spend(1);
        }
    }

    /// An access of a repeated string instruction, while the simulation is on.
    #[inline]
    pub fn string_access<'a>(
        &mut self,
        scoreboard: impl FnOnce() -> &'a mut Scoreboard,
        touch: Touch,
        writes: bool,
    ) {
        if self.simulation.string_access(touch, writes) {
            scoreboard().spend(u64::MAX);
        }
    }

    pub fn log(&self, message: std::fmt::Arguments) {
        if self.trace {
            crate::say(format_args!("CPU {} after {} instructions: {message}", self.index, self.retired));
        }
    }
}
