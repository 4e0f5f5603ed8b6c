//! A task's life: inheritance at fork, exec and exit, and the side-band records that tell a profile's
//! reader who was running what.

use alloc::{string::String, sync::Arc, vec::Vec};

use core::hint;

use zerocopy::transmute;

use crate::{
    ErrorKind, MappedFile, Perf, Platform, Result, Task, TaskReading,
    abi::{AttrFlags as F, misc, record_type},
    context::{Context, VISITOR},
    cpu::masked,
    event::{Event, State},
    output::Output,
    pmu::Pmu,
    ring::{Push, Reservation},
    trace::Text,
    visit::{Visit, visit},
    word::Word,
};

const PROT_EXEC: u32 = 4;
/// Longer paths are cut, so that the record fits its header.
const MAX_PATH: usize = 4095;
/// Any of these asks for FORK and EXIT.
const WANTS_TASKS: F = F::TASK.union(F::COMM).union(F::MMAP).union(F::MMAP2).union(F::MMAP_DATA);

/// A task's name. A reader that races with a change may see half of each.
#[derive(Default)]
pub(crate) struct Name([Word; 2]);

impl Name {
    pub fn new(name: Text<16>) -> Self {
        let new = Self::default();
        new.set(name);
        new
    }

    pub fn get(&self) -> Text<16> {
        Text(transmute!(self.0.each_ref().map(Word::get)))
    }

    fn set(&self, name: Text<16>) {
        let words: [u64; 2] = transmute!(name.0);
        self.0.iter().zip(words).for_each(|(slot, word)| slot.set(word));
    }
}

impl Task {
    pub(crate) fn new<M: Pmu>(context: Arc<Context<M>>) -> Self {
        Self { pid: context.pid, tid: context.tid, name: context.name.clone(), context }
    }

    #[inline]
    pub(crate) fn context<M: Pmu>(&self) -> Arc<Context<M>> {
        self.context.clone().downcast().expect("a task was handed to a core that did not make it")
    }
}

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

impl<P: Platform> Visit<'_, '_, P> {
    /// Calls `write` for each event of this CPU or of the visited task that has any of `wanted`.
    fn announce(&mut self, wanted: F, write: impl Fn(Output<'_, P>)) {
        let (cpu, on, now) = (self.busy.cpu, self.irqs, self.now);
        let ids = self.hold().context().ids();
        let tell = |event: &Arc<Event<P::Pmu>>| {
            if event.attr.flags.intersects(wanted)
                && event.is(State::On)
                && event.may_run_on(cpu.id)
                && let Some(out) = Output::of(cpu, on, event, now)
            {
                write(Output { ids, ..out });
            }
        };
        self.busy.local.own.events.iter().for_each(tell);
        self.hold().events.iter().for_each(tell);
    }

    fn set_name(&mut self, name: &[u8], misc: u16) {
        let name = Text::new(name);
        self.hold().context().name.set(name);
        self.announce(F::COMM, |out| {
            out.record(record_type::COMM, misc, 1 + text_words(name.as_bytes()), &mut |record| {
                record.push(out.ids);
                push_text(record, name.as_bytes());
            });
        });
    }

    /// The part of `event` that its own task has counted.
    pub fn task_reading(&mut self, event: &Event<P::Pmu>) -> TaskReading {
        self.fold(event);
        let name = String::from_utf8_lossy(event.context.name.get().as_bytes()).into();
        TaskReading { pid: event.context.pid, tid: event.context.tid, name, reading: event.reading(self.now) }
    }
}

impl<P: Platform> Perf<P> {
    pub(crate) fn fork_task(&self, parent: &Task, pid: u32, tid: u32) -> Result<Task> {
        let _families = self.families.lock();
        visit::<P, _>(&parent.context(), |visit| {
            let (on, hold) = (visit.irqs, visit.hold());
            let is_thread = pid == parent.pid;
            let context =
                Context::new(pid, tid, parent.name(), if is_thread { hold.parent_pid } else { parent.pid });
            let mut child = context.clone().hold(VISITOR);
            // Events are allocated one by one, with no way to fail, so first see that there is room for all.
            if hint::black_box(&mut Vec::<Event<P::Pmu>>::new()).try_reserve(2 * hold.events.len()).is_err() {
                return Err(ErrorKind::NoMemory.because("there is no memory for the child's events"));
            }
            let passes_on = |leader: &Event<_>| {
                leader.family.inherits && (is_thread || !leader.attr.has(F::INHERIT_THREAD))
            };
            for leader in hold.pinned.iter().chain(&hold.flexible).filter(|leader| passes_on(leader)) {
                let mut new_leader = None;
                for member in leader.members(on) {
                    let copy = member.inherit(self.new_id(), context.clone());
                    child.add(on, copy.clone(), new_leader.as_deref());
                    member.family.copies.lock().live.push(copy.clone());
                    new_leader.get_or_insert(copy);
                }
            }
            drop(child);
            visit.announce(WANTS_TASKS, |out| {
                out.record_words(record_type::FORK, &[pair(pid, parent.pid), pair(tid, parent.tid), out.now]);
            });
            Ok(Task::new(context))
        })
    }

    pub(crate) fn exec_task(&self, task: &Task, name: &[u8]) {
        let _families = self.families.lock();
        let removed = visit::<P, _>(&task.context(), |visit| {
            for event in &visit.hold().events {
                if event.enable_on_exec.take() && event.is(State::Off) {
                    event.set_state(State::On);
                }
            }
            let removed = visit.remove(|event| event.attr.has(F::REMOVE_ON_EXEC));
            visit.reschedule();
            visit.now = P::now();
            visit.set_name(name, misc::COMM_EXEC);
            removed
        });
        self.retire(removed);
    }

    pub(crate) fn exit_task(&self, task: &Task) {
        let _families = self.families.lock();
        let removed = visit::<P, _>(&task.context(), |visit| {
            if core::mem::replace(&mut visit.hold().exited, true) {
                return Vec::new();
            }
            // Samples that the hardware still holds come before the exit.
            visit.reschedule();
            visit.now = P::now();
            let parent = visit.hold().parent_pid;
            visit.announce(WANTS_TASKS, |out| {
                out.record_words(
                    record_type::EXIT,
                    &[pair(task.pid, parent), pair(task.tid, parent), out.now],
                );
            });
            visit.remove(|_| true)
        });
        self.retire(removed);
    }

    /// Hands the counts of removed copies to their families, and tells pollers.
    fn retire(&self, removed: Vec<Arc<Event<P::Pmu>>>) {
        for event in removed {
            if event.is_copy() {
                let by_task = event.attr.has(F::INHERIT_STAT).then(|| self.log_final_counts(&event));
                let mut copies = event.family.copies.lock();
                copies.live.retain(|copy| !Arc::ptr_eq(copy, &event));
                copies.ended += event.reading(P::now());
                copies.ended_by_task.extend(by_task);
            }
            if event.family.copies.lock().live.is_empty() {
                masked::<P, _>(|irqs| event.family.notifier.wake(irqs));
            }
        }
    }

    /// Writes READ for a copy that has ended. If there is a ring, it belongs to the event's CPU.
    fn log_final_counts(&self, event: &Event<P::Pmu>) -> TaskReading {
        if let Some(cpu) = event.cpu.and_then(|cpu| self.cpu(cpu).ok()) {
            visit::<P, _>(&cpu.own, |visit| {
                if let Some(out) = Output::of(cpu, visit.irqs, event, visit.now) {
                    let out = Output { ids: event.context.ids(), ..out };
                    out.record(record_type::READ, 0, 1 + event.read_words(out.on), &mut |record| {
                        record.push(out.ids);
                        event.read_out(out.on, out.now, |word| record.push(word));
                    });
                }
            });
        }
        visit::<P, _>(&event.context, |visit| visit.task_reading(event))
    }
}

pub(crate) fn rename<P: Platform>(task: &Task, name: &[u8]) {
    visit::<P, _>(&task.context(), |visit| visit.set_name(name, 0));
}

pub(crate) fn mmap<P: Platform>(task: &Task, map: &MappedFile<'_>) {
    let is_code = map.prot & PROT_EXEC != 0;
    let (wanted, misc) =
        if is_code { (F::MMAP | F::MMAP2, misc::USER) } else { (F::MMAP_DATA, misc::USER | misc::MMAP_DATA) };
    let path = &map.path[..map.path.len().min(MAX_PATH)];
    let write = |out: Output<'_, P>| {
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
        out.record(type_, misc, words + text_words(path), &mut |record| {
            record.push_all(&[out.ids, map.addr, map.len, map.pgoff]);
            if second {
                record.push_bytes(&file);
                record.push(pair(map.prot, map.flags));
            }
            push_text(record, path);
        });
    };
    visit::<P, _>(&task.context(), |visit| visit.announce(wanted, write));
}
