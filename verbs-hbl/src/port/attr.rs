//! What libhbl tells about a port.

use verbs_core::Result;
use verbs_core::provider::ContextExt;

use crate::HblContext;
use crate::sys::Roomy;

/// A port's limits, and its use when it was queried. The figures for collective QPs are 0 in the
/// public ABI.
#[doc(alias = "hbldv_query_port_attr")]
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HblPortAttr {
    /// The port's number, from 1.
    pub port: u8,
    /// How many QPs the driver supports.
    pub max_qps: u32,
    /// How many QPs are in use.
    pub allocated_qps: u32,
    /// The highest QP number in use.
    pub max_allocated_qp_num: u32,
    /// The largest CQ buffer, in the driver's unit. The most entries are the device's `max_cqe`.
    pub max_cq_size: u32,
    /// How many CQs it can have.
    pub max_cqs: u8,
    /// How many user FIFOs it can have.
    pub max_fifos: u8,
    /// How many encapsulations it can have.
    pub max_encaps: u8,
    /// Whether it has the [advanced](crate::PortCaps::ADVANCED) operations.
    pub advanced: bool,
    /// The NIC macro that it belongs to.
    pub macro_index: u8,
    /// Its lane in that macro.
    #[doc(alias = "nic_phys_port_idx")]
    pub lane: u8,
    /// How many collective QPs the driver supports.
    pub max_collective_qps: u32,
    /// The first number of a collective QP.
    pub base_collective_qp_num: u32,
    /// How many scale-out collective QPs the driver supports.
    pub max_scale_out_qps: u32,
    /// The first number of a scale-out collective QP.
    pub base_scale_out_qp_num: u32,
    /// This port's offset among the numbers of collective QPs.
    pub collective_qps_offset: u32,
}

impl HblContext {
    /// What libhbl adds to [`query_port`](verbs_core::Context::query_port). The port must be up,
    /// and need not be set up.
    ///
    /// # Errors
    /// `InvalidInput` if the context has no such port, and `Unreachable` if that is down.
    #[doc(alias = "hbldv_query_port")]
    pub fn query_hbl_port(&self, port: u8) -> Result<HblPortAttr> {
        self.require_port(port)?;
        let (query, mut attr) = (self.functions().hbldv_query_port.get()?, Roomy::default());
        // SAFETY: the context is live, and `attr` is larger than any release's struct.
        self.status("hbldv_query_port", || unsafe {
            query(self.raw(), port.into(), attr.as_mut_ptr())
        })
        .map_err(super::on_port(port))?;
        let attr = attr.value;
        Ok(HblPortAttr {
            port,
            max_qps: attr.max_num_of_qps,
            allocated_qps: attr.num_allocated_qps,
            max_allocated_qp_num: attr.max_allocated_qp_num,
            max_cq_size: attr.max_cq_size,
            max_cqs: attr.max_num_of_cqs,
            max_fifos: attr.max_num_of_usr_fifos,
            max_encaps: attr.max_num_of_encaps,
            advanced: attr.advanced != 0,
            macro_index: attr.nic_macro_idx,
            lane: attr.nic_phys_port_idx,
            max_collective_qps: attr.max_num_of_coll_qps,
            base_collective_qp_num: attr.base_coll_qp_num,
            max_scale_out_qps: attr.max_num_of_scale_out_coll_qps,
            base_scale_out_qp_num: attr.base_scale_out_coll_qp_num,
            collective_qps_offset: attr.coll_qps_offset,
        })
    }
}
