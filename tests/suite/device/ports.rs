//! Ports and their tables.

use crate::capability::Capability::{Efa, Infiniband, Iwarp, RdmaCore65, Roce, Sim};
use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{GidType, LinkLayer, PortState};

test!(the_default_port_is_active_and_on_the_rows_link);
fn the_default_port_is_active_and_on_the_rows_link(env: &Env) -> Result {
    let ctx = env.open()?;
    let port = ctx.default_port()?;
    assert!(ctx.ports().any(|number| number == port.port));
    assert_eq!((port.state, &port), (PortState::ACTIVE, &ctx.query_port(port.port)?));
    assert_eq!(port.link_layer == LinkLayer::INFINIBAND, env.has(Infiniband));
    assert_eq!(port.link_layer == LinkLayer::ETHERNET, env.has(Roce) || env.has(Iwarp));
    assert_eq!(port.lid != 0, env.has(Infiniband));
    assert!(port.active_mtu.bytes() >= 256);
    // siw takes its maximum from the interface, and the guest's has none.
    assert!(port.active_mtu <= port.max_mtu || env.has(Iwarp));
    Ok(())
}

test!(a_ports_rate_is_the_one_in_sysfs, Guest);
fn a_ports_rate_is_the_one_in_sysfs(env: &Env) -> Result {
    let ctx = env.open()?;
    let rate = std::fs::read_to_string(ctx.device().sysfs_path().join("ports/1/rate"))?;
    assert!(
        rate.starts_with(&format!("{} Gb", f64::from(ctx.query_port(1)?.rate_mbps) / 1e3)),
        "{rate}"
    );
    Ok(())
}

test!(a_ports_speed_is_its_nominal_rate_where_the_kernel_knows_no_other, Reliable);
fn a_ports_speed_is_its_nominal_rate_where_the_kernel_knows_no_other(env: &Env) -> Result {
    let ctx = env.open()?;
    let port = ctx.default_port()?;
    let speed = ctx.query_port_speed(port.port)?;
    assert!(speed.mbps() > 0 && speed.bytes_per_second() == speed.mbps() * 125_000, "{speed}");
    assert!(!env.has(Sim) || speed.mbps() == u64::from(port.rate_mbps), "{speed}");
    refused(ctx.query_port_speed(0), ErrorKind::InvalidInput, &["port number"]);
    Ok(())
}

test!(a_new_library_gives_the_effective_speed_and_the_fastest_lanes, Sim, Mlx5);
fn a_new_library_gives_the_effective_speed_and_the_fastest_lanes(env: &Env) -> Result {
    let bond = env.another_sim(|nic| nic.port_speed(612_500))?;
    let xdr = env.another_sim(|nic| nic.profile("connectx-8"))?;
    let (ctx, fastest) = (Context::open(bond.name())?, Context::open(xdr.name())?);
    let speeds = [ctx.query_port_speed(1)?, fastest.query_port_speed(1)?].map(|s| s.to_string());
    if env.has(RdmaCore65) {
        assert_eq!(speeds, ["612.5 Gb/s", "800 Gb/s"]);
        bond.fail_next("query_port_speed", libc::EIO);
        refused(ctx.query_port_speed(1), ErrorKind::DeviceGone, &["ibv_query_port_speed"]);
    } else {
        // Release 44 has neither the function nor `active_speed_ex`.
        assert!(
            ctx.device().library().release() != Some(44) || speeds == ["400 Gb/s"; 2],
            "{speeds:?}"
        );
    }
    Ok(())
}

test!(a_port_that_does_not_exist_is_refused_with_the_range);
fn a_port_that_does_not_exist_is_refused_with_the_range(env: &Env) -> Result {
    let ctx = env.open()?;
    let range = format!("1 to {}", ctx.attr().ports);
    for port in [0, ctx.attr().ports + 1, u8::MAX] {
        for result in [
            ctx.query_port(port).map(drop),
            ctx.gids(port).map(drop),
            ctx.query_gid(port, 0).map(drop),
            ctx.default_gid(port).map(drop),
            ctx.query_pkey(port, 0).map(drop),
        ] {
            refused(result, ErrorKind::InvalidInput, &[&range]);
        }
    }
    Ok(())
}

test!(the_table_of_gids_agrees_with_its_slots);
fn the_table_of_gids_agrees_with_its_slots(env: &Env) -> Result {
    let ctx = env.open()?;
    let port = ctx.default_port()?;
    let table = ctx.gids(port.port)?;
    let slots =
        (0..port.gid_tbl_len).filter_map(|index| ctx.query_gid(port.port, index).transpose());
    assert_eq!(slots.collect::<Result<Vec<_>, _>>()?, table);
    assert!(table.contains(&ctx.default_gid(port.port)?));
    for beyond in [port.gid_tbl_len, u32::MAX] {
        refused(ctx.query_gid(port.port, beyond), ErrorKind::InvalidInput, &[&beyond.to_string()]);
    }
    Ok(())
}

test!(the_default_gid_on_roce_is_routable_and_has_an_interface, Roce);
fn the_default_gid_on_roce_is_routable_and_has_an_interface(env: &Env) -> Result {
    let ctx = env.open()?;
    let entry = ctx.default_gid(ctx.default_port()?.port)?;
    assert!(!entry.gid.is_link_local() && entry.index != 0, "{entry:?}");
    assert_eq!(entry.gid_type, GidType::ROCE_V2);
    assert!(entry.ifindex.is_some());
    // A simulated port has no network interface to name.
    assert_eq!(ctx.gid_netdev(&entry).is_none(), env.has(Sim));
    Ok(())
}

test!(the_default_gid_elsewhere_is_the_first, !Roce);
fn the_default_gid_elsewhere_is_the_first(env: &Env) -> Result {
    let ctx = env.open()?;
    let entry = ctx.default_gid(ctx.default_port()?.port)?;
    assert_eq!((entry.index, entry.gid.is_zero()), (0, false));
    assert!(env.has(Iwarp) || ctx.gid_netdev(&entry).is_none());
    assert!(!env.has(Efa) || entry.gid.is_link_local());
    Ok(())
}

test!(the_first_partition_is_the_default_one, !Iwarp);
fn the_first_partition_is_the_default_one(env: &Env) -> Result {
    let ctx = env.open()?;
    let port = ctx.default_port()?;
    assert_eq!(ctx.query_pkey(port.port, 0)? & 0x7fff, 0x7fff);
    let result = ctx.query_pkey(port.port, port.pkey_tbl_len);
    refused(result, ErrorKind::InvalidInput, &[&format!("slot {}", port.pkey_tbl_len)]);
    Ok(())
}
