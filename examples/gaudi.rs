//! Brings a Gaudi's port, a CQ, a FIFO, an encapsulation and a QP up to RTS, and prints them.
//!
//! Usage: `gaudi [DEVICE [PORT [ACCELERATOR]]]`, by default `hbl_0`, 1 and the device's own node.

#![forbid(unsafe_code)]

use std::fs::File;

use rdma_verbs::hbl::*;
use rdma_verbs::prelude::*;

/// A VXLAN header for network 42.
const VXLAN: [u8; 8] = [0x08, 0, 0, 0, 0, 0, 42, 0];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut args = std::env::args().skip(1);
    let name = args.next().unwrap_or("hbl_0".into());
    let number = args.next().map_or(Ok(1), |port| port.parse())?;
    let mut options = OpenOptions::new().ports([number]);
    if let Some(path) = args.next() {
        options = options.accelerator(File::options().read(true).write(true).open(path)?);
    }

    let devices = HblLibrary::system()?.devices()?;
    let device = devices.iter().find(|device| device.name() == name);
    let ctx = HblContext::open_with(device.ok_or(format!("no {name} in {devices:?}"))?, &options)?;
    println!("{name}: ABI {}; capabilities {}", ctx.library().abi(), ctx.caps().flags);

    let port = ctx.set_up_port(number, &PortOptions::new(16, 256))?;
    let limits = ctx.query_hbl_port(number)?;
    println!("port {number}: up to {} QPs and {} FIFOs", limits.max_qps, limits.max_fifos);

    let cq = port.create_cq(CqType::QP, 256)?;
    println!("CQ {}: {} entries at {:p}", cq.number(), cq.capacity(), cq.ring().as_ptr());

    let fifo = port.create_fifo(FifoType::DOORBELL)?;
    let registers = fifo.registers().map(|page| page.as_ptr().wrapping_add(page.offset()));
    println!("FIFO {}: size {}, registers at {registers:?}", fifo.number(), fifo.size());

    let encap = port.create_encap(&EncapOptions::over_udp(4789, &VXLAN))?;
    println!("encapsulation {}: {}", encap.number(), encap.encap_type());

    // The QP is its own peer. Two hosts would swap their endpoints between `start` and `connect`.
    let attr = HblQpAttr::new().caps(HblQpCaps::LOOPBACK).encap(&encap);
    let mut qp = HblQp::builder(&ctx.alloc_pd()?, Rc::new(), &cq).build()?;
    qp.start(&attr)?;
    qp.connect(&qp.endpoint()?, &attr)?;
    let (state, queue) = (qp.state()?, qp.send_queue()?.as_ptr());
    println!("QP {}: in {state}, send queue at {queue:p}", qp.qp_num()?);
    Ok(())
}
