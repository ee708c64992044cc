//! Creating, modifying and querying queue pairs.

use std::collections::VecDeque;

use super::device::mtu_code;
use super::transitions::{self as mask, is_allowed};
use super::{Call, REQUEST, RESPONSE, checked};
use crate::ObjectKind as Kind;
use crate::devices::NewQp;
use crate::nic::port::Address;
use crate::nic::qp::{Capacity, Qp, QpAttr, Service, State};
use crate::nic::{Core, Nic};
use crate::sys::{Fields, Record, Reply, require};

// The attributes of the method that creates a QP.
const HANDLE: u16 = 0;
const PD: u16 = 2;
const SRQ: u16 = 3;
const SEND_CQ: u16 = 4;
const RECV_CQ: u16 = 5;
const USER_HANDLE: u16 = 7;
const CAPACITY: u16 = 8;
const TYPE: u16 = 9;
const FLAGS: u16 = 10;
const GRANTED: u16 = 13;
const NUMBER: u16 = 14;

const SIGNAL_ALL: u32 = 1 << 12;
/// QP numbers and packet sequence numbers have 24 bits.
const LOW_24: u32 = 0xff_ffff;

fn free_number(core: &mut Core) -> Reply<u32> {
    let all = core.spec.qp_numbers.clone();
    let first = if core.spec.reuses_qp_numbers { all.start } else { core.next_qp };
    let number = (first..all.end).chain(all.start..first).find(|n| !core.qps.contains_key(n));
    let number = number.ok_or(libc::ENOMEM)?;
    core.next_qp = number + 1;
    Ok(number)
}

fn encode_capacity(capacity: Capacity) -> Vec<u8> {
    let Capacity { send_wr, recv_wr, send_sge, recv_sge, inline } = capacity;
    [send_wr, recv_wr, send_sge, recv_sge, inline].map(u32::to_ne_bytes).concat()
}

pub(super) fn create(nic: &mut Nic, call: &Call) -> Reply {
    let pd = checked(nic, call, Kind::ProtectionDomain, call.handle(PD)?)?;
    let send_cq = checked(nic, call, Kind::CompletionQueue, call.handle(SEND_CQ)?)?;
    let recv_cq = checked(nic, call, Kind::CompletionQueue, call.handle(RECV_CQ)?)?;
    let srq = call
        .has(SRQ)
        .then(|| checked(nic, call, Kind::SharedReceiveQueue, call.handle(SRQ)?))
        .transpose()?;
    let (core, flags, sizes) = (&mut nic.core, call.flags(FLAGS)?, call.input(CAPACITY)?);
    let [send_wr, recv_wr, send_sge, recv_sge, inline] = [0, 4, 8, 12, 16].map(|at| sizes.u32(at));
    let mut new = NewQp {
        number: free_number(core)?,
        qp_type: call.number32(TYPE)?,
        pd,
        send_cq,
        recv_cq,
        has_srq: srq.is_some(),
        signal_all: flags & SIGNAL_ALL != 0,
        flags: flags & !SIGNAL_ALL,
        capacity: Capacity { send_wr, recv_wr, send_sge, recv_sge, inline },
        handle: 0,
    };
    let parents = [&[pd, send_cq, recv_cq], srq.as_slice()].concat();
    new.handle = core.objects.add(call.context, Kind::QueuePair, core.spec.max_qp, &parents)?;
    let object = core.objects.get(call.context, Kind::QueuePair, new.handle)?;
    (object.number, object.user_handle) = (new.number, call.number(USER_HANDLE)?);
    let (service, rings) = nic.driver.create_qp(core, call, &mut new)?;
    let qp = Qp {
        handle: new.handle,
        number: new.number,
        service,
        pd,
        send_cq,
        recv_cq,
        srq,
        capacity: new.capacity,
        signal_all: new.signal_all,
        attr: QpAttr::default(),
        rings,
        requests: VecDeque::new(),
        incoming: Vec::new(),
        heard: false,
        in_active_list: false,
        in_failed_list: false,
    };
    core.qps.insert(new.number, Some(Box::new(qp)));
    call.set_handle(HANDLE, new.handle)?;
    call.output(GRANTED, &encode_capacity(new.capacity))?;
    // A DC target learns its number on reaching RTR.
    call.output(NUMBER, &if service == Service::Dct { 0 } else { new.number }.to_ne_bytes())
}

fn number_of(core: &mut Core, call: &Call, handle: u32) -> Reply<u32> {
    core.objects
        .get(call.context, Kind::QueuePair, handle)
        .map(|o| o.number)
        .map_err(|_| libc::EINVAL)
}

pub(super) fn modify(nic: &mut Nic, call: &Call) -> Reply {
    let request = call.input(REQUEST)?;
    let Nic { core, driver } = nic;
    let number = number_of(core, call, request.u32(64))?;
    let modify = |core: &mut Core, qp: &mut Qp| {
        let mut next = apply(core, qp, &request)?;
        driver.modify_qp(core, call, qp, &mut next)?;
        core.transition(qp, next);
        // The extended command's response: an empty mask, and its own length.
        call.output_if_asked(RESPONSE, &Record::<8>::new().u32(4, 8).0)
    };
    core.with_qp(number, modify).unwrap_or(Err(libc::EINVAL))
}

/// The QP's attributes after an `ib_uverbs_modify_qp`, if that is valid.
fn apply(core: &Core, qp: &Qp, request: &[u8]) -> Reply<QpAttr> {
    use State::{Draining, Error, Init, Reset, Rtr, Rts, SendError};
    let given = request.u32(68);
    let has = |bit| given & bit != 0;
    require(!has(core.spec.unmodifiable), libc::EOPNOTSUPP)?;
    let mut next = qp.attr.clone();
    if has(mask::STATE) {
        let states = [Reset, Init, Rtr, Rts, Draining, SendError, Error];
        next.state = *states.get(usize::from(request.u8(96))).ok_or(libc::EINVAL)?;
    }
    require(is_allowed(qp.service, qp.attr.state, next.state, given), libc::EINVAL)?;
    require(!has(mask::CURRENT_STATE) || request.u8(97) == qp.attr.state as u8, libc::EINVAL)?;
    if has(mask::PKEY_INDEX) {
        next.pkey_index = request.u16(92);
        require(usize::from(next.pkey_index) < core.ports[0].pkeys.len(), libc::EINVAL)?;
    }

    for (bit, at, bits, field) in [
        (mask::QKEY, 72, u32::MAX, &mut next.qkey),
        (mask::RQ_PSN, 76, LOW_24, &mut next.rq_psn),
        (mask::SQ_PSN, 80, LOW_24, &mut next.sq_psn),
        (mask::DEST_QP, 84, LOW_24, &mut next.dest_qp),
        (mask::ACCESS, 88, u32::MAX, &mut next.access),
    ] {
        if has(bit) {
            *field = request.u32(at) & bits;
        }
    }
    // The kernel does not check the narrow fields; they lose their upper bits.
    for (bit, at, bits, field) in [
        (mask::MAX_RD_ATOMIC, 101, 0xff, &mut next.max_rd_atomic),
        (mask::MAX_DEST_RD_ATOMIC, 102, 0xff, &mut next.max_dest_rd_atomic),
        (mask::MIN_RNR_TIMER, 103, 31, &mut next.min_rnr_timer),
        (mask::PORT, 104, 0xff, &mut next.port),
        (mask::TIMEOUT, 105, 31, &mut next.timeout),
        (mask::RETRY_COUNT, 106, 7, &mut next.retry_count),
        (mask::RNR_RETRY, 107, 7, &mut next.rnr_retry),
    ] {
        if has(bit) {
            *field = request.u8(at) & bits;
        }
    }
    require(
        next.max_rd_atomic.max(next.max_dest_rd_atomic) <= core.spec.max_rd_atomic,
        libc::EINVAL,
    )?;
    next.notify_drained = has(mask::NOTIFY_DRAINED) && request.u8(100) != 0;
    if has(mask::PORT) {
        core.port(next.port)?;
    }
    if has(mask::MTU) {
        let largest = if core.spec.mtu_8192 { 6 } else { 5 };
        require((1..=largest).contains(&request.u8(98)), libc::EINVAL)?;
        next.mtu = 128 << request.u8(98);
    }
    if has(mask::PATH) {
        next.path = Address {
            gid: request.array(0),
            flow_label: request.u32(16),
            lid: request.u16(20),
            source_gid_index: request.u8(24),
            hop_limit: request.u8(25),
            traffic_class: request.u8(26),
            service_level: request.u8(27),
            global: request.u8(30) != 0,
            port: request.u8(31),
        };
        core.check_address(&next.path)?;
        next.port = next.path.port;
    }
    Ok(next)
}

pub(super) fn query(nic: &mut Nic, call: &Call) -> Reply {
    let request = call.input(REQUEST)?;
    let number = number_of(&mut nic.core, call, request.u32(8))?;
    require(request.u32(12) & nic.core.spec.unqueryable == 0, libc::EOPNOTSUPP)?;
    let qp = nic.core.qps.get(&number).and_then(Option::as_ref).ok_or(libc::EINVAL)?;
    let (attr, path) = (&qp.attr, &qp.attr.path);
    let mut response = Record::<128>::new();
    response.bytes(0, &path.gid).u32(16, path.flow_label).u16(20, path.lid);
    response.bytes(
        24,
        &[path.source_gid_index, path.hop_limit, path.traffic_class, path.service_level],
    );
    response.u8(30, path.global.into()).u8(31, path.port);
    response.bytes(64, &encode_capacity(qp.capacity));
    response.u32(84, attr.qkey).u32(88, attr.rq_psn).u32(92, attr.sq_psn);
    response.u32(96, attr.dest_qp).u32(100, attr.access).u16(104, attr.pkey_index);
    response.u8(108, attr.state as u8).u8(109, attr.state as u8).u8(110, mtu_code(attr.mtu));
    response.u8(112, (attr.state == State::Draining && !qp.requests.is_empty()).into());
    response
        .bytes(113, &[attr.max_rd_atomic, attr.max_dest_rd_atomic, attr.min_rnr_timer, attr.port]);
    response
        .bytes(117, &[attr.timeout, attr.retry_count, attr.rnr_retry])
        .u8(122, qp.signal_all.into());
    call.output(RESPONSE, &response.0)
}
