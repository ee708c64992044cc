//! The kernel's side of the uverbs interface: decodes each command, and carries it out.
//!
//! A command is an ioctl method, or a classic write command inside the `INVOKE_WRITE` method.

mod call;
mod commands;
mod cq;
mod device;
mod memory;
mod paging;
mod qp;
mod srq;
pub(crate) mod transitions;

use std::os::fd::{IntoRawFd, RawFd};

pub(crate) use call::{Call, copy_in};
pub(crate) use commands::is_command_name;
pub(crate) use device::mtu_code;

use crate::ObjectKind as Kind;
use crate::nic::Nic;
use crate::sys::{Reply, require};

/// Carries out the command at `header`. Returns the completion channel that it opened, if any.
pub(crate) fn ioctl(nic: &mut Nic, context: u32, header: u64) -> Reply<Option<(RawFd, u32)>> {
    let initialised = nic.core.context(context)?.initialised;
    let call = Call::read(context, header)?;
    require(call.driver_id == nic.core.spec.driver_id, libc::EINVAL)?;
    let (name, own_name, handler) = commands::decode(&call, &*nic.driver)?;
    require(initialised != (name == "get_context"), libc::EINVAL)?;
    nic.core.faults.vendor_command(name, own_name)?;

    nic.catch_up();
    let before = nic.core.objects.last_handle;
    let outcome = handler(nic, &call);
    if outcome.is_err() {
        for handle in (before + 1..=nic.core.objects.last_handle).rev() {
            nic.core.discard(handle);
        }
    }
    nic.bury();
    nic.core.publish();
    outcome?;
    let given = call.new_fd.take().map(|(fd, channel)| (fd.into_raw_fd(), channel));
    Ok(given.and_then(|(fd, channel)| Some((fd, channel?))))
}

/// Checks that the library may use `handle` as an object of this kind.
fn checked(nic: &mut Nic, call: &Call, kind: Kind, handle: u32) -> Reply<u32> {
    nic.core.objects.get(call.context, kind, handle).map(|_| handle).map_err(|_| libc::EINVAL)
}
