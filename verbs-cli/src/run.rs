//! `verbs --sim DEVICE run`: any program on simulated devices.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder};
use std::hash::{DefaultHasher, Hasher};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};

use crate::output;

static LIBRARY: &[u8] = verbs_sim_embed::preload_library!();
const NAME: &str = "libverbs_sim_preload.so";

#[derive(clap::Args)]
pub struct Args {
    /// The program and its arguments. It and each of its children get devices of their own
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

/// Becomes the command, so that signals and the exit status are its own.
pub fn run(args: &Args, devices: &str) -> Result<ExitCode> {
    verbs_sim::check_device_list(devices).context("--sim")?;
    let (program, arguments) = args.command.split_first().context("no command")?;
    let (directory, mut command) = (unpack()?, Command::new(program));
    command.args(arguments).env("VERBS_SIM", devices);
    let text = directory.to_string_lossy();
    ensure!(!text.contains([':', ';', '$']), "the loader cannot use {text}: set XDG_CACHE_HOME");
    // A space ends an entry of LD_PRELOAD, but not of the search path.
    if text.contains(' ') {
        command.env("LD_LIBRARY_PATH", appended("LD_LIBRARY_PATH", directory.as_ref()));
        command.env("LD_PRELOAD", appended("LD_PRELOAD", NAME.as_ref()));
    } else {
        command.env("LD_PRELOAD", appended("LD_PRELOAD", directory.join(NAME).as_ref()));
    }
    let error = command.exec();
    output::note(format_args!("error: cannot run {}: {error}", program.display()));
    Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }))
}

fn appended(variable: &str, entry: &OsStr) -> OsString {
    let list = env::var_os(variable).filter(|list| !list.is_empty());
    list.as_deref().into_iter().chain([entry]).collect::<Vec<_>>().join(OsStr::new(":"))
}

/// Puts the library in the user's cache, where it outlasts this process, and returns its directory.
fn unpack() -> Result<PathBuf> {
    ensure!(!LIBRARY.is_empty(), "this `verbs` was not built by cargo, and lacks {NAME}");
    let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")));
    let cache = cache.context("the simulator's library needs a place: set XDG_CACHE_HOME")?;
    let mut hasher = DefaultHasher::new();
    hasher.write(LIBRARY);
    let directory = cache.join(format!("rdma-verbs/preload-{:016x}", hasher.finish()));
    write_once(&directory).with_context(|| {
        format!("cannot write {NAME} to {}; XDG_CACHE_HOME moves it", directory.display())
    })?;
    Ok(directory)
}

/// Other processes may be doing the same, or have the library mapped, so it appears by a rename.
fn write_once(directory: &Path) -> std::io::Result<()> {
    let library = directory.join(NAME);
    if fs::read(&library).is_ok_and(|bytes| bytes == LIBRARY) {
        return Ok(());
    }
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    let draft = directory.join(format!(".{}", std::process::id()));
    let written = fs::write(&draft, LIBRARY).and_then(|()| fs::rename(&draft, library));
    written.inspect_err(|_| _ = fs::remove_file(&draft))
}
