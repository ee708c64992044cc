//! The environment variables with which an operator sets defaults.
//!
//! A variable is read only where the program has left the choice open, and is never kept beyond the
//! object that it was read for.

use std::ffi::OsStr;

use crate::device::{Context, GidSelector, LinkLayer, PortAttr, require_partition};
use crate::error::{Error, ErrorKind, Result};
use crate::qp::Settings;

pub(crate) const DEVICE: &str = "VERBS_DEVICE";
pub(crate) const GID_SUBNET: &str = "VERBS_GID_SUBNET";
pub(crate) const TRAFFIC_CLASS: &str = "VERBS_TRAFFIC_CLASS";
pub(crate) const SERVICE_LEVEL: &str = "VERBS_SERVICE_LEVEL";
pub(crate) const PKEY: &str = "VERBS_PKEY";

/// An error shows no more characters of a value than this.
const LONGEST_SHOWN: usize = 200;

/// One of the variables that is set.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Variable {
    /// Its name, such as `VERBS_PKEY`.
    pub name: &'static str,
    /// The value as the library understands it, or why it does not.
    pub value: Result<String>,
}

/// The variables that are set and not empty.
pub fn variables() -> Vec<Variable> {
    fn show<T>(
        name: &'static str,
        value: Result<Option<T>>,
        to_text: impl FnOnce(T) -> String,
    ) -> Option<Variable> {
        Some(Variable { name, value: value.transpose()?.map(to_text) })
    }
    let with_port = |(name, port): (String, Option<u8>)| match port {
        Some(port) => format!("{name}:{port}"),
        None => name,
    };
    let all = [
        show(DEVICE, device(), with_port),
        show(GID_SUBNET, gid_subnet(), |subnets| subnets.to_string()),
        show(TRAFFIC_CLASS, traffic_class(), |class| class.to_string()),
        show(SERVICE_LEVEL, service_level(), |level| level.to_string()),
        show(PKEY, pkey(), |pkey| format!("{pkey:#06x}")),
    ];
    all.into_iter().flatten().collect()
}

/// The device's name, and perhaps its port.
pub(crate) fn device() -> Result<Option<(String, Option<u8>)>> {
    read(DEVICE, parse_device)
}

/// The port that the operator has chosen on the device called `name`.
pub(crate) fn port_of(name: &str) -> Result<Option<u8>> {
    let is_named = |text: &str| text.split(':').next().is_some_and(|first| first.trim() == name);
    let port =
        read(DEVICE, |text| if is_named(text) { Ok(parse_device(text)?.1) } else { Ok(None) });
    Ok(port?.flatten())
}

pub(crate) fn gid_subnet() -> Result<Option<GidSelector>> {
    read(GID_SUBNET, GidSelector::parse_subnets)
}

pub(crate) fn traffic_class() -> Result<Option<u8>> {
    let expected = "give 0 to 255, which on RoCE v2 is the DSCP value times four";
    read(TRAFFIC_CLASS, |text| number(text).ok_or(expected))
}

pub(crate) fn service_level() -> Result<Option<u8>> {
    read(SERVICE_LEVEL, |text| number(text).filter(|&level| level < 16).ok_or("give 0 to 15"))
}

pub(crate) fn pkey() -> Result<Option<u16>> {
    read(PKEY, |text| require_partition(number(text).ok_or("give 16 bits, as in 0x8001")?))
}

/// What a queue pair takes from the environment, where its spec is silent.
#[derive(Clone, Debug, Default)]
pub struct Inherited {
    pub(crate) gid_subnet: Option<GidSelector>,
    pub(crate) traffic_class: Option<u8>,
    pub(crate) service_level: Option<u8>,
    pub(crate) pkey: Option<u16>,
}

impl Inherited {
    /// Reads the variables that `settings` does not overrule.
    pub(crate) fn read(settings: &Settings) -> Result<Self> {
        fn unless<T>(chosen: bool, read: fn() -> Result<Option<T>>) -> Result<Option<T>> {
            if chosen { Ok(None) } else { read() }
        }
        Ok(Self {
            gid_subnet: unless(settings.gid.is_some() || settings.gid_index.is_some(), gid_subnet)?,
            traffic_class: unless(settings.traffic_class.is_some(), traffic_class)?,
            service_level: unless(settings.service_level.is_some(), service_level)?,
            pkey: unless(settings.pkey.is_some() || settings.pkey_index.is_some(), pkey)?,
        })
    }

    /// Leaves out what means nothing on `port`, so that one setting can serve a mixed cluster.
    pub(crate) fn on(&self, context: &Context, port: &PortAttr) -> Self {
        let infiniband = port.link_layer == LinkLayer::INFINIBAND;
        // A Gaudi's ports are a network of their own, beside the host's.
        let roce = context.is_roce(port) && context.quirks().has_data_path;
        Self {
            gid_subnet: self.gid_subnet.clone().filter(|_| roce),
            traffic_class: self.traffic_class.filter(|_| infiniband || roce),
            // Ethernet has eight priorities.
            service_level: self.service_level.filter(|&level| infiniband || roce && level < 8),
            pkey: self.pkey.filter(|_| infiniband),
        }
    }
}

fn read<T>(name: &str, parse: impl FnOnce(&str) -> Result<T, &'static str>) -> Result<Option<T>> {
    std::env::var_os(name).map_or(Ok(None), |value| interpret(name, &value, parse))
}

fn interpret<T>(
    name: &str,
    value: &OsStr,
    parse: impl FnOnce(&str) -> Result<T, &'static str>,
) -> Result<Option<T>> {
    let parsed = match value.to_str().map(unwrapped) {
        Some("") => return Ok(None),
        Some(text) => parse(text),
        None => Err("it is not UTF-8"),
    };
    parsed.map(Some).map_err(|expected| {
        let mut shown = format!("{value:?}");
        if let Some((end, _)) = shown.char_indices().nth(LONGEST_SHOWN) {
            shown.replace_range(end.., "...");
        }
        Error::new(ErrorKind::InvalidInput, format!("{name} is {shown}: {expected}"))
    })
}

/// The value without the spaces, line ends and quotes that a file of variables leaves around it.
fn unwrapped(text: &str) -> &str {
    let text = text.trim();
    let inside = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or_else(|| inside('\'')).map_or(text, str::trim)
}

fn parse_device(text: &str) -> Result<(String, Option<u8>), &'static str> {
    let expected = "give one device, as in mlx5_0, or one device and its port, as in mlx5_0:1";
    let (name, port) = match text.split_once(':') {
        Some((name, port)) => {
            (name.trim(), Some(number(port.trim()).filter(|&port| port > 0).ok_or(expected)?))
        }
        None => (text, None),
    };
    // The kernel's names have at most 63 bytes.
    let is_name = (1..64).contains(&name.len())
        && !name.contains(|letter: char| letter == ',' || letter.is_control());
    is_name.then(|| (name.to_owned(), port)).ok_or(expected)
}

/// A decimal number, or a hexadecimal one after `0x`.
fn number<T: TryFrom<u32>>(text: &str) -> Option<T> {
    let hexadecimal = text.strip_prefix("0x").or_else(|| text.strip_prefix("0X"));
    let (digits, radix) = hexadecimal.map_or((text, 10), |digits| (digits, 16));
    let value = u32::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with('+'))?;
    value.try_into().ok()
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStrExt;

    use super::*;

    fn byte(value: &[u8]) -> Result<Option<u8>> {
        interpret("NAME", OsStr::from_bytes(value), |text| number(text).ok_or("give a byte"))
    }

    #[test]
    fn values_are_taken_as_people_set_them() {
        for value in ["106", "0x6a", "0X6A", " 106\r\n", "\"106\"", "' 0x6a'\r", "0106"] {
            assert_eq!(byte(value.as_bytes()).unwrap(), Some(106), "{value:?}");
        }
        for value in ["", " \r", "\"\""] {
            assert_eq!(byte(value.as_bytes()).unwrap(), None, "{value:?}");
        }
        for value in ["256", "-1", "0x", "0x+1", "6a", "1 2", "1.0", "\"1", "\"", "4294967297"] {
            assert!(byte(value.as_bytes()).is_err(), "{value:?}");
        }
    }

    #[test]
    fn a_bad_value_is_shown_escaped_and_cut() {
        let message = |value: &[u8]| byte(value).unwrap_err().to_string();
        assert_eq!(message(b"\x1b[2J\n1"), r#"NAME is "\u{1b}[2J\n1": give a byte"#);
        assert_eq!(message(b"\xff"), r#"NAME is "\xFF": it is not UTF-8"#);
        assert!(message("é".repeat(9999).as_bytes()).chars().count() < 2 * LONGEST_SHOWN);
    }

    #[test]
    fn a_device_may_have_a_port() {
        assert_eq!(parse_device("mlx5_0"), Ok(("mlx5_0".into(), None)));
        assert_eq!(parse_device("mlx5_0 : 2"), Ok(("mlx5_0".into(), Some(2))));
        for wrong in ["a:", ":1", "a:0", "a:256", "a:1:1", "a,b", "a:1,b:1", "a\x1b"] {
            assert!(parse_device(wrong).is_err(), "{wrong:?}");
        }
    }
}
