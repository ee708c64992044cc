//! Telling which provider is behind a device.

/// The provider behind a device, as far as the core must know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    Mlx5,
    Efa,
    Hbl,
    Rxe,
    Siw,
    BnxtRe,
    Cxgb4,
    Erdma,
    Hns,
    Ionic,
    Irdma,
    Mana,
    Mlx4,
    Pvrdma,
    Other,
}

impl Family {
    /// Guesses the family before the device is open, as libibverbs does: by kernel driver or PCI
    /// vendor, and by name for devices that have neither. udev may have changed the name.
    pub(crate) fn guess(name: &str, driver: Option<&str>, pci_vendor: Option<u32>) -> Self {
        match (driver, pci_vendor) {
            (Some(driver), _) if driver.starts_with("mlx5") => Self::Mlx5,
            (Some("efa"), _) | (_, Some(0x1d0f)) => Self::Efa,
            (_, Some(0x1da3)) => Self::Hbl,
            _ if name.starts_with("hbl") => Self::Hbl,
            _ if name.starts_with("mlx5") => Self::Mlx5,
            _ => Self::Other,
        }
    }

    /// Corrects the guess once the device is open. `library` is the name of the file whose code
    /// polls the device's CQs, which settles the matter if it is one that we know.
    ///
    /// A software device takes any name, and on older kernels shows the PCI identity of its network
    /// card, so its vendor overrules the guess. Soft-RoCE reports 0xffffff, or 0 before Linux 5.6.
    pub(crate) fn refine(self, name: &str, vendor_id: u32, library: Option<&str>) -> Self {
        const SIW: u32 = 0x62_6d74;
        library.and_then(Self::of_library).unwrap_or(match (self, vendor_id) {
            (_, 0xff_ffff) => Self::Rxe,
            (_, 0) if name.starts_with("rxe") => Self::Rxe,
            (_, SIW) => Self::Siw,
            (Self::Other, 0x1da3) => Self::Hbl,
            (guess, _) => guess,
        })
    }

    fn of_library(file: &str) -> Option<Self> {
        Some(match file.split(['.', '-']).next()? {
            "libmlx5" => Self::Mlx5,
            "libefa" => Self::Efa,
            "librxe" => Self::Rxe,
            "libbnxt_re" => Self::BnxtRe,
            "libcxgb4" => Self::Cxgb4,
            "liberdma" => Self::Erdma,
            "libhns" => Self::Hns,
            "libionic" => Self::Ionic,
            "libirdma" => Self::Irdma,
            "libmana" => Self::Mana,
            "libmlx4" => Self::Mlx4,
            "libvmw_pvrdma" => Self::Pvrdma,
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Family;

    #[test]
    fn a_renamed_device_keeps_its_family() {
        assert_eq!(Family::guess("ibp5s0", Some("mlx5_core"), Some(0x15b3)), Family::Mlx5);
        assert_eq!(Family::guess("rdmap16s27", None, Some(0x1d0f)), Family::Efa);
        assert_eq!(Family::guess("ibp5s0", Some("mlx4_core"), Some(0x15b3)), Family::Other);
        assert_eq!(Family::guess("soft", None, None).refine("soft", 0xff_ffff, None), Family::Rxe);
    }

    #[test]
    fn the_library_that_serves_a_device_overrules_the_guess() {
        let served_by = |file| Family::Other.refine("ibp5s0", 0x2c9, Some(file));
        assert_eq!(served_by("libmlx5.so.1.24.44.0"), Family::Mlx5);
        assert_eq!(served_by("librxe-rdmav34.so"), Family::Rxe);
        assert_eq!(served_by("libmlx4.so.1.0.44.0"), Family::Mlx4);
        assert_eq!(served_by("libqedr-rdmav34.so"), Family::Other);
    }

    #[test]
    fn a_software_device_is_not_taken_for_its_namesake_or_its_network_card() {
        for (name, driver, pci_vendor) in [
            ("mlx5_0", None, None),
            ("rxe0", None, None),
            ("soft", Some("mlx5_core"), Some(0x15b3)),
            ("soft", Some("ena"), Some(0x1d0f)),
        ] {
            let guess = Family::guess(name, driver, pci_vendor);
            assert_eq!(guess.refine(name, 0xff_ffff, None), Family::Rxe);
            assert_eq!(guess.refine(name, 0x62_6d74, None), Family::Siw);
        }
    }
}
