//! Contexts, and queries of the device, its ports and their GIDs.

use std::os::fd::AsRawFd;

use super::Call;
use crate::Gid;
use crate::abi::Plain;
use crate::abi::ioctl::*;
use crate::abi::verbs::*;
use crate::nic::Nic;
use crate::nic::events::EventPipe;
use crate::nic::port::{Layer, Port};
use crate::sys::{Reply, errno_of, require};

pub(super) fn get_context(nic: &mut Nic, call: &Call) -> Reply {
    const OPTIONAL_MR_ACCESS: u64 = 1;
    call.understood_up_to(UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT)?;
    nic.driver.get_context(&mut nic.core, call)?;
    call.output_if_asked(
        UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS,
        &nic.core.spec.comp_vectors.to_ne_bytes(),
    )?;
    call.output_if_asked(UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT, &OPTIONAL_MR_ACCESS.to_ne_bytes())?;
    nic.core.context(call.context)?.initialised = true;
    Ok(())
}

pub(super) fn alloc_async_fd(nic: &mut Nic, call: &Call) -> Reply {
    let (pipe, fd) = EventPipe::new(size_of::<ib_uverbs_async_event_desc>()).map_err(errno_of)?;
    call.set_handle(UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE, fd.as_raw_fd() as u32)?;
    call.new_fd.set(Some((fd, None)));
    nic.core.context(call.context)?.events = Some(pipe);
    Ok(())
}

/// Answers with `ib_uverbs_ex_query_device_resp`, which starts with the classic response.
pub(super) fn query(nic: &mut Nic, call: &Call) -> Reply {
    nic.driver.query_device(&mut nic.core, call)?;
    let (spec, guid) = (&nic.core.spec, nic.core.guid());
    let rd_atomic = u32::from(spec.max_rd_atomic);
    let base = ib_uverbs_query_device_resp {
        fw_ver: spec.firmware,
        node_guid: guid.into(),
        sys_image_guid: guid.into(),
        max_mr_size: spec.max_mr_size,
        page_size_cap: !0xfff,
        vendor_id: spec.vendor_id,
        vendor_part_id: spec.pci_device,
        max_qp: spec.max_qp,
        max_qp_wr: spec.max_qp_wr,
        device_cap_flags: spec.cap_flags as u32,
        max_sge: spec.max_sge,
        max_sge_rd: spec.max_sge_rd,
        max_cq: spec.max_cq,
        max_cqe: spec.max_cqe,
        max_mr: spec.max_mr,
        max_pd: spec.max_pd,
        max_qp_rd_atom: rd_atomic,
        max_res_rd_atom: rd_atomic * spec.max_qp,
        max_qp_init_rd_atom: rd_atomic,
        atomic_cap: spec.atomics.into(),
        max_ah: spec.max_ah,
        max_srq: spec.max_srq,
        max_srq_wr: spec.max_srq_wr,
        max_srq_sge: spec.max_srq_sge,
        max_pkeys: nic.core.ports[0].pkeys.len() as u16,
        local_ca_ack_delay: 16,
        phys_port_cnt: nic.core.ports.len() as u8,
        ..Default::default()
    };
    let room = call.len(UVERBS_ATTR_CORE_OUT);
    call.respond(&ib_uverbs_ex_query_device_resp {
        base,
        response_length: room.min(size_of::<ib_uverbs_ex_query_device_resp>()) as u32,
        odp_caps: spec.odp,
        timestamp_mask: if spec.clock_khz == 0 { 0 } else { u64::MAX >> 1 },
        hca_core_clock: spec.clock_khz,
        device_cap_flags_ex: spec.cap_flags,
        ..Default::default()
    })
}

/// The `ibv_mtu` for a size in bytes.
pub(crate) fn mtu_code(bytes: u32) -> u8 {
    (bytes / 128).checked_ilog2().unwrap_or(0) as u8
}

fn port_number(call: &Call, id: u16) -> Reply<u8> {
    call.number(id)?.try_into().map_err(|_| libc::EINVAL)
}

pub(super) fn query_port(nic: &mut Nic, call: &Call) -> Reply {
    const IP_BASED_GIDS: u32 = 1 << 26;
    const GRH_REQUIRED: u8 = 1;
    let (spec, port) =
        (&nic.core.spec, nic.core.port(port_number(call, UVERBS_ATTR_QUERY_PORT_PORT_NUM)?)?);
    const DISABLED: u8 = 3;
    const LINK_UP: u8 = 5;
    // The last speed that the older field has a bit for.
    const NDR: u32 = 128;
    let plain = ib_uverbs_query_port_resp {
        max_msg_sz: spec.max_message,
        gid_tbl_len: port.gids.len() as u32,
        pkey_tbl_len: port.pkeys.len() as u16,
        state: if port.up { IBV_PORT_ACTIVE } else { IBV_PORT_DOWN },
        max_mtu: mtu_code(4096),
        active_mtu: mtu_code(port.mtu),
        max_vl_num: 1,
        active_width: spec.width_and_speed.0,
        active_speed: spec.width_and_speed.1.min(NDR) as u8,
        phys_state: if port.up { LINK_UP } else { DISABLED },
        link_layer: port.layer as u8,
        ..Default::default()
    };
    let response = match port.layer {
        Layer::InfiniBand => {
            ib_uverbs_query_port_resp { lid: port.address, sm_lid: 1, subnet_timeout: 18, ..plain }
        }
        Layer::Ethernet => ib_uverbs_query_port_resp {
            port_cap_flags: IP_BASED_GIDS,
            flags: GRH_REQUIRED,
            ..plain
        },
        Layer::Unspecified => plain,
    };
    let response = ib_uverbs_query_port_resp_ex {
        legacy_resp: response,
        active_speed_ex: spec.width_and_speed.1,
        ..Default::default()
    };
    call.output(UVERBS_ATTR_QUERY_PORT_RESP, response.bytes())
}

/// Answers in units of 100 Mb/s, unless the kernel is one that lacks the method.
pub(super) fn query_speed(nic: &mut Nic, call: &Call) -> Reply {
    let mbps = nic.core.spec.port_speed.ok_or(libc::EPROTONOSUPPORT)?;
    let port = nic.core.port(port_number(call, UVERBS_ATTR_QUERY_PORT_SPEED_PORT_NUM)?)?;
    call.output(UVERBS_ATTR_QUERY_PORT_SPEED_RESP, (if port.up { mbps / 100 } else { 0 }).bytes())
}

fn gid_entry(gid: Gid, index: u32, number: u32, port: &Port) -> ib_uverbs_gid_entry {
    // A RoCE GID names a network interface. Only the loopback one is sure to exist.
    const LOOPBACK: u32 = 1;
    let name = port.interface.as_deref().and_then(|name| std::ffi::CString::new(name).ok());
    // SAFETY: the name is a C string.
    let named = name.map_or(0, |name| unsafe { libc::if_nametoindex(name.as_ptr()) });
    let interface = if port.layer == Layer::Ethernet { named.max(LOOPBACK) } else { 0 };
    ib_uverbs_gid_entry {
        gid: gid.address.octets(),
        gid_index: index,
        port_num: number,
        gid_type: gid.kind as u32,
        netdev_ifindex: interface,
    }
}

pub(super) fn query_gid(nic: &mut Nic, call: &Call) -> Reply {
    let (number, index) = (
        port_number(call, UVERBS_ATTR_QUERY_GID_ENTRY_PORT)?,
        call.number32(UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX)?,
    );
    require(call.flags(UVERBS_ATTR_QUERY_GID_ENTRY_FLAGS)? == 0, libc::EINVAL)?;
    let port = nic.core.port(number)?;
    let gid = port.gids.get(index as usize).ok_or(libc::EINVAL)?.ok_or(libc::ENODATA)?;
    call.output(
        UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY,
        gid_entry(gid, index, number.into(), port).bytes(),
    )
}

pub(super) fn query_gids(nic: &mut Nic, call: &Call) -> Reply {
    let size = call.number32(UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE)? as usize;
    let room = call.len(UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES);
    require(
        (1..=room).contains(&size) && call.flags(UVERBS_ATTR_QUERY_GID_TABLE_FLAGS)? == 0,
        libc::EINVAL,
    )?;
    let mut table = Vec::new();
    for (number, port) in (1..).zip(&nic.core.ports) {
        for (index, gid) in (0..).zip(&port.gids) {
            let Some(gid) = *gid else { continue };
            let end = table.len() + size;
            table.extend(gid_entry(gid, index, number, port).bytes());
            table.resize(end, 0);
        }
    }
    require(table.len() <= room, libc::EINVAL)?;
    call.output(UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES, &table)?;
    call.output(
        UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES,
        &((table.len() / size) as u64).to_ne_bytes(),
    )
}
