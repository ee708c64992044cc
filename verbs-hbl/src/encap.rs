//! Encapsulations: what a port wraps a QP's packets in.

use std::ffi::c_void;
use std::fmt;
use std::net::Ipv4Addr;
use std::sync::Arc;

use verbs_core::Result;
use verbs_core::provider::{ContextExt, Handle, open_enum, sole_owner};

use crate::HblPort;
use crate::port::{Resource, Share, on_port};
use crate::sys::{self, Roomy};

const MAX_HEADER: usize = 32;

open_enum! {
    /// The layer that a tunnel runs over.
    #[doc(alias = "hbldv_encap_type")]
    pub struct EncapType(u32) {
        /// There is no tunnel.
        NONE = 0 => "none",
        OVER_IPV4 = 1 => "over IPv4",
        OVER_UDP = 2 => "over UDP",
    }
}

/// What an [`Encap`] does to packets.
#[doc(alias = "hbldv_encap_attr")]
#[derive(Clone, Debug)]
#[must_use]
pub struct EncapOptions {
    encap_type: EncapType,
    source: Ipv4Addr,
    port_or_protocol: u16,
    header: Vec<u8>,
}

impl EncapOptions {
    /// No tunnel: packets only get `source` as their source address.
    pub fn none(source: Ipv4Addr) -> Self {
        Self::new(EncapType::NONE, 0, &[]).source(source)
    }

    /// A tunnel in IP protocol `protocol`, such as 47 for GRE, with a header of up to 32 bytes.
    pub fn over_ipv4(protocol: u8, header: &[u8]) -> Self {
        Self::new(EncapType::OVER_IPV4, protocol.into(), header)
    }

    /// A tunnel to UDP port `port`, such as 4789 for VXLAN, with a header of up to 32 bytes.
    pub fn over_udp(port: u16, header: &[u8]) -> Self {
        Self::new(EncapType::OVER_UDP, port, header)
    }

    /// The source address. libhbl documents it for tunnels too, but the driver that Intel posted
    /// for Linux uses it only without one.
    #[doc(alias = "ipv4_addr")]
    pub fn source(self, source: Ipv4Addr) -> Self {
        Self { source, ..self }
    }

    fn new(encap_type: EncapType, port_or_protocol: u16, header: &[u8]) -> Self {
        Self { encap_type, source: Ipv4Addr::UNSPECIFIED, port_or_protocol, header: header.into() }
    }
}

/// An encapsulation, for [`HblQpAttr::encap`](crate::HblQpAttr::encap). Clones share the one C
/// object, and a QP that was given it keeps it alive.
#[doc(alias = "hbldv_encap")]
#[derive(Clone)]
pub struct Encap {
    handle: Arc<Handle<sys::Encap, Share>>,
    encap_type: EncapType,
}

impl HblPort {
    /// Creates an encapsulation.
    ///
    /// # Errors
    /// `InvalidInput` if the header is too long, and `OutOfMemory` if the port has no more
    /// encapsulations.
    #[doc(alias = "hbldv_create_encap")]
    pub fn create_encap(&self, options: &EncapOptions) -> Result<Encap> {
        let (context, len) = (self.context(), options.header.len());
        let create = context.functions().hbldv_create_encap.get()?;
        let destroy = context.functions().hbldv_destroy_encap.named()?;
        // Whole words, so that a driver which rounds the size up finds zeroes.
        let mut header = [0; MAX_HEADER];
        let Some(used) = header.get_mut(..len) else {
            let cause = format!("the tunnel header has {len} bytes, but {MAX_HEADER} is the most");
            return Err(context.invalid(cause));
        };
        used.copy_from_slice(&options.header);
        let share = self.take(Resource::Encap)?;
        let mut attr = Roomy::new(sys::EncapAttr {
            tnl_hdr_ptr: header.as_ptr().expose_provenance() as u64,
            tnl_hdr_size: len as u32,
            ipv4_addr: options.source.to_bits(),
            port_num: self.number().into(),
            udp_dst_port_or_ip_proto: options.port_or_protocol,
            encap_type: options.encap_type.raw(),
            ..Default::default()
        });
        // SAFETY: the context is live, `attr` is larger than any release's struct, and the header
        // is copied during the call.
        let raw = context
            .pointer("hbldv_create_encap", || unsafe { create(context.raw(), attr.as_mut_ptr()) })
            .map_err(on_port(self.number()))?;
        // SAFETY: the encapsulation is new, and this is its library's destructor.
        let handle = Arc::new(unsafe { context.own(raw, destroy, share) });
        Ok(Encap { handle, encap_type: options.encap_type })
    }
}

impl Encap {
    /// The port that it is on.
    pub fn port(&self) -> &HblPort {
        self.handle.parents().port()
    }

    /// The hardware's number for it.
    #[doc(alias = "encap_num")]
    pub fn number(&self) -> u32 {
        // SAFETY: the encapsulation is live, and libhbl writes to it only while creating it.
        unsafe { (*self.handle.raw()).encap_num }
    }

    /// The layer that its tunnel runs over.
    pub fn encap_type(&self) -> EncapType {
        self.encap_type
    }

    /// The `struct hbldv_encap *`, valid as long as `self` is.
    pub fn as_raw(&self) -> *mut c_void {
        self.handle.raw().cast()
    }

    /// Destroys it now and reports a failure, which dropping does not.
    ///
    /// # Errors
    /// `Busy` while a clone, an [`HblQpAttr`](crate::HblQpAttr) or a QP has it; the last of them then
    /// destroys it.
    #[doc(alias = "hbldv_destroy_encap")]
    pub fn close(self) -> Result<()> {
        sole_owner(self.handle, "encapsulation")?.close()
    }
}

impl fmt::Debug for Encap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Encap")
            .field("port", self.port())
            .field("number", &self.number())
            .field("encap_type", &self.encap_type)
            .finish()
    }
}
