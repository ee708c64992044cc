//! An open device with a domain, a CQ, a channel and a registered buffer.

use std::ffi::{CStr, c_char};
use std::time::{Duration, Instant};

use verbs_sim::{Builder, Device, Model};

use crate::c;
use crate::ffi::*;

pub const BUFFER: usize = 4 << 20;
pub const QKEY: u32 = 0x1234;

pub fn stepped() -> Builder {
    Device::builder(Model::Mlx5).stepped()
}

/// Gives `visit` the `ibv_device` of this name, if libibverbs lists one.
pub fn listed<T>(name: &str, visit: impl FnOnce(Object) -> T) -> Option<T> {
    let list = c!(ibv_get_device_list(0) -> Object);
    let mut devices = (0..).map(|i| field::<Object>(list, i * 8)).take_while(|d| !d.is_null());
    let found = devices.find(|&device| {
        // SAFETY: a listed device's name is a C string.
        unsafe { CStr::from_ptr(c!(ibv_get_device_name(device) -> *const c_char)) }.to_bytes()
            == name.as_bytes()
    });
    let result = found.map(visit);
    c!(ibv_free_device_list(list) -> ());
    result
}

pub fn open(name: &str) -> Object {
    listed(name, |device| c!(ibv_open_device(device) -> Object)).expect("the device is listed")
}

pub fn number(qp: Object) -> u32 {
    field(qp, 52)
}

pub fn modify(qp: Object, state: u32, attr: QpAttr, mask: u32) -> i32 {
    c!(ibv_modify_qp(qp, &QpAttr { state, ..attr } as *const _, mask | 1) -> i32)
}

pub fn state(qp: Object) -> u32 {
    let (mut attr, mut init) = (QpAttr::default(), QpInit::default());
    assert_eq!(c!(ibv_query_qp(qp, &raw mut attr, 1, &raw mut init) -> i32), 0);
    attr.state
}

pub fn bring_up(qp: Object, attr: QpAttr) {
    let masks = match field(qp, 60) {
        RC => [0x38, 0x12_9180, 0x1_2e00],
        UC => [0x38, 0x10_1180, 0x1_0000],
        UD => [0x70, 0, 0x1_0000],
        _ => [0x30, 0x180, 0x1_2e00],
    };
    for (state, mask) in (1..).zip(masks) {
        assert_eq!(modify(qp, state, attr, mask), 0, "to state {state}");
    }
}

pub fn readable(fd: i32) -> bool {
    // SAFETY: one valid entry.
    unsafe { libc::poll(&mut libc::pollfd { fd, events: libc::POLLIN, revents: 0 }, 1, 0) == 1 }
}

pub struct Host {
    pub device: Device,
    pub context: Object,
    pub pd: Object,
    pub channel: Object,
    pub cq: Object,
    pub mr: Object,
    pub key: u32,
    memory: *mut [u64],
}

impl Host {
    pub fn new(builder: Builder) -> Self {
        let device = builder.build().unwrap();
        let context = open(device.name());
        let pd = c!(ibv_alloc_pd(context) -> Object);
        let channel = c!(ibv_create_comp_channel(context) -> Object);
        let cq = c!(ibv_create_cq(context, 1000, 0, channel, 0) -> Object);
        let memory = Box::into_raw(vec![0u64; BUFFER / 8].into_boxed_slice());
        let mr = c!(ibv_reg_mr(pd, memory.cast::<u8>(), BUFFER, 15) -> Object);
        Self { device, context, pd, channel, cq, mr, key: field(mr, 36), memory }
    }

    /// A stepped device with two connected QPs.
    pub fn with_pair(kind: u32) -> (Self, Object, Object) {
        let host = Self::new(stepped());
        let (a, b) = host.pair(kind, |_, _| {});
        (host, a, b)
    }

    pub fn op(&self, index: usize, arguments: &[usize]) -> i32 {
        call(field(self.context, 8 + index * 8), arguments)
    }

    pub fn qp_init(&self, kind: u32, srq: Object) -> QpInit {
        let (cqs, pd) = ([self.cq as usize; 2], self.pd as usize);
        QpInit {
            cqs,
            srq: srq as usize,
            capacity: [64, 64, 4, 4, 64],
            kind,
            mask: 1,
            pd,
            ..QpInit::default()
        }
    }

    pub fn create_qp(&self, mut init: QpInit) -> Object {
        c!(ibv_create_qp(self.pd, &raw mut init) -> Object)
    }

    pub fn qp(&self, kind: u32) -> Object {
        self.create_qp(self.qp_init(kind, std::ptr::null_mut()))
    }

    pub fn srq(&self, entries: u32) -> Object {
        let mut init = [0, 0, entries, 1, 0, 0];
        c!(ibv_create_srq(self.pd, &raw mut init) -> Object)
    }

    /// The way to this host: its LID on InfiniBand, else its routable RoCE v2 GID.
    pub fn path(&self) -> AhAttr {
        let plain = AhAttr { port: 1, hop_limit: 64, ..AhAttr::default() };
        match self.device.gid(1, 3) {
            Some(gid) => AhAttr { gid: gid.address.octets(), gid_index: 3, global: 1, ..plain },
            None => {
                let mut port = [0u64; 8];
                assert_eq!(c!(ibv_query_port(self.context, 1, &raw mut port) -> i32), 0);
                AhAttr { lid: field(port.as_mut_ptr().cast(), 34), ..plain }
            }
        }
    }

    /// Attributes for a QP that talks to one of this host's. Its PSNs are about to wrap.
    pub fn towards(&self, dest_qp: u32) -> QpAttr {
        QpAttr {
            mtu: 3,
            qkey: QKEY,
            rq_psn: 0xff_fff0,
            sq_psn: 0xff_fff0,
            dest_qp,
            access: 14,
            path: self.path(),
            rd_atomic: [16; 2],
            rnr_timer: 1,
            port: 1,
            timeout: 10,
            retries: 2,
            rnr_retries: 7,
            ..QpAttr::default()
        }
    }

    pub fn join(&self, a: Object, peer: &Self, b: Object) {
        bring_up(a, peer.towards(number(b)));
        bring_up(b, self.towards(number(a)));
    }

    pub fn pair(
        &self,
        kind: u32,
        adjust: impl FnOnce(&mut QpAttr, &mut QpAttr),
    ) -> (Object, Object) {
        let (a, b) = (self.qp(kind), self.qp(kind));
        let (mut for_a, mut for_b) = (self.towards(number(b)), self.towards(number(a)));
        adjust(&mut for_a, &mut for_b);
        bring_up(a, for_a);
        bring_up(b, for_b);
        (a, b)
    }

    pub fn range(&self, offset: usize, len: usize) -> Sge {
        Sge {
            address: (self.memory.cast::<u8>() as usize + offset) as u64,
            len: len as u32,
            key: self.key,
        }
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= BUFFER);
        // SAFETY: inside the buffer, where no request is under way.
        unsafe { self.memory.cast::<u8>().add(offset).copy_from(bytes.as_ptr(), bytes.len()) };
    }

    pub fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        assert!(offset + len <= BUFFER);
        // SAFETY: inside the buffer, where no request is under way.
        unsafe { std::slice::from_raw_parts(self.memory.cast::<u8>().add(offset), len) }.to_vec()
    }

    pub fn post_to(&self, queue: usize, object: Object, wr: Wr, list: &[Sge]) {
        let (wr, mut bad) =
            (Wr { list: list.as_ptr() as usize, entries: list.len() as u32, ..wr }, 0usize);
        assert_eq!(
            self.op(queue, &[object as usize, &raw const wr as usize, &raw mut bad as usize]),
            0
        );
    }

    pub fn post(&self, qp: Object, wr: Wr, list: &[Sge]) {
        self.post_to(POST_SEND, qp, wr, list);
    }

    pub fn send(&self, qp: Object, id: u64, from: Sge) {
        self.post(qp, Wr { id, opcode: SEND, flags: SIGNALED, ..Wr::default() }, &[from]);
    }

    pub fn rdma(&self, qp: Object, id: u64, opcode: u32, local: Sge, remote: Sge) {
        let operands = [remote.address, remote.key.into(), 0, 0];
        self.post(qp, Wr { id, opcode, flags: SIGNALED, operands, ..Wr::default() }, &[local]);
    }

    /// Writes 8 bytes within the buffer, for tests in which any request will do.
    pub fn ping(&self, qp: Object, id: u64) {
        self.rdma(qp, id, WRITE, self.range(0, 8), self.range(8, 8));
    }

    pub fn receive(&self, qp: Object, id: u64, into: Sge) {
        self.post_to(POST_RECV, qp, Wr { id, ..Wr::default() }, &[into]);
    }

    pub fn poll(&self) -> Vec<Wc> {
        let next = || {
            let mut wc = Wc::default();
            (self.op(POLL_CQ, &[self.cq as usize, 1, &raw mut wc as usize]) == 1).then_some(wc)
        };
        std::iter::from_fn(next).collect()
    }

    /// Steps often enough for any finite retry, and returns the completions in the order of their ids.
    pub fn settle(&self) -> Vec<Wc> {
        (0..10).for_each(|_| _ = self.device.step());
        let mut completions = self.poll();
        completions.sort_by_key(|wc| wc.id);
        completions
    }

    pub fn statuses(&self) -> Vec<u32> {
        self.settle().iter().map(|wc| wc.status).collect()
    }

    /// Waits for a device's own thread to complete something.
    pub fn wait(&self) -> Vec<Wc> {
        let start = Instant::now();
        loop {
            let completions = self.poll();
            if !completions.is_empty() {
                return completions;
            }
            assert!(start.elapsed() < Duration::from_secs(120), "nothing completed");
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// The waiting asynchronous events, as their type and their object or port.
    pub fn events(&self) -> Vec<(u32, usize)> {
        let next = || {
            let mut event = [0usize; 2];
            let waiting = readable(field(self.context, 268));
            (waiting && c!(ibv_get_async_event(self.context, &raw mut event) -> i32) == 0).then(
                || {
                    c!(ibv_ack_async_event(&raw mut event) -> ());
                    (event[1] as u32, event[0])
                },
            )
        };
        std::iter::from_fn(next).collect()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        c!(ibv_close_device(self.context) -> i32);
        // SAFETY: the box from `new`, which the device can no longer reach.
        drop(unsafe { Box::from_raw(self.memory) });
    }
}

pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|i| (i % 251) as u8 + 1).collect()
}
