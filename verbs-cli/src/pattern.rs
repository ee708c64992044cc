//! Test data, in which a stale or a misplaced byte shows.

use anyhow::{Context, Result, bail, ensure};

/// Room for a message. A lack of memory is an error, where `vec!` would abort.
pub fn zeroes(len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len).ok().with_context(|| format!("no memory for {len} bytes"))?;
    bytes.resize(len, 0);
    Ok(bytes)
}

/// Fills `bytes` with values that differ with the seed and the position.
pub fn fill(bytes: &mut [u8], seed: u64) {
    for (chunk, index) in bytes.chunks_mut(8).zip(1u64..) {
        let word = (seed << 32 | index).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        chunk.copy_from_slice(&(word ^ word >> 32).to_be_bytes()[..chunk.len()]);
    }
}

/// Fails with the first difference.
pub fn compare(found: &[u8], expected: &[u8]) -> Result<()> {
    ensure!(found.len() == expected.len(), "{} bytes came, not {}", found.len(), expected.len());
    if found != expected
        && let Some(at) = found.iter().zip(expected).position(|(a, b)| a != b)
    {
        bail!("wrong data: byte {at} is {:#04x}, not {:#04x}", found[at], expected[at]);
    }
    Ok(())
}
