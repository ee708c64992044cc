//! Why the kernel would not pin memory, which it reports as a bare ENOMEM, EPERM or EFAULT.

use std::fs;
use std::ops::Range;

use super::{Access, Region};
use crate::device::Context;
use crate::error::{Error, ErrorExt, ErrorKind};

const RAISE_THE_LIMIT: &str = "raise it with `ulimit -l`, LimitMEMLOCK= in a systemd unit, or \
                               `--ulimit memlock=-1` for a container";

const USE_PEER_MEMORY: &str = "for a GPU's memory, load its peer-memory module, such as \
                               nvidia_peermem, or register it with Region::from_dma_buf";

/// What a registration asked for.
#[derive(Clone, Copy)]
pub(crate) struct Asked {
    /// `None` for a dma-buf.
    pub(crate) start: Option<usize>,
    pub(crate) len: usize,
    pub(crate) access: Access,
}

/// Explains a failed registration.
pub(crate) fn unregistered(context: &Context, error: Error, asked: Asked) -> Error {
    let Asked { start, len, access } = asked;
    let error = error.because(format_args!("registering {len} bytes with access {access}"));
    let pins = start.is_some() && !access.contains(Access::ON_DEMAND);
    match (error.errno(), Region::locked_memory_limit(), start) {
        (Some(libc::EPERM), Some(0), _) if pins => over_the_limit(error, 0),
        (Some(libc::ENOMEM), Some(limit), _) if pins => {
            // The kernel's accounts lack what a simulated device has pinned.
            let is_real = !context.device().is_simulated();
            match is_real.then(|| why_not_the_limit(limit, len)).flatten() {
                Some(why) => out_of_room(error, &why),
                None => over_the_limit(error, limit),
            }
        }
        (Some(libc::ENOMEM), None, _) => out_of_room(error, "the locked-memory limit is unlimited"),
        (Some(libc::EFAULT | libc::EOPNOTSUPP), _, Some(start)) if pins => {
            let writes = access.intersects(Access::LOCAL_WRITE | Access::MW_BIND);
            let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
            match obstacle(&maps, start..start.saturating_add(len), writes) {
                Some((cause, remedy)) => error.because(cause).with_remedy(remedy),
                None if error.errno() == Some(libc::EFAULT) => error.because(
                    "the memory is unmapped, read-only, or a GPU's without a peer-memory driver",
                ),
                None => error,
            }
        }
        _ => error,
    }
}

/// Names the limit if the error is from creating a queue, and the limit may be its cause.
pub(crate) fn uncreated(error: Error) -> Error {
    let is_queue = |verb: &str| ["_cq", "_qp", "_srq"].iter().any(|queue| verb.contains(queue));
    let creates_queue = error.verb().is_some_and(|verb| verb.contains("create") && is_queue(verb));
    match (error.errno(), Region::locked_memory_limit()) {
        (Some(libc::ENOMEM), Some(limit)) | (Some(libc::EPERM), Some(limit @ 0))
            if creates_queue && !error.has_cause() =>
        {
            let cause = "a NIC's queues count against the locked-memory limit";
            error
                .because(format_args!("{cause}, which is {limit} bytes"))
                .with_remedy(RAISE_THE_LIMIT)
        }
        _ => error,
    }
}

fn over_the_limit(error: Error, limit: u64) -> Error {
    let cause = format!("the locked-memory limit is {limit} bytes, for all registrations together");
    error.with_kind(ErrorKind::MemoryLimit).because(cause).with_remedy(RAISE_THE_LIMIT)
}

fn out_of_room(error: Error, why_not_the_limit: &str) -> Error {
    error.because(format_args!("{why_not_the_limit}, so the host or the device has no room for it"))
}

fn why_not_the_limit(limit: u64, len: usize) -> Option<String> {
    // A capability in a user namespace of its own does not lift the limit.
    let ids = fs::read_to_string("/proc/self/uid_map");
    let is_in_first_namespace = ids.is_ok_and(|ids| ids.trim_end().ends_with(" 4294967295"));
    let status = fs::read_to_string("/proc/thread-self/status").ok()?;
    exoneration(&status, is_in_first_namespace, limit, len)
}

/// What in a thread's `status` shows that `limit` would have allowed `len` more bytes.
fn exoneration(
    status: &str,
    is_in_first_namespace: bool,
    limit: u64,
    len: usize,
) -> Option<String> {
    const CAP_IPC_LOCK: u64 = 1 << 14;
    /// The range is rounded out to pages, of up to 64 KiB, at both ends.
    const ROUNDING: u64 = 2 << 16;
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    let capabilities = u64::from_str_radix(field("CapEff:")?, 16).ok()?;
    if is_in_first_namespace && capabilities & CAP_IPC_LOCK != 0 {
        return Some("CAP_IPC_LOCK lifts this process's locked-memory limit".into());
    }
    let pinned = field("VmPin:")?.strip_suffix(" kB")?.parse::<u64>().ok()? << 10;
    let fits = (len as u64).saturating_add(pinned + ROUNDING) <= limit;
    fits.then(|| format!("only {pinned} of the {limit} bytes of locked memory are in use"))
}

/// What in `maps` keeps `range` from being pinned, and the remedy.
fn obstacle(maps: &str, range: Range<usize>, writes: bool) -> Option<(String, &'static str)> {
    let (mut next, mut suspect) = (range.start, None);
    for mapping in maps.lines().filter_map(Mapping::parse) {
        if mapping.range.end <= next {
            continue;
        }
        if next >= range.end || mapping.range.start > next {
            break;
        }
        let describe = |(what, remedy)| (format!("the memory at {next:#x} {what}"), remedy);
        if let Some(fault) = mapping.fault(writes) {
            return Some(describe(fault));
        }
        suspect = suspect.or(mapping.suspicion(writes).map(describe));
        next = mapping.range.end;
    }
    if next < range.end && !maps.is_empty() {
        return Some((
            format!("nothing is mapped at {next:#x}"),
            "check the address and the length",
        ));
    }
    suspect
}

/// A line of `/proc/self/maps`.
struct Mapping<'a> {
    range: Range<usize>,
    rights: &'a str,
    path: &'a str,
}

impl<'a> Mapping<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let mut fields = line.splitn(6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let [start, end] = [start, end].map(|address| usize::from_str_radix(address, 16).ok());
        let (rights, path) = (fields.next()?, fields.nth(3).unwrap_or_default().trim_start());
        Some(Self { range: start?..end?, rights, path })
    }

    /// What is sure to keep it from being pinned.
    fn fault(&self, writes: bool) -> Option<(String, &'static str)> {
        if self.rights.starts_with("--") {
            Some(("is reserved without access, as a GPU's memory is".into(), USE_PEER_MEMORY))
        } else if writes && !self.rights.contains('w') {
            Some(("is read-only".into(), "map it writable, or register it without write access"))
        } else {
            None
        }
    }

    /// What may keep it from being pinned.
    fn suspicion(&self, writes: bool) -> Option<(String, &'static str)> {
        const IN_MEMORY: [&str; 6] =
            ["/dev/zero", "/dev/shm/", "/dev/hugepages/", "/anon_hugepage", "/memfd:", "/SYSV"];
        let path = self.path;
        let is_in_memory = IN_MEMORY.iter().any(|prefix| path.starts_with(prefix));
        if !path.starts_with('/') {
            None
        } else if !is_in_memory && (path.starts_with("/dev/") || path.starts_with("/sys/")) {
            Some((format!("belongs to the device {path:?}"), USE_PEER_MEMORY))
        } else if !is_in_memory && writes && self.rights.ends_with('s') {
            let what = format!(
                "is a shared mapping of the file {path:?}; Linux pins none for writing on a disk's \
                 file system, nor beyond the file's end"
            );
            Some((what, "use anonymous memory, a memfd, or a file on tmpfs or hugetlbfs"))
        } else {
            Some((format!("maps the file {path:?}"), "check that the file reaches the range's end"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAPS: &str = "\
        1000-2000 rw-p 00000000 00:00 0 \n\
        2000-3000 r--p 00000000 00:00 0 \n\
        4000-5000 ---p 00000000 00:00 0 \n\
        5000-6000 rw-s 00000000 00:05 77       /dev/nvidia0\n\
        6000-7000 rw-s 00000000 08:01 78       /data/a file\n\
        7000-8000 rw-s 00000000 00:01 79       /memfd:ring (deleted)\n";

    #[test]
    fn the_first_obstacle_in_a_range_is_named() {
        let cause = |range, writes| obstacle(MAPS, range, writes).map(|(cause, _)| cause);
        assert_eq!((cause(0x1000..0x2000, true), cause(0x1800..0x3000, false)), (None, None));
        for (range, writes, words) in [
            (0x1800..0x2001, true, "0x2000 is read-only"),
            (0x1800..0x3001, false, "nothing is mapped at 0x3000"),
            (0x7000..0x8001, true, "nothing is mapped at 0x8000"),
            (0x4010..0x4020, false, "0x4010 is reserved"),
            (0x5000..0x6000, true, "device \"/dev/nvidia0\""),
            (0x6000..0x7000, true, "shared mapping of the file \"/data/a file\""),
            (0x7000..0x8000, true, "maps the file \"/memfd:ring"),
        ] {
            assert!(cause(range, writes).unwrap().contains(words), "{words}");
        }
    }

    #[test]
    fn the_limit_is_blamed_only_if_it_applies_and_is_reached() {
        let status = |capabilities| format!("VmPin:\t    1024 kB\nCapEff:\t{capabilities:016x}\n");
        assert!(exoneration(&status(0), true, 8 << 20, 1 << 20).is_some());
        assert!(exoneration(&status(0), true, 8 << 20, 7 << 20).is_none());
        assert!(exoneration(&status(1 << 14), true, 8 << 20, 7 << 20).is_some());
        assert!(exoneration(&status(1 << 14), false, 8 << 20, 7 << 20).is_none());
    }
}
