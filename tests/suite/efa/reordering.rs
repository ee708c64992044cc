//! Many requests, completed in any order.

use super::*;
use crate::harness::test;

const PEERS: usize = 64;
const DEPTH: usize = 512;

/// A message that says which request it is.
fn stamp(tag: u64) -> [u8; 16] {
    (u128::from(tag) << 64 | u128::from(!tag)).to_le_bytes()
}

/// Marks `tag`, which must not have been marked before.
#[track_caller]
fn once(seen: &mut [bool], tag: u64) {
    assert!(!std::mem::replace(&mut seen[tag as usize], true), "{tag} came twice");
}

test!(a_million_reordered_sends_to_64_peers_each_return_once_with_their_buffer, Efa, Sim; slow());
fn a_million_reordered_sends_to_64_peers_each_return_once_with_their_buffer(env: &Env) -> Result {
    let total = env.size(1_000_000, 3_000);
    let pd = env.open()?.alloc_pd()?;
    let mut worker = worker_on(env, &pd, 8192)?;
    let qp = worker.create_qp(Srd::new().send_depth(DEPTH as u32))?;
    let (outgoing, incoming) = (pd.alloc_pool(DEPTH, 16)?, pd.alloc_pool(PEERS * 32, 16)?);
    let mut peers = Vec::new();
    for _ in 0..PEERS {
        let (far, endpoint) = listening(&mut worker, Srd::new().recv_depth(32))?;
        (0..32).try_for_each(|_| worker.recv(far, incoming.get().unwrap(), 0))?;
        peers.push((worker.add_peer(qp, &endpoint)?, far));
    }

    let (mut returned, mut arrived) = (vec![false; total], vec![false; total]);
    let mut addresses = vec![0; total];
    let (mut posted, mut latest, mut overtaken) = (0, 0, 0);
    for _ in 0..2 * total {
        // In bursts, so that the device has many to choose from.
        if outgoing.available() >= DEPTH / 2 {
            for (tag, mut buf) in (posted..total).zip(std::iter::from_fn(|| outgoing.get())) {
                buf.set(&stamp(tag as u64))?;
                (addresses[tag], posted) = (buf.as_ptr().addr(), tag + 1);
                worker.post(qp, Op::send(buf).to(peers[tag % PEERS].0), tag as u64)?;
            }
        }
        let mut done = worker.report()?;
        done.result()?;
        let buf = done.take_buf().unwrap();
        if done.kind() == OpKind::Send {
            let tag = done.tag();
            assert!(*buf == stamp(tag) && buf.as_ptr().addr() == addresses[tag as usize]);
            once(&mut returned, tag);
            (overtaken, latest) = (overtaken + usize::from(tag < latest), latest.max(tag));
        } else {
            let (tag, far) = (u64::from_le_bytes(buf[8..].try_into()?), done.qp().unwrap());
            assert!(*buf == stamp(tag) && far == peers[tag as usize % PEERS].1);
            once(&mut arrived, tag);
            worker.recv(far, buf, 0)?;
        }
    }
    assert!(returned.iter().chain(&arrived).all(|&seen| seen));
    assert!(overtaken > total / 2, "only {overtaken} of {total} were overtaken");
    assert_eq!(outgoing.available(), DEPTH);
    println!("{overtaken} of {total} sends were overtaken by a later one");
    worker.stays_quiet()
}

test!(reordered_reads_fill_their_own_buffers_in_an_order_that_the_seed_decides, Efa, Sim);
fn reordered_reads_fill_their_own_buffers_in_an_order_that_the_seed_decides(env: &Env) -> Result {
    let order = |seed| -> Result<Vec<u64>> {
        let nic = env.another_sim(|nic| nic.seed(seed).stepped())?;
        let worker = worker_on(env, &Context::open(nic.name())?.alloc_pd()?, 64)?;
        let Pair { mut worker, pd, a, .. } = Pair::within(worker, Srd::new().into())?;
        let bytes = pattern(1, 20_032);
        let far = region_of(&pd, &bytes, Access::REMOTE_READ)?;
        for tag in 0..32 {
            worker.post(
                a,
                Op::read(pd.alloc_buf(20_000)?, far.remote().slice(tag..)?),
                tag as u64,
            )?;
        }
        worker.flush();
        nic.step();
        let next = |_| {
            let [done] = worker.successes()?;
            assert_same(done.data(), &bytes[done.tag() as usize..][..20_000]);
            Ok(done.tag())
        };
        (0..32).map(next).collect()
    };
    let first = order(1)?;
    assert!(!first.is_sorted());
    assert_eq!(order(1)?, first);
    assert_ne!(order(2)?, first);
    Ok(())
}
