//! The same random requests go through libefa and through the direct path, on two devices with one
//! seed. The devices must see the same entries, descriptors, doorbells and armings, and the two
//! workers must give the same reports.

use super::super::*;
use super::side::{Shape, Side};
use super::trace::Seen;
use crate::harness::test;
use anyhow::Context as _;
use fastrand::Rng;

/// Enough for the 16-bit counters of both queues to wrap.
const PAST_THE_WRAP: u64 = 66_000;

fn shape(profile: &'static str, spec: impl Into<QpSpec>) -> Shape {
    Shape { profile, spec: spec.into(), unsolicited: false, bulk: false }
}

test!(srd_is_the_same_across_ring_and_counter_wrap, Efa, Sim, RdmaCore65);
fn srd_is_the_same_across_ring_and_counter_wrap(env: &Env) -> Result {
    compare(env, shape("newest", Srd::new()), PAST_THE_WRAP)
}

test!(ids_of_16_bits_are_the_same, Efa, Sim, RdmaCore65);
fn ids_of_16_bits_are_the_same(env: &Env) -> Result {
    compare(env, shape("no-counters", Srd::new()), 5000)?;
    compare(env, shape("no-write", Srd::new()), 2000)
}

test!(wide_entries_are_the_same, Efa, Sim, RdmaCore65);
fn wide_entries_are_the_same(env: &Env) -> Result {
    compare(env, shape("newest", Srd::new().inline_writes().max_inline(80)), 5000)?;
    compare(env, shape("newest", Srd::new().max_inline(33)), 2000)
}

test!(unsolicited_writes_are_the_same, Efa, Sim, RdmaCore65);
fn unsolicited_writes_are_the_same(env: &Env) -> Result {
    let plain = shape("newest", Srd::new().unsolicited_writes());
    compare(env, Shape { unsolicited: true, ..plain }, 2000)
}

test!(ud_is_the_same, Efa, Sim, RdmaCore65);
fn ud_is_the_same(env: &Env) -> Result {
    compare(env, shape("newest", Ud::new()), 2000)?;
    compare(env, Shape { bulk: true, ..shape("newest", Ud::new()) }, 2000)
}

test!(pages_and_receive_rings_are_the_same, Efa, Sim, RdmaCore65);
fn pages_and_receive_rings_are_the_same(env: &Env) -> Result {
    let wide = Srd::new().inline_writes();
    for plain in
        [shape("newest", Srd::new()), shape("newest", wide), shape("no-counters", Srd::new())]
    {
        compare(env, Shape { bulk: true, ..plain }, 3000)?;
    }
    Ok(())
}

/// Runs rounds until the busier queue pair has had `count` messages.
fn compare(env: &Env, shape: Shape, count: u64) -> Result {
    let (mut library, mut direct) = (Side::new(env, &shape, false)?, Side::new(env, &shape, true)?);
    let (mut seeds, count) = (Rng::with_seed(count), env.size(count, 100));
    let (mut completions, mut armings, mut split_batches) = (0, 0, 0);
    while library.receives[1] < count {
        let seed = seeds.u64(..);
        let context = || format!("{shape:?}, in the round with the seed {seed}");
        let (expected, reports) = library.round(seed).with_context(context)?;
        let (found, own_reports) = direct.round(seed).with_context(context)?;
        for (found, expected) in found.iter().zip(&expected) {
            assert_eq!(found, expected, "{}", context());
        }
        assert_eq!((found.len(), &own_reports), (expected.len(), &reports), "{}", context());

        let count = |kind: fn(&&Seen) -> bool| found.iter().filter(kind).count();
        armings += count(|seen| matches!(seen, Seen::Arm(_)));
        split_batches += usize::from(count(|seen| matches!(seen, Seen::SendDoorbell { .. })) > 1);
        completions += count(|seen| matches!(seen, Seen::Wqe { .. }));
        completions += reports.iter().filter(|report| report.sender.is_some()).count();
        assert_eq!(direct.view.cq_doorbell as u16, completions as u16, "{}", context());
    }
    assert!(env.size(armings > 4 && split_batches > 0, true), "the rounds were too few");
    Ok(())
}
