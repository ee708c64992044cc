//! SRD and `EfaCq` in the raw tier.

use super::*;
use crate::harness::{eventually, test};
use rdma_verbs::raw::{Poll, RecvWr, SendFlags, SendWr, Sge, Wc};
use rdma_verbs::{Ah, Qp, QpBuilder, QpState, SendOps};

/// A started queue pair on a domain of its own.
pub(super) struct End {
    pub qp: Qp,
    pub cq: EfaCq,
    pub memory: Region,
    pub pd: Pd,
}

impl End {
    pub fn new(
        env: &Env,
        cq: EfaCqOptions,
        spec: Srd,
        adjust: fn(QpBuilder) -> QpBuilder,
    ) -> Result<Self> {
        let ctx = env.open()?;
        let (pd, cq) = (ctx.alloc_pd()?, EfaCq::new(&ctx, cq)?);
        let qp = adjust(Qp::builder(&pd, spec, &cq)).build()?;
        qp.start()?;
        let writes = qp.caps().ops.contains(SendOps::WRITE);
        let memory = pd.alloc_region(64, if writes { READ_WRITE } else { Access::REMOTE_READ })?;
        Ok(Self { qp, cq, memory, pd })
    }

    pub fn plain(env: &Env) -> Result<Self> {
        Self::new(env, 16.into(), Srd::new(), |builder| builder)
    }

    pub fn address_of(&self, other: &Self) -> Result<Ah> {
        Ok(self.pd.create_ah(&self.qp.path_to(&other.qp.endpoint()?)?)?)
    }

    pub fn piece(&self, range: std::ops::Range<usize>) -> Result<[Sge; 1]> {
        Ok([self.memory.slice(range)?.sge()?])
    }

    /// Posts a receive into the first 32 bytes. The test must see it complete.
    pub fn recv(&self, id: u64) -> Result {
        // SAFETY: a region lends no references, and this one is dropped after its queue pair.
        Ok(unsafe { self.qp.post_recv(&mut [RecvWr::new(id, &self.piece(0..32)?)]) }?)
    }

    /// Posts `request` to `other` in a batch, and returns its completion.
    pub fn carry_out(&self, request: SendWr<'_>, ah: &Ah, other: &Self) -> Result<Wc> {
        let to = other.qp.endpoint()?;
        // SAFETY: the request is addressed, the queue is empty, and the completion is awaited here.
        unsafe {
            let mut batch = self.qp.batch()?;
            batch.push(request.to(ah, to.qp_num(), to.key()));
            batch.complete()?;
        }
        Ok(self.completion())
    }

    pub fn completion(&self) -> Wc {
        let mut found = [Wc::default()];
        eventually("a completion comes", || !self.cq.poll(&mut found).unwrap().is_empty());
        found[0]
    }

    /// Waits for a completion, and reads it in place.
    pub fn in_place<T>(&self, read: impl Fn(&Poll<'_>) -> T) -> T {
        let mut found = None;
        eventually("a completion comes", || {
            // SAFETY: the tests' readers only read, and the poll is dropped at once.
            found = unsafe { self.cq.start_poll() }.unwrap().as_ref().map(&read);
            found.is_some()
        });
        found.expect("it came")
    }
}

test!(the_classic_constructor_sends, Efa);
fn the_classic_constructor_sends(env: &Env) -> Result {
    let end = || End::new(env, 16.into(), Srd::new().qkey(0x51d), QpBuilder::classic);
    let (near, far) = (end()?, end()?);
    assert!(!near.qp.is_extended());
    assert_eq!(near.qp.caps().ops, SendOps::SEND | SendOps::SEND_WITH_IMM);
    assert_eq!((near.qp.state()?, near.qp.query()?.qkey), (QpState::RTS, Some(0x51d)));

    let (ah, piece) = (near.address_of(&far)?, near.piece(0..5)?);
    near.memory.write(0, b"plain")?;
    far.recv(1)?;
    let send = SendWr::send(2, &piece).with_imm(9).to(&ah, far.qp.qp_num(), 0x51d);
    // SAFETY: the region and the address handle outlast the completion below.
    unsafe { near.qp.post_send(&mut [send]) }?;
    let (sent, received) = (near.completion(), far.completion());
    assert_eq!((sent.wr_id(), sent.status()), (2, WcStatus::SUCCESS));
    assert_eq!((received.wr_id(), received.byte_len(), received.imm()), (1, Some(5), Some(9)));
    assert_eq!(received.src_qp(), Some(near.qp.qp_num()));
    assert_eq!(far.memory.to_vec(..5)?, b"plain");
    Ok(())
}

test!(the_extended_constructor_sends_inline_and_reads, Efa);
fn the_extended_constructor_sends_inline_and_reads(env: &Env) -> Result {
    let (near, far) = (End::plain(env)?, End::plain(env)?);
    let (ah, _back) = (near.address_of(&far)?, far.address_of(&near)?);
    far.recv(1)?;
    let inline = [Sge::inline(b"inline")];
    let send = SendWr::send(u64::MAX, &inline).flags(SendFlags::SIGNALED | SendFlags::INLINE);
    assert_eq!(near.carry_out(send, &ah, &far)?.wr_id(), u64::MAX);
    assert_eq!(far.completion().byte_len(), Some(6));

    let (into, from) = (near.piece(8..14)?, far.memory.remote());
    let read = near.carry_out(SendWr::read(3, &into, from.address(), from.key()), &ah, &far)?;
    assert_eq!((read.wr_id(), read.status()), (3, WcStatus::SUCCESS));
    assert_eq!(near.memory.to_vec(8..14)?, b"inline");
    Ok(())
}

test!(the_source_gid_is_that_of_an_unknown_sender_only, Efa);
fn the_source_gid_is_that_of_an_unknown_sender_only(env: &Env) -> Result {
    let end = || End::new(env, EfaCqOptions::new(16).source_gids(), Srd::new(), |b| b);
    let (near, far) = (end()?, end()?);
    let (ah, piece) = (near.address_of(&far)?, near.piece(0..4)?);
    let arrival = || -> Result<_> {
        far.recv(1)?;
        near.carry_out(SendWr::send(2, &piece), &ah, &far)?;
        Ok(far.in_place(|poll| (far.cq.source_gid(poll).unwrap(), poll.slid())))
    };
    assert_eq!(arrival()?, (Some(near.qp.endpoint()?.gid()), Some(0xffff)));
    let back = far.address_of(&near)?;
    let number = EfaContext::try_from(far.qp.context().clone())?.address_number(&back)?;
    assert_eq!(arrival()?, (None, Some(number)));
    Ok(())
}

test!(a_send_completion_has_no_source_gid, Efa);
fn a_send_completion_has_no_source_gid(env: &Env) -> Result {
    let near = End::new(env, EfaCqOptions::new(16).source_gids(), Srd::new(), |b| b)?;
    let far = End::plain(env)?;
    let (ah, to) = (near.address_of(&far)?, far.qp.endpoint()?);
    far.recv(1)?;
    // A 64-bit id lies where a receive has its sender, and all ones there mean "unknown".
    let send = SendWr::send(u64::MAX, &[]).to(&ah, to.qp_num(), to.key());
    // SAFETY: the address handle outlasts the completion below.
    unsafe { near.qp.post_send(&mut [send]) }?;
    assert_eq!(near.in_place(|poll| near.cq.source_gid(poll))?, None);
    far.completion();
    Ok(())
}

test!(an_unsolicited_write_is_marked_and_takes_no_receive, Efa, Sim, RdmaCore65);
fn an_unsolicited_write_is_marked_and_takes_no_receive(env: &Env) -> Result {
    let options = EfaCqOptions::new(16).unsolicited_writes();
    let end = || End::new(env, options.clone(), Srd::new().unsolicited_writes(), |b| b);
    let (near, far) = (end()?, end()?);
    let (ah, _back) = (near.address_of(&far)?, far.address_of(&near)?);
    let (piece, to) = (near.piece(0..4)?, far.memory.remote().slice(32..)?);
    let arrival = || far.in_place(|poll| (far.cq.is_unsolicited(poll).unwrap(), poll.imm()));
    near.memory.write(0, b"data")?;
    far.recv(1)?;

    near.carry_out(SendWr::write(2, &piece, to.address(), to.key()).with_imm(7), &ah, &far)?;
    assert_eq!(arrival(), (true, Some(7)));
    assert_eq!(far.memory.to_vec(32..36)?, b"data");
    near.carry_out(SendWr::send(3, &piece), &ah, &far)?;
    assert_eq!(arrival(), (false, None));
    Ok(())
}

test!(a_strict_device_takes_an_empty_write_only_as_libfabric_posts_it, Efa, Rdma, Sim);
fn a_strict_device_takes_an_empty_write_only_as_libfabric_posts_it(env: &Env) -> Result {
    use rdma_verbs::WcStatus;
    let far = End::plain(env)?;
    let (address, key) = (far.memory.remote().address(), far.memory.remote().key());
    for (sges, lkey_error, address, expected) in [
        (1, 0, address, WcStatus::SUCCESS),
        (0, 0, address, WcStatus::LOC_QP_OP_ERR),
        (1, 1, address, WcStatus::LOC_PROT_ERR),
        (1, 0, 0, WcStatus::REM_ACCESS_ERR),
    ] {
        let near = End::plain(env)?;
        let (ah, _known) = (near.address_of(&far)?, far.address_of(&near)?);
        let list = near.piece(0..0)?.map(|sge| Sge::new(sge.address(), 0, sge.lkey() ^ lkey_error));
        let write = SendWr::write(0, &list[..sges], address, key);
        let write = write.flags(SendFlags::SIGNALED);
        assert_eq!(near.carry_out(write, &ah, &far)?.status(), expected);
    }
    Ok(())
}
