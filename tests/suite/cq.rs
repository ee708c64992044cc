//! Creating completion queues, and their channels.

use crate::capability::Capability::ExtendedCq;
use crate::fixture::*;
use crate::harness::{Env, Result, test};
use crate::raw::{Rig, Way};
use rdma_verbs::Qp;
use rdma_verbs::prelude::*;
use rdma_verbs::raw::{SendFlags, SendWr, Wc};
use std::time::Duration;

test!(a_new_queue_is_empty_and_at_least_as_large_as_asked);
fn a_new_queue_is_empty_and_at_least_as_large_as_asked(env: &Env) -> Result {
    let ctx = env.open()?;
    let last = CqOptions::new(100).comp_vector(ctx.comp_vectors() - 1);
    let (usual, classic) = (ctx.create_cq(last)?, ctx.create_cq(CqOptions::new(100).classic())?);
    assert_eq!((usual.is_extended(), classic.is_extended()), (env.has(ExtendedCq), false));
    assert!(usual.id() != classic.id() && usual.as_raw() != classic.as_raw());
    for cq in [usual, classic] {
        assert!(cq.capacity() >= 100 && cq.context() == &ctx);
        assert!(cq.poll(&mut [Wc::default(); 4])?.is_empty() && cq.poll(&mut [])?.is_empty());
        // SAFETY: no poll starts, since the queue is empty.
        match unsafe { cq.start_poll() } {
            started if cq.is_extended() => assert!(started?.is_none()),
            refusal => drop(refused(refusal, ErrorKind::Unsupported, &["classic"])),
        }
        cq.close()?;
    }
    Ok(ctx.close()?)
}

test!(impossible_options_are_refused_with_the_limits);
fn impossible_options_are_refused_with_the_limits(env: &Env) -> Result {
    let ctx = env.open()?;
    let (most, classic) = (ctx.attr().max_cqe, || CqOptions::new(1).classic());
    for entries in [0, most + 1, u32::MAX] {
        refused(ctx.create_cq(entries), ErrorKind::InvalidInput, &[&format!("1 to {most}")]);
    }
    let vector = CqOptions::new(1).comp_vector(ctx.comp_vectors());
    refused(ctx.create_cq(vector), ErrorKind::InvalidInput, &["completion vector"]);
    for options in [classic().timestamps(), classic().wall_clock(), classic().single_threaded()] {
        refused(ctx.create_cq(options), ErrorKind::InvalidInput, &["classic"]);
    }
    let plain = CqOptions::new(1).parent_domain(&ctx.alloc_pd()?);
    refused(ctx.create_cq(plain), ErrorKind::InvalidInput, &["parent domain"]);
    Ok(())
}

test!(a_queue_without_a_channel_cannot_be_armed);
fn a_queue_without_a_channel_cannot_be_armed(env: &Env) -> Result {
    let cq = env.open()?.create_cq(CqOptions::new(1).no_channel())?;
    assert!(cq.channel().is_none());
    refused(cq.arm(), ErrorKind::InvalidState, &["channel"]);
    refused(cq.arm_solicited(), ErrorKind::InvalidState, &["channel"]);
    Ok(())
}

test!(a_channel_and_a_queue_are_busy_while_they_are_used, Ud);
fn a_channel_and_a_queue_are_busy_while_they_are_used(env: &Env) -> Result {
    let ctx = env.open()?;
    ctx.create_comp_channel()?.close()?;
    let channel = ctx.create_comp_channel()?;
    let cq = ctx.create_cq(CqOptions::new(8).channel(&channel))?;
    assert_eq!((cq.channel().unwrap().as_raw(), channel.context()), (channel.as_raw(), &ctx));
    let qp = Qp::builder(&ctx.alloc_pd()?, Ud::new(), &cq).build()?;
    refused(channel.close(), ErrorKind::Busy, &["channel"]);
    refused(cq.close(), ErrorKind::Busy, &["completion queue"]);
    qp.close()?;
    Ok(ctx.close()?)
}

test!(each_arming_gives_one_event_that_names_its_queue, Ud);
fn each_arming_gives_one_event_that_names_its_queue(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let channel = pd.context().create_comp_channel()?;
    let shared = CqOptions::new(16).channel(&channel);
    let rigs =
        [shared.clone(), shared.classic()].map(|cq| Rig::within(env, &pd, Ud::new(), cq).unwrap());
    for rig in rigs.iter().cycle().take(4) {
        rig.ping()?;
        assert_eq!(channel.poll_event()?, None);
        rig.cq.arm()?;
        refused(channel.wait_event(MOMENT), ErrorKind::TimedOut, &[]);

        let piece = [rig.receive_one()?];
        rig.post(Way::Classic, &mut [SendWr::send(1, &piece)])?;
        assert!(readable(&channel, PATIENCE));
        assert_eq!(channel.wait_event(Duration::ZERO)?, rig.cq.id());
        rig.take::<2>(Way::Classic)?;
    }
    Ok(())
}

test!(a_solicited_arming_waits_for_a_solicited_message, Rc);
fn a_solicited_arming_waits_for_a_solicited_message(env: &Env) -> Result {
    let rig = Rig::new(env, Rc::new())?;
    let channel = rig.cq.channel().unwrap();
    for way in Way::BOTH {
        rig.cq.arm_solicited()?;
        rig.ping()?;
        refused(channel.wait_event(MOMENT), ErrorKind::TimedOut, &[]);
        let piece = [rig.receive_one()?];
        rig.post(way, &mut [SendWr::send(1, &piece).flags(SendFlags::SOLICITED)])?;
        assert_eq!(channel.wait_event(PATIENCE)?, rig.cq.id());
        rig.take::<1>(way)?;
    }
    Ok(())
}

test!(an_event_that_was_taken_or_left_delays_no_drop, Ud);
fn an_event_that_was_taken_or_left_delays_no_drop(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let channel = pd.context().create_comp_channel()?;
    for take in [true, false] {
        let rig = Rig::within(env, &pd, Ud::new(), CqOptions::new(16).channel(&channel))?;
        rig.cq.arm()?;
        rig.ping()?;
        assert!(readable(&channel, PATIENCE));
        if take {
            channel.wait_event(PATIENCE)?;
        }
        drop(rig);
        assert_eq!(channel.poll_event()?, None, "an event would point to a freed queue");
    }
    Ok(channel.close()?)
}
