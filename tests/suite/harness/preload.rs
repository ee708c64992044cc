//! Gives another program a simulated device. xtask compiles this file too.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::process::Command;

/// The name of the shared library that puts the simulator into a process.
pub const LIBRARY: &str = "libverbs_sim_preload.so";

/// Gives `command`, and each of its children, a `device` on `fabric`. `library` is [`LIBRARY`].
pub fn simulate(command: &mut Command, library: &Path, device: &str, fabric: &str) {
    command.env("VERBS_SIM", device).env("VERBS_SIM_FABRIC", fabric);
    match library.parent() {
        // A space ends an entry of LD_PRELOAD, but not of the search path.
        Some(directory) if directory.to_string_lossy().contains(' ') => {
            append(command, "LD_LIBRARY_PATH", directory.as_ref());
            append(command, "LD_PRELOAD", LIBRARY.as_ref());
        }
        _ => append(command, "LD_PRELOAD", library.as_ref()),
    }
}

fn append(command: &mut Command, name: &str, entry: &OsStr) {
    let chosen = command.get_envs().find(|(variable, _)| *variable == name);
    let list = chosen.map_or_else(|| std::env::var_os(name), |(_, list)| list.map(OsString::from));
    let entries = list.as_deref().filter(|list| !list.is_empty()).into_iter().chain([entry]);
    let list = entries.collect::<Vec<_>>().join(OsStr::new(":"));
    command.env(name, list);
}
