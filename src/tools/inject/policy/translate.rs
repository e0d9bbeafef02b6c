//! Translates the edits and the requirements of one object: into CEL for a workload's new pods, and into plain values
//! for what `network` writes.

use indexmap::IndexSet;
use serde_json::{Value, json};

use super::cel::{self, ALL, Policy, Scope, any_port, change_port, is_port, literal, port_field};
use crate::tools::inject::plan::{Edit, MESH_LISTS, NamedPort, ObjectPlan, PodList, Requirement};
use crate::tools::inject::record::Record;
use crate::tools::inject::refusal::{Problem, Result};
use crate::tools::manifest::value::{list_mut, text};
use crate::tools::manifest::{Container, Kind, Object, Pod, PortRef, Restatement, Rewrite, Workload};

/// The label of pods that have the sidecar, where a NetworkPolicy of ours must tell them from those that have not.
pub(super) const LABEL: (&str, &str) = ("failopen/injected", "true");
/// The apiserver refuses a pod if a policy gives it a field that it does not know, though it drops one from a chart.
const MOUNT_FIELDS: [&str; 5] = ["name", "mountPath", "subPath", "readOnly", "recursiveReadOnly"];

pub(super) struct Translation<'p> {
    object: Object<'p>,
    pod: Pod<'p>,
    cel: Cel<'p>,
    pub values: Values<'p>,
}

#[derive(Default)]
struct Cel<'p> {
    /// The webhook's containers, each of which gets a variable.
    webhooks: IndexSet<&'p str>,
    conditions: IndexSet<String>,
    /// Lists of operations that apply if all conditions hold, and mutations that follow those.
    operations: IndexSet<String>,
    afterwards: Vec<String>,
}

#[derive(Default)]
pub(super) struct Values<'p> {
    pub containers: Vec<Container<'p>>,
    pub created: Vec<&'p Value>,
    pub record: Option<&'p Record>,
    /// The webhook's ports, each with failopen's new one.
    pub new_ports: Vec<(u16, u16)>,
    /// A Service's ports that only a name leads to failopen from, and those that get that name as their target.
    pub named_ports: Vec<(u16, &'p NamedPort)>,
    pub retargeted: Vec<u16>,
}

impl<'p> Translation<'p> {
    pub fn of(object: Object<'p>, plan: &ObjectPlan<'p>) -> Result<Self> {
        let mut this = Self { object, pod: Workload(object.0).pod(), cel: Cel::default(), values: Values::default() };
        plan.edits.iter().try_for_each(|edit| this.edit(edit))?;
        for requirement in &plan.requirements {
            let conditions = this.require(requirement)?;
            this.cel.conditions.extend(conditions);
        }
        Ok(this)
    }

    fn edit(&mut self, edit: &'p Edit) -> Result<()> {
        match edit {
            Edit::AddToPod(list, item) => self.add_to_pod(*list, item),
            Edit::RaiseResources(_) => return Err(Problem::PolicyAndPodResources.into()),
            Edit::RenamePort { container, from, to } => {
                let webhook = self.webhook(container);
                self.cel.operations.extend(change_port(&webhook, PortRef::Name(from), PortRef::Name(to)));
            }
            Edit::RenumberPort { container, from, to } => {
                // On the host's network, the apiserver fills in the new hostPort.
                let (webhook, from) = (self.webhook(container), PortRef::Number(*from));
                let removal = cel::remove(&port_field(&webhook, "hostPort"));
                self.cel.operations.insert(format!(
                    "{webhook}.ports.transformList(i, p, {} && has(p.hostPort),\n  {removal})",
                    is_port(from)
                ));
                self.cel.operations.extend(change_port(&webhook, from, PortRef::Number(*to)));
            }
            Edit::RestatePorts { container, restatements } => self.restate(container, restatements),
            Edit::AddSetting { name, .. } => return Err(Problem::PolicyAndNewSetting(name.clone()).into()),
            Edit::SetPreStop { container, hook } => {
                let webhook = self.webhook(container);
                let add = |rest: &str, value: &str| {
                    format!("[{}]", cel::add(&format!(r#"{webhook}.path + "/lifecycle{rest}""#), value))
                };
                self.cel.operations.insert(cel::when(&format!("!has({webhook}.spec.lifecycle)"), &[add("", "{}")]));
                self.cel.operations.insert(add("/preStop", &cel::write(hook, 0)));
            }
            Edit::ExtendMeshLists { port, listen, lists } => {
                self.cel.afterwards.push(extend_mesh_lists(*port, *listen, lists))
            }
            Edit::Retarget { port, .. } => self.values.retargeted.push(*port),
            Edit::Create(role) if self.object.kind() == Some(Kind::Workload) => self.values.created.push(role),
            Edit::Create(_) | Edit::Select(_) => return Err(Problem::PolicyAndStandalone.into()),
            // The chart's NetworkPolicy stays as it is, and the rule goes into one of our own.
            Edit::AddIngressRule(_) => {}
            Edit::Record(record) => self.values.record = Some(record),
        }
        Ok(())
    }

    /// Returns the conditions on a new pod.
    fn require(&mut self, requirement: &'p Requirement) -> Result<Vec<String>> {
        let condition = match requirement {
            Requirement::Serves { container, port, name } => return Ok(self.serves(container, *port, name)),
            Requirement::StatesPort { container, port } => {
                format!(r#"{}.texts.exists(text, text.contains("{port}"))"#, self.webhook(container))
            }
            Requirement::StatesPortNoMore { container, port } => self.says_no_more(container, &port.to_string()),
            Requirement::ListensOnLoopback { container, port } => self.says_no_more(container, &format!("):{port}")),
            Requirement::Mounts { container, volume } => {
                let (webhook, name) = (self.webhook(container), literal(&**volume));
                let is_own = self.pod.container(container).is_some_and(|it| it.mounts().any(|it| it.name() == volume));
                let mounts =
                    is_own.then(|| format!("{webhook}.spec.?volumeMounts.orValue([]).exists(m, m.name == {name})"));
                return Ok(mounts.into_iter().chain([has_named(PodList::Volumes, volume)]).collect());
            }
            Requirement::NoPreStop { container } => {
                format!("!{}.spec.?lifecycle.?preStop.hasValue()", self.webhook(container))
            }
            Requirement::NeedsNoSeccomp { container } => {
                let own = format!(
                    r#"{}.spec.?securityContext.?seccompProfile.?type.orValue("Unconfined")"#,
                    self.webhook(container)
                );
                format!(r#"(object.spec.?securityContext.?seccompProfile.hasValue() || {own} == "Unconfined")"#)
            }
            Requirement::SameHostPort { .. } if self.pod.is_on_host_network() => return Ok(Vec::new()),
            Requirement::SameHostPort { container, port } => {
                let (webhook, port) = (self.webhook(container), PortRef::Number(*port));
                let host_port =
                    self.pod.container(container).and_then(|it| it.tcp_port(port)?.host_port()).unwrap_or(0);
                format!("{webhook}.ports.all(p, !({}) || p.?hostPort.orValue(0) == {host_port})", is_port(port))
            }
            Requirement::PortIsFree(port) => format!(
                "!{ALL}.exists(c, c.ports.exists(p, p.containerPort == {port}) || c.portUses.exists(at, port, port == {port})) &&\n{}",
                has_no_more(ALL, self.pod.every_container(), &port.to_string())
            ),
            Requirement::PortNameIsFree(name) => format!("!{}", any_port(&is_port(PortRef::Name(name)))),
            Requirement::NameIsFree(list, name) => format!("!{}", has_named(*list, name)),
            Requirement::UserIsNotRoot => "object.spec.?securityContext.?runAsUser.orValue(1) != 0".to_owned(),
            Requirement::SameKindOfPod => return self.same_kind_of_pod(),
            Requirement::ForeignPolicyAdmits { policy, port } => {
                return Err(Problem::PolicyBeforePortIsOpen(policy.clone(), *port).into());
            }
            // A pod shows neither of these. So `network` writes policies that keep them true.
            Requirement::PoliciesAdmit { port, listen } => {
                self.values.new_ports.push((*port, *listen));
                return Ok(Vec::new());
            }
            Requirement::Targets { port, by_name } => {
                self.values.named_ports.extend(by_name.iter().map(|named| (*port, named)));
                return Ok(Vec::new());
            }
            // The first follows from `PoliciesAdmit`. No policy can see a hook, and so the only option whose rules are
            // unsafe for a changed hook, `--policy Ignore`, is refused.
            Requirement::NoNewRuleFor(_) | Requirement::HookIsUnchanged(_) | Requirement::NoNewHook => {
                return Ok(Vec::new());
            }
        };
        Ok(vec![condition])
    }

    /// `needs_label` is whether a NetworkPolicy of ours selects the pods by [`LABEL`].
    pub fn into_policy(mut self, namespace: &str, needs_label: bool) -> Policy {
        self.cel
            .operations
            .extend(needs_label.then(|| cel::set_metadata("labels", LABEL.0, LABEL.1)).into_iter().flatten());
        let mut variables = cel::container_variables();
        let find = |(index, name): (usize, &&str)| {
            (variable(index), format!("{ALL}.filter(c, c.name == {})[0]", literal(*name)))
        };
        variables.extend(self.cel.webhooks.iter().enumerate().map(find));
        variables.push(("fits".to_owned(), cel::all(&Vec::from_iter(self.cel.conditions))));
        // Nothing on a policy is undone, so its record needs only what a later run keeps.
        let kept = |Record { options, sidecars, role, runtime_labels, .. }| Record {
            options,
            sidecars,
            role,
            runtime_labels,
            ..Record::default()
        };
        Policy {
            name: self.object.derived_name(namespace),
            namespace: namespace.to_owned(),
            scope: Scope::Pods(Workload(self.object.0).identifying_labels()),
            variables,
            mutations: [cel::when("variables.fits", &Vec::from_iter(self.cel.operations))]
                .into_iter()
                .chain(self.cel.afterwards)
                .collect(),
            record: self.values.record.cloned().map(kept).as_ref().map(Record::to_text),
        }
    }

    /// The expression for one of the webhook's containers.
    fn webhook(&mut self, container: &'p str) -> String {
        self.cel.conditions.insert(has_named(PodList::Containers, container));
        format!("variables.{}", variable(self.cel.webhooks.insert_full(container).0))
    }

    fn says_no_more(&mut self, container: &'p str, text: &str) -> String {
        has_no_more(&format!("[{}]", self.webhook(container)), self.pod.container(container), text)
    }

    fn add_to_pod(&mut self, list: PodList, item: &'p Value) {
        let (pointer, mut value) = (format!("/spec{}", list.field()), item.clone());
        match list {
            PodList::Containers | PodList::InitContainers => {
                for mount in list_mut(&mut value, "/volumeMounts").filter_map(Value::as_object_mut) {
                    mount.retain(|field, value| MOUNT_FIELDS.contains(&field.as_str()) && !value.is_null());
                }
                self.values.containers.push(Container(item));
                let is_ours = |name: &&str| !self.pod.containers().any(|it| it.tcp_port(PortRef::Name(name)).is_some());
                let name = Container(item).ports().next().map(|port| port.name()).filter(is_ours);
                self.cel.afterwards.extend(name.map(|name| leave_name_to(Container(item).name(), name)));
            }
            PodList::Sysctls => _ = self.cel.operations.insert(cel::create_if_absent("/spec/securityContext", "{}")),
            PodList::Volumes | PodList::PullSecrets => {}
        }
        self.cel.operations.extend((list != PodList::Containers).then(|| cel::create_if_absent(&pointer, "[]")));
        let levels = if list <= PodList::InitContainers { 2 } else { 0 };
        let addition = format!("[{}]", cel::add(&literal(format!("{pointer}/-")), &cel::write(&value, levels)));
        let unless_there =
            || cel::when(&format!("!{}", has_named(list, text(item, "/name"))), std::slice::from_ref(&addition));
        self.cel.operations.insert(if list == PodList::PullSecrets { unless_there() } else { addition.clone() });
    }

    /// The argument or variable that states a port is found by its text, and must be there.
    fn restate(&mut self, container: &'p str, restatements: &[Restatement]) {
        let webhook = self.webhook(container);
        for Rewrite { variable, after_flag, old, new, .. } in
            self.pod.container(container).into_iter().flat_map(|it| it.rewrites(restatements))
        {
            let (list, item, is_it, path) = if let Some(name) = variable {
                let is_it = format!(r#"e.name == {} && e.?value.orValue("") == {}"#, literal(name), literal(old));
                ("env", "e", is_it, r#""/env/" + string(i) + "/value""#.to_owned())
            } else {
                // A number in a word of its own is told from others by the flag before it.
                let after_flag =
                    after_flag.map(|flag| format!(" && i > 0 && {webhook}.words[i - 1] == {}", literal(flag)));
                let length = format!("size({webhook}.spec.?command.orValue([]))");
                let path = format!(r#"(i < {length} ? "/command/" + string(i) : "/args/" + string(i - {length}))"#);
                ("words", "w", format!("w == {}{}", literal(old), after_flag.unwrap_or_default()), path)
            };
            let replacement = cel::replace(&format!("{webhook}.path + {path}"), &literal(new));
            self.cel.conditions.insert(format!("{webhook}.{list}.exists(i, {item}, {is_it})"));
            self.cel.operations.insert(format!("{webhook}.{list}.transformList(i, {item}, {is_it},\n  {replacement})"));
        }
    }

    fn serves(&mut self, container: &'p str, port: u16, name: &str) -> Vec<String> {
        let (webhook, number, by_name) = (self.webhook(container), PortRef::Number(port), is_port(PortRef::Name(name)));
        let ports = self.pod.container(container).into_iter().flat_map(Container::ports);
        let declared: Vec<_> = ports.filter(|it| it.is(number)).map(|it| it.name()).collect();
        // Where the chart has no name for the port, the policy that gives it one may have run first.
        let own = if declared.contains(&name) { String::new() } else { format!(" && !({by_name})") };
        vec![
            format!(
                r#"{webhook}.ports.map(p, {}{own}, p.?name.orValue("")) == {}"#,
                is_port(number),
                literal(declared)
            ),
            format!("!{}", any_port(&format!("{by_name} && p.containerPort != {port}"))),
        ]
    }

    fn same_kind_of_pod(&self) -> Result<Vec<String>> {
        if self.pod.field("resources").is_some_and(|it| !it.is_null()) {
            return Err(Problem::PolicyAndPodResources.into());
        }
        Ok(vec![
            // A sidecar would keep a Job's pod from ever completing.
            r#"object.spec.restartPolicy == "Always""#.to_owned(),
            format!("object.spec.?hostNetwork.orValue(false) == {}", self.pod.is_on_host_network()),
            r#"object.spec.?os.?name.orValue("") != "windows""#.to_owned(),
            r#"object.spec.?nodeSelector[?"kubernetes.io/os"].orValue("") != "windows""#.to_owned(),
            "!has(object.spec.resources)".to_owned(),
        ])
    }
}

fn variable(index: usize) -> String {
    if index == 0 { "webhook".to_owned() } else { format!("webhook{}", index + 1) }
}

/// Whether a list of the pod's has an item of this name. Containers of both sorts share their names.
pub(super) fn has_named(list: PodList, name: &str) -> String {
    match list {
        PodList::Containers | PodList::InitContainers => format!("{ALL}.exists(c, c.name == {})", literal(name)),
        _ => format!(
            r#"object.spec{}.orValue([]).exists(it, it.?name.orValue("") == {})"#,
            list.field().replace('/', ".?"),
            literal(name)
        ),
    }
}

/// None of these containers has the text in more of its arguments and variables than any of the `originals` had.
fn has_no_more<'v>(containers: &str, originals: impl IntoIterator<Item = Container<'v>>, text: &str) -> String {
    let most = originals.into_iter().map(|it| it.texts().filter(|it| it.contains(text)).count()).max().unwrap_or(0);
    format!("{containers}.all(c, size(c.texts.filter(text, text.contains({}))) <= {most})", literal(text))
}

/// Policies run in no fixed order, so the one that names a Service's port may have given that name to the webhook.
fn leave_name_to(failopen: &str, name: &str) -> String {
    let (failopen, is_it) = (literal(failopen), is_port(PortRef::Name(name)));
    let has_it = format!("c.ports.exists(p, {is_it})");
    let removal = cel::remove(&format!(r#"c.path + "/ports/" + string(c.ports.transformList(i, p, {is_it}, i)[0])"#));
    let from_others = format!("{ALL}.map(c, c.name != {failopen} && {has_it},\n  {removal})");
    cel::when(&format!("{ALL}.exists(c, c.name == {failopen} && {has_it})"), &[from_others])
}

/// An upgrade may join the pod to a mesh, so this looks at every such list, and not only at those of the plan.
fn extend_mesh_lists(port: u16, listen: u16, planned: &[(String, String)]) -> String {
    let has = |port: u16| format!(r#"list.split(",").exists(item, item.trim() == "{port}")"#);
    let keys: Vec<_> = planned.iter().map(|(key, _)| &**key).collect();
    let planned = if keys.is_empty() { String::new() } else { format!(" || key in {}", literal(keys)) };
    let lacks =
        format!("key in {} &&\n  ({}{planned}) &&\n  !{}", cel::write(&json!(MESH_LISTS), 1), has(port), has(listen));
    let extension =
        cel::replace(r#""/metadata/annotations/" + jsonpatch.escapeKey(key)"#, &format!(r#"list + ",{listen}""#));
    let operations =
        format!("object.metadata.?annotations.orValue({{}}).transformList(key, list, {lacks},\n  {extension})");
    let is_there = format!(r#"c.name.startsWith("failopen") && c.ports.exists(p, p.containerPort == {listen})"#);
    cel::when(&format!("{ALL}.exists(c, {is_there})"), &[operations])
}
