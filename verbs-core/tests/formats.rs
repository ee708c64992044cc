//! The encodings of `docs/formats.md`.

use proptest::prelude::*;
use std::fmt::Debug;
use std::io;
use verbs_core::{
    Ece, EceTerms, Endpoint, ErrorKind, Gid, Mtu, RemoteKey, RemoteRegion, Result, Transport,
};

// Version 1 as it was released. These never change. They were worked out from the manual's tables,
// with zlib's checksum, and not by the code that they test.
const ENDPOINT: &str = "52564550 01 27 01 00 01 03 10 1234 00abcdef 00123456 0000000011111111 \
                        00000000000000000000ffffc0000201 5d45ea79";
const WITH_ECE: &str = "52564550 01 2f 01 00 03 03 10 1234 00abcdef 00123456 0000000011111111 \
                        00000000000000000000ffffc0000201 000015b3 20000001 97117412";
const REGION: &str = "52564d52 01 14 00007f0012345000 0000000100000010 deadbeef f225c133";

const HEADER: usize = 6;
const TRANSPORTS: [Transport; 6] =
    [Transport::Rc, Transport::Uc, Transport::Ud, Transport::Srd, Transport::Dci, Transport::Dct];

fn unhex(text: &str) -> Vec<u8> {
    let digits = text.replace(' ', "");
    (0..digits.len())
        .step_by(2)
        .map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap())
        .collect()
}

/// A record with another body, under a header and a checksum that fit.
fn edited(record: &[u8], edit: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut body = record[HEADER..record.len() - 4].to_vec();
    edit(&mut body);
    let covered = [&record[..HEADER - 1], &[body.len() as u8], &body].concat();
    [&covered[..], &crc32fast::hash(&covered).to_be_bytes()].concat()
}

#[track_caller]
fn assert_invalid<T: Debug>(result: Result<T>, word: &str) {
    let error = result.unwrap_err();
    assert!(
        error.kind() == ErrorKind::InvalidData && error.to_string().contains(word),
        "{error:?}"
    );
}

#[test]
fn version_1_of_an_endpoint_never_changes() -> Result<()> {
    let gid = "192.0.2.1".parse()?;
    let endpoint = Endpoint::new(Transport::Rc, 0xab_cdef).with_psn(0x12_3456).with_lid(0x1234);
    let endpoint = endpoint.with_gid(gid).with_mtu(Mtu::B1024).with_max_reads(16);
    assert_eq!(endpoint.to_bytes(), unhex(ENDPOINT));

    let read = Endpoint::from_bytes(&unhex(ENDPOINT))?;
    assert_eq!((read, read.transport(), read.qp_num()), (endpoint, Transport::Rc, 0xab_cdef));
    assert_eq!(
        (read.psn(), read.lid(), read.gid(), read.needs_gid()),
        (0x12_3456, 0x1234, gid, true)
    );
    assert_eq!((read.mtu(), read.max_reads(), read.key()), (Mtu::B1024, 16, 0x1111_1111));
    for (code, transport) in (1..).zip(TRANSPORTS) {
        assert_eq!(Endpoint::new(transport, 0).to_bytes()[HEADER], code);
    }
    Ok(())
}

#[test]
fn ece_is_only_what_the_first_release_skips() -> Result<()> {
    let (plain, ece) = (Endpoint::from_bytes(&unhex(ENDPOINT))?, Ece::new(0x15b3, 0x2000_0001));
    assert_eq!(plain.with_ece(EceTerms::Offer(ece)).to_bytes(), unhex(WITH_ECE));
    for (terms, flags) in [(EceTerms::Offer(ece), 3), (EceTerms::Answer(ece), 7)] {
        let bytes = plain.with_ece(terms).to_bytes();
        assert_eq!((bytes[HEADER + 2], Endpoint::from_bytes(&bytes)?.ece()), (flags, Some(terms)));
        // That release reads 39 bytes of the body, and bit 0 of the flags.
        let as_it_reads = edited(&bytes, |body| {
            body.truncate(39);
            body[2] &= 1;
        });
        assert_eq!(as_it_reads, unhex(ENDPOINT));
    }
    Ok(())
}

#[test]
fn version_1_of_a_remote_region_never_changes() -> Result<()> {
    let region =
        RemoteRegion::new(0x7f00_1234_5000, (1 << 32) + 16, RemoteKey::from_raw(0xdead_beef))?;
    assert_eq!(region.to_bytes(), unhex(REGION));
    assert_eq!(RemoteRegion::from_bytes(&unhex(REGION))?, region);
    Ok(())
}

#[test]
fn each_kind_of_damage_is_named() {
    let (endpoint, region) = (unhex(ENDPOINT), unhex(REGION));
    let with_byte =
        |at: usize, byte| Endpoint::from_bytes(&edited(&endpoint, |body| body[at] = byte));
    assert_invalid(Endpoint::from_bytes(&region), "RVMR");
    assert_invalid(RemoteRegion::from_bytes(&endpoint), "RVEP");
    assert_invalid(
        Endpoint::from_bytes(&[&endpoint[..4], &[2], &endpoint[5..]].concat()),
        "version 2",
    );
    assert_invalid(Endpoint::from_bytes(&[&endpoint[..48], &[0]].concat()), "checksum");
    assert_invalid(Endpoint::from_bytes(&edited(&endpoint, |body| body.truncate(38))), "too short");
    assert_invalid(with_byte(0, 0), "transport 0");
    assert_invalid(with_byte(0, 7), "transport 7");
    assert_invalid(with_byte(3, 0), "MTU");
    assert_invalid(with_byte(7, 1), "24 bits");
    assert_invalid(with_byte(11, 1), "24 bits");
    assert_invalid(
        RemoteRegion::from_bytes(&edited(&region, |body| body[..8].fill(0xff))),
        "overflow",
    );
}

#[test]
fn an_unknown_flag_is_ignored() -> Result<()> {
    let flagged = edited(&unhex(ENDPOINT), |body| body[2] = 0xff);
    assert_eq!(Endpoint::from_bytes(&flagged)?, Endpoint::from_bytes(&unhex(ENDPOINT))?);
    Ok(())
}

#[test]
fn gids_and_mtus_convert_to_and_from_what_people_write() -> Result<()> {
    for (text, ipv4, link_local) in [
        ("::ffff:192.0.2.1", true, false),
        ("::ffff:169.254.0.1", true, true),
        ("2001:db8::1", false, false),
        ("fe80::1", false, true),
    ] {
        let gid: Gid = text.parse()?;
        assert_eq!(
            (gid.to_string(), gid.is_ipv4(), gid.is_link_local()),
            (text.into(), ipv4, link_local)
        );
        assert_eq!(gid.octets(), std::net::Ipv6Addr::from(gid).octets());
    }
    assert_invalid("eth0".parse::<Gid>(), "eth0");
    assert_eq!([256, 1500, 4096].map(Mtu::from_bytes), [Some(Mtu::B256), None, Some(Mtu::B4096)]);
    assert_eq!((Mtu::from_raw(9).bytes(), Mtu::from_raw(9).to_string()), (0, "unknown (9)".into()));
    Ok(())
}

prop_compose! {
    fn endpoints()(
        transport in prop::sample::select(&TRANSPORTS[..]),
        (qp_num, psn, mtu) in (0..1u32 << 24, 0..1u32 << 24, 1..=6u32),
        (lid, max_reads, key, gid) in any::<(u16, u8, u64, Option<[u8; 16]>)>(),
    ) -> Endpoint {
        let endpoint = Endpoint::new(transport, qp_num).with_psn(psn).with_mtu(Mtu::from_raw(mtu));
        endpoint.with_lid(lid).with_max_reads(max_reads).with_key(key).with_gid(gid.unwrap_or_default().into())
    }
}

prop_compose! {
    fn regions()((address, len, key) in any::<(u64, u64, u32)>()) -> RemoteRegion {
        RemoteRegion::new(address, len.min(!address) as usize, RemoteKey::from_raw(key)).unwrap()
    }
}

macro_rules! properties {
    ($module:ident, $type:ty, $values:expr) => {
        mod $module {
            use super::*;

            proptest! {
                #![proptest_config(ProptestConfig { failure_persistence: None, ..Default::default() })]

                #[test]
                fn a_value_round_trips(value in $values) {
                    prop_assert_eq!(<$type>::from_bytes(&value.to_bytes())?, value);
                }

                #[test]
                fn a_stream_is_read_to_the_end_of_the_record_and_no_further(value in $values, rest: Vec<u8>) {
                    let mut stream = Vec::new();
                    value.write_to(&mut stream)?;
                    stream.extend(&rest);
                    let mut reader = &stream[..];
                    prop_assert_eq!((<$type>::read_from(&mut reader)?, reader), (value, &rest[..]));
                }

                #[test]
                fn fields_of_a_later_release_are_skipped(value in $values, more: Vec<u8>) {
                    let longer = edited(&value.to_bytes(), |body| body.extend(more.iter().take(200)));
                    prop_assert_eq!(<$type>::from_bytes(&longer)?, value);
                    prop_assert_eq!(<$type>::read_from(&longer[..])?, value);
                }

                #[test]
                fn any_changed_byte_is_an_error(value in $values, at: prop::sample::Index, flip in 1..=255u8) {
                    let mut bytes = value.to_bytes();
                    *at.get_mut(&mut bytes) ^= flip;
                    assert_invalid(<$type>::from_bytes(&bytes), "not a valid");
                    prop_assert!(<$type>::read_from(&bytes[..]).is_err());
                }

                #[test]
                fn too_few_or_too_many_bytes_are_an_error(value in $values, at: prop::sample::Index, extra: u8) {
                    let bytes = value.to_bytes();
                    let cut = &bytes[..at.index(bytes.len())];
                    assert_invalid(<$type>::from_bytes(cut), "bytes");
                    prop_assert_eq!(<$type>::read_from(cut).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
                    assert_invalid(<$type>::from_bytes(&[&bytes[..], &[extra]].concat()), "bytes");
                }

                #[test]
                fn noise_is_an_error(noise: Vec<u8>) {
                    assert_invalid(<$type>::from_bytes(&noise), "not a valid");
                }

                #[test]
                fn a_checksummed_forgery_is_an_error_or_a_sound_value(value in $values, at: prop::sample::Index, byte: u8) {
                    match <$type>::from_bytes(&edited(&value.to_bytes(), |body| *at.get_mut(body) = byte)) {
                        Ok(forged) => prop_assert_eq!(<$type>::from_bytes(&forged.to_bytes())?, forged),
                        error => assert_invalid(error, "not a valid"),
                    }
                }
            }
        }
    };
}

properties!(endpoint, Endpoint, endpoints());
properties!(remote_region, RemoteRegion, regions());
