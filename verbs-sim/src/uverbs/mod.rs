//! The kernel's side of the uverbs interface: decodes each command, and carries it out.
//!
//! Layouts are those of the kernel's `ib_user_verbs.h` and `ib_user_ioctl_cmds.h`. A command is an
//! ioctl method, or a classic write command inside the `INVOKE_WRITE` method.

mod call;
mod cq;
mod device;
mod memory;
mod qp;
mod srq;
pub(crate) mod transitions;

use std::os::fd::{IntoRawFd, RawFd};

pub(crate) use call::{Call, copy_in};
pub(crate) use device::mtu_code;

use crate::ObjectKind as Kind;
use crate::nic::Nic;
use crate::sys::{Fields, Reply, require};

/// The attributes of `INVOKE_WRITE`.
const REQUEST: u16 = 0;
const RESPONSE: u16 = 1;
const WRITE_COMMAND: u16 = 2;
const EXTENDED: u32 = 1 << 31;

type Handler = fn(&mut Nic, &Call) -> Reply;

/// Object, method, name and handler.
const METHODS: &[(u16, u16, &str, Handler)] = &[
    (0, 2, "query_port", device::query_port),
    (0, 3, "get_context", device::get_context),
    (0, 5, "query_gid_table", device::query_gid_table),
    (0, 6, "query_gid", device::query_gid),
    (1, 0, "dealloc_pd", |nic, call| destroy(nic, call, Kind::ProtectionDomain)),
    (3, 0, "create_cq", cq::create),
    (3, 1, "destroy_cq", cq::destroy),
    (4, 0, "create_qp", qp::create),
    (4, 1, "destroy_qp", |nic, call| destroy(nic, call, Kind::QueuePair)),
    (5, 0, "create_srq", srq::create),
    (5, 1, "destroy_srq", |nic, call| destroy(nic, call, Kind::SharedReceiveQueue)),
    (6, 0, "destroy_ah", |nic, call| destroy(nic, call, Kind::AddressHandle)),
    (7, 1, "dereg_mr", |nic, call| destroy(nic, call, Kind::MemoryRegion)),
    (7, 4, "reg_dmabuf_mr", memory::register_dmabuf),
    (16, 0, "alloc_async_fd", device::alloc_async_fd),
];

/// Write command, the least sizes of its request and response, name and handler.
const WRITES: &[(u32, usize, usize, &str, Handler)] = &[
    (1, 8, 176, "query_device", device::query),
    (EXTENDED | 1, 8, 184, "query_device", device::query),
    (3, 8, 4, "alloc_pd", memory::alloc_pd),
    (4, 4, 0, "dealloc_pd", |nic, call| destroy(nic, call, Kind::ProtectionDomain)),
    (5, 56, 4, "create_ah", memory::create_ah),
    (8, 4, 0, "destroy_ah", |nic, call| destroy(nic, call, Kind::AddressHandle)),
    (9, 40, 12, "reg_mr", memory::register),
    (13, 4, 0, "dereg_mr", |nic, call| destroy(nic, call, Kind::MemoryRegion)),
    (17, 8, 4, "create_comp_channel", cq::create_channel),
    (19, 16, 8, "resize_cq", cq::resize),
    (25, 16, 128, "query_qp", qp::query),
    (26, 112, 0, "modify_qp", qp::modify),
    (EXTENDED | 26, 112, 0, "modify_qp", qp::modify),
    (33, 16, 0, "modify_srq", srq::modify),
    (34, 16, 16, "query_srq", srq::query),
];

/// Whether a fault can be aimed at commands of this name.
pub(crate) fn is_command_name(name: &str) -> bool {
    let names = METHODS.iter().map(|method| method.2).chain(WRITES.iter().map(|write| write.3));
    names.chain([OTHER]).any(|known| known == name)
}

/// The name of every vendor method and unknown command.
const OTHER: &str = "other";

fn decode(call: &Call) -> Reply<(&'static str, Handler)> {
    if (call.object, call.method) != (0, 0) {
        let known = METHODS.iter().find(|m| (m.0, m.1) == (call.object, call.method));
        return Ok(known
            .map_or((OTHER, |nic, call| nic.driver.method(&mut nic.core, call)), |m| (m.2, m.3)));
    }
    let command = call.number32(WRITE_COMMAND)?;
    let Some(&(_, request, response, name, handler)) = WRITES.iter().find(|w| w.0 == command)
    else {
        return Ok((OTHER, |_, _| Err(libc::EOPNOTSUPP)));
    };
    // This is also the answer that libibverbs probes for when it opens a device.
    require(call.len(REQUEST) >= request && call.len(RESPONSE) >= response, libc::ENOSPC)?;
    Ok((name, handler))
}

/// Carries out the command at `header`. Returns the completion channel that it opened, if any.
pub(crate) fn ioctl(nic: &mut Nic, context: u32, header: u64) -> Reply<Option<(RawFd, u32)>> {
    let initialised = nic.core.context(context)?.initialised;
    let call = Call::read(context, header)?;
    require(call.driver_id == nic.core.spec.driver_id, libc::EINVAL)?;
    let (name, handler) = decode(&call)?;
    require(initialised != (name == "get_context"), libc::EINVAL)?;
    nic.core.faults.command(name)?;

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

/// Destroys an object, by a method or by a write command.
fn destroy(nic: &mut Nic, call: &Call, kind: Kind) -> Reply {
    let by_write = call.object == 0;
    let handle = if by_write { call.input(REQUEST)?.u32(0) } else { call.handle(0)? };
    let read = nic.core.destroy(call.context, kind, handle)?;
    call.output_if_asked(RESPONSE, &read.asynchronous.to_ne_bytes())
}

/// Checks that the library may use `handle` as an object of this kind.
fn checked(nic: &mut Nic, call: &Call, kind: Kind, handle: u32) -> Reply<u32> {
    nic.core.objects.get(call.context, kind, handle).map(|_| handle).map_err(|_| libc::EINVAL)
}
