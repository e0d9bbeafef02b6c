//! Chooses the names and ports of one sidecar.

use super::edit::free_name;
use super::keep_port::{self, Statement};
use super::options::Options;
use super::plan::Plan;
use super::ports::{self, Ports};
use super::record::Sidecar;
use super::refusal::{Change, Refusal, Result};
use super::site::Site;
use super::{environment, paths};
use crate::tools::manifest::{Container, Pod, PortRef, Target};

pub(super) struct Layout {
    pub sidecar: Sidecar,
    pub port_name: String,
    pub admin_name: String,
    /// How to move the webhook, and where to.
    pub moving: Option<(Statement, u16)>,
}

/// `earlier` is the sidecar that an earlier run put in front of the same port.
pub(super) fn choose(
    plan: &Plan<'_>,
    site: &Site,
    (pod, webhook): (Pod<'_>, Container<'_>),
    options: &Options,
    earlier: Option<&Sidecar>,
) -> Result<Layout> {
    let Target { workload, container, port } = site.target.clone();
    let number = 1 + plan.records.get(&workload).map_or(0, |record| record.sidecars.len());
    // A port's name has 15 characters at most.
    let (name, admin_name) = match number {
        1 => ("failopen".to_owned(), "failopen-admin".to_owned()),
        _ => (format!("failopen-{number}"), format!("failopen-adm-{number}")),
    };
    if pod.container_pointer(&name).is_some() {
        return Err(format!("it already has a container named {name}, which inject did not add").into());
    }
    refuse_what_needs_standalone(plan, pod, webhook, port, options)?;
    if let Some(minor) = plan.request.kube_minor.filter(|&minor| options.native && minor < 33) {
        let refusal = Refusal::from(format!("--native needs Kubernetes 1.33 or later, and this is 1.{minor}"));
        return Err(refusal.cured_by([Change::remove("native")]));
    }
    let without_port = |refusal: Refusal| refusal.cured_by(options.undo_choice_of_port());
    if number > 1 && (options.port.is_some() || options.settings.contains_key("ADMIN_ADDR")) {
        let refusal =
            Refusal::from("each of its webhook ports needs a sidecar, so --port and ADMIN_ADDR cannot be set");
        return Err(refusal.cured_by(options.port.map(|_| Change::remove("port"))));
    }

    let running = earlier.filter(|sidecar| !sidecar.needs_new_ports);
    let is_kept_by_default = running.map_or_else(
        || site.keeping_saves_a_step || keep_port::USUALLY_ADMITTED.contains(&port),
        |sidecar| sidecar.moved.is_some(),
    );
    let statement = match &options.keep_port {
        Some(argument) => Some(keep_port::find(webhook, port, argument).map_err(|why| without_port(why.into()))?),
        None if options.port.is_some() || plan.request.takes_back("keep-port") || !is_kept_by_default => None,
        None => keep_port::unaided(pod, webhook, port),
    };
    let mut ports = Ports::of(&plan.manifests, workload);
    ports.reserve(port);
    let in_use = |sidecar: &Sidecar| sidecar.moved.as_ref().map_or(sidecar.listen, |moved| moved.to);
    let spare = ports.take(options.port, running.map_or(ports::LISTEN, in_use)).map_err(without_port)?;
    let admin = ports.take(environment::admin_port(options)?, running.map_or(ports::ADMIN, |it| it.admin))?;
    let listen = if statement.is_some() { port } else { spare };

    let (port_name, renamed) = name_port(pod, webhook, port)?;
    let paths = paths::of(&site.hooks, site.is_named, earlier.map(|sidecar| &sidecar.paths));
    let sidecar = Sidecar { name, container, port, listen, admin, renamed, paths, ..Sidecar::default() };
    Ok(Layout { sidecar, port_name, admin_name, moving: statement.map(|statement| (statement, spare)) })
}

/// The name of the sidecar's port; and the old and new name of the webhook's, if it has one.
fn name_port(pod: Pod<'_>, webhook: Container<'_>, port: u16) -> Result<(String, Option<(String, String)>)> {
    let names: Vec<_> = pod.containers().flat_map(Container::ports).map(|port| port.name()).collect();
    let free = |stem| free_name(stem, |name| names.contains(&name));
    match webhook.tcp_port(PortRef::Number(port)).map_or("", |port| port.name()) {
        "" => Ok((free("failopen"), None)),
        old if names.iter().filter(|name| **name == old).count() > 1 => {
            Err(format!("two containers have a port named {old}: rename one").into())
        }
        old => Ok((old.to_owned(), Some((old.to_owned(), free("upstream"))))),
    }
}

fn refuse_what_needs_standalone(
    plan: &Plan<'_>,
    pod: Pod<'_>,
    webhook: Container<'_>,
    port: u16,
    options: &Options,
) -> Result<()> {
    let listens_on = |variable| {
        let address = format!("$({variable}):{port}");
        webhook.settings().iter().any(|setting| setting.value == address && !setting.name.contains("advertise"))
    };
    let reason = if pod.is_windows() {
        "failopen does not run on Windows"
    } else if webhook.pod_address_variables().any(listens_on) {
        "the webhook listens on the pod's address alone, and not on loopback"
    } else {
        return Ok(());
    };
    let refusal = Refusal::from(format!("{reason}, so it needs --standalone"));
    // The Service must not be switched to pods that are not there yet.
    let switch = plan.request.switch_service.then(|| Change::remove("switch-service"));
    Err(refusal.cured_by(options.undo_sidecar_flags().chain(switch).chain([Change::add("standalone")])))
}
