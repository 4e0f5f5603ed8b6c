//! A fresh machine in QEMU, for one run.

mod arguments;
mod cpu;
mod inbox;
mod output;
mod process;
mod rehearsal;
mod watch;
mod window;

use std::fs::File;
use std::path::Path;

use remote::{Connection, HostFiles, Request};
use setup::qemu::Qemu;

use crate::cli::MachineOptions;
use crate::{Error, Payload, image, note};
use arguments::Boot;
use cpu::Model;
use process::{Manner, Running, Streams, lend, unnamed_file};
pub use rehearsal::rehearse;
use window::Window;

/// What the kernel needs beside the files, in MiB.
const KERNEL_MEMORY: u64 = 48;

/// The QEMU to use, which must be able to load `plugin`.
pub fn find(machine: &MachineOptions, plugin: Option<&Path>) -> Result<Qemu, Error> {
    let search = || plugin.map_or_else(|| Qemu::find(false), Qemu::find_for);
    let qemu = machine.qemu.as_deref().map_or_else(search, Qemu::at)?;
    match qemu.too_old() {
        Some(version) if plugin.is_some() => Err(Error::OldQemu(version)),
        _ => Ok(qemu),
    }
}

/// Whether the machine will have the virtual PMU.
pub fn is_virtual(machine: &MachineOptions) -> Result<bool, Error> {
    Ok(matches!(Model::choose(machine, Path::new("/"))?, Model::Virtual { .. }))
}

/// Starts a machine that carries out `request`, whose files take `bytes`.
pub fn boot(
    machine: &MachineOptions,
    request: &mut Request,
    bytes: u64,
    host_files: Option<HostFiles>,
    payload: &Payload,
) -> Result<(Running, Connection), Error> {
    let model = Model::choose(machine, Path::new("/"))?;
    // The machine keeps each file's path, and its path on the host.
    let names: usize = request.files.iter().map(|(path, _)| 2 * path.len() + 32).sum();
    let header = link::bundle::header_memory(request.files.len(), names + request.script.len());
    let words = link::words::memory_needed(request.command.iter().chain(&request.env).map(String::as_str));
    let files = bytes.div_ceil(1 << 20) + ((header + words) >> 20) as u64;
    if machine.memory >> 20 < files + KERNEL_MEMORY {
        return Err(Error::Memory { files, needed: files + KERNEL_MEMORY });
    }
    let unpacked = payload.unpack()?;
    let qemu = find(machine, matches!(model, Model::Virtual { .. }).then_some(&unpacked.plugin()))?;
    request.settings.repeatable = model.is_repeatable(machine);

    let medium = if machine.uefi { disk(request, payload)? } else { bundle(request)? };
    let lent = lend(&medium).map_err(Error::Start)?;
    let boot = match machine.uefi {
        true => Boot::Uefi { firmware: qemu.uefi_firmware()?, disk: lent },
        false => Boot::Direct { kernel: unpacked.kernel(), bundle: lent },
    };
    let (streams, paths) = Streams::new().map_err(Error::Start)?;
    let mut command = qemu.command();
    command.args(arguments::arguments(machine, &model, &unpacked.plugin(), &boot, &paths));
    let window = host_files.as_ref().map(|_| Window::new()).transpose().map_err(Error::Start)?;
    if let Some(window) = &window {
        command.args(window.arguments().map_err(Error::Start)?);
    }
    // Only the QEMU that can load the plugin is sure to have the device.
    let inbox = match model {
        Model::Virtual { .. } => inbox::attach(&mut command).map_err(Error::Start)?,
        Model::Host | Model::Bare => None,
    };
    if machine.verbose {
        note(format_args!("{command:?}"));
    }
    // The user's arguments may stop the machine on purpose, as for a debugger.
    let idle_is_hang = request.settings.repeatable && machine.qemu_arg.is_empty();
    let manner = Manner { idle_is_hang, is_kvm: model == Model::Host, verbose: machine.verbose };
    let (running, connection) = Running::start(command, streams, manner).map_err(Error::Start)?;
    if let Some((window, files)) = window.zip(host_files) {
        let controls = connection.controls();
        window.serve(files, move |error| controls.abort(format!("cannot serve the host's files: {error}")));
    }
    Ok((running, connection.with_inbox(inbox)))
}

fn bundle(request: &Request) -> Result<File, Error> {
    let mut file = unnamed_file("bundle").map_err(Error::Start)?;
    request.write_bundle(&mut file)?;
    Ok(file)
}

fn disk(request: &Request, payload: &Payload) -> Result<File, Error> {
    let folder = tempfile::tempdir().map_err(remote::Error::Temporary)?;
    let path = folder.path().join("disk");
    image::write_request(&path, request, None, payload)?;
    File::open(&path).map_err(Error::reading(&path))
}
