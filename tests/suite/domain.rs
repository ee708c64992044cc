//! Protection, parent and thread domains, and the checks between objects of different ones.

use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use rdma_verbs::{Cq, Qp, Srq};
use std::cell::Cell;
use std::sync::Arc;

test!(a_domain_is_busy_while_a_clone_or_a_child_lives);
fn a_domain_is_busy_while_a_clone_or_a_child_lives(env: &Env) -> Result {
    let ctx = env.open()?;
    type Child = rdma_verbs::Result<Box<dyn Send>>;
    let children: [fn(&Pd) -> Child; 4] = [
        |pd| Ok(Box::new(pd.clone())),
        |pd| Ok(Box::new(pd.alloc_buf(1)?)),
        |pd| Ok(Box::new(pd.alloc_pool(1, 1)?)),
        |pd| Ok(Box::new(pd.alloc_region(1, Access::empty())?)),
    ];
    for make in children {
        let pd = ctx.alloc_pd()?;
        let _child = make(&pd)?;
        refused(pd.close(), ErrorKind::Busy, &["in use"]);
    }
    // The domain's own pools do not count.
    let pd = ctx.alloc_pd()?;
    drop(pd.alloc_buf(1)?);
    pd.close()?;
    Ok(ctx.close()?)
}

test!(a_domain_works_through_any_pointer);
fn a_domain_works_through_any_pointer(env: &Env) -> Result {
    let pd = env.open()?.alloc_pd()?;
    let forms: [Box<dyn ProtectionDomain>; 4] = [
        Box::new(&pd),
        Box::new(Box::new(pd.clone())),
        Box::new(Arc::new(pd.clone())),
        Box::new(std::rc::Rc::new(pd.clone())),
    ];
    for form in &forms {
        assert_eq!((form.as_pd().as_raw(), form.context()), (pd.as_raw(), pd.context()));
        assert_eq!(*form.buf_from(b"any")?, *b"any");
        worker_on(env, &**form, 1)?;
    }
    Ok(())
}

test!(a_parent_domain_shares_keys_with_the_domain_below, Reliable, ParentDomains);
fn a_parent_domain_shares_keys_with_the_domain_below(env: &Env) -> Result {
    let plain = env.open()?.alloc_pd()?;
    let parent = ParentDomain::builder(&plain).build()?;
    let sibling = ParentDomain::builder(&parent).build()?;
    assert!(parent.as_raw() != plain.as_raw() && parent.as_raw() == parent.as_pd().as_raw());

    let Pair { mut worker, pd, a, b } = Pair::within(worker_on(env, &parent, 16)?, reliable(env))?;
    let region = region_of(sibling.as_pd(), b"shared", Access::empty())?;
    worker.recv(b, plain.alloc_buf(16)?, 0)?;
    worker.post(a, Op::send((parent.buf_from(b"keys ")?, &region)), 1)?;
    assert_eq!(worker.successes::<2>()?[0].data(), b"keys shared");

    drop((worker, pd, region));
    parent.close()?;
    sibling.close()?;
    Ok(plain.close()?)
}

test!(a_parent_domain_keeps_what_it_was_built_from, ThreadDomains);
fn a_parent_domain_keeps_what_it_was_built_from(env: &Env) -> Result {
    let ctx = env.open()?;
    ctx.alloc_td()?.close()?;
    let (plain, td) = (ctx.alloc_pd()?, ctx.alloc_td()?);
    assert!(!td.as_raw().is_null());
    let parent = ParentDomain::builder(&plain).thread_domain(td).build()?;
    refused(plain.close(), ErrorKind::Busy, &["in use"]);

    let cq = ctx.create_cq(CqOptions::new(8).parent_domain(&parent))?;
    refused(parent.close(), ErrorKind::Busy, &["in use"]);
    cq.close()?;
    Ok(ctx.close()?)
}

test!(queues_without_locks_need_a_worker_or_unsafe, Ud, ThreadDomains);
fn queues_without_locks_need_a_worker_or_unsafe(env: &Env) -> Result {
    let ctx = env.open()?;
    let (plain, locked) = (ctx.alloc_pd()?, ctx.create_cq(8)?);
    let parent = ParentDomain::builder(&plain).thread_domain(ctx.alloc_td()?).build()?;
    let free = ctx.create_cq(CqOptions::new(8).parent_domain(&parent))?;
    let builders = || {
        [
            Qp::builder(&parent, Ud::new(), &locked),
            Qp::builder(parent.as_pd(), Ud::new(), &locked),
            Qp::builder(&plain, Ud::new(), &free),
            Qp::builder(&plain, Ud::new(), &locked).recv_cq(&free),
        ]
    };
    for (safe, unchecked) in builders().into_iter().zip(builders()) {
        refused(safe.build(), ErrorKind::InvalidInput, &["Worker", "build_unchecked"]);
        // SAFETY: only this thread uses any of it.
        unsafe { unchecked.build_unchecked() }?.close()?;
    }
    Ok(())
}

test!(an_srq_without_locks_needs_a_worker_or_unsafe, Rc, Srq, ThreadDomains);
fn an_srq_without_locks_needs_a_worker_or_unsafe(env: &Env) -> Result {
    let ctx = env.open()?;
    let (plain, options) = (ctx.alloc_pd()?, SrqOptions::new(4));
    let parent = ParentDomain::builder(&plain).thread_domain(ctx.alloc_td()?).build()?;
    refused(parent.create_srq(&options), ErrorKind::InvalidInput, &["Worker", "new_unchecked"]);
    worker_on(env, &parent, 8)?.create_srq(&options)?;

    // SAFETY: only this thread uses it, and the worker is gone.
    let srq = unsafe { Srq::new_unchecked(&parent, &options) }?;
    let result = Qp::builder(&plain, Rc::new(), &ctx.create_cq(8)?).srq(&srq).build();
    refused(result, ErrorKind::InvalidInput, &["SRQ", "build_unchecked"]);
    Ok(())
}

test!(a_provider_without_such_domains_says_so, !ParentDomains, !ThreadDomains);
fn a_provider_without_such_domains_says_so(env: &Env) -> Result {
    let ctx = env.open()?;
    refused(ctx.alloc_td(), ErrorKind::Unsupported, &["thread domains"]);
    let result = ParentDomain::builder(&ctx.alloc_pd()?).build();
    refused(result, ErrorKind::Unsupported, &["parent domains"]);
    Ok(())
}

test!(objects_of_two_contexts_do_not_mix, Ud);
fn objects_of_two_contexts_do_not_mix(env: &Env) -> Result {
    let (ctx, other) = (env.open()?, env.open()?);
    let (pd, own, foreign) = (ctx.alloc_pd()?, ctx.create_cq(8)?, other.create_cq(8)?);
    for result in [
        Qp::builder(&pd, Ud::new(), &foreign).build().map(drop),
        Qp::builder(&pd, Ud::new(), &own).recv_cq(&foreign).build().map(drop),
        ctx.create_cq(CqOptions::new(8).channel(&other.create_comp_channel()?)).map(drop),
        ctx.create_cq(CqOptions::new(8).parent_domain(&other.alloc_pd()?)).map(drop),
        Worker::new(&pd, foreign).map(drop),
    ] {
        refused(result, ErrorKind::WrongDomain, &["another context"]);
    }
    Ok(())
}

test!(a_thread_domain_of_another_context_is_refused, ThreadDomains);
fn a_thread_domain_of_another_context_is_refused(env: &Env) -> Result {
    let builder = ParentDomain::builder(&env.open()?.alloc_pd()?);
    let result = builder.thread_domain(env.open()?.alloc_td()?).build();
    refused(result, ErrorKind::WrongDomain, &["thread domain", "another context"]);
    Ok(())
}

test!(an_srq_of_another_domain_is_refused, Srq);
fn an_srq_of_another_domain_is_refused(env: &Env) -> Result {
    let ctx = env.open()?;
    let (pd, cq) = (ctx.alloc_pd()?, ctx.create_cq(8)?);
    for other in [ctx.alloc_pd()?, env.open()?.alloc_pd()?] {
        let srq = other.create_srq(&SrqOptions::new(4))?;
        refused(
            Qp::builder(&pd, Rc::new(), &cq).srq(&srq).build(),
            ErrorKind::WrongDomain,
            &["SRQ"],
        );
    }
    Ok(())
}

/// Gives its first answer once, and its second ever after. The provided methods give the second.
struct Fickle<T> {
    answers: [T; 2],
    asked: Cell<usize>,
}

impl<T> Fickle<T> {
    fn new(first: T, then: T) -> Self {
        Self { answers: [first, then], asked: Cell::new(0) }
    }

    fn answer(&self) -> &T {
        &self.answers[self.asked.replace(self.asked.get() + 1).min(1)]
    }
}

impl ProtectionDomain for Fickle<Pd> {
    fn as_pd(&self) -> &Pd {
        self.answer()
    }

    fn context(&self) -> &Context {
        self.answers[1].context()
    }
}

impl CompletionQueue for Fickle<Cq> {
    fn as_cq(&self) -> &Cq {
        self.answer()
    }

    fn into_cq(self: Box<Self>) -> Cq {
        let [_, second] = self.answers;
        second
    }

    fn capacity(&self) -> u32 {
        u32::MAX
    }
}

test!(an_implementation_that_changes_its_answer_is_asked_once, Ud);
fn an_implementation_that_changes_its_answer_is_asked_once(env: &Env) -> Result {
    let (pd, other) = (env.open()?.alloc_pd()?, env.open()?.alloc_pd()?);
    let (ctx, fickle) = (pd.context(), || Fickle::new(pd.clone(), other.clone()));
    let cq = Fickle::new(ctx.create_cq(8)?, other.context().create_cq(8)?);
    let qp = Qp::builder(&fickle(), Ud::new(), &cq).build()?;
    assert_eq!((qp.context(), cq.asked.get()), (ctx, 1));

    // Memory that was made through it belongs wholly to the first domain.
    let worker = Worker::new(&fickle(), ctx.create_cq(16)?)?;
    let Pair { mut worker, a, b, .. } = Pair::within(worker, on_port(env, Ud::new()))?;
    let region = fickle().alloc_region(2, Access::empty())?;
    worker.recv(b, fickle().alloc_pool(1, 8)?.get().unwrap(), 0)?;
    worker.post(a, Op::send((fickle().buf_from(b"one")?, &region)), 1)?;
    assert_eq!(worker.successes::<2>()?[0].data(), b"one\0\0");

    // What counts is the queue that it gives up, with that queue's own capacity.
    let swapped = Fickle::new(ctx.create_cq(8)?, other.context().create_cq(8)?);
    refused(Worker::new(&pd, swapped), ErrorKind::WrongDomain, &[]);
    let small = ctx.create_cq(2)?;
    let capacity = small.capacity() as usize;
    let mut worker = Worker::new(&pd, Fickle::new(ctx.create_cq(512)?, small))?;
    let qp = worker.create_qp(on_port(env, Ud::new()))?;
    while worker.recv(qp, pd.alloc_buf(1)?, 0).is_ok() {}
    assert_eq!(worker.recvs_outstanding(qp), capacity.min(128));
    Ok(())
}
