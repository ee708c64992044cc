//! Prefetching for regions that are paged on demand.

use super::{Call, checked};
use crate::ObjectKind as Kind;
use crate::abi::Plain;
use crate::abi::ioctl::*;
use crate::abi::verbs::*;
use crate::dma::Rights;
use crate::nic::Nic;
use crate::nic::regions::{LOCAL_READ, LOCAL_WRITE};
use crate::sys::{Reply, require};
use crate::transport::Sge;

/// The work is done at once. Without the flag that waits for it, only the keys' errors are reported.
pub(super) fn advise(nic: &mut Nic, call: &Call) -> Reply {
    require(nic.core.spec.odp.general_caps != 0, libc::EOPNOTSUPP)?;
    let pd = call.handle(UVERBS_ATTR_ADVISE_MR_PD_HANDLE)?;
    let pd = checked(nic, call, Kind::ProtectionDomain, pd)?;
    let advice = call.number32(UVERBS_ATTR_ADVISE_MR_ADVICE)?;
    let flags = call.flags(UVERBS_ATTR_ADVISE_MR_FLAGS)?;
    let list = call.input_bytes(UVERBS_ATTR_ADVISE_MR_SGE_LIST)?;
    let is_list = !list.is_empty() && list.len().is_multiple_of(size_of::<ib_uverbs_sge>());
    require(is_list && flags & !IB_UVERBS_ADVISE_MR_FLAG_FLUSH == 0, libc::EINVAL)?;
    let rights = match advice {
        IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH => Some(Rights::Read),
        IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE => Some(Rights::Write),
        IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT => None,
        _ => return Err(libc::EOPNOTSUPP),
    };

    let regions = &nic.core.regions;
    for sge in list.chunks(size_of::<ib_uverbs_sge>()).map(ib_uverbs_sge::read) {
        let region = regions.get(sge.lkey).filter(|it| it.access & IBV_ACCESS_ON_DEMAND != 0);
        let region = region.ok_or(libc::ENOENT)?;
        let is_allowed = rights != Some(Rights::Write) || region.access & LOCAL_WRITE != 0;
        require(region.pd == pd && is_allowed, libc::EPERM)?;
        let range = Sge { address: sge.addr, len: sge.length, key: sge.lkey };
        let is_done = regions.reach(pd, range, LOCAL_READ).is_some_and(|(memory, at)| {
            rights.is_none_or(|rights| memory.fault_in(at, sge.length as usize, rights))
        });
        require(is_done || flags == 0, libc::EFAULT)?;
    }
    Ok(())
}
