//! A real kernel's device while its network interface is reconfigured, in the throw-away guest.

use crate::fixture::*;
use crate::harness::{Env, Launch, Result, eventually, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{AsyncEvent, Gid, Mtu, PortState};

/// A Soft-RoCE device of the test's own, on an interface that leads nowhere.
struct Spare<'a>(&'a Env);

impl<'a> Spare<'a> {
    /// The name does not say what kind of device it is.
    const NAME: &'static str = "spare";

    fn new(env: &'a Env) -> Self {
        let spare = Self(env);
        spare.run("ip link add sparenet up type dummy");
        spare.run("rdma link add spare type rxe netdev sparenet");
        spare
    }

    fn run(&self, line: &str) {
        self.0.command("sh").args(["-c", &format!("PATH=$PATH:/usr/sbin:/sbin; {line}")]).succeed();
    }

    /// Adds or deletes an address, and waits until the GID table shows that.
    fn address(&self, ctx: &Context, verb: &str, address: &str) -> Result<Gid> {
        self.run(&format!("ip address {verb} {address} dev sparenet"));
        let gid = address.split('/').next().unwrap().parse()?;
        let listed = || ctx.gids(1).unwrap().iter().any(|entry| entry.gid == gid);
        eventually("the GID table changes", || listed() == (verb == "add"));
        Ok(gid)
    }
}

impl Drop for Spare<'_> {
    fn drop(&mut self) {
        // Each context is closed by now, or this would block.
        self.run("rdma link delete spare; ip link delete sparenet");
    }
}

fn await_event(ctx: &Context, wanted: AsyncEvent) -> Result {
    while ctx.wait_event(PATIENCE)? != wanted {}
    Ok(())
}

test!(the_default_gid_follows_the_table_as_it_changes, Guest, Rxe; alone());
fn the_default_gid_follows_the_table_as_it_changes(env: &Env) -> Result {
    let spare = Spare::new(env);
    let ctx = Context::open(Spare::NAME)?;
    let mut worker = worker_on(env, &ctx.alloc_pd()?, 64)?;
    let mut assert_default = |gid: Gid| -> Result {
        assert_eq!(ctx.default_gid(1)?.gid, gid);
        let (a, b) = connect(&mut worker, Rc::new().into(), Rc::new().into())?;
        assert_eq!(worker.endpoint(a)?.gid(), gid);
        ping(&mut worker, a, b)?;
        // A connection would keep its GID's slot taken.
        Ok(worker.close_qp(a).and(worker.close_qp(b))?)
    };
    assert!(ctx.default_gid(1)?.gid.is_link_local());

    let six = spare.address(&ctx, "add", "2001:db8:1::1/64")?;
    await_event(&ctx, AsyncEvent::GidChanged(1))?;
    assert_default(six)?;
    assert_default(spare.address(&ctx, "add", "198.51.100.1/24")?)?;
    assert_eq!(ctx.gid_netdev(&ctx.default_gid(1)?).as_deref(), Some("sparenet"));

    // This leaves a hole in the table.
    let other = spare.address(&ctx, "add", "203.0.113.1/24")?;
    spare.address(&ctx, "delete", "198.51.100.1/24")?;
    assert_default(other)
}

test!(an_announced_gid_is_followed_to_a_new_slot_and_missed_when_gone, Guest, Rxe; alone());
fn an_announced_gid_is_followed_to_a_new_slot_and_missed_when_gone(env: &Env) -> Result {
    let spare = Spare::new(env);
    let ctx = Context::open(Spare::NAME)?;
    let mut worker = worker_on(env, &ctx.alloc_pd()?, 64)?;
    let gid = spare.address(&ctx, "add", "198.51.100.1/24")?;
    let old_slot = ctx.default_gid(1)?.index;
    let (a, b) = (worker.create_qp(Rc::new())?, worker.create_qp(Rc::new())?);
    let (to_a, to_b) = (worker.endpoint(a)?, worker.endpoint(b)?);

    spare.address(&ctx, "delete", "198.51.100.1/24")?;
    refused(worker.connect(a, &to_b), ErrorKind::Unreachable, &[&gid.to_string(), "again"]);

    spare.address(&ctx, "add", "203.0.113.1/24")?;
    spare.address(&ctx, "add", "198.51.100.1/24")?;
    worker.connect(a, &to_b)?;
    worker.connect(b, &to_a)?;
    let slot = worker.query_qp(a)?.path.unwrap().grh.unwrap().sgid_index.into();
    assert!(slot != old_slot && ctx.query_gid(1, slot)?.unwrap().gid == gid);
    ping(&mut worker, a, b)
}

test!(a_port_that_goes_down_and_up_is_reported_and_explained, Guest, Rxe; alone());
fn a_port_that_goes_down_and_up_is_reported_and_explained(env: &Env) -> Result {
    let spare = Spare::new(env);
    let ctx = Context::open(Spare::NAME)?;
    spare.address(&ctx, "add", "198.51.100.1/24")?;
    let mut worker = worker_on(env, &ctx.alloc_pd()?, 64)?;

    spare.run("ip link set sparenet down");
    await_event(&ctx, AsyncEvent::PortDown(1))?;
    assert_eq!(ctx.query_port(1)?.state, PortState::DOWN);
    assert!(refused(ctx.default_port(), ErrorKind::Unreachable, &["down"]).remedy().is_some());
    let qp = worker.create_qp(Rc::new())?;
    refused(worker.endpoint(qp), ErrorKind::Unreachable, &["port 1 is down"]);

    spare.run("ip link set sparenet up");
    await_event(&ctx, AsyncEvent::PortActive(1))?;
    eventually("the address is back", || ctx.default_gid(1).is_ok_and(|entry| entry.gid.is_ipv4()));
    // An Ethernet frame of 1500 bytes.
    assert_eq!(worker.endpoint(qp)?.mtu(), Mtu::B1024);
    worker.connect(qp, &worker.endpoint(qp)?)?;
    ping(&mut worker, qp, qp)
}

test!(a_renamed_device_keeps_its_workarounds, Guest, Rxe; alone());
fn a_renamed_device_keeps_its_workarounds(env: &Env) -> Result {
    let spare = Spare::new(env);
    let ctx = Context::open(Spare::NAME)?;
    spare.address(&ctx, "add", "198.51.100.1/24")?;
    let Pair { mut worker, pd, a, b } =
        Pair::within(worker_on(env, &ctx.alloc_pd()?, 64)?, Rc::new().into())?;
    worker.recv(b, pd.alloc_buf(16)?, 0)?;
    worker.post(a, Op::send((pd.buf_from(b"un")?, pd.buf_from(b"equal")?)), 1)?;
    assert_eq!(worker.successes::<2>()?[0].data(), b"unequal");
    worker.stays_quiet()
}
