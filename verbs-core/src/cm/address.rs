//! Socket addresses, to and from C.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

/// Room for an address of either family.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) union Address {
    v4: libc::sockaddr_in,
    v6: libc::sockaddr_in6,
}

impl Address {
    pub(super) fn new(address: SocketAddr) -> Self {
        let port = address.port().to_be();
        match address {
            SocketAddr::V4(v4) => Self {
                v4: libc::sockaddr_in {
                    sin_family: libc::AF_INET as _,
                    sin_port: port,
                    sin_addr: libc::in_addr { s_addr: v4.ip().to_bits().to_be() },
                    sin_zero: [0; 8],
                },
            },
            SocketAddr::V6(v6) => Self {
                v6: libc::sockaddr_in6 {
                    sin6_family: libc::AF_INET6 as _,
                    sin6_port: port,
                    sin6_flowinfo: v6.flowinfo(),
                    sin6_addr: libc::in6_addr { s6_addr: v6.ip().octets() },
                    sin6_scope_id: v6.scope_id(),
                },
            },
        }
    }

    pub(super) fn as_ptr<T>(&mut self) -> *mut T {
        std::ptr::from_mut(self).cast()
    }

    /// Reads an address. Another family than IP, which we never bind to, reads as `0.0.0.0:0`.
    ///
    /// # Safety
    /// `storage` points to an initialised `sockaddr_storage`.
    pub(super) unsafe fn read<T>(storage: *const T) -> SocketAddr {
        // SAFETY: the storage is larger than the union, and all of it is initialised.
        let (v4, v6) = unsafe {
            let address = storage.cast::<Self>().read();
            (address.v4, address.v6)
        };
        match i32::from(v4.sin_family) {
            libc::AF_INET => {
                (Ipv4Addr::from(u32::from_be(v4.sin_addr.s_addr)), u16::from_be(v4.sin_port)).into()
            }
            libc::AF_INET6 => {
                let (ip, port) = (Ipv6Addr::from(v6.sin6_addr.s6_addr), u16::from_be(v6.sin6_port));
                SocketAddrV6::new(ip, port, v6.sin6_flowinfo, v6.sin6_scope_id).into()
            }
            _ => (Ipv4Addr::UNSPECIFIED, 0).into(),
        }
    }
}
