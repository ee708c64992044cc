//! rdma-core's fork protection.

use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::{ErrorKind, ForkStatus, Library};

test!(protection_that_is_asked_for_first_is_on_or_not_needed, Reliable, !Memcheck);
fn protection_that_is_asked_for_first_is_on_or_not_needed(env: &Env) -> Result {
    let library = Library::system()?;
    let is_needed = library.fork_status()? != ForkStatus::UNNEEDED;
    library.fork_init()?;
    let expected = if is_needed { ForkStatus::ENABLED } else { ForkStatus::UNNEEDED };
    assert_eq!(library.fork_status()?, expected);

    let Pair { mut worker, a, b, .. } = super::dropped_in_child(Pair::new(env)?);
    library.fork_init()?;
    ping(&mut worker, a, b)
}

test!(protection_cannot_be_turned_on_under_an_open_device, Ud, !Memcheck);
fn protection_cannot_be_turned_on_under_an_open_device(env: &Env) -> Result {
    let (_context, library) = (env.open()?, Library::system()?);
    let before = library.fork_status()?;
    match before {
        ForkStatus::DISABLED => {
            refused(library.fork_init(), ErrorKind::InvalidState, &["RDMAV_FORK_SAFE"]);
        }
        _ => library.fork_init()?,
    }
    assert_eq!(library.fork_status()?, before);
    Ok(())
}
