//! The allocators by themselves, checked against what the kernel says of their memory.

use std::fs::{self, File};
use std::os::fd::FromRawFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use verbs_alloc::*;
use verbs_core::{AllocRequest, Allocation, Allocator, Block, Error, ErrorKind, Result};

const MIB: usize = 1 << 20;

fn ask(allocator: &impl Allocator, size: usize, align: usize, of: u64) -> Result<Block> {
    match allocator.allocate(AllocRequest::new(size, align, of))? {
        Allocation::Block(block) => Ok(block),
        other => panic!("expected a block, and got {other:?}"),
    }
}

#[track_caller]
fn refused<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

/// Whether the mapping that holds `address` has `flag` among its `VmFlags`.
fn has_flag(address: *const u8, flag: &str) -> bool {
    let holds = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        Some(range.contains(&address.addr()))
    };
    let maps = fs::read_to_string("/proc/self/smaps").unwrap();
    let mut from_there = maps.lines().skip_while(|line| holds(line) != Some(true));
    let flags = from_there.find(|line| line.starts_with("VmFlags:")).expect("it is mapped");
    flags.split(' ').any(|found| found == flag)
}

/// The NUMA policy of `address`, and its first 64 nodes.
fn policy(address: *const u8) -> (i32, u64) {
    const BY_ADDRESS: usize = 2;
    let (mut mode, mut nodes) = (0, [0u64; 16]);
    // SAFETY: the call fills the two locals, and the mask has that many bits.
    let result = unsafe {
        libc::syscall(
            libc::SYS_get_mempolicy,
            &mut mode,
            &mut nodes,
            1024usize,
            address,
            BY_ADDRESS,
        )
    };
    assert_eq!(result, 0, "{}", std::io::Error::last_os_error());
    (mode, nodes[0])
}

fn every_allocator() -> Result<[Arc<dyn Allocator>; 5]> {
    Ok([
        Arc::new(Pages::new()),
        Arc::new(HugePages::new()),
        Arc::new(Arena::new(Pages::new().block(64 * MIB)?)),
        Arc::new(Arena::shared(64 * MIB)?.0),
        Arc::new(from_fn(|asked| {
            Ok(posix_memalign(asked.size, asked.align)?.into_block()?.into())
        })),
    ])
}

#[test]
fn blocks_are_aligned_apart_and_kept_from_children() -> Result<()> {
    for allocator in every_allocator()? {
        let mut blocks = Vec::new();
        for size in [1, 8, 2048, 18_432, 2 * MIB + 1] {
            for align in [1, 8, 512, 4096, 4 * MIB] {
                let block = ask(&allocator, size, align, 0)?;
                assert_eq!((block.len(), block.as_ptr().addr() % align), (size, 0));
                // SAFETY: this is the block's last byte, and the block is ours.
                unsafe { block.as_ptr().add(size - 1).write(1) };
                assert!(has_flag(block.as_ptr(), "dc"));
                blocks.push(block);
            }
        }
        blocks.sort_by_key(Block::as_ptr);
        for pair in blocks.windows(2) {
            let last = pair[0].as_ptr().addr() + pair[0].len() - 1;
            assert!(last / 128 < pair[1].as_ptr().addr() / 128, "{pair:?} share a cache line");
        }
    }
    Ok(())
}

#[test]
fn impossible_requests_are_errors() -> Result<()> {
    for allocator in every_allocator()? {
        refused(ask(&allocator, 0, 8, 0), ErrorKind::InvalidInput, "0 bytes");
        refused(ask(&allocator, 8, 0, 0), ErrorKind::InvalidInput, "power of two");
        refused(ask(&allocator, 8, 24, 0), ErrorKind::InvalidInput, "power of two");
        refused(ask(&allocator, usize::MAX, 8, 0), ErrorKind::InvalidInput, "address space");
        refused(ask(&allocator, 8, 1 << 63, 0), ErrorKind::InvalidInput, "address space");
        for (size, align) in
            [(1 << 62, 8), (8, 1 << 62), (1 << 62, 1 << 62), (isize::MAX as usize, 1)]
        {
            assert!(ask(&allocator, size, align, 0).is_err(), "{size} aligned to {align}");
        }
        ask(&allocator, 8, 8, 0)?;
    }
    Ok(())
}

#[test]
fn heap_memory_is_zeroed_and_aligned_at_any_size() -> Result<()> {
    for (size, align) in [(1, 1), (100, 2), (100, 64), (2048, 4096), (5000, 4096)] {
        // The second round is likely to get the memory that the first one dirtied.
        for _ in 0..2 {
            let mut memory = posix_memalign(size, align)?;
            assert_eq!((&*memory, memory.as_ptr().addr() % align), (&vec![0; size][..], 0));
            memory.fill(0xff);
        }
    }
    assert_eq!(malloc(3)?.as_ptr().addr() % 16, 0);
    Ok(())
}

#[test]
fn memory_is_bound_to_the_node_that_was_named() -> Result<()> {
    let huge = HugePages::builder().on_node(0).build()?;
    for block in [Pages::on_node(0).block(1)?, ask(&Pages::on_node(0), 8, 8, 0)?, huge.block(1)?] {
        assert_eq!(policy(block.as_ptr()), (libc::MPOL_BIND, 1));
    }
    assert_eq!(policy(Pages::new().block(1)?.as_ptr()).0, libc::MPOL_DEFAULT);
    for node in [1023, 1024, u32::MAX] {
        let words = format!("NUMA node {node}");
        refused(Pages::on_node(node).block(1), ErrorKind::InvalidInput, &words);
        refused(HugePages::builder().on_node(node).build(), ErrorKind::InvalidInput, &words);
    }
    Ok(())
}

#[test]
fn huge_pages_say_which_kind_they_got() -> Result<()> {
    let huge = HugePages::builder().backing(Backing::Transparent).build()?;
    let (block, usage) = (ask(&huge, 8, 8, 0)?, huge.usage());
    let mode = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
    let available = mode.is_ok_and(|mode| !mode.contains("[never]"));
    assert_eq!((usage.used, usage.explicit, usage.mapped()), (128, 0, 2 * MIB));
    assert_eq!(usage.transparent > 0, available);
    assert_eq!(block.as_ptr().addr() % (2 * MIB), 0);
    assert!(!available || has_flag(block.as_ptr(), "hg"));

    let any = HugePages::new();
    let block = any.block(1)?;
    assert_eq!(has_flag(block.as_ptr(), "ht"), any.usage().explicit > 0);
    Ok(())
}

#[test]
fn huge_pages_that_cannot_be_had_are_refused_with_the_remedy() -> Result<()> {
    let explicit = || HugePages::builder().backing(Backing::Explicit);
    refused(explicit().build()?.block(1 << 45), ErrorKind::OutOfMemory, "2048kB/nr_hugepages");
    refused(explicit().page_size(8 * MIB).build()?.block(1), ErrorKind::Unsupported, "8192 KiB");
    for size in [0, 4096, 3 * MIB] {
        refused(explicit().page_size(size).build(), ErrorKind::InvalidInput, "size of a huge page");
    }
    Ok(())
}

#[test]
fn a_thousand_rings_of_any_depth_waste_under_a_tenth() -> Result<()> {
    // libmlx5's rings: a power of two for sends, a smaller one for receives, aligned to 1/64.
    for send in (12..=21).map(|shift| 1usize << shift) {
        let (size, align) = (send + 2048, send / 32);
        let huge = HugePages::builder().backing(Backing::Transparent).build()?;
        let pair = |_| Ok([ask(&huge, size, align, 1)?, ask(&huge, 8, 8, 3)?]);
        let blocks = (0..1000).map(pair).collect::<Result<Vec<_>>>()?;
        let (asked, mapped) = (1000 * (size.next_multiple_of(align) + 8), huge.usage().mapped());
        assert!(mapped - 2 * MIB <= asked + asked / 10, "{mapped} for {asked}, in rings of {size}");
        drop(blocks);
        assert_eq!(huge.usage(), HugeUsage::default());
    }
    Ok(())
}

#[test]
fn a_block_outlives_its_allocator() -> Result<()> {
    for allocator in every_allocator()? {
        let block = ask(&Counting::new(allocator), 5000, 8, 0)?;
        // SAFETY: the block is ours, and that long.
        unsafe { block.as_ptr().write_bytes(1, 5000) };
    }
    Ok(())
}

#[test]
fn threads_never_get_the_same_bytes() -> Result<()> {
    let (huge, arena) = (HugePages::new(), Arena::new(Pages::new().block(32 * MIB)?));
    let router = Counting::new(Router::new(huge.clone()).route(1, arena.clone()));
    let churn = |mark: u8| {
        let mut held = std::collections::VecDeque::new();
        for round in 0..2000 {
            let block = ask(&router, 1 + round * 37 % 9000, 1 << (round % 12), round as u64 % 2)?;
            // SAFETY: each block is this thread's own, and is written before it is read.
            unsafe {
                block.as_ptr().write_bytes(mark, block.len());
                held.push_back(block);
                if let Some(old) = (held.len() > 300).then(|| held.pop_front()).flatten() {
                    let bytes = std::slice::from_raw_parts(old.as_ptr(), old.len());
                    assert!(bytes.iter().all(|&byte| byte == mark));
                }
            }
        }
        Ok::<(), Error>(())
    };
    std::thread::scope(|scope| {
        let threads = [1, 2, 3, 4].map(|mark| scope.spawn(move || churn(mark)));
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })?;
    assert_eq!((router.counts().allocated, router.counts().bytes), (8000, 0));
    assert_eq!((huge.usage().mapped(), arena.used()), (0, 0));
    arena.block(32 * MIB).map(drop)
}

#[test]
fn a_shared_arena_can_be_read_and_not_tampered_with() -> Result<()> {
    let (arena, fd) = Arena::shared(MIB - 1)?;
    let (file, _first, block) = (File::from(fd), arena.block(1)?, arena.block(5)?);
    // SAFETY: the block is ours, and that long.
    unsafe { block.as_ptr().copy_from(b"hello".as_ptr(), 5) };
    let (mut seen, offset) = ([0; 5], arena.offset_of(block.as_ptr()).unwrap() as u64);
    file.read_exact_at(&mut seen, offset).unwrap();
    assert_eq!((&seen, arena.capacity()), (b"hello", MIB));

    assert!(file.write_at(b"x", offset).is_err() && file.set_len(0).is_err());
    refused(arena_over(&file), ErrorKind::InvalidInput, "has an arena already");
    Ok(())
}

#[test]
fn whoever_mapped_a_memfd_before_its_arena_can_still_write() -> Result<()> {
    // SAFETY: the descriptor is new, and the mapping is at an address of the kernel's choice.
    let (file, earlier) = unsafe {
        let fd = libc::memfd_create(c"rings".as_ptr(), libc::MFD_ALLOW_SEALING);
        assert!(fd >= 0 && libc::ftruncate(fd, MIB as i64) == 0);
        let rights = libc::PROT_READ | libc::PROT_WRITE;
        let earlier = libc::mmap(std::ptr::null_mut(), MIB, rights, libc::MAP_SHARED, fd, 0);
        (File::from_raw_fd(fd), earlier)
    };
    assert_ne!(earlier, libc::MAP_FAILED);
    let block = arena_over(file)?.block(MIB)?;
    // SAFETY: both mappings are live, and no provider has the block.
    unsafe {
        earlier.cast::<u8>().write_volatile(7);
        assert_eq!(block.as_ptr().read_volatile(), 7);
        libc::munmap(earlier, MIB);
    }
    Ok(())
}

#[test]
fn an_ordinary_file_needs_the_unchecked_constructor() -> Result<()> {
    let file = tempfile::tempfile().unwrap();
    refused(arena_over(&file), ErrorKind::InvalidInput, "empty");
    file.set_len(3 * MIB as u64).unwrap();
    refused(arena_over(&file), ErrorKind::InvalidInput, "from_fd_unchecked");

    // SAFETY: the file has no name, and this test only reads it.
    let map = |offset: usize, len| unsafe { Arena::from_fd_unchecked(&file, offset as u64, len) };
    refused(map(100, MIB), ErrorKind::InvalidInput, "start of a page");
    refused(map(usize::MAX, MIB), ErrorKind::InvalidInput, "start of a page");
    refused(map(MIB, 2 * MIB + 1), ErrorKind::OutOfBounds, "outside");
    let (block, mut seen) = (map(MIB, 2 * MIB)?.block(1)?, [0]);
    // SAFETY: the block is ours.
    unsafe { block.as_ptr().write(7) };
    file.read_exact_at(&mut seen, MIB as u64).unwrap();
    assert_eq!(seen, [7]);
    Ok(())
}

#[test]
fn routes_tell_all_64_bits_of_a_type_apart() -> Result<()> {
    let router = Router::new(UseDefault).route(0x1_0000_0001, Pages::new());
    let answer = |of| router.allocate(AllocRequest::new(8, 8, of));
    assert!(matches!(answer(0x1_0000_0001)?, Allocation::Block(_)));
    assert!(matches!(answer(0x15_0000_0001)?, Allocation::UseDefault));
    Ok(())
}

#[test]
fn each_cap_holds_exactly_and_frees_what_it_refuses() -> Result<()> {
    let arena = Arena::new(Pages::new().block(MIB)?);
    let counting = Counting::new(Router::new(arena.clone()).route(9, UseDefault))
        .max_bytes(1024)
        .max_blocks(4)
        .max_bytes_of(1, 256)
        .max_blocks_of(2, 1);
    assert!(counting.counts_by_type().is_empty());
    let (take, full) = (|size, of| ask(&counting, size, 8, of), ErrorKind::OutOfMemory);
    let mut held = vec![take(256, 1)?, take(128, 2)?];
    refused(take(1, 1), full, "256 bytes for resource type 0x1");
    refused(take(1, 2), full, "1 blocks for resource type 0x2");
    refused(take(641, 3), full, "1024 bytes in all");
    held.extend([take(128, 3)?, take(128, 3)?]);
    refused(take(1, 3), full, "4 blocks in all");
    counting.allocate(AllocRequest::new(MIB, 8, 9))?;
    assert_eq!(arena.used(), 640);

    held.truncate(1);
    let Counts { blocks, bytes, peak_bytes, allocated, defaulted, refused, .. } = counting.counts();
    assert_eq!((blocks, bytes, peak_bytes), (1, 256, 640));
    assert_eq!((allocated, defaulted, refused), (4, 1, 4));
    assert_eq!(counting.counts_by_type().into_keys().collect::<Vec<_>>(), [1, 2, 3, 9]);
    assert_eq!((counting.counts_of(3).peak_bytes, counting.counts_of(3).refused), (256, 2));
    take(768, 3).map(drop)
}

fn arena_over(file: impl std::os::fd::AsFd) -> verbs_core::Result<Arena> {
    // SAFETY: no test writes through its own mapping while anything uses a block's bytes.
    unsafe { Arena::from_fd(file) }
}
