//! Completion events, asynchronous events, and the size of a CQ.

use crate::c;
use crate::ffi::*;
use crate::host::*;

impl Host {
    fn arm(&self, solicited_only: bool) {
        assert_eq!(self.op(REQ_NOTIFY_CQ, &[self.cq as usize, solicited_only.into()]), 0);
    }

    /// Steps, and takes the completion event if there is one.
    fn notified(&self) -> bool {
        self.device.step();
        let (mut cq, mut context) = (0usize, 0usize);
        readable(field(self.channel, 8)) && {
            assert_eq!(c!(ibv_get_cq_event(self.channel, &raw mut cq, &raw mut context) -> i32), 0);
            c!(ibv_ack_cq_events(cq, 1) -> ());
            cq == self.cq as usize
        }
    }
}

test!(each_arming_gives_one_event);
fn each_arming_gives_one_event() {
    let (host, a, _) = Host::with_pair(RC);
    for _ in 0..6 {
        host.arm(false);
        assert!(!host.notified());
        host.ping(a, 1);
        assert!(host.notified());
        host.ping(a, 2);
        assert!(!host.notified());
        assert_eq!(host.statuses(), [SUCCESS; 2]);
    }
    host.ping(a, 3);
    assert!(!host.notified());
    host.arm(false);
    assert!(host.notified(), "an entry that was not polled counts");
}

test!(a_solicited_arming_waits_for_a_solicited_message);
fn a_solicited_arming_waits_for_a_solicited_message() {
    let (host, a, b) = Host::with_pair(RC);
    host.arm(true);
    for flags in [0, SOLICITED] {
        host.receive(b, 1, host.range(0, 8));
        host.post(a, Wr { opcode: SEND, flags, ..Wr::default() }, &[]);
        assert_eq!(host.notified(), flags == SOLICITED);
    }
}

test!(unread_events_go_with_their_objects);
fn unread_events_go_with_their_objects() {
    let (host, a, b) = Host::with_pair(RC);
    host.arm(false);
    host.device.fail_qp(number(a));
    host.ping(a, 1);
    host.device.step();
    let fds = [field(host.channel, 8), field(host.context, 268)];
    assert_eq!(fds.map(readable), [true; 2]);
    assert_eq!([a, b].map(|qp| c!(ibv_destroy_qp(qp) -> i32)), [0; 2]);
    assert_eq!(c!(ibv_destroy_cq(host.cq) -> i32), 0);
    assert_eq!(fds.map(readable), [false; 2]);
}

test!(an_overrun_fails_the_cq_and_its_qp);
fn an_overrun_fails_the_cq_and_its_qp() {
    let host = Host::new(stepped());
    let small = c!(ibv_create_cq(host.context, 3, 0, 0, 0) -> Object);
    let a = host
        .create_qp(QpInit { cqs: [small as usize; 2], ..host.qp_init(RC, std::ptr::null_mut()) });
    host.join(a, &host, host.qp(RC));
    (0..4).for_each(|id| host.ping(a, id));
    host.device.step();
    assert_eq!(host.events(), []);
    host.ping(a, 4);
    host.device.step();
    assert_eq!((host.events(), state(a)), (vec![(0, small as usize), (1, a as usize)], ERR));
}

test!(resizing_keeps_the_entries);
fn resizing_keeps_the_entries() {
    let (host, a, _) = Host::with_pair(RC);
    for entries in [7, 4000, 15] {
        (0..5).for_each(|id| host.ping(a, id));
        host.device.step();
        assert_eq!(c!(ibv_resize_cq(host.cq, 2) -> i32), libc::EINVAL);
        assert_eq!(c!(ibv_resize_cq(host.cq, entries) -> i32), 0);
        host.ping(a, 5);
        assert_eq!(host.settle().iter().map(|wc| wc.id).collect::<Vec<_>>(), [0, 1, 2, 3, 4, 5]);
    }
}

test!(an_srq_reports_its_limit_and_a_qps_last_wqe);
fn an_srq_reports_its_limit_and_a_qps_last_wqe() {
    let host = Host::new(stepped());
    let srq = host.srq(8);
    let (a, b) = (host.qp(RC), host.create_qp(host.qp_init(RC, srq)));
    host.join(a, &host, b);
    (0..3).for_each(|_| host.post_to(POST_SRQ_RECV, srq, Wr::default(), &[host.range(0, 8)]));
    assert_eq!(c!(ibv_modify_srq(srq, [0u32, 0, 2].as_ptr(), 2) -> i32), 0);
    for expected in [vec![], vec![(15, srq as usize)]] {
        host.send(a, 1, host.range(0, 8));
        assert_eq!((host.statuses(), host.events()), (vec![SUCCESS; 2], expected));
    }
    assert_eq!(modify(b, ERR, QpAttr::default(), 0), 0);
    assert_eq!((host.statuses(), host.events()), (vec![], vec![(16, b as usize)]));
}
