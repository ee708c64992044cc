//! What librdmacm offers and rdma-verbs does not ask of it: options, and waits that block.

use std::ffi::{CStr, c_void};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::ptr::null_mut;
use std::time::Duration;

use verbs_sim::{Device, Link, Model};

use crate::ffi::{Object, QpAttr, call, errno, field};

// `rdma_cm_event_type`.
const ADDR_RESOLVED: u32 = 0;
const ROUTE_RESOLVED: u32 = 2;
const CONNECT_REQUEST: u32 = 4;
const CONNECT_RESPONSE: u32 = 5;
const UNREACHABLE: u32 = 7;
const ESTABLISHED: u32 = 9;
const DISCONNECTED: u32 = 10;
const ADDR_CHANGE: u32 = 14;
const TIMEWAIT_EXIT: u32 = 15;

// The options of an id.
const TOS: usize = 0;
const REUSEADDR: usize = 1;
const AFONLY: usize = 2;
const ACK_TIMEOUT: usize = 3;

pub fn library() -> *mut c_void {
    // SAFETY: the name is a C string.
    unsafe { libc::dlopen(c"librdmacm.so.1".as_ptr(), libc::RTLD_NOW) }
}

fn function(name: &CStr) -> *mut c_void {
    // SAFETY: the name is a C string, and the library is never closed.
    unsafe { libc::dlsym(library(), name.as_ptr()) }
}

/// Calls a function that gives -1 and an errno when it fails.
fn cm(name: &CStr, arguments: &[usize]) -> Result<(), i32> {
    if call::<i32>(function(name), arguments) == 0 { Ok(()) } else { Err(errno()) }
}

/// A `sockaddr_in` or a `sockaddr_in6`.
fn address(ip: impl Into<std::net::IpAddr>, port: u16) -> [u8; 28] {
    let mut bytes = [0; 28];
    let family = match ip.into() {
        std::net::IpAddr::V4(ip) => (bytes[4..8].copy_from_slice(&ip.octets()), libc::AF_INET).1,
        std::net::IpAddr::V6(ip) => (bytes[8..24].copy_from_slice(&ip.octets()), libc::AF_INET6).1,
    };
    bytes[..2].copy_from_slice(&(family as u16).to_ne_bytes());
    bytes[2..4].copy_from_slice(&port.to_be_bytes());
    bytes
}

/// An `rdma_conn_param`.
#[repr(C)]
#[derive(Default)]
struct Offer {
    private_data: usize,
    private_data_len: u8,
    responder_resources: u8,
    initiator_depth: u8,
    flow_control: u8,
    retry_count: u8,
    rnr_retry_count: u8,
    srq: u8,
    qp_num: u32,
}

/// An id on a channel of its own, or on that of its listener. Neither is ever destroyed.
#[derive(Clone, Copy)]
struct Id(usize);

impl Id {
    fn new() -> Self {
        let (channel, mut id) = (call::<usize>(function(c"rdma_create_event_channel"), &[]), 0);
        cm(c"rdma_create_id", &[channel, &raw mut id as usize, 0, 0x106]).unwrap();
        Self(id)
    }

    fn channel(self) -> Object {
        field(self.0 as Object, 8)
    }

    fn call(self, name: &CStr, arguments: &[usize]) -> Result<(), i32> {
        cm(name, &[&[self.0], arguments].concat())
    }

    fn set(self, option: usize, value: &[u8]) -> Result<(), i32> {
        self.call(c"rdma_set_option", &[0, option, value.as_ptr() as usize, value.len()])
    }

    fn bind(self, address: [u8; 28]) -> Result<(), i32> {
        self.call(c"rdma_bind_addr", &[address.as_ptr() as usize])
    }

    /// The next event's type, status and id.
    fn event(self) -> (u32, i32, Self) {
        let mut entry =
            libc::pollfd { fd: field(self.channel(), 0), events: libc::POLLIN, revents: 0 };
        // SAFETY: one valid entry.
        assert_eq!(unsafe { libc::poll(&mut entry, 1, 60_000) }, 1, "no event came");
        let mut event: Object = null_mut();
        cm(c"rdma_get_cm_event", &[self.channel() as usize, &raw mut event as usize]).unwrap();
        let found = (field(event, 16), field(event, 20), Self(field(event, 0)));
        cm(c"rdma_ack_cm_event", &[event as usize]).unwrap();
        found
    }

    fn attributes(self, state: u32) -> QpAttr {
        let (mut attr, mut mask) = (QpAttr { state, ..QpAttr::default() }, 0);
        self.call(c"rdma_init_qp_attr", &[&raw mut attr as usize, &raw mut mask as usize]).unwrap();
        attr
    }
}

/// Takes a client as far as the server's answer, and returns the server's id.
fn answered(client: Id, request: &Offer, reply: &Offer) -> Id {
    let (listener, to) = (Id::new(), address(Ipv4Addr::LOCALHOST, 7471));
    listener.bind(to).and_then(|()| listener.call(c"rdma_listen", &[1])).unwrap();
    client.call(c"rdma_resolve_addr", &[0, to.as_ptr() as usize, 1000]).unwrap();
    assert_eq!(client.event().0, ADDR_RESOLVED);
    client.call(c"rdma_resolve_route", &[1000]).unwrap();
    assert_eq!(client.event().0, ROUTE_RESOLVED);
    client.call(c"rdma_connect", &[request as *const _ as usize]).unwrap();
    let (CONNECT_REQUEST, 0, server) = listener.event() else { panic!("no request") };
    server.call(c"rdma_accept", &[reply as *const _ as usize]).unwrap();
    assert_eq!(client.event().0, CONNECT_RESPONSE);
    server
}

test!(options_and_offers_reach_the_attributes_of_both_queue_pairs);
fn options_and_offers_reach_the_attributes_of_both_queue_pairs() {
    let _nic = Device::builder(Model::Mlx5).link(Link::Roce).build().unwrap();
    let client = Id::new();
    assert_eq!(
        (client.set(TOS, &[0; 4]), client.set(9, &[0])),
        (Err(libc::EINVAL), Err(libc::ENOSYS))
    );
    client.set(TOS, &[106]).and_then(|()| client.set(ACK_TIMEOUT, &[9])).unwrap();
    let request = Offer {
        qp_num: 11,
        initiator_depth: 4,
        retry_count: 5,
        rnr_retry_count: 6,
        ..Offer::default()
    };
    let reply =
        Offer { qp_num: 22, responder_resources: 3, rnr_retry_count: 2, ..Offer::default() };
    let ends = [client, answered(client, &request, &reply)];

    let [init, rtr, rts] = [1, 2, 3].map(|state| ends.map(|id| id.attributes(state)));
    assert_eq!(init.map(|attr| attr.access), [2, 14], "only a responder allows reads");
    assert_eq!(
        rtr.map(|a| (a.dest_qp, a.path.class, a.rd_atomic[1])),
        [(22, 106, 0), (11, 106, 3)]
    );
    assert_eq!(
        rts.map(|a| (a.timeout, a.retries, a.rnr_retries, a.rd_atomic[0])),
        [(9, 5, 2, 3), (17, 5, 6, 0)]
    );
    assert_eq!([rtr[0].rq_psn, rtr[1].rq_psn], [rts[1].sq_psn, rts[0].sq_psn]);
}

test!(a_connection_goes_through_the_kernels_events);
fn a_connection_goes_through_the_kernels_events() {
    let nic = Device::new(Model::Mlx5).unwrap();
    let client = Id::new();
    let server = answered(client, &Offer::default(), &Offer::default());
    // Data that overtakes the confirmation stands in for it.
    assert_eq!((server.call(c"rdma_notify", &[4]), server.event().0), (Ok(()), ESTABLISHED));
    assert_eq!(server.call(c"rdma_notify", &[4]), Err(libc::EISCONN));
    client.call(c"rdma_establish", &[]).unwrap();
    nic.announce_address_change(1);
    assert_eq!([client.event().0, server.event().0, server.event().0], [ADDR_CHANGE; 3]);
    for (from, to) in [(client, server), (server, client)] {
        from.call(c"rdma_disconnect", &[]).unwrap();
        assert_eq!(to.event().0, DISCONNECTED);
    }
    assert_eq!([client.event().0, server.event().0], [TIMEWAIT_EXIT; 2]);
}

test!(an_acceptance_that_is_never_confirmed_times_out);
fn an_acceptance_that_is_never_confirmed_times_out() {
    let _nic = Device::builder(Model::Mlx5).cm_timeout(Duration::from_secs(2)).build().unwrap();
    let (kind, status, _) = answered(Id::new(), &Offer::default(), &Offer::default()).event();
    assert_eq!((kind, status), (UNREACHABLE, -libc::ETIMEDOUT));
}

test!(options_decide_who_shares_a_port);
fn options_decide_who_shares_a_port() {
    let _nic = Device::new(Model::Mlx5).unwrap();
    let bound = |option, to| {
        let id = Id::new();
        id.set(option, &1_i32.to_ne_bytes()).and_then(|()| id.bind(to)).map(|()| id)
    };
    let to = address(Ipv4Addr::LOCALHOST, 7471);
    let [first, second] = [(); 2].map(|()| bound(REUSEADDR, to).unwrap());
    assert_eq!(Id::new().bind(to), Err(libc::EADDRINUSE));
    assert_eq!(second.call(c"rdma_listen", &[1]), Err(libc::EADDRINUSE));
    first.call(c"rdma_destroy_id", &[]).and_then(|()| second.call(c"rdma_listen", &[1])).unwrap();
    assert_eq!(bound(REUSEADDR, to).err(), Some(libc::EADDRINUSE));

    let any = address(Ipv6Addr::UNSPECIFIED, 7471);
    assert_eq!(Id::new().bind(any), Err(libc::EADDRINUSE));
    assert!(bound(AFONLY, any).is_ok());
}

test!(a_wait_for_an_event_can_be_cancelled);
fn a_wait_for_an_event_can_be_cancelled() {
    type Start = extern "C" fn(*mut c_void) -> *mut c_void;
    extern "C-unwind" fn wait(work: &[usize; 2]) -> usize {
        type Get = extern "C-unwind" fn(usize, &mut usize) -> i32;
        // SAFETY: the first word is `rdma_get_cm_event`, and the second is a channel.
        let get = unsafe { std::mem::transmute::<usize, Get>(work[0]) };
        get(work[1], &mut 0) as usize
    }
    let _nic = Device::new(Model::Mlx5).unwrap();
    let (id, mut thread, mut outcome) = (Id::new(), 0, null_mut());
    let mut work = [function(c"rdma_get_cm_event") as usize, id.channel() as usize];
    // SAFETY: `wait` takes and returns a word, has nothing to drop, and ends before `work` does. The
    // cancellation is deferred, so it acts in the wait, whenever the thread gets there.
    unsafe {
        let start = std::mem::transmute::<*const (), Start>(wait as *const ());
        assert_eq!(
            libc::pthread_create(&mut thread, null_mut(), start, work.as_mut_ptr().cast()),
            0
        );
        libc::pthread_cancel(thread);
        let limit = libc::timespec { tv_sec: libc::time(null_mut()) + 60, tv_nsec: 0 };
        assert_eq!(libc::pthread_timedjoin_np(thread, &mut outcome, &limit), 0);
    }
    assert_eq!(outcome as isize, -1, "PTHREAD_CANCELED");
    assert_eq!(id.bind(address(Ipv4Addr::LOCALHOST, 0)), Ok(()));
}
