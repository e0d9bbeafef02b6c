//! Plans the sidecars of each webhook's pods, and the switch of its Services to them.
//!
//! A Service's named `targetPort` is looked up in each pod. So the port's name moves to the sidecar: in an old pod it
//! still means the webhook, and in a new one it means failopen.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};

use super::access::{self, Grantee};
use super::certificate::Assignment;
use super::container::{Additions, Blueprint};
use super::options::{Flag, StoredOptions};
use super::plan::{Edit, MESH_LISTS, NamedPort, Placed, Planner, PodList, Requirement};
use super::ports::{self, PodPorts, Ports, Statement};
use super::ranking::WebhookServer;
use super::record::{Moved, Record, Sidecar, Slot, list_of};
use super::refusal::{Problem, Result};
use super::routes::Route;
use super::settings;
use crate::sidecar::config::{Kubeconfig, Settings};
use crate::sidecar::telemetry::admin::DRAINED;
use crate::tools::manifest::value::{set, text};
use crate::tools::manifest::{
    Container, Hook, Id, Kind, Pod, PodPort, PortRef, Restatement, ServicePortId, Target, Topology, free_name,
    has_number,
};

type Routes = HashMap<ServicePortId, Route>;

/// A port that is to get a sidecar, and who reaches it now.
struct PortToCover<'p> {
    target: &'p Target,
    webhook: Container<'p>,
    /// The sidecar that an earlier run put in front of it.
    earlier: Option<&'p Sidecar>,
    /// The ports of all Services that lead to it, and the routes among those.
    ways: Vec<ServicePortId>,
    routes: Vec<Route>,
    hooks: Vec<Hook<'p>>,
}

/// The sidecars of one workload, while they are being planned.
struct Sidecars<'s, 'p> {
    planner: &'s mut Planner<'p>,
    id: Id,
    who: String,
    pod: Pod<'p>,
    options: StoredOptions,
    ports: PodPorts<'s>,
    port_names: Vec<String>,
    additions: Additions,
    /// By the webhook's container.
    restatements: BTreeMap<String, Vec<Restatement>>,
    /// By the webhook's container, the admin port of the sidecar that its preStop waits for.
    held_by: BTreeMap<String, u16>,
    mesh_lists: HashMap<&'static str, String>,
}

/// `targets` are the ports of one workload, and `host` those that are in use on the host's network.
pub(super) fn add<'p>(
    planner: &mut Planner<'p>,
    id: Id,
    targets: &[Target],
    routes: &Routes,
    secrets: &Assignment,
    host: &mut Ports,
) -> Result<()> {
    let Planner { topology, earlier, options, .. } = *planner;
    if let Some(&policy) = earlier.unreadable_policies.get(&id) {
        return Err(Problem::UnreadablePolicy(topology.object(policy).to_string()).into());
    }
    let (pod, record) = (topology.workload(id).pod(), earlier.records.get(&id));
    let mut sidecars = Sidecars {
        planner,
        id,
        who: topology.object(id).to_string(),
        pod,
        options: options.stored.over(record.and_then(|record| record.options.as_ref())),
        ports: PodPorts::of(topology, id, targets.iter().map(|target| target.port), host),
        port_names: pod.containers().flat_map(Container::ports).map(|port| port.name().to_owned()).collect(),
        additions: Additions::default(),
        restatements: BTreeMap::new(),
        held_by: BTreeMap::new(),
        mesh_lists: HashMap::new(),
    };
    // The chart under a policy may have given the webhook another port since.
    let renumbered = record.filter(|it| it.policy.is_some() && it.sidecars.len() == 1 && targets.len() == 1);
    for target in targets {
        let ways = topology.service_ports_to(id, target.port);
        let port = PortToCover {
            target,
            webhook: topology.container(target).ok_or_else(|| Problem::ContainerGone(target.container.clone()))?,
            earlier: earlier.sidecar(target).or(renumbered.and_then(|it| it.sidecars.first())),
            routes: ways.iter().filter_map(|it| routes.get(it)).copied().collect(),
            hooks: topology.hooks_on(&ways),
            ways,
        };
        sidecars.add(&port, secrets, record)?;
    }
    sidecars.finish()
}

impl Sidecars<'_, '_> {
    fn add(&mut self, port: &PortToCover<'_>, secrets: &Assignment, record: Option<&Record>) -> Result<()> {
        let (topology, PortToCover { target, webhook, hooks, .. }) = (self.planner.topology, port);
        let (mut sidecar, admin_name) = self.lay_out(port)?;
        let (port_name, earlier) = (self.name_port(port, &mut sidecar)?, port.earlier.cloned().unwrap_or_default());
        let server =
            WebhookServer::new(topology, Some(target), self.id, port.routes.iter().map(|it| it.service_port).collect());
        let certificate = secrets.certificate(self.planner.options, &server, &self.options, &earlier.secrets, false)?;
        sidecar.secrets = certificate.secrets.clone();
        if self.options.follows_hooks() {
            let is_used = |it: &ServicePortId| server.service_ports.contains(it) || !topology.callers(*it).is_empty();
            let used: Vec<_> = port.ways.iter().copied().filter(is_used).collect();
            sidecar.service = access::service_setting(self.planner, &used, hooks, earlier.service.as_deref())?;
        }
        // A container has only one preStop, so a later sidecar takes it over, and waits for the earlier one in its turn.
        let is_held = webhook.pre_stop().is_none();
        let drains_after = is_held.then(|| self.held_by.insert(sidecar.container.clone(), sidecar.admin)).flatten();
        sidecar.pre_stop = is_held.then(|| drains_after.map_or(Slot::of(webhook.0, "/lifecycle"), |_| Slot::Present));

        let Sidecar { name, listen, container: behind, .. } = &sidecar;
        let (upstream, files) = (sidecar.upstream_port(), certificate.describe());
        self.planner
            .note(&self.who, format!("{name} listens on {listen}, in front of {behind}:{upstream}, with {files}"));
        let accounts =
            topology.named(topology.object(self.id).namespace(), Kind::ServiceAccount, self.pod.service_account());
        let blueprint = Blueprint {
            who: &self.who,
            sidecar: &sidecar,
            options: &self.options,
            port_name: &port_name,
            admin_name: &admin_name,
            upstream: vec![("UPSTREAM", format!("https://127.0.0.1:{upstream}"))],
            certificate: &certificate,
            hooks,
            pod: self.pod,
            webhook: *webhook,
            is_beside: true,
            drains_after,
            automounts_token: self
                .pod
                .automounts_token()
                .or_else(|| topology.object(*accounts.first()?).automounts_token())
                .unwrap_or(true),
        };
        let (container, settings) = self.additions.add(self.planner, &blueprint)?;
        self.let_it_use_the_cluster(port, record, &settings)?;
        self.require(port, &sidecar, Container(&container), &port_name);
        self.warn(port, &sidecar);
        let obstacle = if sidecar.moved.is_none() { self.admit(port, &mut sidecar, &port_name)? } else { None };
        self.planner.record(self.id).sidecars.push(sidecar.clone());
        self.planner
            .placed
            .insert((self.id, target.port), Placed { sidecar, container, port_name, obstacle, deployment: None });
        Ok(())
    }

    /// Chooses the sidecar's name and ports. Returns it with the name of its admin port.
    fn lay_out(&mut self, port: &PortToCover<'_>) -> Result<(Sidecar, String)> {
        let (Target { container, port: number, .. }, options) = (port.target.clone(), &self.options);
        // A port's name has 15 characters at most.
        let (name, admin_name) = match 1 + self.planner.record(self.id).sidecars.len() {
            1 => ("failopen".to_owned(), "failopen-admin".to_owned()),
            _ if options.port.is_some() || options.settings.contains_key("ADMIN_ADDR") => {
                return Err(Problem::OnePortForMany(options.port.map(|_| Flag::Port)).into());
            }
            count => (format!("failopen-{count}"), format!("failopen-adm-{count}")),
        };
        self.refuse_the_impossible(port, &name)?;
        let running = port.earlier.filter(|sidecar| !sidecar.needs_new_ports);
        let is_kept_by_default = || match running {
            Some(sidecar) => sidecar.moved.is_some(),
            None => ports::ADMITTED_BY_FIREWALLS.contains(&number) || self.keeping_saves_a_step(port),
        };
        let statement = match &options.keep_port {
            Some(argument) => Some(Statement::find(port.webhook, number, argument)?),
            None if options.port.is_some()
                || self.planner.options.takes_back(Flag::KeepPort)
                || !is_kept_by_default() =>
            {
                None
            }
            None => Statement::by_default(self.pod, port.webhook, number),
        };
        let recorded = running.filter(|it| it.moved.is_some() == statement.is_some()).map(Sidecar::new_port);
        let first = if statement.is_some() { ports::MOVED_WEBHOOK } else { ports::LISTEN };
        let new = self.ports.take(options.port.map(|port| (port, Flag::Port)), recorded, first)?;
        let admin = self.ports.take_admin(options, running.map(|it| it.admin))?;
        let (listen, moved) = statement.map_or((new, None), |it| (number, Some(self.move_webhook(port, it, new))));
        let paths =
            settings::paths(&port.hooks, port.routes.iter().any(|it| it.is_named), port.earlier.map(|it| &it.paths));
        Ok((Sidecar { name, container, port: number, listen, admin, moved, paths, ..Sidecar::default() }, admin_name))
    }

    fn refuse_the_impossible(&self, PortToCover { target, webhook, .. }: &PortToCover<'_>, name: &str) -> Result<()> {
        let options = self.planner.options;
        if let Some(other) =
            self.pod.every_container().find(|it| it.name() == name).or(Some(*webhook).filter(|it| it.is_failopen()))
        {
            return Err(Problem::ForeignContainer(other.name().to_owned()).into());
        }
        let listens_on = |variable| {
            let address = format!("$({variable}):{}", target.port);
            webhook.settings().iter().any(|setting| setting.value == address && !setting.name.contains("advertise"))
        };
        let why = match options.kube_minor {
            _ if self.pod.is_windows() => "failopen does not run on Windows",
            _ if webhook.pod_address_variables().any(listens_on) => {
                "the webhook listens on the pod's address alone, and not on loopback"
            }
            Some(minor @ ..33) if self.options.native => return Err(Problem::NativeTooEarly(minor).into()),
            _ => return Ok(()),
        };
        let mut unwanted = self.options.flags_among(&[Flag::Native, Flag::KeepPort]);
        // The Service must not be switched to pods that are not there yet.
        unwanted.extend(options.switch_service.then_some(Flag::SwitchService));
        Err(Problem::NeedsStandalone { why, unwanted }.into())
    }

    /// On a new port, failopen would get no calls until a Service is switched, or a policy is edited by hand. Keeping the
    /// port saves that step only if every workload behind those Services keeps its own too.
    fn keeping_saves_a_step(&self, PortToCover { target, routes, .. }: &PortToCover<'_>) -> bool {
        let Planner { topology, earlier, .. } = *self.planner;
        let will_keep = |target: &Target| {
            let (pod, webhook) = (topology.workload(target.workload).pod(), topology.container(target));
            webhook.is_some_and(|webhook| Statement::by_default(pod, webhook, target.port).is_some())
                && earlier.sidecar(target).is_none_or(|it| it.moved.is_some() || it.needs_new_ports)
        };
        let mut behind = routes.iter().map(|route| topology.targets(route.service_port));
        let is_shut_out = access::foreign_obstacle(topology, self.id, target.port, ports::LISTEN).is_some();
        (is_shut_out || behind.clone().any(|it| !share_a_port_name(topology, it)))
            && behind.all(|it| it.iter().all(will_keep))
    }

    fn move_webhook(
        &mut self,
        PortToCover { target, webhook, .. }: &PortToCover<'_>,
        statement: Statement,
        to: u16,
    ) -> Moved {
        let (container, from) = (target.container.clone(), target.port);
        self.planner.edit(self.id, Edit::RenumberPort { container: container.clone(), from, to });
        let (setting, added) = match statement {
            Statement::Existing(spelling) => {
                self.restatements.entry(container).or_default().push(Restatement {
                    spelling: spelling.clone(),
                    from,
                    to,
                });
                (spelling, None)
            }
            Statement::New { name, prefix } => {
                let value = format!("{prefix}{to}");
                let item = if name.starts_with('-') {
                    json!(format!("{name}={value}"))
                } else {
                    json!({"name": name, "value": value})
                };
                self.planner.edit(self.id, Edit::AddSetting { container, name: name.clone(), item });
                (name.clone(), Some(Slot::of(webhook.0, list_of(&name))))
            }
        };
        let how =
            format!("failopen takes port {from}, and {setting} moves the webhook to {to}; --no-keep-port leaves it");
        self.planner.note(&self.who, how);
        Moved {
            to,
            setting,
            added,
            host_port: webhook.tcp_port(PortRef::Number(from)).and_then(|port| port.host_port()),
        }
    }

    /// Returns the name of the sidecar's port, which is that of the webhook's if it has one.
    fn name_port(
        &mut self,
        PortToCover { target, webhook, .. }: &PortToCover<'_>,
        sidecar: &mut Sidecar,
    ) -> Result<String> {
        let old = webhook.tcp_port(PortRef::Number(target.port)).map_or("", |port| port.name()).to_owned();
        let new = free_name(if old.is_empty() { "failopen" } else { "upstream" }, |name| {
            self.port_names.iter().any(|it| it == name)
        });
        self.port_names.push(new.clone());
        if old.is_empty() {
            return Ok(new);
        }
        if self.port_names.iter().filter(|name| **name == old).count() > 1 {
            return Err(Problem::SharedPortName(old).into());
        }
        // Renamed, since `kubectl apply` would not drop a name from an object that something else created.
        self.planner.edit(
            self.id,
            Edit::RenamePort { container: target.container.clone(), from: old.clone(), to: new.clone() },
        );
        sidecar.renamed = Some((old.clone(), new));
        Ok(old)
    }

    fn let_it_use_the_cluster(
        &mut self,
        port: &PortToCover<'_>,
        earlier: Option<&Record>,
        settings: &Settings,
    ) -> Result<()> {
        if self.options.uses_cluster() && self.planner.record(self.id).role.is_none() {
            let (workload, account) = (self.planner.topology.object(self.id), self.pod.service_account());
            let grantee = Grantee { owner: self.id, workload, account, hooks: &port.hooks, earlier };
            self.planner.record(self.id).role = Some(access::grant(self.planner, &grantee, settings)?);
        }
        if matches!(settings.judging.kubeconfig, Some(Kubeconfig::InCluster)) {
            access::warn_of_closed_apiserver(self.planner, self.id);
        }
        Ok(())
    }

    /// The apiserver refuses a pod that is not valid, and the kubelet keeps one unready while any container cannot start.
    /// So whatever could lead to either is ruled out here.
    fn require(
        &mut self,
        PortToCover { webhook, .. }: &PortToCover<'_>,
        sidecar: &Sidecar,
        failopen: Container<'_>,
        name: &str,
    ) {
        let (container, port) = (|| sidecar.container.clone(), sidecar.port);
        let mut all = vec![
            Requirement::Serves { container: container(), port, name: name.to_owned() },
            Requirement::ListensOnLoopback { container: container(), port },
            Requirement::PortIsFree(sidecar.new_port()),
            Requirement::PortIsFree(sidecar.admin),
        ];
        let admin = failopen.tcp_port(PortRef::Number(sidecar.admin)).map(|port| port.name().to_owned());
        all.extend(
            admin.into_iter().chain(sidecar.renamed.clone().map(|(_, new)| new)).map(Requirement::PortNameIsFree),
        );
        if webhook.texts().any(|text| has_number(text, port)) {
            all.push(Requirement::StatesPort { container: container(), port });
        }
        if sidecar.moved.is_some() {
            all.push(Requirement::StatesPortNoMore { container: container(), port });
            all.push(Requirement::SameHostPort { container: container(), port });
        }
        let borrowed = failopen.mounts().filter(|mount| self.pod.volume(mount.name()).is_some());
        all.extend(
            borrowed.map(|mount| Requirement::Mounts { container: container(), volume: mount.name().to_owned() }),
        );
        all.extend(sidecar.pre_stop.map(|_| Requirement::NoPreStop { container: container() }));
        all.extend(failopen.security().id("runAsUser").is_none().then_some(Requirement::UserIsNotRoot));
        all.extend(
            failopen.security().seccomp().is_none().then(|| Requirement::NeedsNoSeccomp { container: container() }),
        );
        self.planner.require(self.id, all);
    }

    fn warn(&mut self, PortToCover { webhook, .. }: &PortToCover<'_>, sidecar: &Sidecar) {
        let adds_flag =
            sidecar.moved.as_ref().is_some_and(|moved| moved.added.is_some() && moved.setting.starts_with('-'));
        let warnings = [
            (
                self.pod.is_on_host_network(),
                "with hostNetwork, both of failopen's ports must be free on each node, and are open there",
            ),
            (
                sidecar.pre_stop.is_none(),
                "the webhook keeps its own preStop; calls are lost if that ends before the pod has left the Service",
            ),
            (
                adds_flag && webhook.command_line().next().is_none(),
                "the webhook had no arguments, so the new one replaces any that its image gives",
            ),
        ];
        warnings.into_iter().filter(|(holds, _)| *holds).for_each(|(_, text)| self.planner.warn(&self.who, text));
    }

    /// Lets whoever could reach the webhook reach failopen's new port. Returns what must still be done by hand.
    fn admit(&mut self, covered: &PortToCover<'_>, sidecar: &mut Sidecar, port_name: &str) -> Result<Option<String>> {
        let (topology, id, port, listen) = (self.planner.topology, self.id, sidecar.port, sidecar.listen);
        for key in MESH_LISTS {
            let Some(own) =
                topology.workload(id).pod_annotation(key).filter(|it| lists(it, port) && !lists(it, listen))
            else {
                continue;
            };
            *self.mesh_lists.entry(key).or_insert_with(|| own.to_owned()) += &format!(",{listen}");
            sidecar.mesh_lists.push(key.to_owned());
        }
        let lists = sidecar
            .mesh_lists
            .iter()
            .filter_map(|key| Some((key.clone(), self.mesh_lists.get(&**key)?.clone())))
            .collect();
        self.planner.edit(id, Edit::ExtendMeshLists { port, listen, lists });

        let old = PodPort { number: port, name: sidecar.renamed.as_ref().map(|(name, _)| name.as_str()) };
        access::extend(self.planner, id, old, PodPort { number: listen, name: Some(port_name) })?;
        // A Service that is no route goes on dialling the webhook's port by its number, which loses its name.
        let mut others =
            covered.ways.iter().filter(|it| !covered.routes.iter().any(|route| route.service_port == **it));
        if others.any(|it| topology.service(it.service).target_port(it.port) == Some(PortRef::Number(port))) {
            access::extend(self.planner, id, old, PodPort { name: None, ..old })?;
        }
        for policy in topology.beside(id, Kind::ForeignPolicy) {
            let advice =
                format!("inject cannot extend this; if it applies to the webhook, it must admit port {listen}");
            self.planner.warn(topology.object(policy), advice);
        }
        let obstacle = access::foreign_obstacle(topology, id, port, listen).map(|policy| policy.to_string());
        let foreign = obstacle.clone().map(|policy| Requirement::ForeignPolicyAdmits { policy, port: listen });
        self.planner.require(id, foreign.into_iter().chain([Requirement::PoliciesAdmit { port, listen }]));
        Ok(obstacle.map(|policy| format!("add port {listen} to {policy}")))
    }

    /// The edits that all sidecars of the pod share.
    fn finish(self) -> Result<()> {
        let Self { planner, id, pod, options, additions: Additions { items, raised }, .. } = self;
        for (container, restatements) in self.restatements {
            planner.edit(id, Edit::RestatePorts { container, restatements });
        }
        for (container, admin) in self.held_by {
            // The kubelet makes the request, so the webhook's image needs no program for it. On the host's network, it
            // knows no address for a pod that is stopping (kubernetes/kubernetes#134285).
            let mut get = json!({"path": DRAINED, "port": admin});
            set(&mut get, "host", pod.is_on_host_network().then_some("127.0.0.1"));
            planner.edit(id, Edit::SetPreStop { container, hook: json!({"httpGet": get}) });
        }
        for (list, item) in items {
            let (name, is_there) = (text(&item, "/name").to_owned(), list.has(pod, &item));
            if !is_there {
                planner.will_fill(id, &list.pointer(), &json!([]))?;
                let record = planner.record(id);
                match list {
                    PodList::Volumes => record.volumes.push(name.clone()),
                    PodList::PullSecrets => record.pull_secrets.push(name.clone()),
                    PodList::Sysctls => record.sysctl = true,
                    PodList::Containers | PodList::InitContainers => {}
                }
            }
            // A later chart may drop a pull secret that it has now, or come to have one that we add.
            let is_shared = list == PodList::PullSecrets;
            planner.require(id, (!is_there && !is_shared).then_some(Requirement::NameIsFree(list, name)));
            planner.plan.edits.extend((!is_there || is_shared).then_some((id, Edit::AddToPod(list, item))));
        }
        raised.iter().for_each(|raised| planner.edit(id, Edit::RaiseResources(raised.clone())));
        planner.require(id, [Requirement::SameKindOfPod]);
        let runtime_labels = planner.topology.assumed_labels(id).cloned().unwrap_or_default();
        let record = planner.record(id);
        (record.options, record.raised, record.runtime_labels) = (Some(options), raised, runtime_labels);
        Ok(())
    }
}

/// Points a Service at the sidecars, but only once that cannot break the pods that lack them.
pub(super) fn switch(
    planner: &mut Planner<'_>,
    service_port @ ServicePortId { service, port }: ServicePortId,
) -> Result<()> {
    let Planner { topology, options, earlier, .. } = *planner;
    let behind: Vec<_> =
        topology.targets(service_port).iter().filter_map(|it| planner.placed.get(&(it.workload, it.port))).collect();
    let Some(Placed { sidecar: first, port_name, .. }) = behind.first() else { return Ok(()) };
    let all = |holds: &dyn Fn(&Sidecar) -> bool| behind.iter().all(|it| holds(&it.sidecar));
    let is_by_number = topology.service(service).target_port(port).is_some_and(|it| it.number().is_some());
    let (has_new_ports, is_charts_name) = (!all(&|it| it.moved.is_some()), all(&|it| it.renamed.is_some()));
    let name = Some(port_name.clone()).filter(|name| behind.iter().all(|it| it.port_name == *name));
    let by_name = (has_new_ports && all(&|it| it.port == first.port)).then(|| NamedPort {
        number: first.port,
        name: name.clone(),
        is_charts_name,
    });

    let mut switched = earlier.records.get(&service).into_iter().flat_map(|record| &record.target_ports);
    let was_switched = switched.any(|(number, _)| *number == port) && !options.takes_back(Flag::SwitchService);
    let may_switch = (name.is_some() && is_charts_name) || was_switched || options.switch_service;
    let target = name.map(Value::from).or(all(&|it| it.listen == first.listen).then(|| first.listen.into()));
    planner.require(service, [Requirement::Targets { port, by_name }]);
    if is_by_number && has_new_ports && may_switch {
        let target = target.ok_or(Problem::NoCommonPort)?;
        planner.note(topology.object(service), format!("port {port} now targets {target}"));
        retarget(planner, service_port, target);
    }
    for &stray in
        topology.strays(service_port).iter().filter(|stray| !planner.records.contains_key(*stray)).collect::<Vec<_>>()
    {
        let why = format!(
            "left alone: {} selects it too, but it shows no sign of serving the webhook's port",
            topology.object(service)
        );
        planner.warn(topology.object(stray), why);
    }
    Ok(())
}

pub(super) fn retarget(planner: &mut Planner<'_>, ServicePortId { service, port }: ServicePortId, target: Value) {
    let was = planner.topology.service(service).tcp_port(port).map(|it| it.written_target().clone());
    planner.record(service).target_ports.push((port, was.unwrap_or_default()));
    planner.edit(service, Edit::Retarget { port, target });
}

/// Only a name that all pods have, old and new, lets a Service be switched at once.
fn share_a_port_name(topology: &Topology<'_>, targets: &[Target]) -> bool {
    let name = |target: &Target| Some(topology.container(target)?.tcp_port(PortRef::Number(target.port))?.name());
    let first = targets.first().and_then(name).filter(|name| !name.is_empty());
    first.is_some() && targets.iter().all(|target| name(target) == first)
}

/// Whether a mesh's list of ports and ranges has this one.
fn lists(list: &str, port: u16) -> bool {
    list.split(',').any(|item| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let [first, last] = [first, last].map(|number| number.trim().parse::<u16>().ok());
        first.zip(last).is_some_and(|(first, last)| (first..=last).contains(&port))
    })
}
