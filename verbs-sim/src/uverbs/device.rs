//! Contexts, and queries of the device, its ports and their GIDs.

use std::os::fd::AsRawFd;

use super::{Call, RESPONSE};
use crate::Gid;
use crate::nic::Nic;
use crate::nic::events::EventPipe;
use crate::nic::port::{Layer, Port};
use crate::sys::{Record, Reply, errno_of, require};

const GID_ENTRY: usize = 32;

pub(super) fn get_context(nic: &mut Nic, call: &Call) -> Reply {
    const OPTIONAL_MR_ACCESS: u64 = 1;
    call.understood_up_to(1)?;
    nic.driver.get_context(&mut nic.core, call)?;
    call.output_if_asked(0, &nic.core.spec.comp_vectors.to_ne_bytes())?;
    call.output_if_asked(1, &OPTIONAL_MR_ACCESS.to_ne_bytes())?;
    nic.core.context(call.context)?.initialised = true;
    Ok(())
}

pub(super) fn alloc_async_fd(nic: &mut Nic, call: &Call) -> Reply {
    let (pipe, fd) = EventPipe::new(16).map_err(errno_of)?;
    call.set_handle(0, fd.as_raw_fd() as u32)?;
    call.new_fd.set(Some((fd, None)));
    nic.core.context(call.context)?.events = Some(pipe);
    Ok(())
}

/// Answers with `ib_uverbs_ex_query_device_resp`, which starts with the classic response.
pub(super) fn query(nic: &mut Nic, call: &Call) -> Reply {
    nic.driver.query_device(&mut nic.core, call)?;
    let (spec, guid) = (&nic.core.spec, nic.core.guid());
    let rd_atomic = u32::from(spec.max_rd_atomic);
    let mut response = Record::<304>::new();
    response.u64(0, spec.firmware).be64(8, guid).be64(16, guid);
    response.u64(24, spec.max_mr_size).u64(32, !0xfff);
    for (at, value) in [
        (40, spec.vendor_id),
        (44, spec.pci_device),
        (52, spec.max_qp),
        (56, spec.max_qp_wr),
        (60, spec.cap_flags as u32),
        (64, spec.max_sge),
        (68, spec.max_sge_rd),
        (72, spec.max_cq),
        (76, spec.max_cqe),
        (80, spec.max_mr),
        (84, spec.max_pd),
        (88, rd_atomic),
        (96, rd_atomic * spec.max_qp),
        (100, rd_atomic),
        (108, spec.atomics.into()),
        (144, spec.max_ah),
        (156, spec.max_srq),
        (160, spec.max_srq_wr),
        (164, spec.max_srq_sge),
        (180, call.len(RESPONSE).min(304) as u32),
    ] {
        response.u32(at, value);
    }
    // P_Keys, the acknowledgement delay, and ports.
    response
        .u16(168, nic.core.ports[0].pkeys.len() as u16)
        .u8(170, 16)
        .u8(171, nic.core.ports.len() as u8);
    let timestamp_mask = if spec.clock_khz == 0 { 0 } else { u64::MAX >> 1 };
    response.u64(208, timestamp_mask).u64(216, spec.clock_khz).u64(224, spec.cap_flags);
    call.output(RESPONSE, &response.0)
}

/// The `ibv_mtu` for a size in bytes.
pub(crate) fn mtu_code(bytes: u32) -> u8 {
    (bytes / 128).checked_ilog2().unwrap_or(0) as u8
}

fn port_number(call: &Call) -> Reply<u8> {
    call.number(0)?.try_into().map_err(|_| libc::EINVAL)
}

pub(super) fn query_port(nic: &mut Nic, call: &Call) -> Reply {
    const IP_BASED_GIDS: u32 = 1 << 26;
    const GRH_REQUIRED: u8 = 1;
    let (spec, port) = (&nic.core.spec, nic.core.port(port_number(call)?)?);
    // ACTIVE and LinkUp, or DOWN and Disabled.
    let (state, physical) = if port.up { (4, 5) } else { (1, 3) };
    let mut response = Record::<48>::new();
    response
        .u32(4, spec.max_message)
        .u32(16, port.gids.len() as u32)
        .u16(20, port.pkeys.len() as u16);
    response.u8(26, state).u8(27, mtu_code(4096)).u8(28, mtu_code(port.mtu)).u8(30, 1);
    response.u8(34, spec.width_and_speed.0).u8(35, spec.width_and_speed.1);
    response.u8(36, physical).u8(37, port.layer as u8);
    match port.layer {
        // The LID, the subnet manager's, and the subnet timeout.
        Layer::InfiniBand => response.u16(22, port.address).u16(24, 1).u8(32, 18),
        Layer::Ethernet => response.u32(0, IP_BASED_GIDS).u8(38, GRH_REQUIRED),
        Layer::Unspecified => &mut response,
    };
    call.output(1, &response.0)
}

fn gid_entry(gid: Gid, index: u32, number: u32, port: &Port) -> [u8; GID_ENTRY] {
    // A RoCE GID names a network interface. Only the loopback one is sure to exist.
    const LOOPBACK: u32 = 1;
    let name = port.interface.as_deref().and_then(|name| std::ffi::CString::new(name).ok());
    // SAFETY: the name is a C string.
    let named = name.map_or(0, |name| unsafe { libc::if_nametoindex(name.as_ptr()) });
    let interface = if port.layer == Layer::Ethernet { named.max(LOOPBACK) } else { 0 };
    let mut entry = Record::new();
    entry.bytes(0, &gid.address.octets()).u32(16, index).u32(20, number);
    entry.u32(24, gid.kind as u32).u32(28, interface).0
}

pub(super) fn query_gid(nic: &mut Nic, call: &Call) -> Reply {
    let (number, index) = (port_number(call)?, call.number32(1)?);
    require(call.flags(2)? == 0, libc::EINVAL)?;
    let port = nic.core.port(number)?;
    let gid = port.gids.get(index as usize).ok_or(libc::EINVAL)?.ok_or(libc::ENODATA)?;
    call.output(3, &gid_entry(gid, index, number.into(), port))
}

pub(super) fn query_gid_table(nic: &mut Nic, call: &Call) -> Reply {
    let size = call.number32(0)? as usize;
    require((1..=call.len(2)).contains(&size) && call.flags(1)? == 0, libc::EINVAL)?;
    let mut table = Vec::new();
    for (number, port) in (1..).zip(&nic.core.ports) {
        for (index, gid) in (0..).zip(&port.gids) {
            let Some(gid) = *gid else { continue };
            let end = table.len() + size;
            table.extend(gid_entry(gid, index, number, port));
            table.resize(end, 0);
        }
    }
    require(table.len() <= call.len(2), libc::EINVAL)?;
    call.output(2, &table)?;
    call.output(3, &((table.len() / size) as u64).to_ne_bytes())
}
