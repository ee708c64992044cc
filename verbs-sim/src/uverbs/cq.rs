//! Completion queues and completion channels.

use super::Call;
use crate::ObjectKind as Kind;
use crate::abi::Plain;
use crate::abi::ioctl::*;
use crate::abi::verbs::*;
use crate::devices::NewCq;
use crate::nic::Nic;
use crate::nic::events::{Cq, EventPipe};
use crate::sys::{Reply, errno_of, require};

const TIMESTAMPS: u32 = 1;
const IGNORE_OVERRUN: u32 = 2;

pub(super) fn create_channel(nic: &mut Nic, call: &Call) -> Reply {
    let (pipe, fd) = EventPipe::new(size_of::<ib_uverbs_comp_event_desc>()).map_err(errno_of)?;
    let handle = nic.core.objects.add(call.context, Kind::CompletionChannel, u32::MAX, &[])?;
    call.respond(&ib_uverbs_create_comp_channel_resp { fd: pipe.fd as u32 })?;
    call.new_fd.set(Some((fd, Some(handle))));
    nic.core.channels.insert(handle, pipe);
    Ok(())
}

pub(super) fn create(nic: &mut Nic, call: &Call) -> Reply {
    let core = &mut nic.core;
    let (entries, user_handle, flags) = (
        call.number32(UVERBS_ATTR_CREATE_CQ_CQE)?,
        call.number(UVERBS_ATTR_CREATE_CQ_USER_HANDLE)?,
        call.flags(UVERBS_ATTR_CREATE_CQ_FLAGS)?,
    );
    require((1..=core.spec.max_cqe).contains(&entries), libc::EINVAL)?;
    require(
        call.number32(UVERBS_ATTR_CREATE_CQ_COMP_VECTOR)? < core.spec.comp_vectors,
        libc::EINVAL,
    )?;
    require(flags & !(TIMESTAMPS | IGNORE_OVERRUN) == 0, libc::EINVAL)?;
    let channel = call.has(UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL).then(|| {
        let fd = call.handle(UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL)? as i32;
        core.channels
            .iter()
            .find(|(_, pipe)| pipe.fd == fd)
            .map(|(&handle, _)| handle)
            .ok_or(libc::EBADF)
    });
    let channel = channel.transpose()?;
    let handle = core.objects.add(
        call.context,
        Kind::CompletionQueue,
        core.spec.max_cq,
        channel.as_slice(),
    )?;
    core.objects.get(call.context, Kind::CompletionQueue, handle)?.user_handle = user_handle;
    let ignore_overrun = flags & IGNORE_OVERRUN != 0;
    let mut new = NewCq { handle, entries, ignore_overrun };
    let ring = nic.driver.create_cq(core, call, &mut new)?;
    core.cqs.insert(handle, Cq { ring, channel, user_handle, events: 0, overrun: false });
    call.set_handle(UVERBS_ATTR_CREATE_CQ_HANDLE, handle)?;
    call.output(UVERBS_ATTR_CREATE_CQ_RESP_CQE, &new.entries.to_ne_bytes())
}

pub(super) fn resize(nic: &mut Nic, call: &Call) -> Reply {
    let ib_uverbs_resize_cq { cq_handle: handle, cqe: entries, .. } = call.request()?;
    nic.core.objects.get(call.context, Kind::CompletionQueue, handle)?;
    require((1..=nic.core.spec.max_cqe).contains(&entries), libc::EINVAL)?;
    let granted = nic.core.cqs.get_mut(&handle).ok_or(libc::EINVAL)?.ring.resize(
        &mut nic.core.locked,
        call,
        entries,
    )?;
    call.respond(&ib_uverbs_resize_cq_resp { cqe: granted, ..Default::default() })
}

pub(super) fn destroy(nic: &mut Nic, call: &Call) -> Reply {
    let read = nic.core.destroy(
        call.context,
        Kind::CompletionQueue,
        call.handle(UVERBS_ATTR_DESTROY_CQ_HANDLE)?,
    )?;
    let response = ib_uverbs_destroy_cq_resp {
        comp_events_reported: read.completion,
        async_events_reported: read.asynchronous,
    };
    call.output(UVERBS_ATTR_DESTROY_CQ_RESP, response.bytes())
}
