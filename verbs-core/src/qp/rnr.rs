//! How long a receiver that is not ready (RNR) has its peer wait.
//!
//! The delay is the receiver's attribute, and the count of retries the sender's. A short delay with the
//! default count would end a connection after 4 ms, so it is used only towards a peer that never gives up.

use std::time::Duration;

use super::{Settings, Transport};
use crate::endpoint::Endpoint;

/// The `rnr_retries` that never gives up.
pub const FOR_EVER: u8 = 7;

const DEFAULT_DELAY: Duration = Duration::from_micros(81_920);
/// NCCL's.
const SHORT_DELAY: Duration = Duration::from_micros(640);

/// Set in the key of an RC endpoint, which has no other use, if its sends wait for receives.
const WAITS: u64 = 1 << 63;

impl Settings {
    /// The delay in the specification's code. `peer_waits` says that the peer retries for ever.
    pub fn rnr_timer_code(&self, peer_waits: bool) -> u8 {
        let is_short = self.waits_for_receives && peer_waits;
        let delay = self.rnr_delay.unwrap_or(if is_short { SHORT_DELAY } else { DEFAULT_DELAY });
        // From code 2 on the steps double every second code: 20, 30, 40, 60, 80, 120 µs and so on.
        let micros =
            |code: u8| if code == 1 { 10 } else { (10 + 5 * u64::from(code % 2)) << (code / 2) };
        (1..=31).find(|&code| Duration::from_micros(micros(code)) >= delay).unwrap_or(0)
    }

    /// What its endpoint's key has besides the Q_Key.
    pub(super) fn key_marks(&self) -> u64 {
        let waits = self.waits_for_receives && self.rnr_retries == FOR_EVER;
        if waits && self.transport == Transport::Rc { WAITS } else { 0 }
    }
}

impl Endpoint {
    /// Whether this RC queue pair says that it retries for ever.
    pub(super) fn waits_for_receives(&self) -> bool {
        self.key & WAITS != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::QpSpec;

    #[test]
    fn delays_round_up_to_the_specifications_codes() {
        let spec = || QpSpec::new(Transport::Rc);
        assert_eq!(spec().0.rnr_timer_code(true), 26);
        for (micros, code) in
            [(0, 1), (10, 1), (11, 2), (30, 3), (640, 12), (491_520, 31), (500_000, 0)]
        {
            let spec = spec().rnr_delay(Duration::from_micros(micros));
            assert_eq!(spec.0.rnr_timer_code(false), code);
        }
    }
}
