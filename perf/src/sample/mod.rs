//! From the end of a period to a record in a ring. All of this runs at any level, NMIs included, so it never
//! waits, allocates or calls a driver.

mod chain;
pub(crate) mod output;
pub(crate) mod overflow;
pub(crate) mod switch;
pub(crate) mod throttle;
pub(crate) mod write;

use alloc::sync::Arc;

use crate::sync::{IrqsOff, NmiPtr, OnCpu, RelaxedBool, RelaxedU64, StaticPtr, Stay};
use crate::trace::{Text, Tracepoint};
use crate::{event::context::Context, ring::wakeup::WakeupQueue};
use throttle::Echoes;

/// What an administrator has set, for all CPUs.
pub(crate) struct Tunables {
    pub rotation_ns: RelaxedU64,
    pub adaptive_slices: RelaxedBool,
    pub max_sample_rate: RelaxedU64,
}

/// The part of a CPU's state that any level may use, at any moment.
pub(crate) struct PerCpu {
    pub id: u32,
    pub tunables: &'static Tunables,
    pub own: Arc<Context>,
    /// Stands in for a task while none is running.
    pub idle: Arc<Context>,
    pub current: NmiPtr<Context>,
    /// Its process and thread, as a record holds them.
    pub current_ids: RelaxedU64,
    /// The recursion slots: the tracepoint being handled at each level, and whether a software event is.
    pub tracing: [StaticPtr<Tracepoint>; 4],
    pub counting: [RelaxedBool; 4],
    pub wakeups: WakeupQueue,
    pub echoes: Echoes,
    /// Changes whenever deferred work runs, and differs between CPUs.
    pub progress: RelaxedU64,
    pub tally: Tally,
}

/// A CPU's state, with proof that the caller stays there.
#[derive(Clone, Copy)]
pub(crate) struct Here<'a> {
    pub cpu: &'a PerCpu,
    stay: Stay<'a>,
}

impl<'a> Here<'a> {
    pub fn new(cpu: &'a PerCpu, on: &'a OnCpu) -> Self {
        Self { cpu, stay: Stay::new(on) }
    }

    pub fn on(self) -> &'a OnCpu {
        self.stay.token()
    }
}

/// A CPU's part of the [`Statistics`](crate::Statistics).
#[derive(Default)]
pub(crate) struct Tally {
    pub unclaimed_nmis: RelaxedU64,
    pub postponed_nmis: RelaxedU64,
    pub recursion: [RelaxedU64; 4],
    pub rotations: RelaxedU64,
    pub stretched_slices: RelaxedU64,
    pub throttles: RelaxedU64,
    pub held_wakeups: RelaxedU64,
}

impl PerCpu {
    pub fn new(id: u32, tunables: &'static Tunables) -> Self {
        let [own, idle] = [(); 2].map(|()| Context::new(0, 0, Text::new("swapper")));
        let (current, current_ids, tracing, counting, wakeups, echoes, tally) = Default::default();
        let progress = RelaxedU64::new(u64::from(id) << 48 | 1);
        #[rustfmt::skip]
        let state = Self { id, tunables, own, idle, current, current_ids, tracing, counting, wakeups, echoes, progress, tally };
        state
    }

    /// The context of the running task.
    pub fn current<'a>(&'a self, on: &'a OnCpu) -> &'a Context {
        self.current.get(on).unwrap_or(&self.idle)
    }

    /// Wakes readers and raises signals, unless they are being held back.
    #[inline]
    pub fn deliver_wakeups(&self, irqs: &IrqsOff) {
        if !self.echoes.holding.get() {
            self.wakeups.deliver(irqs);
        }
    }

    /// Whether any running event may have `key`.
    pub fn is_watching(&self, on: &OnCpu, key: u64) -> bool {
        self.current(on).is_watching(on, key) || self.own.is_watching(on, key)
    }
}
