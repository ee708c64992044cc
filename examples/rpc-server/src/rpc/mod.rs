//! A store of values by key. A call is one small message each way, and the server moves the value itself.

pub mod client;
pub mod server;

use anyhow::{Context, Result, bail};
use rdma_verbs::RemoteRegion;

/// No request or reply is longer.
const LONGEST_MESSAGE: usize = 64;

#[derive(Clone, Copy)]
pub enum Verb {
    /// Read all of the lent memory, and store it.
    Put,
    /// Write the stored value to the start of the lent memory.
    Get,
}

pub struct Request {
    pub verb: Verb,
    pub key: u64,
    /// The client's memory. Its rkey dies with the call.
    pub lent: RemoteRegion,
}

impl Request {
    pub fn to_bytes(&self) -> Vec<u8> {
        [&[self.verb as u8][..], &self.key.to_be_bytes(), &self.lent.to_bytes()].concat()
    }

    fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let ([verb, key @ ..], lent) = bytes.split_first_chunk::<9>().context("a short request")?;
        let verb = *[Verb::Put, Verb::Get].get(usize::from(*verb)).context("an unknown verb")?;
        Ok(Self { verb, key: u64::from_be_bytes(*key), lent: RemoteRegion::from_bytes(lent)? })
    }
}

/// How many bytes were moved, or in a few words why none were.
struct Reply(Result<usize, &'static str>);

impl Reply {
    fn to_bytes(&self) -> Vec<u8> {
        match self.0 {
            Ok(len) => [&[0][..], &(len as u64).to_be_bytes()].concat(),
            Err(reason) => [&[1], reason.as_bytes()].concat(),
        }
    }

    fn read(bytes: &[u8]) -> Result<usize> {
        match bytes {
            [0, len @ ..] => Ok(u64::from_be_bytes(len.try_into()?) as usize),
            [1, reason @ ..] => {
                bail!("the server has refused: {:?}", String::from_utf8_lossy(reason))
            }
            _ => bail!("the reply is damaged"),
        }
    }
}
