//! Running out of file descriptors, which rdma-core reports as a missing device, provider or file.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;

use crate::error::{Error, ErrorExt, ErrorKind, Result};

/// With fewer to spare, a call into rdma-core may have failed for want of them. It holds up to four
/// at once, and a simulated device takes as many again.
const NEEDED: usize = 8;

/// Fails with `DescriptorLimit` unless the process can open `count` more descriptors.
pub fn require(count: usize) -> Result<()> {
    let open = |_| File::options().read(true).custom_flags(libc::O_PATH).open("/");
    match (0..count).map(open).collect::<Result<Vec<_>, _>>() {
        Err(error) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {
            Err(Error::from_io("open", &error))
        }
        _ => Ok(()),
    }
}

/// The error for a shortage of descriptors, if there is one now.
pub fn shortage() -> Option<Error> {
    require(NEEDED).err()
}

/// Replaces the error of a call that opens files, if the process is short of descriptors.
pub fn blame(error: Error) -> Error {
    if error.kind() == ErrorKind::DescriptorLimit {
        return error;
    }
    shortage().map_or_else(|| error.clone(), |shortage| shortage.in_place_of(&error))
}

/// Says which limit `EMFILE` or `ENFILE` stands for.
pub(crate) fn explain(error: Error) -> Error {
    if error.errno() == Some(libc::ENFILE) {
        let error = error.because("the system has run out of file descriptors");
        return error.with_remedy("raise the sysctl fs.file-max");
    }
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the pointer is to a live local.
    unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) };
    let limit = limit.rlim_cur;
    error
        .because(format_args!("the process has run out of file descriptors; its limit is {limit}"))
        .with_remedy(
            "raise it with `ulimit -n`, LimitNOFILE= in a systemd unit, or `--ulimit nofile=` for \
             a container",
        )
}
