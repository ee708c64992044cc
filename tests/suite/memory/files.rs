//! Copies between regions and files.

use crate::fixture::*;
use crate::harness::{Env, Result, test};
use rdma_verbs::prelude::*;
use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;

test!(a_range_goes_to_a_file_and_back_and_stops_at_its_end, Reliable);
fn a_range_goes_to_a_file_and_back_and_stops_at_its_end(env: &Env) -> Result {
    let (pd, mut file) = (env.open()?.alloc_pd()?, tempfile::tempfile()?);
    let (from, into) = (
        region_of(&pd, &pattern(1, 9000), Access::empty())?,
        pd.alloc_region(9000, Access::empty())?,
    );
    from.register_on(&pd, Access::empty())?.copy_to_file(1000.., &file, 77)?;
    assert_eq!(file.metadata()?.len(), 8077);
    assert_eq!(into.copy_from_file(5..105, &file, 77)?, 100);
    assert_eq!(into.copy_from_file(200.., &file, 8000)?, 77);
    assert_eq!(into.copy_from_file(.., &file, 8077)?, 0);

    let mut expected = vec![0; 9000];
    expected[5..105].copy_from_slice(&pattern(1, 1100)[1000..]);
    expected[200..277].copy_from_slice(&pattern(1, 9000)[8923..]);
    assert_same(&into.to_vec(..)?, &expected);
    assert_eq!(std::io::Seek::stream_position(&mut file)?, 0);

    // This file gives at most a page with each call, and has more.
    let large = pd.alloc_region(3 * page_size(), Access::empty())?;
    assert!(large.copy_from_file(.., File::open("/proc/self/smaps")?, 0)? > 2 * 4096);
    Ok(())
}

test!(a_copy_that_cannot_work_says_why, Reliable);
fn a_copy_that_cannot_work_says_why(env: &Env) -> Result {
    let (pd, path) = (env.open()?.alloc_pd()?, env.scratch().join("file"));
    let (region, written) = (pd.alloc_region(64, Access::empty())?, File::create(&path)?);
    let invalid = |result, words| refused(result, ErrorKind::InvalidInput, words);
    invalid(region.copy_from_file(.., &written, 0).map(drop), &["pread", "not open for"]);
    invalid(region.copy_to_file(.., File::open(&path)?, 0), &["pwrite", "not open for"]);
    invalid(region.copy_to_file(.., File::options().append(true).open(&path)?, 9), &["append"]);
    invalid(region.copy_to_file(.., std::io::pipe()?.1, 0), &["no positions"]);
    refused(region.copy_to_file(..65, &written, 0), ErrorKind::OutOfBounds, &["0..64"]);
    refused(region.copy_to_file(.., &written, u64::MAX - 9), ErrorKind::OutOfBounds, &["position"]);
    assert_eq!(fs::read(&path)?, b"");

    let full = File::options().write(true).open("/dev/full")?;
    let error = refused(region.copy_to_file(.., full, 0), ErrorKind::Other, &["after 0 of 64"]);
    assert_eq!(error.errno(), Some(libc::ENOSPC));
    let read_only = region.register_on(&pd, Access::empty())?;
    refused(read_only.copy_from_file(.., &written, 0), ErrorKind::PermissionDenied, &["read-only"]);
    Ok(())
}

test!(a_direct_copy_reads_to_an_odd_end_and_explains_a_misalignment, Sim, Reliable);
fn a_direct_copy_reads_to_an_odd_end_and_explains_a_misalignment(env: &Env) -> Result {
    let (pd, path) = (env.open()?.alloc_pd()?, env.scratch().join("file"));
    fs::write(&path, pattern(1, 5000))?;
    // tmpfs ignores the flag, and refuses it before Linux 6.6.
    let direct = File::options().read(true).custom_flags(libc::O_DIRECT).open(&path);
    let file = direct.or_else(|_| File::open(&path))?;
    let region = pd.alloc_region(16384, Access::empty())?;
    assert_eq!(region.copy_from_file(.., &file, 0)?, 5000);
    assert_same(&region.to_vec(..5000)?, &pattern(1, 5000));
    match region.copy_from_file(1..100, &file, 3) {
        Ok(_) => assert_same(&region.to_vec(1..100)?, &pattern(1, 102)[3..]),
        misaligned => _ = refused(misaligned, ErrorKind::InvalidInput, &["O_DIRECT", "align"]),
    }
    Ok(())
}
