//! Call chains. They use only the interrupt's registers: the stack has moved on since a precise record was written, so
//! that record's registers would find false frames in it.
#![allow(unsafe_code)]

use core::mem::MaybeUninit;

use crate::abi::{AttrFlags as F, CONTEXT_KERNEL, CONTEXT_USER, MAX_STACK, reg};
use crate::{event::Event, platform::Platform};

/// The most words in a call chain: its frames, and a marker for each ring.
pub(super) const CHAIN_WORDS: usize = MAX_STACK as usize + 2;

/// Collects in `room` the call chain that `event` wants of `regs`, which go on in ring 3 at `user`.
#[inline(always)]
pub(super) fn call_chain<'a, P: Platform>(
    event: &Event,
    regs: &P::Regs,
    user: Option<&P::Regs>,
    room: &'a mut [MaybeUninit<u64>; CHAIN_WORDS],
) -> &'a [u64] {
    let (flags, mut frames, mut words) = (event.attr.flags, event.layout.max_stack.min(MAX_STACK.into()), 0);
    if !P::is_user(regs) && !flags.intersects(F::EXCLUDE_CALLCHAIN_KERNEL | F::EXCLUDE_KERNEL) {
        words = walk::<P>(CONTEXT_KERNEL, regs, &mut room[..=frames]);
        frames -= words - 1;
    }
    if let Some(user) = user.filter(|_| frames > 0 && !flags.contains(F::EXCLUDE_CALLCHAIN_USER)) {
        words += walk::<P>(CONTEXT_USER, user, &mut room[words..=words + frames]);
    }
    // SAFETY: each walk has written as many words as it says, the second from where the first had ended.
    unsafe { room[..words].assume_init_ref() }
}

/// Writes `marker` and then the frames from `regs` on, for as long as there is `room`. Returns how many words that was.
#[inline(never)]
fn walk<P: Platform>(marker: u64, regs: &P::Regs, room: &mut [MaybeUninit<u64>]) -> usize {
    let (size, mut free) = (room.len(), room.iter_mut());
    let mut push = |word| free.next().map(|slot| slot.write(word)).is_some();
    if push(marker) && push(P::register(regs, reg::IP)) {
        P::call_chain(regs, push);
    }
    size - free.len()
}
