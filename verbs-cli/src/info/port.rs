//! A port, with its tables.

use rdma_verbs::{Context, LinkLayer, PortAttr, PortState, Result};

use super::defaults::describe;
use super::device::known;
use super::section::{Section, Value};
use super::warnings::Warnings;

pub fn report(context: &Context, attr: &PortAttr, warnings: &mut Warnings) -> Result<Section> {
    let gid = rdma_verbs::defaults::gid(context, attr.port);
    let (default, usable) = (gid.as_ref().ok(), context.usable_gids(attr.port)?);
    let gids = context.gids(attr.port)?.into_iter().map(|entry| {
        Section::new()
            .with("index", entry.index)
            .text("gid", entry.gid)
            .text("type", entry.gid_type)
            .with("netdev", context.gid_netdev(&entry))
            .with("usable", usable.contains(&entry))
            .with("default", default.is_some_and(|default| default.value == entry))
    });
    let gids = Value::Table(gids.collect());

    // iWARP has no partitions.
    let pkey = (attr.pkey_tbl_len > 0).then(|| rdma_verbs::defaults::pkey(context, attr.port));
    let default = pkey.as_ref().and_then(|pkey| pkey.as_ref().ok());
    // If the table cannot be read, the default's error says why.
    let table = context.pkeys(attr.port).unwrap_or_default();
    let pkeys = table.iter().map(|&entry| {
        Section::new()
            .with("index", entry.index)
            .hex("pkey", entry.pkey)
            .with("full_member", entry.is_full_member())
            .with("default", default.is_some_and(|default| default.value == entry))
    });
    let pkeys = Value::Table(pkeys.collect());

    warnings.check_port(context, attr, &usable, &table);
    // That a port is down is warning enough.
    let ignored = &mut Warnings::default();
    let warnings = if attr.state == PortState::ACTIVE { warnings } else { ignored };
    let gid = describe("index", gid, |entry| entry.index.into(), warnings);
    let pkey = pkey.map(|pkey| describe("index", pkey, |entry| entry.index.into(), warnings));

    let speed = context.query_port_speed(attr.port).ok();
    let on_infiniband = |lid: u16| (attr.link_layer == LinkLayer::INFINIBAND).then_some(lid);
    Ok(Section::new()
        .with("port", attr.port)
        .with("error", Value::Unknown)
        .text("state", attr.state)
        .text("link_layer", attr.link_layer)
        .with("rate_mbps", known(attr.rate_mbps.into()))
        .with("speed_mbps", speed.and_then(|speed| known(speed.mbps())))
        .with("active_mtu", known(attr.active_mtu.bytes() as u64))
        .with("max_mtu", known(attr.max_mtu.bytes() as u64))
        .with("max_msg_sz", attr.max_msg_sz)
        .with("lid", on_infiniband(attr.lid))
        .with("sm_lid", on_infiniband(attr.sm_lid))
        .with("gids", gids)
        .with("default_gid", gid)
        .with("pkeys", pkeys)
        .with("default_pkey", pkey))
}
