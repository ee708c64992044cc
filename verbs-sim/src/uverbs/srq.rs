//! Shared receive queues.

use super::{Call, REQUEST, RESPONSE, checked};
use crate::ObjectKind as Kind;
use crate::nic::{Nic, Srq};
use crate::sys::{Fields, Record, Reply, require};

// The attributes of the method that creates an SRQ.
const HANDLE: u16 = 0;
const PD: u16 = 1;
const USER_HANDLE: u16 = 4;
const MAX_WR: u16 = 5;
const MAX_SGE: u16 = 6;
const TYPE: u16 = 9;
const GRANTED_WR: u16 = 11;
const GRANTED_SGE: u16 = 12;

/// The one bit of `ibv_srq_attr_mask` that can be set: there is no resizing.
const LIMIT: u32 = 2;

pub(super) fn create(nic: &mut Nic, call: &Call) -> Reply {
    const BASIC: u64 = 0;
    require(nic.core.spec.max_srq > 0 && call.number(TYPE)? == BASIC, libc::EOPNOTSUPP)?;
    let pd = checked(nic, call, Kind::ProtectionDomain, call.handle(PD)?)?;
    let (core, max_wr, max_sge) = (&mut nic.core, call.number32(MAX_WR)?, call.number32(MAX_SGE)?);
    require(max_wr <= core.spec.max_srq_wr && max_sge <= core.spec.max_srq_sge, libc::EINVAL)?;
    let handle =
        core.objects.add(call.context, Kind::SharedReceiveQueue, core.spec.max_srq, &[pd])?;
    core.objects.get(call.context, Kind::SharedReceiveQueue, handle)?.user_handle =
        call.number(USER_HANDLE)?;
    let ring = nic.driver.create_srq(core, call, handle, max_wr, max_sge)?;
    core.srqs.insert(handle, Srq { ring, pd, max_wr, max_sge, limit: 0 });
    call.set_handle(HANDLE, handle)?;
    call.output(GRANTED_WR, &max_wr.to_ne_bytes())?;
    call.output(GRANTED_SGE, &max_sge.to_ne_bytes())
}

fn find<'a>(nic: &'a mut Nic, call: &Call, handle: u32) -> Reply<&'a mut Srq> {
    checked(nic, call, Kind::SharedReceiveQueue, handle)?;
    nic.core.srqs.get_mut(&handle).ok_or(libc::EINVAL)
}

pub(super) fn modify(nic: &mut Nic, call: &Call) -> Reply {
    let request = call.input(REQUEST)?;
    let (srq, mask, limit) = (find(nic, call, request.u32(0))?, request.u32(4), request.u32(12));
    require(mask & !LIMIT == 0, libc::EINVAL)?;
    if mask == LIMIT {
        require(limit <= srq.max_wr, libc::EINVAL)?;
        srq.limit = limit;
    }
    Ok(())
}

pub(super) fn query(nic: &mut Nic, call: &Call) -> Reply {
    let srq = find(nic, call, call.input(REQUEST)?.u32(8))?;
    call.output(
        RESPONSE,
        &Record::<16>::new().u32(0, srq.max_wr).u32(4, srq.max_sge).u32(8, srq.limit).0,
    )
}
