//! The inline functions of `verbs.h`, which dispatch through the provider's function pointers.
//!
//! Each has the contract of its C namesake: pointers are to live objects of the right type. The
//! data path's functions are a single indirect call each and stand where they are used.

#![allow(clippy::missing_safety_doc)]

use std::ffi::c_int;
use std::mem::offset_of;
use std::ptr;

use super::bindings::*;
use super::call::set_errno;
use super::library::Verbs;

/// Reads a slot of the `verbs_context` that ends in the given `ibv_context`, if it has that slot.
///
/// The struct grows at its front, so an older library's is shorter than ours. No reference to the
/// whole of it is ever formed.
macro_rules! slot {
    ($context:expr, $field:ident) => {{
        let context: *mut ibv_context = $context;
        let outer = context.wrapping_byte_sub(offset_of!(verbs_context, context));
        let outer = outer.cast::<verbs_context>();
        let needed = size_of::<verbs_context>() - offset_of!(verbs_context, $field);
        if (*context).abi_compat.addr() == usize::MAX
            && outer.wrapping_byte_add(offset_of!(verbs_context, sz)).cast::<usize>().read()
                >= needed
        {
            read_field(outer, offset_of!(verbs_context, $field), |whole| whole.$field)
        } else {
            None
        }
    }};
}

/// Reads the field at `offset`. The closure only names the field's type.
unsafe fn read_field<F>(outer: *mut verbs_context, offset: usize, _: fn(verbs_context) -> F) -> F {
    // SAFETY: `slot!` has checked that the library's struct reaches this field.
    unsafe { outer.wrapping_byte_add(offset).cast::<F>().read() }
}

fn unsupported<T>() -> *mut T {
    set_errno(libc::EOPNOTSUPP);
    ptr::null_mut()
}

/// `ibv_alloc_td`.
pub unsafe fn ibv_alloc_td(context: *mut ibv_context, attr: *mut ibv_td_init_attr) -> *mut ibv_td {
    // SAFETY: the caller passes a live context and attributes.
    unsafe { slot!(context, alloc_td).map_or_else(unsupported, |alloc| alloc(context, attr)) }
}

/// `ibv_dealloc_td`.
pub unsafe extern "C" fn ibv_dealloc_td(td: *mut ibv_td) -> c_int {
    // SAFETY: the caller passes a live thread domain, whose context outlives it.
    unsafe { slot!((*td).context, dealloc_td).map_or(libc::EOPNOTSUPP, |dealloc| dealloc(td)) }
}

/// `ibv_alloc_parent_domain`.
pub unsafe fn ibv_alloc_parent_domain(
    context: *mut ibv_context,
    attr: *mut ibv_parent_domain_init_attr,
) -> *mut ibv_pd {
    // SAFETY: the caller passes a live context and attributes.
    unsafe {
        slot!(context, alloc_parent_domain).map_or_else(unsupported, |alloc| alloc(context, attr))
    }
}

/// `ibv_advise_mr`.
pub unsafe fn ibv_advise_mr(
    pd: *mut ibv_pd,
    advice: ib_uverbs_advise_mr_advice,
    flags: u32,
    list: *mut ibv_sge,
    count: u32,
) -> c_int {
    // SAFETY: the caller passes a live domain, whose context outlives it, and that many SGEs.
    unsafe {
        let advise = slot!((*pd).context, advise_mr);
        advise.map_or(libc::EOPNOTSUPP, |advise| advise(pd, advice, flags, list, count))
    }
}

/// `ibv_create_cq_ex`.
pub unsafe fn ibv_create_cq_ex(
    context: *mut ibv_context,
    attr: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    // SAFETY: the caller passes a live context and attributes.
    unsafe { slot!(context, create_cq_ex).map_or_else(unsupported, |create| create(context, attr)) }
}

/// `ibv_create_qp_ex`.
pub unsafe fn ibv_create_qp_ex(
    verbs: &Verbs,
    context: *mut ibv_context,
    attr: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    // SAFETY: the caller passes a live context and attributes. The classic attributes are the
    // first fields of the extended ones.
    unsafe {
        if (*attr).comp_mask == IBV_QP_INIT_ATTR_PD {
            let create = verbs.ibv_create_qp.get();
            return create.map_or_else(|_| unsupported(), |create| create((*attr).pd, attr.cast()));
        }
        slot!(context, create_qp_ex).map_or_else(unsupported, |create| create(context, attr))
    }
}

/// `ibv_query_device_ex`.
pub unsafe fn ibv_query_device_ex(
    verbs: &Verbs,
    context: *mut ibv_context,
    attr: *mut ibv_device_attr_ex,
) -> c_int {
    // SAFETY: the caller passes a live context and a writable struct, whose size goes with it.
    unsafe {
        if let Some(query) = slot!(context, query_device_ex) {
            let result = query(context, ptr::null(), attr, size_of::<ibv_device_attr_ex>());
            if result != libc::EOPNOTSUPP && result != libc::ENOSYS {
                return result;
            }
        }
        attr.write_bytes(0, 1);
        let query = verbs.ibv_query_device.get();
        query.map_or(libc::EOPNOTSUPP, |query| query(context, &raw mut (*attr).orig_attr))
    }
}

/// The macro `ibv_query_port`. The struct is zeroed first, so fields that an older library does
/// not know read 0.
pub unsafe fn ibv_query_port(
    verbs: &Verbs,
    context: *mut ibv_context,
    port: u8,
    attr: *mut ibv_port_attr,
) -> c_int {
    // SAFETY: the caller passes a live context and a writable struct. The exported function fills
    // an older, shorter version of it.
    unsafe {
        attr.write_bytes(0, 1);
        if let Some(query) = slot!(context, query_port) {
            return query(context, port, attr, size_of::<ibv_port_attr>());
        }
        let query = verbs.ibv_query_port.get();
        query.map_or(libc::EOPNOTSUPP, |query| query(context, port, attr.cast()))
    }
}

/// `ibv_query_rt_values_ex`.
pub unsafe fn ibv_query_rt_values_ex(
    context: *mut ibv_context,
    values: *mut ibv_values_ex,
) -> c_int {
    // SAFETY: the caller passes a live context and a writable struct.
    unsafe {
        slot!(context, query_rt_values).map_or(libc::EOPNOTSUPP, |query| query(context, values))
    }
}
