//! A PC's own screen, keyboard and USB stick. The drivers are in the `devices` crate; this gives them
//! their registers, and offers them to the shell.

pub mod screen;
mod stick;

use alloc::boxed::Box;
use core::task::Waker;

use devices::results::Identity;

/// What [`devices`] found: the screen with its keyboard, and the results area.
pub type Found = (Option<Box<dyn shell::Screen>>, Option<Box<dyn shell::Results>>);

/// Starts the keyboard, whose keys wake `shell`, and looks for the results area with that identity.
/// Without an identity, USB is left to the firmware.
pub fn devices(shell: Waker, results: Option<Identity>) -> Found {
    // USB first: until the firmware has given it up, it may be posing as a PS/2 keyboard.
    let results = results.and_then(stick::find);
    (screen::with_keyboard(shell), results)
}
