//! Protection domains, memory regions and address handles.

use super::{Call, checked};
use crate::ObjectKind as Kind;
use crate::abi::ioctl::*;
use crate::abi::verbs::*;
use crate::dma::{Dma, Rights};
use crate::nic::Nic;
use crate::nic::port::Address;
use crate::nic::regions::{LOCAL_WRITE, REMOTE_ATOMIC, REMOTE_WRITE, Region};
use crate::sys::{Reply, page_size, require};

/// Access flags that the kernel knows, and those that a device may ignore.
const KNOWN_ACCESS: u32 = 0x3ff;
const OPTIONAL_ACCESS: u32 = 0x3ff << 20;

pub(super) fn alloc_pd(nic: &mut Nic, call: &Call) -> Reply {
    let handle =
        nic.core.objects.add(call.context, Kind::ProtectionDomain, nic.core.spec.max_pd, &[])?;
    nic.driver.alloc_pd(&mut nic.core, call, handle)?;
    call.respond(&ib_uverbs_alloc_pd_resp { pd_handle: handle })
}

/// The checks that both kinds of registration make before they touch the memory.
fn check_region(nic: &Nic, start: u64, len: u64, iova: u64, access: u32) -> Reply {
    let (spec, page) = (&nic.core.spec, page_size() as u64);
    require(
        start % page == iova % page && access & !(KNOWN_ACCESS | OPTIONAL_ACCESS) == 0,
        libc::EINVAL,
    )?;
    require(
        access & (REMOTE_WRITE | REMOTE_ATOMIC) == 0 || access & LOCAL_WRITE != 0,
        libc::EINVAL,
    )?;
    require(access & !(spec.access_flags | OPTIONAL_ACCESS) == 0, libc::EOPNOTSUPP)?;
    require(
        (1..=spec.max_mr_size).contains(&len) && iova.checked_add(len - 1).is_some(),
        libc::EINVAL,
    )
}

/// Returns the handle and the key.
fn add_region(nic: &mut Nic, call: &Call, mut region: Region) -> Reply<(u32, u32)> {
    let pd = checked(nic, call, Kind::ProtectionDomain, region.pd)?;
    if region.access & IBV_ACCESS_ZERO_BASED != 0 {
        region.iova = 0;
    }
    let core = &mut nic.core;
    let handle = core.objects.add(call.context, Kind::MemoryRegion, core.spec.max_mr, &[pd])?;
    let key = core.regions.add(region);
    core.objects.get(call.context, Kind::MemoryRegion, handle)?.number = key;
    Ok((handle, key))
}

pub(super) fn register(nic: &mut Nic, call: &Call) -> Reply {
    let request: ib_uverbs_reg_mr = call.request()?;
    let (start, len, iova) = (request.start, request.length, request.hca_va);
    let (pd, access) = (request.pd_handle, request.access_flags);
    check_region(nic, start, len, iova, access)?;
    let is_paged = access & IBV_ACCESS_ON_DEMAND != 0;
    let locked = if is_paged { 0 } else { nic.core.locked.cost(start, len)? };
    let rights =
        if access & (LOCAL_WRITE | IBV_ACCESS_MW_BIND) == 0 { Rights::Read } else { Rights::Write };
    let memory = if is_paged {
        Dma::on_demand(start, len)?
    } else {
        Dma::pin(start, len, rights)?.guarded()
    };
    let (handle, key) = add_region(nic, call, Region { memory, iova, pd, access })?;
    nic.core.locked.charge(handle, locked);
    call.respond(&ib_uverbs_reg_mr_resp { mr_handle: handle, lkey: key, rkey: key })
}

/// Any file that can be mapped stands in for a dma-buf.
pub(super) fn register_dmabuf(nic: &mut Nic, call: &Call) -> Reply {
    call.understood_up_to(UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY)?;
    let (pd, offset, len, iova) = (
        call.handle(UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE)?,
        call.number(UVERBS_ATTR_REG_DMABUF_MR_OFFSET)?,
        call.number(UVERBS_ATTR_REG_DMABUF_MR_LENGTH)?,
        call.number(UVERBS_ATTR_REG_DMABUF_MR_IOVA)?,
    );
    let access = call.flags(UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS)?;
    check_region(nic, offset, len, iova, access)?;
    nic.driver.register_dmabuf(call)?;
    let memory = Dma::map(call.number32(UVERBS_ATTR_REG_DMABUF_MR_FD)? as i32, offset, len)?;
    let (handle, key) = add_region(nic, call, Region { memory, iova, pd, access })?;
    call.set_handle(UVERBS_ATTR_REG_DMABUF_MR_HANDLE, handle)?;
    call.output(UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY, &key.to_ne_bytes())?;
    call.output(UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY, &key.to_ne_bytes())
}

pub(super) fn create_ah(nic: &mut Nic, call: &Call) -> Reply {
    let ib_uverbs_create_ah { pd_handle, attr, .. } = call.request()?;
    let pd = checked(nic, call, Kind::ProtectionDomain, pd_handle)?;
    let to = Address {
        gid: attr.grh.dgid,
        flow_label: attr.grh.flow_label,
        source_gid_index: attr.grh.sgid_index,
        hop_limit: attr.grh.hop_limit,
        traffic_class: attr.grh.traffic_class,
        lid: attr.dlid,
        service_level: attr.sl,
        global: attr.is_global != 0,
        port: attr.port_num,
    };
    nic.core.check_address(&to)?;
    let handle =
        nic.core.objects.add(call.context, Kind::AddressHandle, nic.core.spec.max_ah, &[pd])?;
    nic.driver.create_ah(&mut nic.core, call, handle, pd, &to)?;
    call.respond(&ib_uverbs_create_ah_resp { ah_handle: handle })
}
