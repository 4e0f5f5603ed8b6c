//! An event's count, and its read-out in the attribute's `read_format`, for `read` and for records alike.

use alloc::string::String;

use super::reading::{Reading, TaskReading};
use super::{Event, Source};
use crate::{abi::ReadFormat, event::layout::push_fields, sync::OnCpu};

const TIMES: ReadFormat = ReadFormat::TOTAL_TIME_ENABLED.union(ReadFormat::TOTAL_TIME_RUNNING);

impl Event {
    /// The total as last folded in, or for a clock as of `now`.
    pub fn total(&self, now: u64) -> u64 {
        if let Source::Clock = self.source { self.times_at(now).1 } else { self.counter.total() }
    }

    fn count(&self, now: u64) -> u64 {
        self.total(now).wrapping_sub(self.counter.zero.get())
    }

    /// Ends a time slice. The count must have been folded in.
    pub fn end_slice(&self, now: u64) {
        self.slices.lock().cut(self.counter.total(), self.times_at(now).1, self.context.turns_in_order.get());
    }

    pub fn reset(&self, now: u64) {
        self.counter.zero.set(self.total(now));
        self.slices.lock().restart(self.total(now), self.times_at(now).1);
    }

    /// This copy's totals. Losses are shared by all copies, and are left out.
    pub fn reading(&self, now: u64) -> Reading {
        let (enabled, running) = self.times_at(now);
        let mut log = *self.slices.lock();
        log.cut(self.total(now), running, self.context.turns_in_order.get());
        Reading { count: self.count(now), enabled, running, lost: 0, slices: log.slices }
    }

    pub fn task_reading(&self, now: u64) -> TaskReading {
        let name = String::from_utf8_lossy(self.context.name().as_bytes()).into();
        TaskReading { pid: self.context.pid, tid: self.context.tid, name, reading: self.reading(now) }
    }

    /// The length of the read-out in words.
    pub fn read_words(&self, on: &OnCpu) -> usize {
        self.attr.read_format.words(self.leader(on).members(on).count())
    }

    /// Gives `push` the read-out of this copy alone, for a record. That can land in the middle of a change to the
    /// group, so this counts the members, as [`read_words`](Self::read_words) does.
    #[inline(always)]
    pub fn read_out_own(&self, on: &OnCpu, now: u64, push: impl FnMut(u64)) {
        let size = |leader: &Self| leader.members(on).count() as u64;
        self.read_out(on, now, size, |_| Reading::default(), push);
    }

    /// Gives `push` the read-out, of counts as they were last folded in, each with that of its `children`.
    #[inline(always)]
    pub fn read_out(
        &self,
        on: &OnCpu,
        now: u64,
        size: impl Fn(&Self) -> u64,
        children: impl Fn(&Self) -> Reading,
        mut push: impl FnMut(u64),
    ) {
        let format = self.attr.read_format;
        if format.contains(ReadFormat::GROUP) {
            let leader = self.leader(on);
            push(size(leader));
            leader.push_times(format, now, &children, &mut push);
            for member in leader.members(on) {
                push(member.count(now).wrapping_add(children(member).count));
                member.push_identity(format, &mut push);
            }
        } else {
            push(self.count(now).wrapping_add(children(self).count));
            self.push_times(format, now, &children, &mut push);
            self.push_identity(format, &mut push);
        }
    }

    #[inline(always)]
    fn push_identity(&self, format: ReadFormat, mut push: impl FnMut(u64)) {
        push_fields!(push, format, {
            ReadFormat::ID => self.shared.id,
            ReadFormat::LOST => self.shared.lost.get(),
        });
    }

    #[inline(always)]
    fn push_times(
        &self,
        format: ReadFormat,
        now: u64,
        children: impl Fn(&Self) -> Reading,
        mut push: impl FnMut(u64),
    ) {
        if format.intersects(TIMES) {
            let ((enabled, running), more) = (self.times_at(now), children(self));
            push_fields!(push, format, {
                ReadFormat::TOTAL_TIME_ENABLED => enabled + more.enabled,
                ReadFormat::TOTAL_TIME_RUNNING => running + more.running,
            });
        }
    }
}
