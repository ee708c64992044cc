//! sideway on mlx5, with its extended QP and CQ, which are the faster. It signals every request.
//! It has no thread domains and no single-threaded CQ.

#[allow(dead_code, reason = "the driver uses the rest")]
#[path = "../../src/micro/rig.rs"]
mod rig;

use std::error::Error;
use std::ffi::{CStr, c_char, c_void};
use std::sync::Arc;

use rig::{ENTRIES, FAILED, Job, MOST, PAGE, Pause, Plan, READ, SEND, SMALL, WRITE};
use rig::{specialise, turns};
use sideway::ibverbs::AccessFlags;
use sideway::ibverbs::address::AddressHandleAttribute;
use sideway::ibverbs::completion::{ExtendedCompletionQueue, GenericCompletionQueue};
use sideway::ibverbs::device::{DeviceInfo, DeviceList};
use sideway::ibverbs::device_context::Mtu;
use sideway::ibverbs::queue_pair::{
    ExtendedQueuePair, PostSendGuard, QueuePair, QueuePairAttribute, QueuePairState, SetInlineData,
    SetScatterGatherEntry, WorkRequestFlags,
};

struct Rig {
    turns: &'static [*mut ExtendedQueuePair],
    cq: Arc<ExtendedCompletionQueue>,
    near: u64,
    far: u64,
    lkey: u32,
    rkey: u32,
}

fn open(name: &str, count: u32) -> Result<Rig, Box<dyn Error>> {
    let devices = DeviceList::new()?;
    let context = devices.iter().find(|device| device.name() == name).ok_or("no device")?.open()?;
    let (pd, lid) = (context.alloc_pd()?, context.query_port(1)?.lid());
    let cq = context.create_cq_builder().setup_cqe(ENTRIES).build_ex()?;
    let access = AccessFlags::LocalWrite | AccessFlags::RemoteRead | AccessFlags::RemoteWrite;
    let memory = vec![0u8; (2 * MOST + 1) * PAGE].leak().as_mut_ptr().expose_provenance();
    let memory = memory.next_multiple_of(PAGE);
    // SAFETY: the memory is never freed.
    let mr = Box::leak(Box::new(unsafe { pd.reg_mr(memory, 2 * MOST * PAGE, access) }?));

    let mut qps = Vec::new();
    for _ in 0..count {
        let mut qp = pd
            .create_qp_builder()
            .setup_send_cq(GenericCompletionQueue::from(Arc::clone(&cq)))
            .setup_recv_cq(GenericCompletionQueue::from(Arc::clone(&cq)))
            .setup_max_send_wr(MOST as u32)
            .setup_max_recv_wr(MOST as u32)
            .setup_max_inline_data(SMALL as u32)
            .build_ex()?;
        let mut path = AddressHandleAttribute::new();
        path.setup_dest_lid(lid).setup_port(1);
        let number = qp.qp_number();
        qp.modify(
            QueuePairAttribute::new()
                .setup_state(QueuePairState::Init)
                .setup_pkey_index(0)
                .setup_port(1)
                .setup_access_flags(access),
        )?;
        qp.modify(
            QueuePairAttribute::new()
                .setup_state(QueuePairState::ReadyToReceive)
                .setup_path_mtu(Mtu::Mtu4096)
                .setup_dest_qp_num(number)
                .setup_rq_psn(0)
                .setup_max_dest_read_atomic(16)
                .setup_min_rnr_timer(0)
                .setup_address_vector(&path),
        )?;
        qp.modify(
            QueuePairAttribute::new()
                .setup_state(QueuePairState::ReadyToSend)
                .setup_sq_psn(0)
                .setup_timeout(16)
                .setup_retry_cnt(0)
                .setup_rnr_retry(0)
                .setup_max_read_atomic(16),
        )?;
        qps.push(Box::into_raw(Box::new(qp)));
    }
    let (near, far) = (memory as u64, (memory + MOST * PAGE) as u64);
    Ok(Rig { turns: turns(&qps), cq, near, far, lkey: mr.lkey(), rkey: mr.rkey() })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rig_open(device: *const c_char, _: bool, count: u32) -> *mut c_void {
    // SAFETY: the driver passes a C string.
    let rig = open(&unsafe { CStr::from_ptr(device) }.to_string_lossy(), count);
    let rig = rig.inspect_err(|error| eprintln!("sideway: {error:?}"));
    rig.map_or(std::ptr::null_mut(), |rig| Box::into_raw(Box::new(rig)).cast())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rig_select(rig: *mut c_void, job: &Job, plan: &mut Plan) -> bool {
    // SAFETY: the driver passes what `rig_open` returned.
    let rig = unsafe { &*rig.cast::<Rig>() };
    plan.between(job, rig.near, rig.far);
    plan.run = specialise!(job, run);
    true
}

unsafe extern "C" fn run<const WORK: u32, const BATCH: usize>(
    rig: *mut c_void,
    first: usize,
    count: usize,
    pause: Pause,
) {
    // SAFETY: the driver passes what `rig_open` returned.
    let rig = unsafe { &*rig.cast::<Rig>() };
    for &qp in &rig.turns[first..][..count] {
        // SAFETY: the queue pairs are never freed, and only this loop reaches them.
        pause(post::<WORK, BATCH>(rig, unsafe { &mut *qp }));
        pause(poll::<WORK, BATCH>(rig));
    }
}

#[inline(always)]
fn post<const WORK: u32, const BATCH: usize>(rig: &Rig, qp: &mut ExtendedQueuePair) -> u64 {
    let Rig { near, far, lkey, rkey, .. } = rig;
    // SAFETY: the memory is registered for good, and the driver touches it only between rounds.
    unsafe {
        if WORK == SEND {
            let mut guard = qp.start_post_recv();
            for index in 0..BATCH as u64 {
                let request = guard.construct_wr(MOST as u64 + index + 1);
                request.setup_sge(*lkey, *far + index * PAGE as u64, PAGE as u32);
            }
            if guard.post().is_err() {
                return FAILED;
            }
        }
        let mut guard = qp.start_post_send();
        for index in 0..BATCH as u64 {
            let request = guard.construct_wr(index + 1, WorkRequestFlags::Signaled);
            let (near, far) = (*near + index * PAGE as u64, *far + index * PAGE as u64);
            match WORK {
                WRITE => request.setup_write(*rkey, far).setup_sge(*lkey, near, SMALL as u32),
                READ => request.setup_read(*rkey, far).setup_sge(*lkey, near, PAGE as u32),
                _ => request.setup_send().setup_inline_data(&*(near as *const [u8; SMALL])),
            }
        }
        guard.post().map_or(FAILED, |()| 0)
    }
}

#[inline(always)]
fn poll<const WORK: u32, const BATCH: usize>(rig: &Rig) -> u64 {
    let Ok(poller) = rig.cq.start_poll() else { return FAILED };
    let mut sum = 0;
    for wc in poller.take(if WORK == SEND { 2 * BATCH } else { BATCH }) {
        let received = WORK == SEND && wc.wr_id() > MOST as u64;
        if wc.status() != 0 || received && wc.byte_len() != SMALL as u32 {
            return FAILED;
        }
        sum += wc.wr_id();
    }
    sum
}
