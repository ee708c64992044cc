//! Creating, modifying and querying queue pairs.

use super::device::mtu_code;
use super::transitions::{self as mask, is_allowed};
use super::{Call, checked};
use crate::ObjectKind as Kind;
use crate::abi::Plain;
use crate::abi::ioctl::*;
use crate::abi::verbs::*;
use crate::devices::NewQp;
use crate::nic::port::Address;
use crate::nic::qp::{Capacity, Qp, QpAttr, Service, State};
use crate::nic::{Core, Nic};
use crate::sys::{Reply, require};

const SIGNAL_ALL: u32 = 1 << 12;
/// QP numbers and packet sequence numbers have 24 bits.
const LOW_24: u32 = 0xff_ffff;

fn encode_capacity(capacity: Capacity) -> ib_uverbs_qp_cap {
    ib_uverbs_qp_cap {
        max_send_wr: capacity.send_wr,
        max_recv_wr: capacity.recv_wr,
        max_send_sge: capacity.send_sge,
        max_recv_sge: capacity.recv_sge,
        max_inline_data: capacity.inline,
    }
}

fn decode_capacity(cap: ib_uverbs_qp_cap) -> Capacity {
    Capacity {
        send_wr: cap.max_send_wr,
        recv_wr: cap.max_recv_wr,
        send_sge: cap.max_send_sge,
        recv_sge: cap.max_recv_sge,
        inline: cap.max_inline_data,
    }
}

pub(super) fn create(nic: &mut Nic, call: &Call) -> Reply {
    let pd =
        checked(nic, call, Kind::ProtectionDomain, call.handle(UVERBS_ATTR_CREATE_QP_PD_HANDLE)?)?;
    let send_cq = checked(
        nic,
        call,
        Kind::CompletionQueue,
        call.handle(UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE)?,
    )?;
    let recv_cq = checked(
        nic,
        call,
        Kind::CompletionQueue,
        call.handle(UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE)?,
    )?;
    let srq = call
        .has(UVERBS_ATTR_CREATE_QP_SRQ_HANDLE)
        .then(|| {
            checked(
                nic,
                call,
                Kind::SharedReceiveQueue,
                call.handle(UVERBS_ATTR_CREATE_QP_SRQ_HANDLE)?,
            )
        })
        .transpose()?;
    let (core, flags) = (&mut nic.core, call.flags(UVERBS_ATTR_CREATE_QP_FLAGS)?);
    let mut new = NewQp {
        number: core.free_qp_number()?,
        qp_type: call.number32(UVERBS_ATTR_CREATE_QP_TYPE)?,
        pd,
        send_cq,
        recv_cq,
        has_srq: srq.is_some(),
        signal_all: flags & SIGNAL_ALL != 0,
        flags: flags & !SIGNAL_ALL,
        capacity: decode_capacity(call.input(UVERBS_ATTR_CREATE_QP_CAP)?),
        handle: 0,
    };
    let parents = [&[pd, send_cq, recv_cq], srq.as_slice()].concat();
    new.handle = core.objects.add(call.context, Kind::QueuePair, core.spec.max_qp, &parents)?;
    let object = core.objects.get(call.context, Kind::QueuePair, new.handle)?;
    (object.number, object.user_handle) =
        (new.number, call.number(UVERBS_ATTR_CREATE_QP_USER_HANDLE)?);
    let (service, rings) = nic.driver.create_qp(core, call, &mut new)?;
    core.add_qp(&new, service, srq, rings);
    call.set_handle(UVERBS_ATTR_CREATE_QP_HANDLE, new.handle)?;
    call.output(UVERBS_ATTR_CREATE_QP_RESP_CAP, encode_capacity(new.capacity).bytes())?;
    // A DC target learns its number on reaching RTR.
    let number = if service == Service::Dct { 0 } else { new.number };
    call.output(UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, number.bytes())
}

fn number_of(core: &mut Core, call: &Call, handle: u32) -> Reply<u32> {
    core.objects
        .get(call.context, Kind::QueuePair, handle)
        .map(|o| o.number)
        .map_err(|_| libc::EINVAL)
}

pub(super) fn modify(nic: &mut Nic, call: &Call) -> Reply {
    let request: ib_uverbs_modify_qp = call.request()?;
    let Nic { core, driver } = nic;
    let number = number_of(core, call, request.qp_handle)?;
    let modify = |core: &mut Core, qp: &mut Qp| {
        let mut next = apply(core, qp, &request)?;
        driver.modify_qp(core, call, qp, &mut next)?;
        core.transition(qp, next);
        // Only the extended command has a response.
        let response_length = size_of::<ib_uverbs_ex_modify_qp_resp>() as u32;
        let response = ib_uverbs_ex_modify_qp_resp { comp_mask: 0, response_length };
        call.output_if_asked(UVERBS_ATTR_CORE_OUT, response.bytes())
    };
    core.with_qp(number, modify).unwrap_or(Err(libc::EINVAL))
}

/// The QP's attributes after a modify, if that is valid.
fn apply(core: &Core, qp: &Qp, request: &ib_uverbs_modify_qp) -> Reply<QpAttr> {
    use State::{Draining, Error, Init, Reset, Rtr, Rts, SendError};
    let given = request.attr_mask;
    let has = |bit| given & bit != 0;
    require(!has(core.spec.unmodifiable), libc::EOPNOTSUPP)?;
    let mut next = qp.attr.clone();
    if has(mask::STATE) {
        let states = [Reset, Init, Rtr, Rts, Draining, SendError, Error];
        next.state = *states.get(usize::from(request.qp_state)).ok_or(libc::EINVAL)?;
    }
    require(is_allowed(qp.service, qp.attr.state, next.state, given), libc::EINVAL)?;
    require(
        !has(mask::CURRENT_STATE) || request.cur_qp_state == qp.attr.state as u8,
        libc::EINVAL,
    )?;
    if has(mask::PKEY_INDEX) {
        next.pkey_index = request.pkey_index;
        require(usize::from(next.pkey_index) < core.ports[0].pkeys.len(), libc::EINVAL)?;
    }

    for (bit, value, bits, field) in [
        (mask::QKEY, request.qkey, u32::MAX, &mut next.qkey),
        (mask::RQ_PSN, request.rq_psn, LOW_24, &mut next.rq_psn),
        (mask::SQ_PSN, request.sq_psn, LOW_24, &mut next.sq_psn),
        (mask::DEST_QP, request.dest_qp_num, LOW_24, &mut next.dest_qp),
        (mask::ACCESS, request.qp_access_flags, u32::MAX, &mut next.access),
    ] {
        if has(bit) {
            *field = value & bits;
        }
    }
    // The kernel does not check the narrow fields; they lose their upper bits.
    for (bit, value, bits, field) in [
        (mask::MAX_RD_ATOMIC, request.max_rd_atomic, 0xff, &mut next.max_rd_atomic),
        (mask::MAX_DEST_RD_ATOMIC, request.max_dest_rd_atomic, 0xff, &mut next.max_dest_rd_atomic),
        (mask::MIN_RNR_TIMER, request.min_rnr_timer, 31, &mut next.min_rnr_timer),
        (mask::PORT, request.port_num, 0xff, &mut next.port),
        (mask::TIMEOUT, request.timeout, 31, &mut next.timeout),
        (mask::RETRY_COUNT, request.retry_cnt, 7, &mut next.retry_count),
        (mask::RNR_RETRY, request.rnr_retry, 7, &mut next.rnr_retry),
    ] {
        if has(bit) {
            *field = value & bits;
        }
    }
    require(
        next.max_rd_atomic.max(next.max_dest_rd_atomic) <= core.spec.max_rd_atomic,
        libc::EINVAL,
    )?;
    next.notify_drained = has(mask::NOTIFY_DRAINED) && request.en_sqd_async_notify != 0;
    if has(mask::PORT) {
        core.port(next.port)?;
    }
    if has(mask::MTU) {
        let largest = if core.spec.mtu_8192 { 6 } else { 5 };
        require((1..=largest).contains(&request.path_mtu), libc::EINVAL)?;
        next.mtu = 128 << request.path_mtu;
    }
    if has(mask::PATH) {
        next.path = Address {
            gid: request.dest.dgid,
            flow_label: request.dest.flow_label,
            lid: request.dest.dlid,
            source_gid_index: request.dest.sgid_index,
            hop_limit: request.dest.hop_limit,
            traffic_class: request.dest.traffic_class,
            service_level: request.dest.sl,
            global: request.dest.is_global != 0,
            port: request.dest.port_num,
        };
        core.check_address(&next.path)?;
        next.port = next.path.port;
    }
    Ok(next)
}

pub(super) fn query(nic: &mut Nic, call: &Call) -> Reply {
    let request: ib_uverbs_query_qp = call.request()?;
    let number = number_of(&mut nic.core, call, request.qp_handle)?;
    require(request.attr_mask & nic.core.spec.unqueryable == 0, libc::EOPNOTSUPP)?;
    let qp = nic.core.qps.get(&number).and_then(Option::as_ref).ok_or(libc::EINVAL)?;
    let (attr, path) = (&qp.attr, &qp.attr.path);
    let dest = ib_uverbs_qp_dest {
        dgid: path.gid,
        flow_label: path.flow_label,
        dlid: path.lid,
        sgid_index: path.source_gid_index,
        hop_limit: path.hop_limit,
        traffic_class: path.traffic_class,
        sl: path.service_level,
        is_global: path.global.into(),
        port_num: path.port,
        ..Default::default()
    };
    call.respond(&ib_uverbs_query_qp_resp {
        dest,
        max_send_wr: qp.capacity.send_wr,
        max_recv_wr: qp.capacity.recv_wr,
        max_send_sge: qp.capacity.send_sge,
        max_recv_sge: qp.capacity.recv_sge,
        max_inline_data: qp.capacity.inline,
        qkey: attr.qkey,
        rq_psn: attr.rq_psn,
        sq_psn: attr.sq_psn,
        dest_qp_num: attr.dest_qp,
        qp_access_flags: attr.access,
        pkey_index: attr.pkey_index,
        qp_state: attr.state as u8,
        cur_qp_state: attr.state as u8,
        path_mtu: mtu_code(attr.mtu),
        sq_draining: (attr.state == State::Draining && !qp.requests.is_empty()).into(),
        max_rd_atomic: attr.max_rd_atomic,
        max_dest_rd_atomic: attr.max_dest_rd_atomic,
        min_rnr_timer: attr.min_rnr_timer,
        port_num: attr.port,
        timeout: attr.timeout,
        retry_cnt: attr.retry_count,
        rnr_retry: attr.rnr_retry,
        sq_sig_all: qp.signal_all.into(),
        ..Default::default()
    })
}
