//! Decodes each `write` to an event channel, and counts it against a device for its faults.

use std::os::fd::RawFd;
use std::task::Poll;

use super::address::{Local, decode};
use super::{Id, Manager, Stage};
use crate::abi::Plain;
use crate::abi::cm::*;
use crate::dma::{Dma, Rights};
use crate::nic::events::COMMUNICATION_ESTABLISHED;
use crate::sys::{Reply, require};
use crate::uverbs::copy_in;

/// One command.
struct Call {
    channel: RawFd,
    name: &'static str,
    request: Vec<u8>,
    /// The room for the response.
    room: usize,
}

impl Call {
    fn request<T: Plain>(&self) -> T {
        T::read(&self.request)
    }

    /// The place of the response, checked before the command does anything.
    fn response<T: Plain>(&self, address: u64) -> Reply<impl FnOnce(T) + use<T>> {
        require(self.room >= size_of::<T>(), libc::ENOSPC)?;
        let memory = Dma::pin(address, size_of::<T>() as u64, Rights::Write)?;
        Ok(move |response: T| memory.write(0, response.bytes()))
    }
}

type Handler = fn(&mut Manager, &Call) -> Reply;

/// A client confirms a connection by accepting it without parameters.
const ESTABLISH: &str = "cm_establish";

const COMMANDS: &[(u32, &str, Handler)] = &[
    (RDMA_USER_CM_CMD_CREATE_ID, "cm_create_id", create_id),
    (RDMA_USER_CM_CMD_DESTROY_ID, "cm_destroy_id", destroy_id),
    (RDMA_USER_CM_CMD_BIND_IP, "cm_bind_addr", bind),
    (RDMA_USER_CM_CMD_RESOLVE_IP, "cm_resolve_addr", resolve_address),
    (RDMA_USER_CM_CMD_RESOLVE_ROUTE, "cm_resolve_route", |manager, call| {
        let number = manager.begin(call, call.request::<rdma_ucm_resolve_route>().id)?;
        manager.resolve_route(number)
    }),
    (RDMA_USER_CM_CMD_QUERY_ROUTE, "cm_query_route", query_route),
    (RDMA_USER_CM_CMD_CONNECT, "cm_connect", |manager, call| {
        let rdma_ucm_connect { id, conn_param, .. } = call.request();
        manager.begin(call, id).and_then(|number| manager.connect(number, conn_param))
    }),
    (RDMA_USER_CM_CMD_LISTEN, "cm_listen", |manager, call| {
        // Beyond the backlog the kernel drops a request and the peer repeats it, so it only waits.
        let number = manager.begin(call, call.request::<rdma_ucm_listen>().id)?;
        manager.listen(number)
    }),
    (RDMA_USER_CM_CMD_ACCEPT, "cm_accept", accept),
    (RDMA_USER_CM_CMD_REJECT, "cm_reject", |manager, call| {
        let command: rdma_ucm_reject = call.request();
        manager.begin(call, command.id).and_then(|_| manager.reject(&command))
    }),
    (RDMA_USER_CM_CMD_DISCONNECT, "cm_disconnect", |manager, call| {
        let number = manager.begin(call, call.request::<rdma_ucm_disconnect>().id)?;
        manager.disconnect(number)
    }),
    (RDMA_USER_CM_CMD_INIT_QP_ATTR, "cm_init_qp_attr", init_qp_attr),
    (RDMA_USER_CM_CMD_GET_EVENT, "cm_get_event", get_event),
    (RDMA_USER_CM_CMD_SET_OPTION, "cm_set_option", set_option),
    (RDMA_USER_CM_CMD_NOTIFY, "cm_notify", |manager, call| {
        let rdma_ucm_notify { id, event } = call.request();
        let number = manager.begin(call, id)?;
        require(event == COMMUNICATION_ESTABLISHED, libc::EINVAL)?;
        manager.notify(number)
    }),
    (RDMA_USER_CM_CMD_MIGRATE_ID, "cm_migrate_id", migrate_id),
];

/// Whether a fault can be aimed at commands of this name.
pub(crate) fn is_command_name(name: &str) -> bool {
    name == ESTABLISH || COMMANDS.iter().any(|(_, known, _)| *known == name)
}

impl Manager {
    /// Carries out the command at `address`, unless it has to wait for an event.
    pub fn command(&mut self, channel: RawFd, address: u64, len: usize) -> Reply<Poll<()>> {
        let bytes = copy_in(address, len)?;
        let header = rdma_ucm_cmd_hdr::read(&bytes);
        let request = bytes.get(size_of_val(&header)..).and_then(|r| r.get(..header.r#in.into()));
        let request = request.ok_or(libc::EINVAL)?.to_vec();
        let known = COMMANDS.iter().find(|(command, ..)| *command == header.cmd);
        let &(command, name, handler) = known.ok_or(libc::EOPNOTSUPP)?;
        if command == RDMA_USER_CM_CMD_GET_EVENT && self.next_event(channel).is_none() {
            return Ok(Poll::Pending);
        }
        handler(self, &Call { channel, name, request, room: header.out.into() }).map(Poll::Ready)
    }

    /// Counts a command against the device of `local`, or else the caller's first.
    fn count(&self, name: &'static str, local: Option<&Local>) -> Reply {
        let nic =
            local.map(|local| local.nic.clone()).or_else(|| self.callers_nics().first().cloned());
        nic.map_or(Ok(()), |nic| nic.device.lock().core.faults.command(name))
    }

    fn on_channel(&self, channel: RawFd, number: u32) -> Reply<&Id> {
        let id = self.ids.get(&number).ok_or(libc::ENOENT)?;
        require(id.channel == channel, libc::EINVAL).map(|()| id)
    }

    fn usable(&self, channel: RawFd, number: u32) -> Reply<&Id> {
        let id = self.on_channel(channel, number)?;
        require(id.stage != Stage::Removed, libc::ENXIO).map(|()| id)
    }

    /// Checks the id that a command names, and counts the command.
    fn begin(&self, call: &Call, number: u32) -> Reply<u32> {
        self.count(call.name, self.usable(call.channel, number)?.local.as_ref()).map(|()| number)
    }
}

fn create_id(manager: &mut Manager, call: &Call) -> Reply {
    let rdma_ucm_create_id { uid, response, ps, .. } = call.request();
    // This also answers the library's probe for AF_IB, after which it keeps to IP's commands.
    require(ps == RDMA_PS_TCP, libc::EOPNOTSUPP)?;
    let respond = call.response(response)?;
    manager.count(call.name, None)?;
    let id = manager.add_id(Id { channel: call.channel, uid, ..Id::default() });
    respond(rdma_ucm_create_id_resp { id });
    Ok(())
}

fn destroy_id(manager: &mut Manager, call: &Call) -> Reply {
    let rdma_ucm_destroy_id { response, id: number, .. } = call.request();
    let (respond, id) = (call.response(response)?, manager.on_channel(call.channel, number)?);
    if id.stage != Stage::Removed {
        manager.count(call.name, id.local.as_ref())?;
    }
    respond(rdma_ucm_destroy_id_resp { events_reported: id.events_reported });
    manager.destroy(number);
    Ok(())
}

fn bind(manager: &mut Manager, call: &Call) -> Reply {
    let rdma_ucm_bind_ip { addr, id, .. } = call.request();
    manager.usable(call.channel, id)?;
    let address = decode(&addr)?;
    let local = manager.port_for(address.ip());
    manager.count(call.name, local.as_ref())?;
    manager.bind(id, address, local)
}

fn resolve_address(manager: &mut Manager, call: &Call) -> Reply {
    let rdma_ucm_resolve_ip { src_addr, dst_addr, id: number, .. } = call.request();
    let id = manager.usable(call.channel, number)?;
    // The source counts only for an id that is not bound yet.
    let has_source = src_addr.sin6_family != 0 && id.stage == Stage::Idle;
    let (source, to) = (has_source.then(|| decode(&src_addr)).transpose()?, decode(&dst_addr)?);
    let local = source.and_then(|source| manager.port_for(source.ip()));
    manager.count(call.name, local.as_ref().or(id.local.as_ref()))?;
    source.into_iter().try_for_each(|source| manager.bind(number, source, local.clone()))?;
    manager.resolve_address(number, to)
}

fn query_route(manager: &mut Manager, call: &Call) -> Reply {
    let rdma_ucm_query { response, id, .. } = call.request();
    let (respond, number) = (call.response(response)?, manager.begin(call, id)?);
    respond(manager.id(number)?.route());
    Ok(())
}

fn accept(manager: &mut Manager, call: &Call) -> Reply {
    let rdma_ucm_accept { uid, conn_param, id, .. } = call.request();
    if conn_param.valid == 0 {
        manager.count(ESTABLISH, manager.usable(call.channel, id)?.local.as_ref())?;
        return manager.establish(id);
    }
    manager.begin(call, id).and_then(|number| manager.accept(number, uid, conn_param))
}

fn init_qp_attr(manager: &mut Manager, call: &Call) -> Reply {
    let rdma_ucm_init_qp_attr { response, id, qp_state } = call.request();
    let (respond, number) = (call.response(response)?, manager.begin(call, id)?);
    manager.id(number)?.qp_attr(qp_state).map(respond)
}

fn get_event(manager: &mut Manager, call: &Call) -> Reply {
    let (_, event) = manager.next_event(call.channel).ok_or(libc::EAGAIN)?;
    let respond = call.response(call.request::<rdma_ucm_get_event>().response)?;
    if let Some(id) = manager.ids.get(&event.id).filter(|id| id.stage != Stage::Removed) {
        manager.count(call.name, id.local.as_ref())?;
    }
    respond(event);
    manager.pop_event(call.channel);
    Ok(())
}

fn set_option(manager: &mut Manager, call: &Call) -> Reply {
    let rdma_ucm_set_option { optval, id, level, optname, optlen } = call.request();
    let number = manager.begin(call, id)?;
    let Id { stage, options, .. } = manager.id(number)?;
    let value = |len: usize| {
        require(optlen as usize == len, libc::EINVAL).and_then(|()| copy_in(optval, len))
    };
    let flag = || value(size_of::<i32>()).map(|bytes| i32::read(&bytes) != 0);
    match (level, optname) {
        (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS) => options.type_of_service = value(1)?[0],
        (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT) => options.ack_timeout = Some(value(1)?[0]),
        (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR) => {
            let reuses = flag()?;
            require(*stage == Stage::Idle || (reuses && *stage != Stage::Listening), libc::EINVAL)?;
            options.reuses_address = reuses;
        }
        (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY) => {
            require(matches!(stage, Stage::Idle | Stage::Bound), libc::EINVAL)?;
            options.only_its_family = flag()?;
            let Id { options, source, doors, .. } = manager.id(number)?;
            let is_its_family = |is_ipv4| source.is_none_or(|own| own.is_ipv4() == is_ipv4);
            doors.retain(|door| !options.only_its_family || is_its_family(door.address.is_ipv4()));
        }
        _ => return Err(libc::ENOSYS),
    }
    Ok(())
}

/// The command goes to the new channel, and names the old one.
fn migrate_id(manager: &mut Manager, call: &Call) -> Reply {
    let rdma_ucm_migrate_id { response, id: number, fd } = call.request();
    let (respond, id) = (call.response(response)?, manager.usable(fd as RawFd, number)?);
    manager.count(call.name, id.local.as_ref())?;
    respond(rdma_ucm_migrate_resp { events_reported: id.events_reported });
    manager.migrate(number, call.channel)
}
