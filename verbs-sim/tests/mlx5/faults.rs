//! Each fault on demand does what it says.

use verbs_sim::{Link, Status};

use crate::c;
use crate::ffi::*;
use crate::host::*;

test!(a_failed_command_does_nothing_and_is_named);
fn a_failed_command_does_nothing_and_is_named() {
    let host = Host::new(stepped());
    let (before, commands) = (host.device.live_objects(), host.device.commands());
    host.device.fail_command(2, libc::ENOMEM);
    let pd = c!(ibv_alloc_pd(host.context) -> Object);
    assert_eq!(host.device.failed_command(), None);
    assert_eq!(c!(ibv_dealloc_pd(pd) -> i32), libc::ENOMEM);
    assert_eq!(host.device.failed_command().map(|command| command.name), Some("dealloc_pd"));
    assert_eq!(host.device.live_objects().len(), before.len() + 1);

    host.device.fail_next("reg_mr", libc::EPERM);
    assert_eq!(c!(ibv_dealloc_pd(pd) -> i32), 0);
    assert!(c!(ibv_reg_mr(host.pd, host.range(0, 0).address, 8, 0) -> Object).is_null());
    assert_eq!(
        (errno(), host.device.live_objects(), host.device.commands()),
        (libc::EPERM, before, commands + 4)
    );
}

test!(failing_any_command_of_an_open_leaks_nothing);
fn failing_any_command_of_an_open_leaks_nothing() {
    let device = stepped().build().unwrap();
    for n in 1.. {
        device.fail_command(n, libc::EIO);
        let context = open(device.name());
        if !context.is_null() {
            c!(ibv_close_device(context) -> i32);
        }
        assert_eq!(device.live_objects(), []);
        if device.failed_command().is_none() {
            return assert!(n > 5);
        }
    }
}

test!(a_failed_request_takes_its_turn);
fn a_failed_request_takes_its_turn() {
    let (host, a, _) = Host::with_pair(RC);
    host.device.fail_request(2, Status::RemoteOperation);
    (1..=3).for_each(|id| host.ping(a, id));
    assert_eq!((host.statuses(), state(a)), (vec![SUCCESS, REM_OP_ERR, FLUSH_ERR], ERR));
}

test!(held_completions_wait_while_data_moves);
fn held_completions_wait_while_data_moves() {
    let (host, a, _) = Host::with_pair(RC);
    host.device.hold_completions();
    host.write(0, b"has come");
    host.ping(a, 1);
    assert_eq!((host.statuses(), host.read(8, 8)), (vec![], b"has come".to_vec()));
    host.device.release_completions();
    assert_eq!(host.poll().len(), 1);
}

test!(a_lost_peer_costs_retries_and_then_the_qp);
fn a_lost_peer_costs_retries_and_then_the_qp() {
    let (host, a, b) = Host::with_pair(RC);
    host.device.lose_qp(number(b));
    host.ping(a, 1);
    host.device.step();
    assert!(host.poll().is_empty());
    host.device.restore_peers();
    assert_eq!(host.statuses(), [SUCCESS]);
    host.device.lose_all_peers();
    (2..4).for_each(|id| host.ping(a, id));
    assert_eq!((host.statuses(), state(b)), (vec![RETRY_EXC_ERR, FLUSH_ERR], RTS));
}

test!(a_port_that_goes_down_says_which_it_is);
fn a_port_that_goes_down_says_which_it_is() {
    let host = Host::new(stepped().ports(2));
    let (a, _) = host.pair(RC, |_, _| {});
    for (port, status) in [(2, SUCCESS), (1, RETRY_EXC_ERR)] {
        host.device.set_port_up(port, false);
        host.ping(a, 1);
        assert_eq!(host.statuses(), [status]);
    }
    host.device.set_port_up(2, true);
    let events: Vec<_> =
        host.events().into_iter().map(|(kind, port)| (kind, port as u32)).collect();
    assert_eq!(events, [(10, 2), (10, 1), (9, 2)]);
}

test!(gids_stop_carrying_traffic_when_removed_or_link_local);
fn gids_stop_carrying_traffic_when_removed_or_link_local() {
    let host = Host::new(stepped().link(Link::Roce));
    let gid = host.device.gid(1, 1).unwrap().address.octets();
    let path = AhAttr { gid, gid_index: 1, ..host.path() };
    let (local, _) = host.pair(RC, |a, b| (a.path, b.path) = (path, path));
    let (routed, _) = host.pair(RC, |_, _| {});
    for (reachable, status) in [(true, SUCCESS), (false, RETRY_EXC_ERR)] {
        host.device.set_link_local_reachable(reachable);
        host.ping(local, 1);
        host.ping(routed, 2);
        assert_eq!(host.statuses(), [status, SUCCESS]);
    }
    host.device.set_gid(1, 3, None);
    host.ping(routed, 3);
    assert_eq!((host.statuses(), host.events()[0].0), (vec![RETRY_EXC_ERR], 18));
    let mut entry = [0u64; 4];
    assert_eq!(
        c!(_ibv_query_gid_ex(host.context, 1, 3, &raw mut entry, 0, 32) -> i32),
        libc::ENODATA
    );
}

test!(a_removed_device_stops_and_refuses_everything);
fn a_removed_device_stops_and_refuses_everything() {
    let (host, a, _) = Host::with_pair(RC);
    host.write(0, b"too late");
    host.ping(a, 1);
    host.device.remove();
    assert_eq!((host.statuses(), host.read(8, 8)), (vec![], vec![0; 8]));
    assert_eq!(host.events(), [(8, 0)]);
    assert_eq!(c!(ibv_destroy_qp(a) -> i32), libc::EIO);
    assert!(listed(host.device.name(), drop).is_none());
}
