//! `provider.c` keeps a journal of how it is called. The same calls are made from here through our
//! code and from `reference.c` through the header's, and the two journals must be equal.

use crate::{Headers, in_workspace};
use anyhow::{Result, anyhow, ensure};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::time::SystemTime;
use verbs_core::prelude::*;
use verbs_core::provider::{SharedObject, library_from, list_devices};
use verbs_core::raw::{PostError, RecvWr, SendFlags, SendWr, Sge, Wc};
use verbs_core::sys::library::Verbs;
use verbs_core::sys::{self, call, inline};
use verbs_core::{AhAttr, Qp, RemoteKey};

type Pointer = *mut c_void;

/// A copy of the C side for one test alone.
struct Journal(SharedObject);

impl Journal {
    fn build(headers: &Headers) -> Result<Self> {
        let file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR"))?.into_temp_path();
        let mut compiler = headers.compiler()?;
        compiler.args(["-shared", "-Wl,-Bsymbolic", "-Wno-extra", "-Werror", "-o"]).arg(&file);
        let output = compiler
            .args(["tests/abi/provider.c", "tests/abi/reference.c"].map(in_workspace))
            .output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        // SAFETY: the library has no initialisers.
        unsafe { SharedObject::open(file.as_os_str()) }.map(Self).map_err(|why| anyhow!(why))
    }

    /// # Safety
    /// `F` is the type of the C function.
    unsafe fn function<F>(&self, name: &str) -> F {
        // SAFETY: the caller's promise.
        unsafe { std::mem::transmute_copy(&self.0.address(name, None).expect(name)) }
    }

    fn note(&self, name: &CStr, value: impl TryInto<u64>) {
        let value = value.try_into().unwrap_or(u64::MAX);
        // SAFETY: this is its type, and it only prints the string.
        unsafe {
            self.function::<unsafe extern "C" fn(*const c_char, u64)>("note")(name.as_ptr(), value)
        }
    }

    fn take(&self) -> String {
        // SAFETY: this is its type, and it returns a C string that lasts until the next call.
        unsafe {
            CStr::from_ptr(self.function::<extern "C" fn() -> *const c_char>("take_journal")())
        }
        .to_string_lossy()
        .into()
    }

    fn compare(&self, rust: impl FnOnce() -> Result<()>, c: impl FnOnce()) -> Result<()> {
        self.take();
        let ours = rust().map(|()| self.take())?;
        c();
        let theirs = self.take();
        ensure!(ours == theirs && ours.lines().count() > 10, "Rust:\n{ours}\nC:\n{theirs}");
        Ok(())
    }
}

/// A struct whose every bit is set, to show which fields a query clears.
///
/// # Safety
/// That is a valid `T`.
unsafe fn dirty<T>() -> T {
    let mut value = MaybeUninit::<T>::uninit();
    // SAFETY: the caller's promise.
    unsafe {
        value.as_mut_ptr().write_bytes(0xff, 1);
        value.assume_init()
    }
}

/// The functions that look for a slot in the context, on each `enum age` of context.
pub fn control(headers: &Headers) -> Result<()> {
    type Reference =
        unsafe extern "C" fn(*mut sys::ibv_context, *mut sys::ibv_pd, *mut sys::ibv_td);
    let journal = Journal::build(headers)?;
    let made = |object: Pointer| {
        let errno = std::io::Error::last_os_error().raw_os_error().unwrap();
        journal.note(c"errno", if object.is_null() { errno } else { 0 });
        call::set_errno(0);
    };
    // SAFETY: the functions have these types, contexts are never freed, the other pointers are to
    // locals, and the attributes that are queried are plain integers.
    (0..6).try_for_each(|age: c_int| unsafe {
        let verbs = &Verbs::load(|name, _| journal.0.address(name, None));
        let context = journal
            .function::<extern "C" fn(c_int) -> *mut sys::ibv_context>("context_of_age")(
            age
        );
        let (mut pd, mut td) = (sys::ibv_pd { context, handle: 0 }, sys::ibv_td { context });
        let (pd, td) = (&raw mut pd, &raw mut td);
        let rust = || {
            let (qp_type, comp_mask) = (sys::IBV_QPT_UD, sys::IBV_QP_INIT_ATTR_PD);
            let mut qp = sys::ibv_qp_init_attr_ex { qp_type, comp_mask, pd, ..Default::default() };
            let mut parent = sys::ibv_parent_domain_init_attr { pd, ..Default::default() };
            let mut cq = sys::ibv_cq_init_attr_ex { cqe: 5, ..Default::default() };
            let mut values = sys::ibv_values_ex { comp_mask: 1, ..Default::default() };

            made(inline::ibv_alloc_td(context, &mut Default::default()).cast());
            journal.note(c"status", inline::ibv_dealloc_td(td));
            journal.note(c"status", inline::ibv_advise_mr(pd, 2, 1, std::ptr::null_mut(), 3));
            made(inline::ibv_alloc_parent_domain(context, &mut parent).cast());
            made(inline::ibv_create_cq_ex(context, &mut cq).cast());
            made(inline::ibv_create_qp_ex(verbs, context, &mut qp).cast());
            qp.comp_mask |= sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
            made(inline::ibv_create_qp_ex(verbs, context, &mut qp).cast());
            journal.note(c"status", inline::ibv_query_rt_values_ex(context, &mut values));

            let (mut device, mut port): (sys::ibv_device_attr_ex, sys::ibv_port_attr) =
                (dirty(), dirty());
            journal.note(c"status", inline::ibv_query_device_ex(verbs, context, &mut device));
            journal.note(c"max_cqe", device.orig_attr.max_cqe);
            journal.note(c"timestamp_mask", device.completion_timestamp_mask);
            journal.note(c"status", inline::ibv_query_port(verbs, context, 3, &mut port));
            journal.note(c"lid", port.lid);
            journal.note(c"port_cap_flags2", port.port_cap_flags2);
            Ok(())
        };
        journal.compare(rust, || journal.function::<Reference>("control")(context, pd, td))
    })
}

macro_rules! note_completion {
    ($journal:expr, $wc:expr) => {
        let fields: [u64; 11] = [
            $wc.wr_id(),
            $wc.status().raw().into(),
            $wc.opcode().unwrap().raw().into(),
            $wc.vendor_err().into(),
            $wc.byte_len().unwrap().into(),
            $wc.imm().unwrap().into(),
            $wc.qp_num().into(),
            $wc.src_qp().unwrap().into(),
            $wc.flags().unwrap().bits().into(),
            $wc.slid().unwrap().into(),
            $wc.service_level().unwrap().into(),
        ];
        fields.into_iter().for_each(|field| $journal.note(c"field", field));
    };
}

/// Posting, polling and arming, through the public API.
pub fn data(headers: &Headers) -> Result<()> {
    type Reference = unsafe extern "C" fn(Pointer, Pointer, Pointer, Pointer, Pointer);
    const AT: u64 = 0x1122_3344_5566_7788;
    const KEY: RemoteKey = RemoteKey::from_raw(0x99aa_bbcc);
    const IMM: u32 = 0x0102_0304;

    let journal = Journal::build(headers)?;
    // SAFETY: the C compiler has held its verbs against the header, and it is never unloaded.
    let library = unsafe { library_from(|name, _| journal.0.address(name, None)) };
    let ctx = list_devices(Box::leak(Box::new(library)))?[0].open()?;
    let (pd, cq) = (ctx.alloc_pd()?, ctx.create_cq(CqOptions::new(8).timestamps().wall_clock())?);
    let rc = Qp::builder(&pd, Rc::new().recv_sge(2), &cq).build()?;
    let ud = Qp::builder(&pd, Ud::new().max_inline(8), &cq).build()?;
    let (ah, srq) =
        (pd.create_ah(&AhAttr::to_lid(1, 1))?, pd.create_srq(&SrqOptions::new(4).sge(2))?);

    let pieces = [Sge::new(0x1000, 8, 0x11), Sge::new(0x2000, 9, 0x22)];
    let (one, text) = (&pieces[..1], [Sge::inline(b"inline")]);
    let mut sends = [
        SendWr::send(0, &pieces).flags(SendFlags::FENCE),
        SendWr::send(1, one).with_imm(IMM),
        SendWr::write(2, one, AT, KEY),
        SendWr::write(3, one, AT, KEY).with_imm(IMM),
        SendWr::read(4, one, AT, KEY),
        SendWr::compare_swap(5, &one[0], AT, KEY, 50, 51),
        SendWr::fetch_add(6, &one[0], AT, KEY, 60),
    ];
    let datagram = SendWr::send(7, one).to(&ah, 70, 71);
    let mut receives = [0, 1, 2].map(|id| RecvWr::new(id, &pieces));
    let note_failure = |failure: PostError| {
        journal.note(c"errno", failure.error().errno().unwrap());
        journal.note(c"posted", failure.posted().unwrap());
    };

    // SAFETY: this provider touches no memory but the inline bytes, and takes no lock.
    let rust = || unsafe {
        rc.post_send(&mut sends)?;
        ud.post_send(&mut [datagram])?;
        note_failure(rc.post_recv(&mut receives).unwrap_err());
        note_failure(srq.post_recv(&mut receives).unwrap_err());

        let mut batch = rc.batch()?;
        sends.into_iter().for_each(|request| batch.push(request));
        batch.complete()?;
        let mut batch = ud.batch()?;
        batch.push(datagram);
        batch.push(SendWr::send(8, &text).flags(SendFlags::INLINE).to(&ah, 70, 71));
        drop(batch);

        cq.arm().and(cq.arm_solicited())?;
        for wc in cq.poll(&mut [Wc::default(); 4])? {
            note_completion!(journal, wc);
        }
        let mut next = cq.start_poll()?;
        while let Some(poll) = next {
            note_completion!(journal, poll);
            journal.note(c"ticks", poll.timestamp().unwrap());
            journal.note(
                c"nanoseconds",
                poll.wall_clock().unwrap().duration_since(SystemTime::UNIX_EPOCH)?.as_nanos(),
            );
            next = poll.next()?;
        }
        Ok(())
    };
    // SAFETY: this is its type, and the objects are live.
    journal.compare(rust, || unsafe {
        journal.function::<Reference>("data")(
            rc.as_raw(),
            ud.as_raw(),
            ah.as_raw(),
            srq.as_raw(),
            cq.as_raw(),
        );
    })
}
