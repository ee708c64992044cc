//! The framing of what peers exchange and users store. `docs/formats.md` specifies it.
//!
//! A record is: 4 bytes of magic, a version byte, a length byte, the body, and a CRC-32 of all that
//! came before. A later release may append fields to a body and keep the version, so a reader
//! ignores bytes after the fields that it knows.

use std::io::{self, Read};

use crate::error::{Error, ErrorKind, Result};

const VERSION: u8 = 1;
const HEADER: usize = 6;
const CHECKSUM: usize = 4;

pub(crate) trait Record: Sized {
    const MAGIC: [u8; 4];
    const NAME: &'static str;

    fn encode(&self, body: &mut Vec<u8>);
    fn decode(body: &mut Fields<'_>) -> Result<Self, String>;
}

/// The unread part of a body.
pub(crate) struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    pub(crate) fn take<const N: usize>(&mut self) -> Result<[u8; N], String> {
        let (field, rest) = self.0.split_first_chunk().ok_or("its body is too short")?;
        self.0 = rest;
        Ok(*field)
    }
}

/// CRC-32 as in zlib and Ethernet.
fn crc32(bytes: &[u8]) -> u32 {
    let step = |crc: u32, _| (crc >> 1) ^ if crc & 1 == 1 { 0xedb8_8320 } else { 0 };
    !bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), step))
}

fn invalid<R: Record>(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidData, format!("not a valid {}: {why}", R::NAME))
}

pub(crate) fn to_bytes<R: Record>(record: &R) -> Vec<u8> {
    let mut bytes = [&R::MAGIC[..], &[VERSION, 0]].concat();
    record.encode(&mut bytes);
    bytes[HEADER - 1] = (bytes.len() - HEADER) as u8;
    bytes.extend(crc32(&bytes).to_be_bytes());
    bytes
}

/// The size of the record that starts with `header`.
fn size<R: Record>(header: &[u8; HEADER]) -> Result<usize> {
    match *header {
        [ref magic @ .., _, _] if *magic != R::MAGIC => Err(invalid::<R>(format_args!(
            "it starts with \"{}\", not \"{}\"",
            magic.escape_ascii(),
            R::MAGIC.escape_ascii()
        ))),
        [.., VERSION, body] => Ok(HEADER + usize::from(body) + CHECKSUM),
        [.., version, _] => Err(invalid::<R>(format_args!(
            "it has format version {version}, and this release reads version {VERSION}"
        ))),
    }
}

pub(crate) fn from_bytes<R: Record>(bytes: &[u8]) -> Result<R> {
    let len = bytes.len();
    let header =
        bytes.first_chunk().ok_or_else(|| invalid::<R>(format_args!("only {len} bytes")))?;
    let size = size::<R>(header)?;
    if len != size {
        return Err(invalid::<R>(format_args!("it has {len} bytes, and its header says {size}")));
    }
    let (covered, checksum) = bytes.split_at(size - CHECKSUM);
    if checksum != crc32(covered).to_be_bytes() {
        return Err(invalid::<R>("its checksum is wrong"));
    }
    R::decode(&mut Fields(&covered[HEADER..])).map_err(invalid::<R>)
}

pub(crate) fn read_from<R: Record>(mut reader: impl Read) -> io::Result<R> {
    let mut fill = |bytes: &mut [u8]| {
        reader.read_exact(bytes).map_err(|error| {
            io::Error::new(error.kind(), format!("reading the {}: {error}", R::NAME))
        })
    };
    let mut header = [0; HEADER];
    fill(&mut header)?;
    let mut bytes = header.to_vec();
    bytes.resize(size::<R>(&header)?, 0);
    fill(&mut bytes[HEADER..])?;
    Ok(from_bytes(&bytes)?)
}

/// Gives a [`Record`] its public encoding methods.
macro_rules! codec {
    ($type:ty) => {
        impl $type {
            /// The encoding, which is versioned and checksummed, and which every later release
            /// can read.
            pub fn to_bytes(&self) -> Vec<u8> {
                $crate::wire::to_bytes(self)
            }

            /// Decodes exactly one encoding.
            ///
            /// # Errors
            /// `InvalidData` for anything else.
            pub fn from_bytes(bytes: &[u8]) -> $crate::Result<Self> {
                $crate::wire::from_bytes(bytes)
            }

            /// Writes the encoding to a stream, and flushes that.
            ///
            /// # Errors
            /// The stream's.
            pub fn write_to(&self, mut writer: impl ::std::io::Write) -> ::std::io::Result<()> {
                writer.write_all(&self.to_bytes())?;
                writer.flush()
            }

            /// Reads one encoding from a stream, and not a byte more.
            ///
            /// # Errors
            /// The stream's, which is `UnexpectedEof` if it ends early. `InvalidData` if the bytes are
            /// something else.
            pub fn read_from(reader: impl ::std::io::Read) -> ::std::io::Result<Self> {
                $crate::wire::read_from(reader)
            }
        }
    };
}

pub(crate) use codec;

#[cfg(test)]
mod tests {
    #[test]
    fn the_checksum_is_the_standard_one() {
        assert_eq!(super::crc32(b"123456789"), 0xcbf4_3926);
    }
}
