//! `EfaCompCntr`: counts in the program's own memory.

use super::*;
use rdma_verbs::efa::{CounterMemory, EfaCompCntr, EfaCompCntrOptions as Options};
use rdma_verbs::{Block, DmaBuf};
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// Gives `counter` two good receives and one that fails.
fn exercise(env: &Env, worker: Worker, counter: &CompCntr) -> Result {
    let Pair { mut worker, pd, a, b } = counted_at_b(env, worker, counter, Ops::RECV)?;
    (0..2).try_for_each(|_| ping(&mut worker, a, b))?;
    worker.recv(b, pd.alloc_buf(1)?, 0)?;
    worker.post(a, Op::send_inline(b"too long"), 1)?;
    worker.reports::<2>().map(drop)
}

/// A file of all ones, which the simulator takes for a dma-buf.
fn dirty_dma_buf() -> Result<File> {
    let file = tempfile::tempfile()?;
    file.write_all_at(&[0xff; 8192], 0)?;
    Ok(file)
}

fn word_of(file: &File, offset: u64) -> u64 {
    let mut word = [0; 8];
    file.read_exact_at(&mut word, offset).unwrap();
    u64::from_ne_bytes(word)
}

test!(either_count_both_or_neither_can_be_in_a_region, Counters, Efa);
fn either_count_both_or_neither_can_be_in_a_region(env: &Env) -> Result {
    for (count, errors) in [(false, false), (true, false), (false, true), (true, true)] {
        let worker = worker(env)?;
        let words = region_of(worker.pd(), &[0xff; 32], Access::LOCAL_WRITE)?;
        let mut options = Options::new();
        if count {
            options = options.count_in(CounterMemory::region(&words, 8)?);
        }
        if errors {
            options = options.errors_in(CounterMemory::region(&words, 24)?);
        }
        let counter = EfaCompCntr::new(worker.context(), options)?;
        assert_eq!(counts(&counter), (0, 0));
        exercise(env, worker, &counter)?;
        settles_at(&counter, (2, 1));

        let found = [0, 8, 16, 24].map(|offset| words.load_u64(offset).unwrap());
        assert_eq!(found, [!0, if count { 2 } else { !0 }, !0, if errors { 1 } else { !0 }]);
        counter.close()?;
        words.close()?;
    }
    Ok(())
}

test!(a_count_can_be_at_a_raw_address, Counters, Efa);
fn a_count_can_be_at_a_raw_address(env: &Env) -> Result {
    let (worker, word) = (worker(env)?, Arc::new(AtomicU64::new(77)));
    // SAFETY: the clone keeps the word, which is only loaded atomically. This process never forks.
    let memory = unsafe { CounterMemory::from_raw(NonNull::from(&*word).cast(), word.clone()) }?;
    let counter = EfaCompCntr::new(worker.context(), Options::new().count_in(memory))?;
    exercise(env, worker, &counter)?;
    settles_at(&counter, (2, 1));
    assert_eq!((word.load(Ordering::Acquire), Arc::strong_count(&word)), (2, 2));
    drop(counter);
    assert_eq!(Arc::strong_count(&word), 1);
    Ok(())
}

test!(a_count_in_a_dma_buf_moves_and_says_that_the_cpu_cannot_read_it, Counters, Efa, DmaBuf);
fn a_count_in_a_dma_buf_moves_and_says_that_the_cpu_cannot_read_it(env: &Env) -> Result {
    let (worker, file) = (worker(env)?, dirty_dma_buf()?);
    let passed = file.try_clone()?;
    let options = Options::new().count_in(CounterMemory::dma_buf(passed.as_fd(), 4104)?);
    let counter = EfaCompCntr::new(worker.context(), options)?;
    drop(passed);
    eventually("the word is cleared", || word_of(&file, 4104) == 0);
    exercise(env, worker, &counter)?;
    counter.inc(10)?;
    eventually("both counts show", || {
        word_of(&file, 4104) == 12 && counter.read_err().unwrap() == 1
    });
    assert_eq!([4096, 4112].map(|offset| word_of(&file, offset)), [!0; 2]);
    refused(counter.read(), ErrorKind::Unsupported, &["CPU cannot read"]);
    refused(counter.wait(1, PATIENCE), ErrorKind::Unsupported, &["CPU cannot read"]);
    Ok(())
}

test!(a_mapped_dma_buf_can_be_read, Counters, Efa, DmaBuf);
fn a_mapped_dma_buf_can_be_read(env: &Env) -> Result {
    let (worker, file, block) = (worker(env)?, dirty_dma_buf()?, Block::pages(4096)?);
    let (start, kind) = (block.as_ptr(), libc::MAP_SHARED | libc::MAP_FIXED);
    // SAFETY: the file is mapped over the block's own page, which the block unmaps when it is dropped.
    let errors = unsafe {
        let rights = libc::PROT_READ | libc::PROT_WRITE;
        assert_eq!(libc::mmap(start.cast(), 4096, rights, kind, file.as_raw_fd(), 0), start.cast());
        let word = NonNull::new(start.add(16).cast()).unwrap();
        CounterMemory::dma_buf(file.as_fd(), 16)?.mapped_at(word, block)?
    };
    let counter = EfaCompCntr::new(worker.context(), Options::new().errors_in(errors))?;
    exercise(env, worker, &counter)?;
    settles_at(&counter, (2, 1));
    assert_eq!(word_of(&file, 16), 1);
    Ok(())
}

test!(memory_that_cannot_hold_a_count_is_refused, Counters, Efa, DmaBuf);
fn memory_that_cannot_hold_a_count_is_refused(env: &Env) -> Result {
    let (ctx, file) = (env.open()?, dirty_dma_buf()?);
    let pd = ctx.alloc_pd()?;
    let words = pd.alloc_region(20, Access::LOCAL_WRITE)?;
    let start = words.as_ptr().unwrap();
    // SAFETY: the bytes lie in the region, and no counter is made of them.
    let raw = unsafe { CounterMemory::from_raw(start.add(1).cast(), ()) };
    for misaligned in
        [CounterMemory::region(&words, 4), CounterMemory::dma_buf(file.as_fd(), 12), raw]
    {
        refused(misaligned, ErrorKind::InvalidInput, &["aligned to 8"]);
    }
    for outside in [16, 24, usize::MAX - 7] {
        refused(CounterMemory::region(&words, outside), ErrorKind::OutOfBounds, &[]);
    }
    // SAFETY: the clone keeps the memory, and nothing writes it.
    let read_only =
        unsafe { Region::from_raw(&pd, start.as_ptr(), 8, Access::empty(), words.clone()) }?;
    refused(CounterMemory::region(&read_only, 0), ErrorKind::PermissionDenied, &["LOCAL_WRITE"]);
    let on_a_gpu = Region::from_dma_buf(&pd, DmaBuf::new(file.as_fd(), 0, 8), Access::LOCAL_WRITE)?;
    refused(CounterMemory::region(&on_a_gpu, 0), ErrorKind::Unsupported, &["dma-buf"]);

    let word = || CounterMemory::region(&words, 8);
    let shared = EfaCompCntr::new(&ctx, Options::new().count_in(word()?).errors_in(word()?));
    refused(shared, ErrorKind::InvalidInput, &["a word each"]);
    let beyond = Options::new().count_in(CounterMemory::dma_buf(file.as_fd(), 8192)?);
    refused(EfaCompCntr::new(&ctx, beyond), ErrorKind::InvalidInput, &["efadv_create_comp_cntr"]);
    Ok(())
}

/// A pair whose second queue pair holds the only handle of a counter, and that of its memory.
fn sole_holder(env: &Env) -> Result<(Pair, Released)> {
    let worker = worker(env)?;
    let (words, released) = watched_region(worker.pd(), 8, Access::empty())?;
    let options = Options::new().count_in(CounterMemory::region(&words, 0)?);
    let counter = EfaCompCntr::new(worker.context(), options)?;
    Ok((counted_at_b(env, worker, &counter, Ops::RECV)?, released))
}

test!(a_queue_pair_keeps_its_counters_memory, Counters, Efa);
fn a_queue_pair_keeps_its_counters_memory(env: &Env) -> Result {
    let (Pair { mut worker, a, b, .. }, released) = sole_holder(env)?;
    ping(&mut worker, a, b)?;
    assert!(!released.get());
    worker.close_qp(b)?;
    assert!(released.get());
    Ok(())
}

test!(the_memory_is_leaked_if_the_queue_pair_or_the_counter_survives, Counters, Efa, Sim; leaks());
fn the_memory_is_leaked_if_the_queue_pair_or_the_counter_survives(env: &Env) -> Result {
    for (command, leaked) in [("destroy_qp", 1), ("destroy_comp_cntr", 2)] {
        let (Pair { mut worker, b, .. }, released) = sole_holder(env)?;
        env.sim().fail_next(command, libc::EBUSY);
        assert_eq!(worker.close_qp(b).is_ok(), command != "destroy_qp");
        drop(worker);
        assert!(!released.get());
        assert_eq!(live_counters(env), leaked);
    }
    Ok(())
}
