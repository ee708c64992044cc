//! Steering a queue pair's packets: its UDP source port, and its port of a bond.

use verbs_core::provider::{self, ContextExt, ErrorExt, with_qp_locked};
use verbs_core::{Error, ErrorKind, LinkLayer, Qp, QpId, QpState, Result, Transport, Worker};

use crate::devx::{self, Field};
use crate::{Mlx5Caps, sys};

// From `mlx5_ifc.h`. The input of `RTS2RTS_QP` and the output of `QUERY_QP` have the QP's context at
// the same place.
const RTS2RTS_QP: u64 = 0x505;
const QUERY_QP: u64 = 0x50b;
const QPN: Field = Field::new(0x48, 24);
const OPT_PARAM_MASK: Field = Field::new(0x80, 32);
const OPT_LAG_TX_PORT_AFFINITY: u64 = 1 << 15;
const QPC: usize = 0xc0;
const LAG_TX_PORT_AFFINITY: Field = Field::new(QPC + 0x4, 4);
const PRIMARY_ADDRESS_PATH: usize = QPC + 0xc0;
const UDP_SPORT: Field = Field::new(PRIMARY_ADDRESS_PATH + 0x110, 16);
const WITH_CONTEXT: usize = 0x880 / 8;

/// RoCE v2 takes its source ports from the dynamic range.
const FIRST_UDP_PORT: u16 = 0xc000;

/// libmlx5 can neither query nor move a queue pair that is on a later port of a bond than this.
const LAST_KNOWN_LAG_PORT: u8 = 2;

/// Where in a bond a queue pair sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct LagPort {
    /// The port that it was given, from 1.
    pub configured: u8,
    /// The port that carries its packets now, which is another while that one is down. libmlx5 can tell
    /// it only for the first two.
    pub active: Option<u8>,
}

/// The controls of the way that a queue pair's packets take. They need DEVX, which libmlx5 uses
/// wherever the kernel offers it.
///
/// Switches hash the UDP source port to choose among equal routes. A bond (LAG) is one device over
/// several physical ports. Each control affects only this side's packets. A change under traffic can
/// reorder them, which costs RC a retransmission, and UC a message.
///
/// ```
/// # use verbs_doctest::*;
/// use rdma_verbs::mlx5::QpPath;
///
/// # let Pair { worker, a: qp, .. } = pair_on("mlx5:link=roce:devx=on:lag=2", Rc::new());
/// let path = QpPath::in_worker(&worker, qp)?;
/// path.set_udp_source_port(50_000)?;
/// path.set_lag_port(2)?;
/// assert_eq!((path.udp_source_port()?, path.lag_port()?.configured), (50_000, 2));
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct QpPath<'a> {
    qp: &'a Qp,
}

impl<'a> QpPath<'a> {
    /// The controls of a queue pair of the raw tier.
    ///
    /// # Errors
    /// `Unsupported` on another vendor's device.
    pub fn of(qp: &'a Qp) -> Result<Self> {
        sys::functions_for(qp.context().device()).map(|_| Self { qp })
    }

    /// The controls of a worker's queue pair.
    ///
    /// # Errors
    /// `UnknownId` unless it is this worker's, `QpFailed` if the worker has had to destroy it, and
    /// `Unsupported` on another vendor's device.
    pub fn in_worker(worker: &'a Worker, qp: QpId) -> Result<Self> {
        // SAFETY: this type only queries the queue pair and changes its path, and never lends it out.
        Self::of(unsafe { provider::qp_of(worker, qp) }?)
    }

    /// The UDP source port of its RoCE v2 packets. Linux derives it from the flow label, or without one
    /// from the two QP numbers.
    ///
    /// # Errors
    /// `Unsupported` on InfiniBand, on a transport other than RC and UC, and without DEVX.
    /// `InvalidState` before it is connected.
    pub fn udp_source_port(&self) -> Result<u16> {
        self.require_udp()?;
        self.require_state("has a UDP source port from RTR on", |state| state >= QpState::RTR)?;
        Ok(self.read(UDP_SPORT)? as u16)
    }

    /// Changes the UDP source port to one from 49152 to 65535.
    ///
    /// # Errors
    /// `InvalidInput` for a lower port, and `InvalidState` unless it is in RTS. `Unsupported` as for
    /// [`udp_source_port`](Self::udp_source_port), and where the firmware cannot change it.
    #[doc(alias = "mlx5dv_modify_qp_udp_sport")]
    pub fn set_udp_source_port(&self, port: u16) -> Result<()> {
        let (context, modify) =
            (self.qp.context(), sys::functions()?.mlx5dv_modify_qp_udp_sport.named()?);
        self.require_udp()?;
        let (first, last) = (FIRST_UDP_PORT.into(), u16::MAX.into());
        context.require_within("the UDP source port", port.into(), first, last)?;
        self.change("UDP source port", modify, port)
    }

    /// Its port of the bond. Linux gives queue pairs the ports in turn.
    ///
    /// # Errors
    /// `Unsupported` unless the device is a bond and has DEVX, for a DC target, and where the kernel
    /// leaves the choice to the device. `InvalidState` while it is in RESET.
    #[doc(alias = "mlx5dv_query_qp_lag_port")]
    pub fn lag_port(&self) -> Result<LagPort> {
        self.bond_ports()?;
        self.require_state("has a LAG port from INIT on", |state| state != QpState::RESET)?;
        let mut configured = self.configured_lag_port()?;
        if configured > LAST_KNOWN_LAG_PORT {
            return Ok(LagPort { configured, active: None });
        }
        let ((verb, query), mut active) = (sys::functions()?.mlx5dv_query_qp_lag_port.named()?, 0);
        // SAFETY: the queue pair is live and is libmlx5's, and both results are locals.
        let ask = |raw| unsafe { query(raw, &mut configured, &mut active) };
        self.qp.context().status(verb, || with_qp_locked(self.qp, ask)).map_err(inactive)?;
        Ok(LagPort { configured, active: Some(active) })
    }

    /// Moves it to another port of the bond, from 1 to [`lag_ports`](Mlx5Caps::lag_ports).
    ///
    /// # Errors
    /// `InvalidInput` for a port that the bond lacks, and `InvalidState` unless it is in RTS.
    /// `Unsupported` as for [`lag_port`](Self::lag_port), and where the firmware cannot change it.
    #[doc(alias = "mlx5dv_modify_qp_lag_port")]
    pub fn set_lag_port(&self, port: u8) -> Result<()> {
        // libmlx5 keeps only the low four bits, so that 17 would become 1.
        self.qp.context().require_within(
            "the LAG port",
            port.into(),
            1,
            self.bond_ports()?.into(),
        )?;
        self.require_rts("LAG port")?;
        if self.configured_lag_port()? <= LAST_KNOWN_LAG_PORT {
            return self.change(
                "LAG port",
                sys::functions()?.mlx5dv_modify_qp_lag_port.named()?,
                port,
            );
        }
        let mut input = self.command::<WITH_CONTEXT>(RTS2RTS_QP);
        OPT_PARAM_MASK.set(&mut input, OPT_LAG_TX_PORT_AFFINITY);
        LAG_TX_PORT_AFFINITY.set(&mut input, port.into());
        // SAFETY: the command changes only the port, as libmlx5's own does.
        unsafe { devx::modify_qp(self.qp, &input, &mut [0; 16]) }?;
        // Firmware without the capability may ignore the command.
        if self.configured_lag_port()? == port {
            return Ok(());
        }
        Err(self.unsupported("the firmware cannot change the LAG port"))
    }

    /// Calls one of libmlx5's two functions, which give `EOPNOTSUPP` for a wrong state too.
    fn change<T>(
        &self,
        what: &str,
        (verb, modify): (
            &'static str,
            unsafe extern "C" fn(*mut verbs_core::sys::ibv_qp, T) -> i32,
        ),
        value: T,
    ) -> Result<()> {
        self.require_rts(what)?;
        // SAFETY: the queue pair is live and is libmlx5's, and the lock guards the state that it reads.
        let call = || with_qp_locked(self.qp, |raw| unsafe { modify(raw, value) });
        self.qp.context().status(verb, call).map_err(|error| match error.kind() {
            ErrorKind::Unsupported => error.because(format_args!(
                "the firmware cannot change the {what}, or the context lacks DEVX"
            )),
            _ => error,
        })
    }

    fn command<const LEN: usize>(&self, opcode: u64) -> [u8; LEN] {
        let mut input = [0; LEN];
        Field::OPCODE.set(&mut input, opcode);
        QPN.set(&mut input, self.qp.qp_num().into());
        input
    }

    /// A field of the queue pair's context in the firmware.
    fn read(&self, field: Field) -> Result<u64> {
        let mut output = [0; WITH_CONTEXT];
        let answer = devx::query_qp(self.qp, &self.command::<16>(QUERY_QP), &mut output);
        answer.map_err(|error| error.of_valid_command("a QP's path needs"))?;
        Ok(field.get(&output))
    }

    fn configured_lag_port(&self) -> Result<u8> {
        match self.read(LAG_TX_PORT_AFFINITY)? as u8 {
            0 => Err(self.unsupported("the kernel has given this QP no port of the bond")),
            port => Ok(port),
        }
    }

    /// How many ports the bond has.
    fn bond_ports(&self) -> Result<u8> {
        if self.qp.caps().transport == Transport::Dct {
            return Err(self.unsupported("a DC target has no LAG port"));
        }
        let ports = Mlx5Caps::cached(self.qp.context())?.lag_ports.filter(|&ports| ports > 1);
        ports.ok_or_else(|| self.unsupported("the device is no bond, or the context lacks DEVX"))
    }

    fn require_udp(&self) -> Result<()> {
        let transport = self.qp.caps().transport;
        if provider::link_layer_of(self.qp) != LinkLayer::ETHERNET {
            return Err(self.unsupported("only RoCE has UDP ports, and this is InfiniBand"));
        }
        if !transport.is_connected() {
            return Err(self.unsupported(&format!(
                "only RC and UC have a UDP source port of their own, and this QP is {transport}"
            )));
        }
        Ok(())
    }

    fn require_rts(&self, what: &str) -> Result<()> {
        self.require_state(&format!("can change its {what} only in RTS"), |state| {
            state == QpState::RTS
        })
    }

    fn require_state(&self, rule: &str, is_right: impl Fn(QpState) -> bool) -> Result<()> {
        let state = self.qp.state()?;
        if is_right(state) {
            return Ok(());
        }
        let cause = format!("a QP {rule}, and this one is in {state}");
        Err(self.qp.context().error(ErrorKind::InvalidState, cause))
    }

    fn unsupported(&self, cause: &str) -> Error {
        self.qp.context().error(ErrorKind::Unsupported, cause)
    }
}

fn inactive(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Unsupported => error.because("the bond is not active"),
        _ => error,
    }
}
