//! The `hbldv_*` structs, as Intel's release 1.21 has them. Those of the public ABI and of earlier
//! releases are prefixes of these, and call some of the fields reserved.

use std::ffi::c_void;

/// A line is `offset name: type`. Padding is a field too, so that C sees zeroes there: the sizes of
/// the fields must add up.
macro_rules! structs {
    ($(
        $(#[$meta:meta])*
        $name:ident, size $size:literal, align $align:literal {
            $($(#[$doc:meta])* $offset:literal $field:ident: $type:ty,)*
        }
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default)]
        #[repr(C)]
        pub struct $name {
            $($(#[$doc])* pub $field: $type,)*
        }

        const _: () = {
            assert!(size_of::<$name>() == $size && align_of::<$name>() == $align);
            assert!(0 $(+ size_of::<$type>())* == $size);
            $(assert!(std::mem::offset_of!($name, $field) == $offset);)*
        };
    )*};
}

structs! {
    UcontextAttr, size 16, align 8 {
        0 ports_mask: u64,
        8 core_fd: i32,
        12 padding: u32,
    }

    /// 16 bytes in the public ABI and in 1.16, and 24 in 1.17.
    DeviceAttr, size 32, align 8 {
        0 caps: u64,
        /// A mask. From 1.20 on the first byte is a count, and the others are padding.
        8 ports: [u8; 8],
        16 ext_ports_mask: u64,
        24 hw_ports_mask: u64,
    }

    WqArrayAttr, size 16, align 4 {
        0 max_num_of_wqs: u32,
        4 max_num_of_wqes_in_wq: u32,
        8 mem_id: u32,
        12 swq_granularity: u32,
    }

    PortExAttr, size 168, align 8 {
        /// The first is for ordinary QPs.
        0 wq_arr_attr: [WqArrayAttr; 5],
        80 caps: u64,
        88 qp_wq_bp_offs: [u32; 16],
        152 atomic_fna_fifo_offs: [u32; 2],
        160 port_num: u32,
        164 atomic_fna_mask_size: u8,
        165 padding: [u8; 3],
    }

    QueryPortAttr, size 44, align 4 {
        0 max_num_of_qps: u32,
        4 num_allocated_qps: u32,
        8 max_allocated_qp_num: u32,
        12 max_cq_size: u32,
        16 max_num_of_scale_out_coll_qps: u32,
        20 max_num_of_coll_qps: u32,
        24 base_scale_out_coll_qp_num: u32,
        28 base_coll_qp_num: u32,
        32 coll_qps_offset: u32,
        36 advanced: u8,
        37 max_num_of_cqs: u8,
        38 max_num_of_usr_fifos: u8,
        39 max_num_of_encaps: u8,
        40 nic_macro_idx: u8,
        41 nic_phys_port_idx: u8,
        42 padding: [u8; 2],
    }

    /// 48 bytes in the public ABI and before 1.19.
    QpAttr, size 56, align 8 {
        0 caps: u64,
        8 local_key: u32,
        12 remote_key: u32,
        16 congestion_wnd: u32,
        20 qp_num_hint: u32,
        24 dest_wq_size: u32,
        28 wq_type: u32,
        32 wq_granularity: u32,
        36 priority: u8,
        37 coll_lag_idx: u8,
        38 coll_last_in_lag: u8,
        39 encap_num: u8,
        40 coll_lag_size: u8,
        41 padding: [u8; 7],
        48 qp_to_migrate: *mut c_void,
    }

    QueryQpAttr, size 24, align 8 {
        0 qp_num: u32,
        4 padding: u32,
        8 swq_cpu_addr: *mut c_void,
        16 rwq_cpu_addr: *mut c_void,
    }

    UsrFifoAttr, size 24, align 4 {
        0 port_num: u32,
        4 base_sob_addr: u32,
        8 num_sobs: u32,
        12 usr_fifo_num_hint: u32,
        16 usr_fifo_type: u32,
        20 dir_dup_mask: u8,
        21 padding: [u8; 3],
    }

    UsrFifo, size 32, align 8 {
        0 ci_cpu_addr: *mut c_void,
        8 regs_cpu_addr: *mut c_void,
        16 regs_offset: u32,
        20 usr_fifo_num: u32,
        24 size: u32,
        28 bp_thresh: u32,
    }

    CqAttr, size 8, align 4 {
        /// One byte, although the manual page shows four.
        0 port_num: u8,
        1 padding: [u8; 3],
        4 cq_type: u32,
    }

    QueryCqAttr, size 48, align 8 {
        0 ibvcq: *mut c_void,
        8 mem_cpu_addr: *mut c_void,
        16 pi_cpu_addr: *mut c_void,
        24 regs_cpu_addr: *mut c_void,
        32 cq_size: u32,
        36 cq_num: u32,
        40 regs_offset: u32,
        44 cq_type: u32,
    }

    EncapAttr, size 32, align 8 {
        0 tnl_hdr_ptr: u64,
        8 tnl_hdr_size: u32,
        /// In the host's byte order.
        12 ipv4_addr: u32,
        16 port_num: u32,
        /// A union in C.
        20 udp_dst_port_or_ip_proto: u16,
        22 padding: u16,
        24 encap_type: u32,
        28 tail_padding: u32,
    }

    Encap, size 4, align 4 {
        0 encap_num: u32,
    }
}
