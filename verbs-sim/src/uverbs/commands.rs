//! The table of commands: their numbers, their names for faults, and their handlers.

use std::mem::offset_of;

use super::{Call, cq, device, memory, paging, qp, srq};
use crate::ObjectKind as Kind;
use crate::abi::Plain;
use crate::abi::ioctl::*;
use crate::abi::verbs::*;
use crate::devices::Driver;
use crate::nic::Nic;
use crate::sys::{Reply, require};

type Handler = fn(&mut Nic, &Call) -> Reply;

/// Object, method, name and handler.
const METHODS: &[(u16, u16, &str, Handler)] = &[
    (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_PORT, "query_port", device::query_port),
    (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_PORT_SPEED, "query_port_speed", device::query_speed),
    (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT, "get_context", device::get_context),
    (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_TABLE, "query_gid_table", device::query_gids),
    (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_ENTRY, "query_gid", device::query_gid),
    (UVERBS_OBJECT_PD, UVERBS_METHOD_PD_DESTROY, "dealloc_pd", |nic, call| {
        destroy(nic, call, Kind::ProtectionDomain, call.handle(UVERBS_ATTR_DESTROY_PD_HANDLE)?)
            .map(drop)
    }),
    (UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_CREATE, "create_cq", cq::create),
    (UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_DESTROY, "destroy_cq", cq::destroy),
    (UVERBS_OBJECT_QP, UVERBS_METHOD_QP_CREATE, "create_qp", qp::create),
    (UVERBS_OBJECT_QP, UVERBS_METHOD_QP_DESTROY, "destroy_qp", |nic, call| {
        let handle = call.handle(UVERBS_ATTR_DESTROY_QP_HANDLE)?;
        let events = destroy(nic, call, Kind::QueuePair, handle)?;
        call.output_if_asked(UVERBS_ATTR_DESTROY_QP_RESP, events.bytes())
    }),
    (UVERBS_OBJECT_SRQ, UVERBS_METHOD_SRQ_CREATE, "create_srq", srq::create),
    (UVERBS_OBJECT_SRQ, UVERBS_METHOD_SRQ_DESTROY, "destroy_srq", |nic, call| {
        let handle = call.handle(UVERBS_ATTR_DESTROY_SRQ_HANDLE)?;
        let events = destroy(nic, call, Kind::SharedReceiveQueue, handle)?;
        call.output_if_asked(UVERBS_ATTR_DESTROY_SRQ_RESP, events.bytes())
    }),
    (UVERBS_OBJECT_AH, UVERBS_METHOD_AH_DESTROY, "destroy_ah", |nic, call| {
        destroy(nic, call, Kind::AddressHandle, call.handle(UVERBS_ATTR_DESTROY_AH_HANDLE)?)
            .map(drop)
    }),
    (UVERBS_OBJECT_MR, UVERBS_METHOD_MR_DESTROY, "dereg_mr", |nic, call| {
        destroy(nic, call, Kind::MemoryRegion, call.handle(UVERBS_ATTR_DESTROY_MR_HANDLE)?)
            .map(drop)
    }),
    (UVERBS_OBJECT_MR, UVERBS_METHOD_REG_DMABUF_MR, "reg_dmabuf_mr", memory::register_dmabuf),
    (UVERBS_OBJECT_MR, UVERBS_METHOD_ADVISE_MR, "advise_mr", paging::advise),
    (
        UVERBS_OBJECT_ASYNC_EVENT,
        UVERBS_METHOD_ASYNC_EVENT_ALLOC,
        "alloc_async_fd",
        device::alloc_async_fd,
    ),
];

/// A classic command, with the least sizes of its request and its response.
struct Write {
    command: u32,
    request: usize,
    response: usize,
    name: &'static str,
    handler: Handler,
}

const fn write<Request, Response>(command: u32, name: &'static str, handler: Handler) -> Write {
    Write { command, request: size_of::<Request>(), response: size_of::<Response>(), name, handler }
}

/// The least of an extended response: up to its `response_length`.
type ExtendedDevice = [u8; offset_of!(ib_uverbs_ex_query_device_resp, odp_caps)];

#[rustfmt::skip]
const WRITES: &[Write] = &[
    write::<ib_uverbs_query_device, ib_uverbs_query_device_resp>(
        IB_USER_VERBS_CMD_QUERY_DEVICE, "query_device", device::query),
    write::<ib_uverbs_ex_query_device, ExtendedDevice>(
        IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_CMD_QUERY_DEVICE, "query_device", device::query),
    write::<ib_uverbs_alloc_pd, ib_uverbs_alloc_pd_resp>(
        IB_USER_VERBS_CMD_ALLOC_PD, "alloc_pd", memory::alloc_pd),
    write::<ib_uverbs_dealloc_pd, ()>(IB_USER_VERBS_CMD_DEALLOC_PD, "dealloc_pd", |nic, call| {
        let handle = call.request::<ib_uverbs_dealloc_pd>()?.pd_handle;
        destroy(nic, call, Kind::ProtectionDomain, handle).map(drop)
    }),
    write::<ib_uverbs_create_ah, ib_uverbs_create_ah_resp>(
        IB_USER_VERBS_CMD_CREATE_AH, "create_ah", memory::create_ah),
    write::<ib_uverbs_destroy_ah, ()>(IB_USER_VERBS_CMD_DESTROY_AH, "destroy_ah", |nic, call| {
        let handle = call.request::<ib_uverbs_destroy_ah>()?.ah_handle;
        destroy(nic, call, Kind::AddressHandle, handle).map(drop)
    }),
    write::<ib_uverbs_reg_mr, ib_uverbs_reg_mr_resp>(
        IB_USER_VERBS_CMD_REG_MR, "reg_mr", memory::register),
    write::<ib_uverbs_dereg_mr, ()>(IB_USER_VERBS_CMD_DEREG_MR, "dereg_mr", |nic, call| {
        let handle = call.request::<ib_uverbs_dereg_mr>()?.mr_handle;
        destroy(nic, call, Kind::MemoryRegion, handle).map(drop)
    }),
    write::<ib_uverbs_create_comp_channel, ib_uverbs_create_comp_channel_resp>(
        IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL, "create_comp_channel", cq::create_channel),
    write::<ib_uverbs_resize_cq, ib_uverbs_resize_cq_resp>(
        IB_USER_VERBS_CMD_RESIZE_CQ, "resize_cq", cq::resize),
    write::<ib_uverbs_query_qp, ib_uverbs_query_qp_resp>(
        IB_USER_VERBS_CMD_QUERY_QP, "query_qp", qp::query),
    write::<ib_uverbs_modify_qp, ()>(IB_USER_VERBS_CMD_MODIFY_QP, "modify_qp", qp::modify),
    write::<ib_uverbs_modify_qp, ()>(
        IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_CMD_MODIFY_QP, "modify_qp", qp::modify),
    write::<ib_uverbs_modify_srq, ()>(IB_USER_VERBS_CMD_MODIFY_SRQ, "modify_srq", srq::modify),
    write::<ib_uverbs_query_srq, ib_uverbs_query_srq_resp>(
        IB_USER_VERBS_CMD_QUERY_SRQ, "query_srq", srq::query),
];

/// The name that all vendor methods and unknown commands share.
const OTHER: &str = "other";

/// Whether a fault can be aimed at commands of this name.
pub(crate) fn is_command_name(name: &str, driver: &dyn Driver) -> bool {
    let common = METHODS.iter().map(|method| method.2).chain(WRITES.iter().map(|write| write.name));
    common.chain(driver.methods().iter().map(|method| method.2)).chain([OTHER]).any(|n| n == name)
}

/// The command's name, the name that only it has, and its handler.
pub(super) fn decode(
    call: &Call,
    driver: &dyn Driver,
) -> Reply<(&'static str, &'static str, Handler)> {
    let method = (call.object, call.method);
    if let Some(&(.., name, handler)) = METHODS.iter().find(|m| (m.0, m.1) == method) {
        return Ok((name, name, handler));
    }
    if method != (UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE) {
        let own = driver.methods().iter().find(|m| (m.0, m.1) == method).map_or(OTHER, |m| m.2);
        return Ok((OTHER, own, |nic, call| nic.driver.method(&mut nic.core, call)));
    }
    let command = call.number32(UVERBS_ATTR_WRITE_CMD)?;
    let Some(write) = WRITES.iter().find(|write| write.command == command) else {
        return Ok((OTHER, OTHER, |_, _| Err(libc::EOPNOTSUPP)));
    };
    // This is also the answer that libibverbs probes for when it opens a device.
    let (request, response) = (call.len(UVERBS_ATTR_CORE_IN), call.len(UVERBS_ATTR_CORE_OUT));
    require(request >= write.request && response >= write.response, libc::ENOSPC)?;
    Ok((write.name, write.name, write.handler))
}

/// Destroys an object, and counts the asynchronous events of it that the program has read.
fn destroy(nic: &mut Nic, call: &Call, kind: Kind, handle: u32) -> Reply<u32> {
    nic.core.destroy(call.context, kind, handle).map(|read| read.asynchronous)
}
