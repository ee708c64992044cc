//! Finding a datagram's sender in its global route header.

use std::net::Ipv4Addr;

use super::limits::GRH_LEN;
use super::requests::Receipt;
use super::work_completion::WorkCompletion;
use crate::cq::WcFlags;
use crate::device::Gid;
use crate::memory::Region;

/// The sender's GID, if the datagram had a global route. `grhs` has room for a GRH for each slot.
#[inline(never)]
pub(super) fn sender_gid(
    recv: &mut impl Receipt,
    grhs: Option<&Region>,
    wc: impl WorkCompletion,
) -> Option<Gid> {
    wc.flags().contains(WcFlags::GRH).then_some(())?;
    let grh = match wc.message() {
        Some(message) => *message.first_chunk()?,
        None => recv.grh(grhs)?,
    };
    Some(source_gid(&grh))
}

/// On RoCE v2 over IPv4 the last 20 bytes are an IP header and the first 20 are undefined, so that
/// case is told by its checksum.
fn source_gid(grh: &[u8; GRH_LEN]) -> Gid {
    let ip = &grh[20..];
    let sum: u32 = ip.chunks(2).map(|word| u32::from(word[0]) << 8 | u32::from(word[1])).sum();
    if ip[0] == 0x45 && (sum.is_multiple_of(0xffff) || grh[0] >> 4 != 6) {
        return Ipv4Addr::new(ip[12], ip[13], ip[14], ip[15]).to_ipv6_mapped().into();
    }
    Gid::from(std::array::from_fn::<u8, 16, _>(|index| grh[8 + index]))
}
