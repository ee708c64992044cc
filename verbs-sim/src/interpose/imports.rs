//! Edits a loaded library: its table of imported functions, and one of its variables.

use std::ffi::{CStr, c_int, c_void};
use std::io;
use std::ops::Range;
use std::ptr::with_exposed_provenance_mut as pointer;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::sys::page_size;

const DT_PLTRELSZ: usize = 2;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_JMPREL: usize = 23;

/// An `Elf64_Rela`.
#[repr(C)]
struct Relocation {
    offset: usize,
    info: u64,
    addend: i64,
}

/// A shared library that stays loaded while this is in use.
#[derive(Default)]
pub(super) struct Library {
    base: usize,
    dynamic: usize,
    segments: Vec<Range<usize>>,
    writable: Vec<Range<usize>>,
    /// What the loader made read-only after relocating it.
    sealed: Range<usize>,
}

impl Library {
    /// Every loaded library whose file name starts with `prefix`.
    pub fn loaded(prefix: &str) -> Vec<Self> {
        type Search<'a> = (&'a str, Vec<Library>);

        unsafe extern "C" fn visit(
            info: *mut libc::dl_phdr_info,
            _: usize,
            search: *mut c_void,
        ) -> c_int {
            // SAFETY: the loader passes a valid description, and the `Search` from below.
            let (info, (prefix, found)) = unsafe { (&*info, &mut *search.cast::<Search>()) };
            // SAFETY: the loader names every object, the program itself with an empty string.
            let path = unsafe { CStr::from_ptr(info.dlpi_name) }.to_string_lossy();
            if path.rsplit('/').next().is_some_and(|name| name.starts_with(*prefix)) {
                // SAFETY: `dlpi_phdr` points to `dlpi_phnum` headers.
                let headers =
                    unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
                found.push(Library::new(info.dlpi_addr as usize, headers));
            }
            0
        }

        let mut search: Search = (prefix, Vec::new());
        // SAFETY: `visit` expects a `Search`, which outlives the call.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast()) };
        search.1
    }

    fn new(base: usize, headers: &[libc::Elf64_Phdr]) -> Self {
        let mut library = Self { base, ..Self::default() };
        for header in headers {
            let start = base + header.p_vaddr as usize;
            let range = start..start + header.p_memsz as usize;
            match header.p_type {
                libc::PT_DYNAMIC => library.dynamic = start,
                libc::PT_GNU_RELRO => library.sealed = page_of(start)..page_of(range.end),
                libc::PT_LOAD => {
                    if header.p_flags & libc::PF_W != 0 {
                        library.writable.push(range.clone());
                    }
                    library.segments.push(range);
                }
                _ => {}
            }
        }
        library
    }

    pub fn contains(&self, address: usize) -> bool {
        self.segments.iter().any(|segment| segment.contains(&address))
    }

    fn tag(&self, wanted: usize) -> Option<usize> {
        // SAFETY: the dynamic section is pairs of words up to a zero tag, where the walk stops.
        let entries = (0..).map(|i| unsafe { *pointer::<[usize; 2]>(self.dynamic).add(i) });
        entries.take_while(|entry| entry[0] != 0).find(|entry| entry[0] == wanted).map(|e| e[1])
    }

    /// glibc rewrites the dynamic section to absolute addresses; other loaders leave offsets.
    fn table<T>(&self, tag: usize) -> Option<*mut T> {
        self.tag(tag).map(|at| pointer(if self.contains(at) { at } else { self.base + at }))
    }

    /// The name of each imported symbol, with a word through which the library reaches it.
    pub fn imports(&self) -> Vec<(&CStr, &AtomicUsize)> {
        let tables = self.table::<libc::Elf64_Sym>(DT_SYMTAB).zip(self.table(DT_STRTAB));
        let Some((symbols, names)) = tables else { return Vec::new() };
        let names: *const libc::c_char = names;
        let mut imports = Vec::new();
        for (table, size) in [(DT_JMPREL, DT_PLTRELSZ), (DT_RELA, DT_RELASZ)] {
            let Some((first, size)) = self.table::<Relocation>(table).zip(self.tag(size)) else {
                continue;
            };
            for index in 0..size / size_of::<Relocation>() {
                // SAFETY: the loader has already followed these same indices and offsets.
                unsafe {
                    let relocation = &*first.add(index);
                    let symbol = &*symbols.add((relocation.info >> 32) as usize);
                    let slot = pointer::<usize>(self.base + relocation.offset);
                    if symbol.st_shndx == 0 && relocation.addend == 0 && slot.is_aligned() {
                        let name = CStr::from_ptr(names.add(symbol.st_name as usize));
                        imports.push((name, AtomicUsize::from_ptr(slot)));
                    }
                }
            }
        }
        imports
    }

    /// Points one of the words from [`imports`](Self::imports) at `function`.
    pub fn redirect(&self, slot: &AtomicUsize, function: usize) -> io::Result<()> {
        let address = slot.as_ptr().addr();
        let protect = |rights| {
            // SAFETY: the page holds the library's data, and stays readable throughout.
            let set = || unsafe { libc::mprotect(pointer(page_of(address)), page_size(), rights) };
            if self.sealed.contains(&address) && set() != 0 {
                return Err(io::Error::last_os_error());
            }
            Ok(())
        };
        protect(libc::PROT_READ | libc::PROT_WRITE)?;
        slot.store(function, Ordering::Release);
        protect(libc::PROT_READ)
    }

    /// Makes every variable that holds the pointer `old` hold `new`.
    pub fn replace_pointer(&self, old: usize, new: usize) {
        let step = size_of::<usize>();
        for segment in &self.writable {
            let words = (segment.start.next_multiple_of(step)..=segment.end - step).step_by(step);
            for address in words.filter(|address| !self.sealed.contains(address)) {
                // SAFETY: an aligned word inside a writable segment.
                let word = unsafe { AtomicUsize::from_ptr(pointer(address)) };
                if word.load(Ordering::Relaxed) == old {
                    word.store(new, Ordering::Release);
                }
            }
        }
    }
}

fn page_of(address: usize) -> usize {
    address - address % page_size()
}
