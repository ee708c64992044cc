//! Completion queues and completion channels.

use super::{Call, REQUEST, RESPONSE};
use crate::ObjectKind as Kind;
use crate::devices::NewCq;
use crate::nic::Nic;
use crate::nic::events::{Cq, EventPipe};
use crate::sys::{Fields, Record, Reply, errno_of, require};

// The attributes of the method that creates a CQ.
const HANDLE: u16 = 0;
const ENTRIES: u16 = 1;
const USER_HANDLE: u16 = 2;
const CHANNEL: u16 = 3;
const VECTOR: u16 = 4;
const FLAGS: u16 = 5;
const GRANTED: u16 = 6;

const TIMESTAMPS: u32 = 1;
const IGNORE_OVERRUN: u32 = 2;

pub(super) fn create_channel(nic: &mut Nic, call: &Call) -> Reply {
    let (pipe, fd) = EventPipe::new(8).map_err(errno_of)?;
    let handle = nic.core.objects.add(call.context, Kind::CompletionChannel, u32::MAX, &[])?;
    call.output(RESPONSE, &pipe.fd.to_ne_bytes())?;
    call.new_fd.set(Some((fd, Some(handle))));
    nic.core.channels.insert(handle, pipe);
    Ok(())
}

pub(super) fn create(nic: &mut Nic, call: &Call) -> Reply {
    let core = &mut nic.core;
    let (entries, user_handle, flags) =
        (call.number32(ENTRIES)?, call.number(USER_HANDLE)?, call.flags(FLAGS)?);
    require((1..=core.spec.max_cqe).contains(&entries), libc::EINVAL)?;
    require(call.number32(VECTOR)? < core.spec.comp_vectors, libc::EINVAL)?;
    require(flags & !(TIMESTAMPS | IGNORE_OVERRUN) == 0, libc::EINVAL)?;
    let channel = call.has(CHANNEL).then(|| {
        let fd = call.handle(CHANNEL)? as i32;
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
    call.set_handle(HANDLE, handle)?;
    call.output(GRANTED, &new.entries.to_ne_bytes())
}

pub(super) fn resize(nic: &mut Nic, call: &Call) -> Reply {
    let request = call.input(REQUEST)?;
    let (handle, entries) = (request.u32(8), request.u32(12));
    nic.core.objects.get(call.context, Kind::CompletionQueue, handle)?;
    require((1..=nic.core.spec.max_cqe).contains(&entries), libc::EINVAL)?;
    let granted = nic.core.cqs.get_mut(&handle).ok_or(libc::EINVAL)?.ring.resize(
        &mut nic.core.locked,
        call,
        entries,
    )?;
    call.output(RESPONSE, &granted.to_ne_bytes())
}

pub(super) fn destroy(nic: &mut Nic, call: &Call) -> Reply {
    let read = nic.core.destroy(call.context, Kind::CompletionQueue, call.handle(HANDLE)?)?;
    call.output(RESPONSE, &Record::<8>::new().u32(0, read.completion).u32(4, read.asynchronous).0)
}
