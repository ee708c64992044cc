//! Posts that the provider, or the library before it, refuses.

use super::{Rig, Way};
use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use rdma_verbs::raw::{RecvWr, SendFlags, SendWr, Sge};

test!(too_many_pieces_and_too_much_inline_do_not_look_like_a_full_queue, Ud, ExtendedQp);
fn too_many_pieces_and_too_much_inline_do_not_look_like_a_full_queue(env: &Env) -> Result {
    let rig = Rig::new(env, Ud::new())?;
    let (caps, bytes) = (*rig.a.caps(), [0; 4000]);
    let many = |most: u32| vec![rig.to(0, 1); most as usize + 1];
    let (sge, inline) = (caps.send_sge.to_string(), caps.max_inline.to_string());
    let long = [Sge::inline(&bytes[..caps.max_inline as usize + 1])];
    let halves = [Sge::inline(&bytes[..caps.max_inline as usize]); 2];
    for way in Way::BOTH {
        refused(
            rig.post(way, &mut [SendWr::send(0, &many(caps.send_sge))]),
            ErrorKind::TooManySges,
            &[&sge],
        );
        for pieces in [&long[..], &halves] {
            let request = SendWr::send(0, pieces).flags(SendFlags::INLINE | SendFlags::SIGNALED);
            refused(rig.post(way, &mut [request]), ErrorKind::InlineTooLong, &[&inline]);
        }
    }
    refused(
        rig.receive(0, &many(caps.recv_sge)),
        ErrorKind::TooManySges,
        &[&caps.recv_sge.to_string()],
    );
    rig.ping()
}

test!(a_list_that_overfills_a_queue_says_how_much_was_posted, Rc);
fn a_list_that_overfills_a_queue_says_how_much_was_posted(env: &Env) -> Result {
    let rig = Rig::new(env, patient(env).send_depth(4).recv_depth(4))?;
    let (caps, piece) = (rig.a.caps(), [rig.to(0, 8)]);
    // SAFETY: the rig's region outlives its queue pairs. `b` has no receive, so nothing completes.
    let failures = unsafe {
        [
            (rig.a.post_send(&mut [SendWr::send(0, &piece); 100]).unwrap_err(), caps.send_depth),
            (rig.a.post_recv(&mut [RecvWr::new(0, &piece); 100]).unwrap_err(), caps.recv_depth),
        ]
    };
    for (failure, depth) in failures {
        assert_eq!(failure.posted(), Some(depth as usize));
        refused(Err::<(), _>(failure.error().clone()), ErrorKind::QueueFull, &["retry"]);
        assert_eq!(std::io::Error::from(failure).kind(), std::io::ErrorKind::WouldBlock);
    }
    Ok(())
}

test!(a_datagram_without_a_destination_is_refused_before_the_provider_follows_it, Ud);
fn a_datagram_without_a_destination_is_refused_before_the_provider_follows_it(env: &Env) -> Result {
    let rig = Rig::new(env, Ud::new())?;
    let (piece, far) = ([rig.from(0, 8)], rig.target.remote());
    let addressed = SendWr::send(0, &piece).to(rig.ah.as_ref().unwrap(), rig.b.qp_num(), 0);
    // SAFETY: nothing is posted.
    let failure =
        unsafe { rig.a.post_send(&mut [addressed, SendWr::send(1, &piece)]) }.unwrap_err();
    assert_eq!((failure.kind(), failure.posted()), (ErrorKind::NoDestination, Some(0)));
    let write = SendWr::write(0, &piece, far.address(), far.key());
    refused(rig.post(Way::Classic, &mut [write]), ErrorKind::Unsupported, &["only sends"]);
    rig.ping()
}

test!(a_receive_that_libefa_would_lose_is_refused, Efa);
fn a_receive_that_libefa_would_lose_is_refused(env: &Env) -> Result {
    let rig = Rig::new(env, Ud::new())?;
    refused(rig.receive(0, &[]), ErrorKind::InvalidInput, &["no pieces"]);
    rig.ping()
}
