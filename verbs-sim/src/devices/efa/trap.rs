//! Seeing every write to a page of doorbells, as hardware does and memory does not.
//!
//! The library's mappings of the page lose their rights, so that each store faults. The handler of
//! `SIGSEGV` decodes the store, gives its value to the page's observer, and steps over it. The store
//! is in a library's or a program's own code, never in the allocator or under a lock of the device,
//! so an observer may allocate and lock.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use crate::dma::Dma;
use crate::sys::{Reply, lock, page_size, require};

/// Takes the offset and the value of a 32-bit store.
type Observer = Arc<dyn Fn(usize, u32) + Send + Sync>;

/// By the address of the library's mapping.
static TRAPPED: Mutex<BTreeMap<usize, Observer>> = Mutex::new(BTreeMap::new());
static EARLIER_HANDLER: OnceLock<libc::sigaction> = OnceLock::new();

/// Whether stores can be trapped. Valgrind does not keep registers exact at a fault.
pub(super) fn is_available() -> bool {
    cfg!(target_arch = "x86_64") && !maps().contains("/vgpreload_core")
}

fn maps() -> String {
    let maps = std::fs::read("/proc/thread-self/maps").unwrap_or_default();
    String::from_utf8_lossy(&maps).into_owned()
}

/// A line of `/proc/self/maps`.
struct Mapping<'a> {
    addresses: Range<usize>,
    rights: &'a str,
    offset: usize,
    /// The device and the inode.
    file: (&'a str, &'a str),
}

impl<'a> Mapping<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let hex = |text| usize::from_str_radix(text, 16).ok();
        let mut words = line.split(' ');
        let (start, end) = words.next()?.split_once('-')?;
        let (addresses, rights) = (hex(start)?..hex(end)?, words.next()?);
        let offset = hex(words.next()?)?;
        Some(Self { addresses, rights, offset, file: (words.next()?, words.next()?) })
    }
}

/// Where libefa has mapped the device's `page`, which it does for writing only.
fn library_mappings(page: &Dma) -> Option<Vec<usize>> {
    let (maps, own) = (maps(), page.atomic_u32(0).as_ptr().addr());
    let all = || maps.lines().filter_map(Mapping::parse);
    let ours = all().find(|mapping| mapping.addresses.contains(&own))?;
    let offset = ours.offset + (own - ours.addresses.start);
    let theirs = all().filter(|mapping| mapping.file == ours.file && mapping.rights == "-w-s");
    let found = theirs.filter_map(|Mapping { addresses, offset: first, .. }| {
        Some(addresses.start + offset.checked_sub(first)?).filter(|at| addresses.contains(at))
    });
    Some(found.collect())
}

/// The trapped mappings of one page. It is dropped by the command that destroys the page's queue,
/// and libefa unmaps them only after that.
pub(super) struct Trap(Vec<usize>);

impl Trap {
    /// Sends each store to `page` to `observer`, and no longer to memory.
    pub fn set(page: &Dma, observer: impl Fn(usize, u32) + Send + Sync + 'static) -> Reply<Self> {
        EARLIER_HANDLER.get_or_init(install_handler);
        let observer: Observer = Arc::new(observer);
        let trap = Self(library_mappings(page).ok_or(libc::EIO)?);
        for &address in &trap.0 {
            lock(&TRAPPED).insert(address, observer.clone());
            require(protect(address, libc::PROT_NONE), libc::ENOMEM)?;
        }
        Ok(trap)
    }
}

impl Drop for Trap {
    fn drop(&mut self) {
        for address in &self.0 {
            protect(*address, libc::PROT_WRITE);
            lock(&TRAPPED).remove(address);
        }
    }
}

fn protect(page: usize, rights: c_int) -> bool {
    // SAFETY: the page holds only doorbells, and the handler carries out the stores to it.
    unsafe { libc::mprotect(std::ptr::without_provenance_mut(page), page_size(), rights) == 0 }
}

fn install_handler() -> libc::sigaction {
    // SAFETY: `sigaction` is plain data, and `on_fault` has the signature that `SA_SIGINFO` means.
    unsafe {
        let [mut ours, mut earlier]: [libc::sigaction; 2] = std::mem::zeroed();
        (ours.sa_sigaction, ours.sa_flags) = ((on_fault as *const ()).addr(), libc::SA_SIGINFO);
        libc::sigaction(libc::SIGSEGV, &ours, &mut earlier);
        earlier
    }
}

unsafe extern "C" fn on_fault(_: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes the details of the fault.
    let address = unsafe { (*info).si_addr() }.addr();
    let offset = address % page_size();
    // SAFETY: the location is this thread's own.
    let errno = unsafe { *libc::__errno_location() };
    let observer = lock(&TRAPPED).get(&(address - offset)).cloned();
    // SAFETY: the context is that of this fault, which an access to data has caused.
    match observer.and_then(|observer| Some((observer, unsafe { step_over_store(context) }?))) {
        Some((observer, value)) => observer(offset, value),
        // The instruction runs again, and faults as it would have without this handler.
        // SAFETY: the action is one that `sigaction` gave, or the default.
        None => unsafe {
            let earlier = EARLIER_HANDLER.get().copied().unwrap_or(std::mem::zeroed());
            libc::sigaction(libc::SIGSEGV, &earlier, std::ptr::null_mut());
        },
    }
    // SAFETY: as above.
    unsafe { *libc::__errno_location() = errno };
}

/// If the instruction is a `mov` of 32 bits to memory, skips it and returns the value.
///
/// # Safety
/// `context` is the `ucontext_t` of a fault on data, so the whole instruction is readable.
#[cfg(target_arch = "x86_64")]
unsafe fn step_over_store(context: *mut c_void) -> Option<u32> {
    use libc::{REG_R8, REG_RAX, REG_RBP, REG_RBX, REG_RCX, REG_RDI, REG_RDX, REG_RSI, REG_RSP};
    const LOW: [c_int; 8] =
        [REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI];
    const REX_W: u8 = 8;
    const REX_R: u8 = 4;
    const FROM_REGISTER: u8 = 0x89;
    const FROM_CONSTANT: u8 = 0xc7;

    // SAFETY: the caller's promise.
    let registers = unsafe { &mut (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs };
    let mut next = registers[libc::REG_RIP as usize] as usize;
    let mut byte = || {
        next += 1;
        // SAFETY: the caller's promise, and no byte beyond the instruction is asked for.
        unsafe { std::ptr::with_exposed_provenance::<u8>(next - 1).read() }
    };
    let first = byte();
    let (rex, opcode) = if first >> 4 == 4 { (first, byte()) } else { (0, first) };
    if rex & REX_W != 0 || !matches!(opcode, FROM_REGISTER | FROM_CONSTANT) {
        return None;
    }
    let mod_rm = byte();
    let base = if mod_rm & 7 == 4 { byte() & 7 } else { mod_rm & 7 };
    let displacement = match (mod_rm >> 6, base) {
        (0, 5) | (2, _) => 4,
        (1, _) => 1,
        _ => 0,
    };
    (0..displacement).for_each(|_| _ = byte());
    let source = usize::from(mod_rm >> 3 & 7);
    let value = match (opcode, rex & REX_R) {
        (FROM_CONSTANT, _) => u32::from_le_bytes([byte(), byte(), byte(), byte()]),
        (_, 0) => registers[LOW[source] as usize] as u32,
        _ => registers[REG_R8 as usize + source] as u32,
    };
    registers[libc::REG_RIP as usize] = next as i64;
    Some(value)
}

/// # Safety
/// None is needed: no page is trapped on this architecture.
#[cfg(not(target_arch = "x86_64"))]
unsafe fn step_over_store(_context: *mut c_void) -> Option<u32> {
    None
}
