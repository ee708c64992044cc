//! How `ibv_rc_pingpong` exchanges addresses.
//!
//! The client sends `LID:QPN:PSN:GID` in hexadecimal and a NUL, the server connects its queue pair
//! and answers likewise, and the client sends `done` and a NUL. Then both close the socket.

use std::io::{Read, Write};
use std::net::Ipv6Addr;

use anyhow::{Context, Result};
use rdma_verbs::{Endpoint, Gid, Transport};

use crate::tcp::explain;

const LENGTH: usize = "0000:000000:000000:".len() + 32 + 1;
const DONE: [u8; 5] = *b"done\0";

/// Sends `local`. The C program uses a global route exactly if it is given a GID, and can make one
/// only if it was run with `-g`. So the GID goes only where it is needed.
pub fn send(mut to: impl Write, local: &Endpoint, with_gid: bool) -> Result<()> {
    let gid = if with_gid { u128::from_be_bytes(local.gid().octets()) } else { 0 };
    let (lid, qp, psn) = (local.lid(), local.qp_num(), local.psn());
    to.write_all(format!("{lid:04x}:{qp:06x}:{psn:06x}:{gid:032x}\0").as_bytes()).map_err(explain)
}

pub fn receive(mut from: impl Read, transport: Transport) -> Result<Endpoint> {
    let mut message = [0; LENGTH];
    from.read_exact(&mut message).map_err(explain)?;
    parse(&message, transport).with_context(|| {
        let text = message.escape_ascii();
        format!("the peer is not `verbs pingpong` or ibv_rc_pingpong: it sent \"{text}\"")
    })
}

pub fn send_done(mut to: impl Write) -> Result<()> {
    to.write_all(&DONE).map_err(explain)
}

pub fn receive_done(mut from: impl Read) -> Result<()> {
    from.read_exact(&mut [0; DONE.len()]).map_err(explain)
}

fn parse(message: &[u8], transport: Transport) -> Option<Endpoint> {
    let fields = str::from_utf8(message).ok()?.strip_suffix('\0')?.split(':');
    let fields: Option<Vec<_>> = fields.map(|field| u128::from_str_radix(field, 16).ok()).collect();
    let [lid, qp, psn, gid] = fields?.try_into().ok()?;
    let endpoint = Endpoint::new(transport, qp.try_into().ok()?).with_lid(lid.try_into().ok()?);
    Some(endpoint.with_psn(psn.try_into().ok()?).with_gid(Gid::from(Ipv6Addr::from(gid))))
}

#[test]
fn addresses_are_in_the_c_programs_format() {
    let text = b"002a:000011:abcdef:00000000000000000000ffffc0000201\0";
    let endpoint = receive(&text[..], Transport::Rc).unwrap();
    assert_eq!((endpoint.lid(), endpoint.qp_num(), endpoint.psn()), (42, 17, 0xab_cdef));
    assert_eq!(endpoint.gid(), "::ffff:192.0.2.1".parse().unwrap());
    let mut sent = Vec::new();
    send(&mut sent, &endpoint, true).unwrap();
    assert_eq!(sent, text);

    for wrong in [&b"002a:000011:abcdef\0"[..], b"1002a:0:0:0\0", b"0:0:0:0:0\0", b"\xff:0:0:0\0"] {
        assert_eq!(parse(wrong, Transport::Rc), None);
    }
}
