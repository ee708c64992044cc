//! Shared receive queues.

use super::{Call, checked};
use crate::ObjectKind as Kind;
use crate::abi::ioctl::*;
use crate::abi::verbs::*;
use crate::nic::{Nic, Srq};
use crate::sys::{Reply, require};

/// The one bit of `ibv_srq_attr_mask` that can be set: there is no resizing.
const LIMIT: u32 = 2;

pub(super) fn create(nic: &mut Nic, call: &Call) -> Reply {
    const BASIC: u64 = 0;
    require(
        nic.core.spec.max_srq > 0 && call.number(UVERBS_ATTR_CREATE_SRQ_TYPE)? == BASIC,
        libc::EOPNOTSUPP,
    )?;
    let pd =
        checked(nic, call, Kind::ProtectionDomain, call.handle(UVERBS_ATTR_CREATE_SRQ_PD_HANDLE)?)?;
    let (core, max_wr, max_sge) = (
        &mut nic.core,
        call.number32(UVERBS_ATTR_CREATE_SRQ_MAX_WR)?,
        call.number32(UVERBS_ATTR_CREATE_SRQ_MAX_SGE)?,
    );
    require(max_wr <= core.spec.max_srq_wr && max_sge <= core.spec.max_srq_sge, libc::EINVAL)?;
    let handle =
        core.objects.add(call.context, Kind::SharedReceiveQueue, core.spec.max_srq, &[pd])?;
    core.objects.get(call.context, Kind::SharedReceiveQueue, handle)?.user_handle =
        call.number(UVERBS_ATTR_CREATE_SRQ_USER_HANDLE)?;
    let ring = nic.driver.create_srq(core, call, handle, max_wr, max_sge)?;
    core.srqs.insert(handle, Srq { ring, pd, max_wr, max_sge, limit: 0 });
    call.set_handle(UVERBS_ATTR_CREATE_SRQ_HANDLE, handle)?;
    call.output(UVERBS_ATTR_CREATE_SRQ_RESP_MAX_WR, &max_wr.to_ne_bytes())?;
    call.output(UVERBS_ATTR_CREATE_SRQ_RESP_MAX_SGE, &max_sge.to_ne_bytes())
}

fn find<'a>(nic: &'a mut Nic, call: &Call, handle: u32) -> Reply<&'a mut Srq> {
    checked(nic, call, Kind::SharedReceiveQueue, handle)?;
    nic.core.srqs.get_mut(&handle).ok_or(libc::EINVAL)
}

pub(super) fn modify(nic: &mut Nic, call: &Call) -> Reply {
    let ib_uverbs_modify_srq { srq_handle, attr_mask: mask, srq_limit: limit, .. } =
        call.request()?;
    let srq = find(nic, call, srq_handle)?;
    require(mask & !LIMIT == 0, libc::EINVAL)?;
    if mask == LIMIT {
        require(limit <= srq.max_wr, libc::EINVAL)?;
        srq.limit = limit;
    }
    Ok(())
}

pub(super) fn query(nic: &mut Nic, call: &Call) -> Reply {
    let Srq { max_wr, max_sge, limit, .. } =
        *find(nic, call, call.request::<ib_uverbs_query_srq>()?.srq_handle)?;
    call.respond(&ib_uverbs_query_srq_resp { max_wr, max_sge, srq_limit: limit, _reserved: 0 })
}
