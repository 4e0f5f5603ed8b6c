//! The PC round the processors: what ACPI says of it, its clocks, interrupts, PCI and power.

mod acpi;
pub mod clocks;
pub mod irq;
pub mod pci;
pub mod power;

pub use acpi::{FirmwareConsole, board, discover};
