//! A worker that tasks share.

use super::{run, runtime};
use crate::fixture::*;
use crate::harness::{Env, Result, test};
use crate::worker::stop::live_qps;
use rdma_verbs::prelude::*;
use rdma_verbs::{OwnedSlice, Pages, RingOptions, WorkerHandle};
use std::pin::{Pin, pin};
use std::sync::mpsc;
use std::task::{Poll, Waker};
use tokio::task::JoinSet;
use tokio::time::timeout;

/// Polls a future once, which must not finish it.
#[track_caller]
pub fn start(future: Pin<&mut impl Future>) {
    assert!(future.poll(&mut std::task::Context::from_waker(Waker::noop())).is_pending());
}

fn is_flushed(done: &Done) -> bool {
    done.result().is_err_and(|failure| failure.is_flushed())
}

test!(tasks_on_several_threads_each_get_their_own_report_through_small_queues, Rdma);
fn tasks_on_several_threads_each_get_their_own_report_through_small_queues(env: &Env) -> Result {
    let mut worker = worker_on(env, &env.open()?.alloc_pd()?, 8)?;
    let spec = reliable(env).send_depth(4).recv_depth(1);
    let qps = [(); 5].map(|()| connect(&mut worker, spec.clone(), spec.clone()).unwrap().0);
    let far = worker.pd().alloc_region(64 * 64, READ_WRITE)?;
    let (rounds, runtime) = (
        env.size(5, 1),
        tokio::runtime::Builder::new_multi_thread().worker_threads(3).enable_all().build()?,
    );
    runtime.block_on(async {
        let (worker, mut tasks) = (worker.spawn(), JoinSet::new());
        for task in 0..64 {
            let (worker, qp, far) =
                (worker.clone(), qps[task % 5], far.remote().slice(64 * task..)?);
            tasks.spawn(async move {
                for round in 0..rounds {
                    let bytes = pattern((task + 64 * round) as u64, 64);
                    let from = region_of(worker.pd(), &bytes, Access::empty())?;
                    let written = match task % 2 {
                        0 => worker.post(qp, Op::write(&from, far)).await?,
                        _ => worker.post_pages(qp, Pages::write_all(&from, far, 4)).await?,
                    };
                    assert_eq!((written.result(), written.len(), written.tag()), (Ok(()), 64, 0));
                    let read = worker.post(qp, Op::read(worker.pd().alloc_buf(64)?, far)).await?;
                    assert_eq!(read.data(), bytes);
                }
                anyhow::Ok(())
            });
        }
        timeout(PATIENCE, tasks.join_all()).await?.into_iter().collect()
    })
}

test!(requests_that_wait_for_room_are_posted_in_order, Rc);
fn requests_that_wait_for_room_are_posted_in_order(env: &Env) -> Result {
    let Pair { worker, pd, a, b } = Pair::of(env, patient(env).send_depth(1).recv_depth(1))?;
    run(async {
        let (worker, mut tasks) = (worker.spawn(), JoinSet::new());
        for number in 0..20 {
            let (sender, receiver, buf) = (worker.clone(), worker.clone(), pd.alloc_buf(8)?);
            tasks.spawn(async move {
                sender.post(a, Op::send_inline(&[number])).await.unwrap().is_ok()
            });
            tasks.spawn(async move { receiver.recv(b, buf).await.unwrap().data() == [number] });
        }
        assert_eq!(tasks.join_all().await, [true; 40]);
        Ok(())
    })
}

test!(receives_wait_for_room_in_an_srq, Rc, Srq);
fn receives_wait_for_room_in_an_srq(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let srq = worker.create_srq(&SrqOptions::new(1))?;
    let (a, _) = connect(&mut worker, patient(env), patient(env).srq(srq))?;
    run(async {
        let worker = worker.spawn();
        let recv = || async { worker.recv(srq, worker.pd().alloc_buf(64).unwrap()).await.unwrap() };
        let send = |bytes: &'static [u8]| worker.post(a, Op::send_inline(bytes));
        let (one, two, ..) = tokio::join!(biased; recv(), recv(), send(b"1"), send(b"2"));
        assert_eq!([one.data(), two.data()], [b"1", b"2"]);
        Ok(())
    })
}

test!(a_busy_queue_pair_leaves_the_others_their_turn_at_the_cq, Rdma);
fn a_busy_queue_pair_leaves_the_others_their_turn_at_the_cq(env: &Env) -> Result {
    let mut worker = worker_on(env, &env.open()?.alloc_pd()?, 4)?;
    let (size, far) = (worker.cq_room(), worker.pd().alloc_region(8, READ_WRITE)?);
    let spec = reliable(env).send_depth(2 * size as u32);
    let (busy, quiet) = connect(&mut worker, spec.clone(), spec)?;
    run(async {
        let (worker, mut tasks) = (worker.spawn(), JoinSet::new());
        for _ in 0..size {
            let (worker, far) = (worker.clone(), far.clone());
            tasks.spawn(async move {
                while worker.post(busy, Op::write(&far, far.remote())).await.is_ok() {}
            });
        }
        tokio::task::yield_now().await;
        for _ in 0..5 {
            worker.post(quiet, Op::write(&far, far.remote())).await?.result()?;
        }
        Ok(())
    })
}

test!(the_next_request_is_posted_when_pages_have_left_the_queue_and_not_when_they_end, Sim, Rdma);
fn the_next_request_is_posted_when_pages_have_left_the_queue_and_not_when_they_end(
    env: &Env,
) -> Result {
    let Pair { worker, pd, a, .. } = Pair::of(env, patient(env).send_depth(8))?;
    let (from, to) =
        (region_of(&pd, &pattern(1, 64), Access::empty())?, pd.alloc_region(64, READ_WRITE)?);
    run(async {
        let worker = worker.spawn();
        // Its last page finds no receive, and so it never ends.
        let endless =
            worker.post_pages(a, Pages::write(&from, to.remote(), 1, 0..33, 0..33).with_imm(1));
        let both =
            async { tokio::join!(biased; endless, worker.post(a, Op::send_inline(b"next"))) };
        let is_posted = async {
            while worker.with(|it| Ok((it.sends_outstanding(a), it.has_room(a))))? != (2, true) {
                tokio::time::sleep(MOMENT / 10).await;
            }
            Ok(())
        };
        tokio::select! { biased; _ = both => anyhow::bail!("there is no receive"), posted = is_posted => posted }
    })
}

test!(a_dropped_future_posts_nothing_while_it_waits_and_else_loses_only_its_report, Reliable);
fn a_dropped_future_posts_nothing_while_it_waits_and_else_loses_only_its_report(
    env: &Env,
) -> Result {
    let Pair { worker, pd, a, b } = Pair::of(env, patient(env).send_depth(1))?;
    let (pool, (region, released)) =
        (pd.alloc_pool(2, 8)?, watched_region(&pd, 4, Access::empty())?);
    region.write(0, b"kept")?;
    run(async {
        let worker = worker.spawn();
        start(pin!(worker.post(a, Op::send((pool.get().unwrap(), OwnedSlice::from(region))))));
        start(pin!(worker.post(a, Op::send(pool.get().unwrap()))));
        tokio::time::sleep(MOMENT / 5).await;
        assert_eq!((pool.available(), released.get()), (1, false));

        assert_eq!(&worker.recv(b, pd.alloc_buf(64)?).await?.data()[8..], b"kept");
        let (received, _) = tokio::try_join!(
            worker.recv(b, pd.alloc_buf(64)?),
            worker.post(a, Op::send_inline(b"next"))
        )?;
        assert_eq!((received.data(), pool.available(), released.get()), (&b"next"[..], 2, true));
        assert!(timeout(MOMENT / 5, worker.next_event()).await.is_err());
        Ok(())
    })
}

test!(events_of_no_future_are_kept_for_next_event, Reliable);
fn events_of_no_future_are_kept_for_next_event(env: &Env) -> Result {
    let Pair { mut worker, a, b, .. } = Pair::new(env)?;
    let mut ring = worker.create_ring(b, RingOptions::new(8))?;
    worker.post(a, Op::send_inline(b"1"), 41)?;
    run(async {
        let (worker, mut tags, mut messages) = (worker.spawn(), Vec::new(), Vec::new());
        worker.with(|worker| Ok(worker.post(a, Op::send_inline(b"2"), 42)?))?;
        worker.post(a, Op::send_inline(b"3")).await?.result()?;
        while tags.len() < 2 || messages.len() < 3 {
            tags.extend(worker.next_event().await?.into_done().map(|done| done.tag()));
            while let Some(message) = worker.with(|worker| ring.next(worker))? {
                messages.extend(message.data());
            }
        }
        tags.sort_unstable();
        messages.sort_unstable();
        assert_eq!((tags, messages), (vec![41, 42], b"123".to_vec()));
        Ok(())
    })
}

/// Starts a send that waits for a receive, and one that waits for room behind it.
/// `end` must end both, and this returns why the second was refused.
async fn end_with(
    worker: &WorkerHandle,
    qp: QpId,
    end: impl FnOnce(),
) -> Result<rdma_verbs::Refused> {
    let (first, second) = (worker.pd().buf_from(b"first")?, worker.pd().buf_from(b"second")?);
    let end = async {
        tokio::time::sleep(MOMENT / 5).await;
        end();
    };
    let (first, second, ()) = tokio::join!(biased; worker.post(qp, Op::send(first)), worker.post(qp, Op::send(second)), end);
    let first = first?;
    assert!(is_flushed(&first), "{first:?}");
    assert_eq!(*first.into_buf().unwrap(), *b"first");
    Ok(second.unwrap_err())
}

test!(a_stop_or_a_close_ends_every_future, Reliable);
fn a_stop_or_a_close_ends_every_future(env: &Env) -> Result {
    let Pair { mut worker, a, .. } = Pair::of(env, patient(env).send_depth(1))?;
    let (c, _) = connect(&mut worker, patient(env).send_depth(1), patient(env))?;
    run(async {
        let worker = worker.spawn();
        let late = end_with(&worker, a, || worker.with(|it| it.stop_qp(a)).unwrap()).await?;
        assert!(matches!(late.kind(), ErrorKind::QpFailed | ErrorKind::UnknownId), "{late}");
        assert_eq!(*late.into_buf().unwrap(), *b"second");

        let (event, late) =
            tokio::join!(worker.next_event(), end_with(&worker, c, || worker.close().unwrap()));
        refused(event, ErrorKind::InvalidState, &["closed"]);
        assert_eq!(*late?.into_buf().unwrap(), *b"second");
        refused(worker.with(|_| Ok(())), ErrorKind::InvalidState, &["closed"]);
        Ok(worker.close()?)
    })
}

test!(a_silent_nic_and_a_removed_one_end_every_future, Sim, Reliable);
fn a_silent_nic_and_a_removed_one_end_every_future(env: &Env) -> Result {
    let Pair { mut worker, a, .. } = Pair::of(env, patient(env).send_depth(1))?;
    let (c, _) = connect(&mut worker, patient(env).send_depth(1), patient(env))?;
    env.sim().hold_completions();
    run(async {
        let worker = worker.spawn();
        end_with(&worker, a, || worker.with(|it| it.stop_qp(a)).unwrap()).await?;
        assert_eq!(
            end_with(&worker, c, || env.sim().remove()).await?.kind(),
            ErrorKind::DeviceGone
        );
        refused(worker.next_event().await, ErrorKind::DeviceGone, &[]);
        Ok(worker.close()?)
    })
}

test!(the_end_of_its_runtime_or_of_its_handles_ends_a_worker, Sim, Reliable);
fn the_end_of_its_runtime_or_of_its_handles_ends_a_worker(env: &Env) -> Result {
    let (Pair { worker, a, .. }, home) = (Pair::of(env, patient(env).send_depth(1))?, runtime()?);
    let worker = home.block_on(async { worker.spawn() });
    let late = run(end_with(&worker, a, || home.shutdown_background()))?;
    refused(Err::<(), _>(late), ErrorKind::InvalidState, &["runtime"]);
    assert_eq!(live_qps(env.sim()), 0);

    let Pair { worker, a, .. } = Pair::of(env, patient(env))?;
    run(async {
        let worker = worker.spawn();
        let forgotten = worker.clone();
        start(pin!(forgotten.post(a, Op::send_inline(b"abandoned"))));
        drop((worker, forgotten));
        assert_eq!(live_qps(env.sim()), 0);
        Ok(())
    })
}

/// Runs a function when it is dropped.
struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

test!(an_owner_that_calls_back_in_or_panics_harms_no_other_task, Reliable);
fn an_owner_that_calls_back_in_or_panics_harms_no_other_task(env: &Env) -> Result {
    let Pair { worker, pd, a, b } = Pair::new(env)?;
    run(async {
        let (worker, (tell, told)) = (worker.spawn(), mpsc::channel());
        let inner = worker.clone();
        let owner = OnDrop(move || {
            let context = &mut std::task::Context::from_waker(Waker::noop());
            let posted = pin!(inner.post(a, Op::send_inline(b"x"))).poll(context);
            let posted = posted.map(|it| it.map(drop).map_err(|refused| refused.kind()));
            tell.send((inner.with(|_| Ok(())).map_err(|error| error.kind()), posted)).unwrap();
            panic!("as the test wants");
        });
        let block = rdma_verbs::Block::pages(8)?;
        // SAFETY: the block goes with the region, and nothing else points into it.
        let region =
            unsafe { Region::from_raw(&pd, block.as_ptr(), 8, Access::empty(), (block, owner)) }?;
        let send = worker.post(a, Op::send(OwnedSlice::from(region)));
        let (received, sent) = tokio::try_join!(worker.recv(b, pd.alloc_buf(8)?), send)?;
        assert!(received.is_ok() && sent.is_ok());
        let refusal = Err(ErrorKind::InvalidState);
        assert_eq!(told.try_recv()?, (refusal, Poll::Ready(refusal)));
        refused(worker.with(|_| worker.with(|_| Ok(()))), ErrorKind::InvalidState, &["stack"]);
        Ok(())
    })
}

test!(a_closure_that_takes_a_report_or_the_worker_leaves_no_future_waiting, Reliable);
fn a_closure_that_takes_a_report_or_the_worker_leaves_no_future_waiting(env: &Env) -> Result {
    let (Pair { worker, pd, a, b }, other) = (Pair::new(env)?, Pair::new(env)?);
    run(async {
        let worker = worker.spawn();
        let [mut stolen, mut left] =
            [a, b].map(|qp| Box::pin(worker.recv(qp, pd.alloc_buf(8).unwrap())));
        start(stolen.as_mut());
        start(left.as_mut());
        assert!(worker.with(|it| it.close_qp(a).and_then(|()| it.poll()))?.is_some());
        assert!(is_flushed(&stolen.await?));
        let _old = worker.with(|it| Ok(std::mem::replace(it, other.worker)))?;
        assert!(is_flushed(&left.await?));

        let recv = worker.recv(other.b, other.pd.alloc_buf(8)?);
        let (received, _) = tokio::try_join!(recv, worker.post(other.a, Op::send_inline(b"new")))?;
        assert_eq!(received.data(), b"new");
        Ok(())
    })
}

test!(a_receive_of_an_srq_whose_report_was_taken_names_no_queue_pair, Srq);
fn a_receive_of_an_srq_whose_report_was_taken_names_no_queue_pair(env: &Env) -> Result {
    let (mut first, second) = (worker(env)?, worker(env)?);
    let srq = first.create_srq(&SrqOptions::new(1))?;
    run(async {
        let worker = first.spawn();
        let mut recv = pin!(worker.recv(srq, worker.pd().alloc_buf(8)?));
        start(recv.as_mut());
        let _first = worker.with(|it| Ok(std::mem::replace(it, second)))?;
        let done = recv.await?;
        assert!(is_flushed(&done) && done.qp().is_none());
        Ok(())
    })
}

test!(a_shared_worker_needs_no_channel, Reliable);
fn a_shared_worker_needs_no_channel(env: &Env) -> Result {
    let worker = worker_on(env, &env.open()?.alloc_pd()?, CqOptions::new(16).no_channel())?;
    let Pair { worker, pd, a, b } = Pair::within(worker, reliable(env))?;
    run(async {
        let (worker, region) = (worker.spawn(), pd.alloc_region(4, Access::LOCAL_WRITE)?);
        tokio::try_join!(worker.recv(b, &region), worker.post(a, Op::send_inline(b"naps")))?;
        assert_eq!(region.to_vec(..)?, b"naps");
        Ok(())
    })
}

test!(a_shared_worker_outlives_a_lack_of_descriptors, Sim, Reliable, !Memcheck);
fn a_shared_worker_outlives_a_lack_of_descriptors(env: &Env) -> Result {
    let Pair { worker, pd, a, b } = Pair::new(env)?;
    run(async {
        let (buf, _taken) = (pd.alloc_buf(8)?, crate::errors::descriptors::take_descriptors(0));
        let worker = worker.spawn();
        tokio::time::sleep(MOMENT / 5).await;
        let (received, _) =
            tokio::try_join!(worker.recv(b, buf), worker.post(a, Op::send_inline(b"alive")))?;
        assert_eq!(received.data(), b"alive");
        Ok(())
    })
}

test!(receives_wait_for_room_in_an_srq_that_may_have_lost_some, Rc, Srq);
fn receives_wait_for_room_in_an_srq_that_may_have_lost_some(env: &Env) -> Result {
    let mut worker = worker(env)?;
    let srq = worker.create_srq(&SrqOptions::new(3).sge(2))?;
    let [(a, _), (_, closed)] =
        [(); 2].map(|()| connect(&mut worker, patient(env), patient(env).srq(srq)).unwrap());
    let region = worker.pd().alloc_region(8, Access::LOCAL_WRITE)?;
    run(async {
        let (worker, mut tasks) = (worker.spawn(), JoinSet::new());
        for number in 0..8 {
            let into = (worker.pd().alloc_buf(1)?, region.owned_slice(number..=number)?);
            let worker = worker.clone();
            tasks.spawn(async move {
                anyhow::Ok(worker.recv(srq, into).await?.data() == [number as u8])
            });
        }
        tokio::time::sleep(MOMENT / 5).await;
        // On rxe the SRQ then accepts more receives than the provider has room for.
        worker.with(|it| it.close_qp(closed))?;
        tokio::time::sleep(MOMENT / 5).await;
        let early = tasks.try_join_next();
        assert!(early.is_none(), "{early:?}");
        for number in 0..8 {
            worker.post(a, Op::send_inline(&[number, 10 + number])).await?.result()?;
        }
        assert_eq!(tasks.join_all().await.into_iter().collect::<Result<Vec<_>>>()?, [true; 8]);
        assert_eq!(region.to_vec(..)?, Vec::from_iter(10..18));
        Ok(())
    })
}

/// Fills what is free of the CQ with sends that find no receive.
pub fn clog_cq(env: &Env, worker: &mut Worker) -> Result {
    let depth = worker.cq_room() as u32;
    let (stuck, _) = connect(worker, patient(env).send_depth(depth), patient(env))?;
    Ok((0..depth).try_for_each(|_| worker.post(stuck, Op::send_inline(&[]), 0))?)
}

test!(a_waiting_request_gets_the_room_that_a_closure_makes, Sim, Reliable);
fn a_waiting_request_gets_the_room_that_a_closure_makes(env: &Env) -> Result {
    let mut worker = worker_on(env, &env.open()?.alloc_pd()?, 8)?;
    let (a, b) = connect(&mut worker, patient(env), patient(env))?;
    worker.reserve_receives(a, 1)?;
    clog_cq(env, &mut worker)?;
    run(async {
        let worker = worker.spawn();
        let receive = async {
            drop(worker.recv(b, worker.pd().alloc_buf(8)?).await);
            anyhow::bail!("nothing was sent")
        };
        let reserve = async {
            tokio::time::sleep(MOMENT / 5).await;
            worker.with(|it| it.reserve_receives(a, 0).and_then(|()| it.reserve_receives(b, 1)))?;
            while worker.with(|it| Ok(it.recvs_outstanding(b)))? == 0 {
                tokio::time::sleep(MOMENT / 10).await;
            }
            Ok(())
        };
        tokio::select! { biased; ended = receive => ended, posted = reserve => posted }
    })
}

test!(a_closure_that_takes_a_report_leaves_no_request_waiting_for_its_room, Rdma);
fn a_closure_that_takes_a_report_leaves_no_request_waiting_for_its_room(env: &Env) -> Result {
    let Pair { worker, pd, a, .. } = Pair::of(env, reliable(env).send_depth(1))?;
    let region = pd.alloc_region(8, READ_WRITE)?;
    run(async {
        let worker = worker.spawn();
        let write = || worker.post(a, Op::write(&region, region.remote()));
        let steal = async { worker.with(|it| it.wait(PATIENCE)) };
        let (_, second, stolen) = tokio::join!(biased; write(), write(), steal);
        assert!(stolen?.into_done().is_some() && second?.is_ok());
        Ok(())
    })
}

test!(room_that_was_offered_to_a_cancelled_request_goes_to_another, Sim, Rdma);
fn room_that_was_offered_to_a_cancelled_request_goes_to_another(env: &Env) -> Result {
    let mut worker = worker_on(env, &env.open()?.alloc_pd()?, 8)?;
    let (a, b) = connect(&mut worker, patient(env), patient(env))?;
    worker.reserve_receives(a, 1)?;
    clog_cq(env, &mut worker)?;
    let region = worker.pd().alloc_region(8, READ_WRITE)?;
    run(async {
        let worker = worker.spawn();
        let [mut first, mut second, mut other] =
            [a, a, b].map(|qp| Box::pin(worker.post(qp, Op::write(&region, region.remote()))));
        [&mut first, &mut second, &mut other].into_iter().for_each(|it| start(it.as_mut()));
        // The one entry is offered to `a`, whose second request never gets to the head of the line.
        worker.with(|it| it.reserve_receives(a, 0))?;
        for cancelled in [first, second] {
            tokio::time::sleep(MOMENT / 5).await;
            drop(cancelled);
        }
        Ok(other.await?.result()?)
    })
}
