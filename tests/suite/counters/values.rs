//! Capabilities, creation, and changing the counts by hand.

use super::*;

test!(an_old_release_says_which_one_has_counters, !RdmaCore65);
fn an_old_release_says_which_one_has_counters(env: &Env) -> Result {
    let ctx = env.open()?;
    refused(ctx.comp_cntr_caps(), ErrorKind::Unsupported, &["rdma-core 65", ctx.name()]);
    refused(counter(&ctx), ErrorKind::Unsupported, &["rdma-core 65", ctx.name()]);
    Ok(())
}

test!(a_device_without_counters_says_so, RdmaCore65, !Counters);
fn a_device_without_counters_says_so(env: &Env) -> Result {
    let ctx = env.open()?;
    refused(ctx.comp_cntr_caps(), ErrorKind::Unsupported, &["has no completion counters"]);
    refused(counter(&ctx), ErrorKind::Unsupported, &["has no completion counters"]);
    Ok(())
}

test!(the_capabilities_are_those_that_the_device_enforces, Counters, Sim);
fn the_capabilities_are_those_that_the_device_enforces(env: &Env) -> Result {
    let ctx = env.open()?;
    let caps = ctx.comp_cntr_caps()?;
    assert_eq!((caps.ops, caps.max_value), (Ops::all(), (1 << 31) - 1));
    let all = (0..caps.max_counters).map(|_| counter(&ctx)).collect::<Result<Vec<_>, _>>()?;
    refused(counter(&ctx), ErrorKind::OutOfMemory, &[&format!("{} counters", all.len())]);
    all.into_iter().try_for_each(CompCntr::close)?;
    assert_eq!(live_counters(env), 0);
    Ok(())
}

test!(efa_counts_requests_and_not_bytes, Counters, Efa);
fn efa_counts_requests_and_not_bytes(env: &Env) -> Result {
    let ctx = env.open()?;
    refused(ctx.create_comp_cntr(CompCntrType::BYTES), ErrorKind::Unsupported, &["of bytes"]);
    let unknown = ctx.create_comp_cntr(CompCntrType::from_raw(9));
    refused(unknown, ErrorKind::Unsupported, &["unknown (9)"]);
    Ok(())
}

test!(each_count_is_set_and_raised_alone_and_shows_it_at_once, Counters);
fn each_count_is_set_and_raised_alone_and_shows_it_at_once(env: &Env) -> Result {
    let counter = counter(&env.open()?)?;
    assert_eq!(counts(&counter), (0, 0));
    type Change = fn(&CompCntr, u64) -> rdma_verbs::Result<()>;
    let steps: [(Change, u64, (u64, u64)); 7] = [
        (CompCntr::set, 10, (10, 0)),
        (CompCntr::set_err, 3, (10, 3)),
        (CompCntr::inc, 5, (15, 3)),
        (CompCntr::inc_err, 1, (15, 4)),
        (CompCntr::inc, 0, (15, 4)),
        (CompCntr::set, 15, (15, 4)),
        (CompCntr::set, 0, (0, 4)),
    ];
    for (change, argument, expected) in steps {
        change(&counter, argument)?;
        assert_eq!(counts(&counter), expected);
    }
    Ok(())
}

test!(a_count_wraps_at_the_maximum_and_takes_nothing_beyond_it, Counters, Sim);
fn a_count_wraps_at_the_maximum_and_takes_nothing_beyond_it(env: &Env) -> Result {
    let counter = counter(&env.open()?)?;
    let max = counter.max_value();
    counter.set(max)?;
    counter.inc(3)?;
    assert_eq!(counter.read()?, 2);
    for change in [CompCntr::set, CompCntr::set_err, CompCntr::inc, CompCntr::inc_err] {
        refused(change(&counter, max + 1), ErrorKind::InvalidInput, &[&max.to_string()]);
    }
    assert_eq!(counts(&counter), (2, 0));
    Ok(())
}

test!(a_failed_command_is_reported_and_changes_nothing, Counters, Sim);
fn a_failed_command_is_reported_and_changes_nothing(env: &Env) -> Result {
    let ctx = env.open()?;
    // The query of the capabilities, and then the creation.
    for command in 1..=2 {
        env.sim().fail_command(command, libc::EIO);
        refused(counter(&ctx), ErrorKind::DeviceGone, &["comp_cntr"]);
    }
    assert_eq!(live_counters(env), 0);
    let counter = counter(&ctx)?;
    env.sim().fail_command(1, libc::EIO);
    refused(counter.set(5), ErrorKind::DeviceGone, &["ibv_set_comp_cntr"]);
    assert_eq!(counts(&counter), (0, 0));
    Ok(())
}
