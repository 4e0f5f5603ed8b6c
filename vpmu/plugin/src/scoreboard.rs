//! The few words per CPU that generated code reads and writes.
//!
//! One addition counts a whole block, because the four exact events share a word. One comparison then says
//! whether the plugin must be called, because instructions are the word's top field and start from a bias that
//! makes them reach [`LIMIT`] just when something is due; the two flags above them make any comparison succeed.

use vpmu::{Event, Tally};

use crate::block::Block;

/// Each lower field is 15 bits wide, and holds at most [`LIMIT`] plus one block of 512 instructions.
pub const BRANCH: u64 = 1;
pub const LOAD: u64 = 1 << 15;
pub const STORE: u64 = 1 << 30;
/// This field is 17 bits wide, and holds at most [`LIMIT`] plus one round of 2^16 string elements.
pub const INSTRUCTION: u64 = 1 << 45;
/// Set while a block has yet to reach its last instruction. At the next block, it means that QEMU gave up midway.
pub const INSIDE: u64 = 1 << 63;
/// Set by a last instruction whose outcome the plugin must see.
pub const ATTENTION: u64 = 1 << 62;
const FLAGS: u64 = INSIDE | ATTENTION;
const LIMIT: u64 = 1 << 14;
/// In [`Scoreboard::elements`], whose lower half counts the loaded ones.
pub const STORED_ELEMENT: u64 = 1 << 32;

/// The least value of [`Scoreboard::counts`] at which a block of `len` instructions must call the plugin first.
pub fn threshold(len: usize) -> u64 {
    (LIMIT - len as u64) * INSTRUCTION
}

/// QEMU hands it out filled with zeros.
#[repr(C)]
pub struct Scoreboard {
    /// The events that the model has not been told of, up to the end of the current block.
    pub counts: u64,
    /// The block that was entered last, until the plugin has closed it.
    pub block: Option<&'static Block>,
    /// Not zero while something may be due within the current block.
    pub watch: u64,
    /// What the instructions in `counts` started from.
    pub bias: u64,
    /// The string elements that generated code has counted. One round can have more than a field of `counts` holds.
    pub elements: u64,
    /// Keeps other CPUs' words out of this cache line.
    _apart: [u64; 11],
}

impl Scoreboard {
    /// The instructions counted and not yet taken.
    pub fn instructions(&self) -> u64 {
        (self.counts & !FLAGS) / INSTRUCTION - self.bias
    }

    /// Clears the flags, and returns whether [`INSIDE`] was set.
    pub fn leave_block(&mut self) -> bool {
        let inside = self.counts & INSIDE != 0;
        self.counts &= !FLAGS;
        inside
    }

    /// Moves what has been counted into `tally`, all but `ahead`, which has yet to run.
    pub fn take(&mut self, ahead: u64, tally: &mut Tally) {
        let done = (self.counts & !FLAGS) - self.bias * INSTRUCTION - ahead;
        for (event, unit) in [(Event::Branches, BRANCH), (Event::Loads, LOAD), (Event::Stores, STORE)] {
            tally[event] += done / unit % LOAD;
        }
        let elements = std::mem::take(&mut self.elements);
        tally[Event::Loads] += elements % STORED_ELEMENT;
        tally[Event::Stores] += elements / STORED_ELEMENT;
        tally[Event::Instructions] += done / INSTRUCTION;
        self.counts -= done;
    }

    /// Just after [`Scoreboard::take`]: lets this many instructions retire before the plugin is called again.
    pub fn allow(&mut self, instructions: u64) {
        let bias = (LIMIT - 1).saturating_sub(instructions);
        self.counts = self.counts - self.bias * INSTRUCTION + bias * INSTRUCTION;
        self.bias = bias;
    }

    /// Uses up part of the allowance, for events that the word does not count.
    #[inline]
    pub fn spend(&mut self, instructions: u64) {
        let left = LIMIT.saturating_sub((self.counts & !FLAGS) / INSTRUCTION);
        self.bias += instructions.min(left);
        self.counts += instructions.min(left) * INSTRUCTION;
        self.watch |= u64::from(instructions >= left);
    }
}
