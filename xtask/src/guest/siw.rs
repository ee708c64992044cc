//! The one change to the source of the guest's siw module.
//!
//! In Linux 6.12, `siw_accept` sends the MPA reply, and only then hands the socket to the queue
//! pair. What arrives in between stays unread until more arrives. So a client that sends one message
//! and waits for the answer hangs if the accepting thread is held up just there, as it is now and
//! then on a busy host. The gap is inside one system call, so no program can close it.

use anyhow::{Context, Result};
use std::fs;
use std::path::Path;

/// Part of the name of the guest's directory in the cache. Raise it with any edit to the patch.
pub const REVISION: u32 = 1;

const FUNCTION: &str = "\nint siw_accept(";
const HAND_OVER: &str = "siw_qp_socket_assoc(cep, qp);\n";
const READ_WHAT_HAS_ARRIVED: &str = "\
    \t\tlock_sock(cep->sock->sk);\n\
    \t\tsiw_qp_llp_data_ready(cep->sock->sk);\n\
    \t\trelease_sock(cep->sock->sk);\n";

/// Has `siw_accept`, in the source in `directory`, read the socket once it has handed it over.
pub fn patch(directory: &Path) -> Result<()> {
    let file = directory.join("siw_cm.c");
    let mut source = fs::read_to_string(&file)?;
    let at = after_hand_over(&source)
        .context("siw_accept has changed: see whether it still needs xtask/src/guest/siw.rs")?;
    source.insert_str(at, READ_WHAT_HAS_ARRIVED);
    Ok(fs::write(file, source)?)
}

fn after_hand_over(source: &str) -> Option<usize> {
    let start = source.find(FUNCTION)?;
    let (body, _) = source[start..].split_once("\n}\n")?;
    Some(start + body.find(HAND_OVER)? + HAND_OVER.len())
}
