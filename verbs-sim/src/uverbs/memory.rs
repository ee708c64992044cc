//! Protection domains, memory regions and address handles.

use super::{Call, REQUEST, RESPONSE, checked};
use crate::ObjectKind as Kind;
use crate::dma::{Dma, Rights};
use crate::nic::Nic;
use crate::nic::port::Address;
use crate::nic::regions::{LOCAL_WRITE, REMOTE_ATOMIC, REMOTE_WRITE, Region};
use crate::sys::{Fields, Record, Reply, page_size, require};

/// Access flags that the kernel knows, and those that a device may ignore.
const KNOWN_ACCESS: u32 = 0x3ff;
const OPTIONAL_ACCESS: u32 = 0x3ff << 20;
const WINDOW_BIND: u32 = 1 << 4;
const ZERO_BASED: u32 = 1 << 5;

pub(super) fn alloc_pd(nic: &mut Nic, call: &Call) -> Reply {
    let handle =
        nic.core.objects.add(call.context, Kind::ProtectionDomain, nic.core.spec.max_pd, &[])?;
    nic.driver.alloc_pd(&mut nic.core, call, handle)?;
    call.output(RESPONSE, &handle.to_ne_bytes())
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
    if region.access & ZERO_BASED != 0 {
        region.iova = 0;
    }
    let core = &mut nic.core;
    let handle = core.objects.add(call.context, Kind::MemoryRegion, core.spec.max_mr, &[pd])?;
    let key = core.regions.add(region);
    core.objects.get(call.context, Kind::MemoryRegion, handle)?.number = key;
    Ok((handle, key))
}

pub(super) fn register(nic: &mut Nic, call: &Call) -> Reply {
    let request = call.input(REQUEST)?;
    let (start, len, iova) = (request.u64(8), request.u64(16), request.u64(24));
    let (pd, access) = (request.u32(32), request.u32(36));
    check_region(nic, start, len, iova, access)?;
    let locked = nic.core.locked.cost(start, len)?;
    let rights =
        if access & (LOCAL_WRITE | WINDOW_BIND) == 0 { Rights::Read } else { Rights::Write };
    let memory = Dma::pin(start, len, rights)?.guarded();
    let (handle, key) = add_region(nic, call, Region { memory, iova, pd, access })?;
    nic.core.locked.charge(handle, locked);
    call.output(RESPONSE, &Record::<12>::new().u32(0, handle).u32(4, key).u32(8, key).0)
}

/// Any file that can be mapped stands in for a dma-buf.
pub(super) fn register_dmabuf(nic: &mut Nic, call: &Call) -> Reply {
    call.understood_up_to(8)?;
    let (pd, offset, len, iova) =
        (call.handle(1)?, call.number(2)?, call.number(3)?, call.number(4)?);
    let access = call.flags(6)?;
    check_region(nic, offset, len, iova, access)?;
    let memory = Dma::map(call.number32(5)? as i32, offset, len)?;
    let (handle, key) = add_region(nic, call, Region { memory, iova, pd, access })?;
    call.set_handle(0, handle)?;
    call.output(7, &key.to_ne_bytes())?;
    call.output(8, &key.to_ne_bytes())
}

pub(super) fn create_ah(nic: &mut Nic, call: &Call) -> Reply {
    let request = call.input(REQUEST)?;
    let pd = checked(nic, call, Kind::ProtectionDomain, request.u32(16))?;
    let to = Address {
        gid: request.array(24),
        flow_label: request.u32(40),
        source_gid_index: request.u8(44),
        hop_limit: request.u8(45),
        traffic_class: request.u8(46),
        lid: request.u16(48),
        service_level: request.u8(50),
        global: request.u8(53) != 0,
        port: request.u8(54),
    };
    nic.core.check_address(&to)?;
    let handle =
        nic.core.objects.add(call.context, Kind::AddressHandle, nic.core.spec.max_ah, &[pd])?;
    nic.driver.create_ah(&mut nic.core, call, handle, pd, &to)?;
    call.output(RESPONSE, &handle.to_ne_bytes())
}
