//! Enhanced connection establishment.

use super::lone;
use crate::capability::Capability::Mlx5;
use crate::fixture::{Pair, Reports, ping, refused, worker_on};
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{Ece, EceTerms, Qp};
use verbs_sim::Device;

const NVIDIA: u32 = 0x15b3;
/// Two devices' options, and what they have in common: the lower version, and one feature.
const OLDER: u32 = 0x1000_0003;
const NEWER: u32 = 0x2000_0006;
const COMMON: u32 = 0x1000_0002;

/// A queue pair on a device of its own, which offers `options`.
struct Side {
    worker: Worker,
    qp: QpId,
    _nic: Device,
}

impl Side {
    fn new(env: &Env, options: u32, asks: bool) -> Result<Self> {
        let nic = env.another_sim(|nic| nic.ece(options))?;
        let mut worker = worker_on(env, &Context::open(nic.name())?.alloc_pd()?, 8)?;
        let qp = worker.create_qp(Rc::new().send_depth(2).recv_depth(2).negotiate_ece(asks))?;
        Ok(Self { worker, qp, _nic: nic })
    }

    /// Its endpoint, as the peer gets it.
    fn endpoint(&self) -> Result<Endpoint> {
        Ok(Endpoint::from_bytes(&self.worker.endpoint(self.qp)?.to_bytes())?)
    }

    fn options(&self) -> Result<Option<u32>> {
        Ok(self.worker.negotiated_ece(self.qp)?.map(|ece| ece.options))
    }
}

/// Connects two sides, sends a message, and returns the options that both must have. `in_turn`, the
/// second connects before it makes its endpoint.
fn agreed(env: &Env, sides: [(u32, bool); 2], in_turn: bool) -> Result<Option<u32>> {
    let [near, far] = sides.map(|(options, asks)| Side::new(env, options, asks));
    let (mut near, mut far) = (near?, far?);
    let (first, early) = (near.endpoint()?, (!in_turn).then(|| far.endpoint()).transpose()?);
    far.worker.connect(far.qp, &first)?;
    // An endpoint that is made again must not change the terms.
    assert!(early.is_none_or(|early| far.endpoint().is_ok_and(|again| again == early)));
    near.worker.connect(near.qp, &far.endpoint()?)?;

    far.worker.recv(far.qp, far.worker.pd().alloc_buf(8)?, 0)?;
    near.worker.post(near.qp, Op::send_inline(b"agreed"), 0)?;
    near.worker.successes::<1>()?;
    assert_eq!(far.worker.successes::<1>()?[0].data(), b"agreed");
    assert_eq!(near.options()?, far.options()?, "{sides:x?}");
    near.options()
}

test!(sides_that_connect_in_turn_get_what_their_devices_have_in_common, Sim, Mlx5);
fn sides_that_connect_in_turn_get_what_their_devices_have_in_common(env: &Env) -> Result {
    assert_eq!(agreed(env, [(OLDER, true), (NEWER, true)], true)?, Some(COMMON));
    assert_eq!(agreed(env, [(NEWER, true), (OLDER, true)], true)?, Some(COMMON));
    Ok(())
}

test!(sides_that_swap_endpoints_get_ece_only_from_equal_offers, Sim, Mlx5);
fn sides_that_swap_endpoints_get_ece_only_from_equal_offers(env: &Env) -> Result {
    assert_eq!(agreed(env, [(NEWER, true), (NEWER, true)], false)?, Some(NEWER));
    assert_eq!(agreed(env, [(OLDER, true), (NEWER, true)], false)?, None);
    Ok(())
}

test!(a_side_that_does_not_ask_or_has_no_ece_leaves_both_without, Sim, Mlx5);
fn a_side_that_does_not_ask_or_has_no_ece_leaves_both_without(env: &Env) -> Result {
    let willing = (NEWER, true);
    for other in [(NEWER, false), (0, true)] {
        assert_eq!(agreed(env, [willing, other], true)?, None);
        assert_eq!(agreed(env, [other, willing], true)?, None);
        assert_eq!(agreed(env, [willing, other], false)?, None);
    }
    Ok(())
}

test!(asking_for_ece_never_stops_a_connection, Rc);
fn asking_for_ece_never_stops_a_connection(env: &Env) -> Result {
    let Pair { mut worker, a, b, .. } = Pair::of(env, Rc::new().negotiate_ece(true))?;
    assert_eq!(worker.negotiated_ece(a)?, worker.negotiated_ece(b)?);
    if !env.has(Mlx5) {
        assert_eq!(worker.endpoint(a)?.ece(), None);
        refused(lone(env, Rc::new())?.query_ece(), ErrorKind::Unsupported, &["ibv_query_ece"]);
    }
    ping(&mut worker, a, b)
}

/// A device that offers `options`, and a way to make raw queue pairs on it.
fn raw(
    env: &Env,
    options: u32,
) -> Result<(Device, impl Fn(rdma_verbs::QpSpec) -> rdma_verbs::Result<Qp>)> {
    let nic = env.another_sim(|nic| nic.ece(options))?;
    let ctx = Context::open(nic.name())?;
    let (pd, cq) = (ctx.alloc_pd()?, ctx.create_cq(8)?);
    Ok((nic, move |spec| Qp::builder(&pd, spec, &cq).build()))
}

test!(only_an_rc_endpoint_that_asks_carries_ece, Sim, Mlx5);
fn only_an_rc_endpoint_that_asks_carries_ece(env: &Env) -> Result {
    let (_nic, qp) = raw(env, NEWER)?;
    for spec in [Rc::new().into(), Ud::new().negotiate_ece(true).into()] {
        let endpoint = qp(spec)?.endpoint()?;
        assert_eq!((endpoint.ece(), endpoint.to_bytes().len()), (None, 49));
    }
    let endpoint = qp(Rc::new().negotiate_ece(true).into())?.endpoint()?;
    assert_eq!(endpoint.ece(), Some(EceTerms::Offer(Ece::new(NVIDIA, NEWER))));
    Ok(())
}

test!(options_that_are_set_show_only_after_the_next_modify, Sim, Mlx5);
fn options_that_are_set_show_only_after_the_next_modify(env: &Env) -> Result {
    let (nic, qp) = raw(env, NEWER)?;
    let qp = qp(Rc::new().into())?;
    qp.start()?;
    let commands = nic.commands();
    assert_eq!(qp.query_ece()?, Ece::new(NVIDIA, NEWER));
    let own_vendor = Ece::new(qp.context().attr().vendor_id, OLDER);
    refused(qp.set_ece(own_vendor), ErrorKind::InvalidInput, &["vendor 0x2c9", "query_ece"]);
    qp.set_ece(Ece::new(NVIDIA, OLDER))?;
    assert_eq!((qp.query_ece()?.options, nic.commands()), (0, commands));
    qp.connect(&qp.endpoint()?)?;
    assert_eq!((qp.query_ece()?.options, qp.negotiated_ece()), (COMMON, None));

    let (_nic, without) = raw(env, 0)?;
    let without = without(Rc::new().into())?;
    assert_eq!(without.query_ece()?, Ece::new(NVIDIA, 0));
    refused(without.set_ece(Ece::new(NVIDIA, OLDER)), ErrorKind::Unsupported, &["ibv_set_ece"]);
    Ok(())
}

test!(a_failed_connect_leaves_no_options_for_the_next_peer, Sim, Mlx5);
fn a_failed_connect_leaves_no_options_for_the_next_peer(env: &Env) -> Result {
    let (nic, qp) = raw(env, NEWER)?;
    let (plain, asking) = (qp(Rc::new().into())?.endpoint()?, Rc::new().negotiate_ece(true));
    let offer = |vendor| plain.with_ece(EceTerms::Offer(Ece::new(vendor, OLDER)));
    for (next, expected) in [(plain, 0), (offer(NVIDIA + 1), 0), (offer(NVIDIA), COMMON)] {
        let qp = qp(asking.clone().into())?;
        qp.start()?;
        nic.fail_next("modify_qp", libc::EINVAL);
        refused(qp.connect(&offer(NVIDIA)), ErrorKind::InvalidInput, &["ECE options 0x10000003"]);
        qp.connect(&next)?;
        assert_eq!(qp.query_ece()?.options, expected);
        let answer = (expected != 0).then_some(EceTerms::Answer(Ece::new(NVIDIA, expected)));
        assert_eq!(qp.endpoint()?.ece(), answer);

        qp.modify(&rdma_verbs::QpAttr::to(rdma_verbs::QpState::RESET))?;
        assert_eq!(qp.negotiated_ece(), None);
        assert_eq!(qp.endpoint()?.ece(), Some(EceTerms::Offer(Ece::new(NVIDIA, NEWER))));
    }
    Ok(())
}
