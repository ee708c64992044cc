//! A port that goes down, and a device that is removed, after a number of requests.

use super::worker_at;
use crate::fixture::{PATIENCE, Pair, READ_WRITE, Reports, connect_across, refused, reliable};
use crate::harness::{Env, Result, eventually, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{AsyncEvent, PortState};
use verbs_sim::Builder;

type Outage = fn(Builder) -> Builder;

/// Each outage after four requests, with its event.
const OUTAGES: [(Outage, AsyncEvent); 2] = [
    (|nic| nic.port_down_after(4), AsyncEvent::PortDown(1)),
    (|nic| nic.remove_after(4), AsyncEvent::DeviceFatal),
];

test!(an_outage_lets_exactly_its_requests_through_on_either_side, Sim, Reliable, Rdma);
fn an_outage_lets_exactly_its_requests_through_on_either_side(env: &Env) -> Result {
    for ((outage, event), side) in OUTAGES.into_iter().flat_map(|it| [(it, 0), (it, 1)]) {
        let plug =
            |this| env.another_sim(|nic| if this == side { outage(nic) } else { nic }.stepped());
        let nics = [plug(0)?, plug(1)?];
        let (mut near, mut far) = (worker_at(env, &nics[0])?, worker_at(env, &nics[1])?);
        let (qp, _) = connect_across(&mut near, &mut far, reliable(env))?;
        let inbox = far.pd().alloc_region(10, READ_WRITE)?;
        for at in 0..10 {
            let byte = near.pd().buf_from(&[1])?;
            near.post(qp, Op::write(byte, inbox.remote().slice(at..=at)?), 0)?;
        }
        near.flush();
        for _ in 0..20 {
            nics.iter().for_each(|nic| _ = nic.step());
        }
        assert_eq!(inbox.to_vec(..)?.iter().sum::<u8>(), 4, "{event:?} on side {side}");
        assert_eq!([&near, &far][side].context().poll_event()?, Some(event));
        assert_eq!([&far, &near][side].context().poll_event()?, None);
    }
    Ok(())
}

test!(a_running_device_has_its_outage_by_itself, Sim, Reliable, Rdma);
fn a_running_device_has_its_outage_by_itself(env: &Env) -> Result {
    for (outage, event) in OUTAGES {
        let nic = env.another_sim(outage)?;
        let Pair { mut worker, pd, a, .. } = Pair::within(worker_at(env, &nic)?, reliable(env))?;
        let (ctx, inbox) = (pd.context(), pd.alloc_region(1, READ_WRITE)?);
        // A request between two queue pairs of one device counts once.
        for sent in 0..4 {
            assert_eq!(ctx.poll_event()?, None);
            worker.post(a, Op::write(pd.buf_from(&[sent])?, inbox.remote()), 0)?;
            if sent < 3 {
                worker.successes::<1>()?;
            }
        }
        worker.flush();
        assert_eq!(ctx.wait_event(PATIENCE)?, event);
        assert_eq!(inbox.to_vec(..)?, [3]);
        if event == AsyncEvent::DeviceFatal {
            refused(Context::open(nic.name()), ErrorKind::NoDevice, &[]);
            continue;
        }
        assert_eq!(ctx.query_port(1)?.state, PortState::DOWN);
        // It strikes once.
        nic.set_port_up(1, true);
        worker.post(a, Op::write(pd.buf_from(&[4])?, inbox.remote()), 0)?;
        worker.flush();
        eventually("the port carries requests again", || inbox.to_vec(..).unwrap() == [4]);
    }
    Ok(())
}

test!(an_outage_that_cannot_come_is_refused, Sim, Mlx5, Infiniband, !Direct);
fn an_outage_that_cannot_come_is_refused(_: &Env) {
    assert!("efa:port-down-after=500:remove-after=900".parse::<Builder>().is_ok());
    for (text, cause) in [
        ("mlx5:port-down-after=0", "at least 1"),
        ("efa:remove-after=-1", "remove-after=REQUESTS"),
        ("hbl:remove-after=5", "hbl carries none"),
    ] {
        let error = text.parse::<Builder>().unwrap_err().to_string();
        assert!(error.contains(cause), "{text}: {error}");
    }
}
