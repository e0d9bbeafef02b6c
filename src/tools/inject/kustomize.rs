//! Writes a plan as a Kustomize component, which fails the build if the base no longer meets a requirement.
//!
//! A merge patch would put failopen first among the containers, and so make it the pod's default one. So only the
//! record goes in a merge patch, and the rest are JSON patches. Those have two limits, and both are overcome in a
//! temporary field of the object:
//!
//! - A JSON patch finds a list's item only by its index. A replacement finds it by name, but can only copy. So each item
//!   is copied there, tested and patched, and copied back.
//! - A JSON patch cannot test that something is absent from a list. A replacement can match a regular expression
//!   against the text of a field. So a copy of the spec is put there, the replacement marks it if it matches, and the
//!   mark is tested.

use indexmap::IndexMap;
use regex_lite::Regex;
use serde_json::{Map, Value, json};

use super::plan::{Edit, ObjectPlan, Plan, Requirement, own_selector};
use super::record::{ANNOTATION, list_of};
use crate::tools::manifest::value::{list, set, text};
use crate::tools::manifest::{
    Container, Hook, Kind, Manifests, NetworkPolicy, Object, POD, PortRef, SERVICE_PORTS, Service,
    TEMPLATE_ANNOTATIONS, Workload, has_number,
};
use crate::tools::yaml::to_yaml;
use crate::verdict::pointer::child;

/// The temporary field.
const COPIES: &str = "failopen";

#[derive(Default)]
struct Component {
    generators: Vec<Value>,
    patches: Vec<Value>,
    replacements: Vec<Value>,
    transformers: Vec<Value>,
    /// Each port that calls no longer go to, with a selector for a workload that has it.
    bypassed_ports: IndexMap<u16, Value>,
}

/// The JSON patch for one object, with pointers as they are in today's base.
struct Patch<'v> {
    object: Object<'v>,
    operations: Vec<Value>,
    /// Regular expressions that its spec must not match, by the name that shows in Kustomize's error.
    searches: IndexMap<String, String>,
}

/// An item of a list.
#[derive(PartialEq)]
struct Item {
    /// The name of its copy, which shows in Kustomize's errors.
    name: String,
    /// The path to it as a replacement's source, and as its target, where a name is a regular expression.
    source: String,
    target: String,
    /// It is an argument, which is found by its text. Its copy comes from us, and not from the base.
    is_text: bool,
}

pub(super) fn write(manifests: &Manifests, plan: &Plan) -> String {
    let mut component = Component::default();
    for (id, ObjectPlan { edits, requirements }) in plan.by_object() {
        let mut patch = Patch { object: manifests.object(id), operations: Vec::new(), searches: IndexMap::new() };
        for requirement in requirements {
            patch.require(requirement, &mut component);
        }
        for edit in edits {
            patch.edit(edit, &mut component);
        }
        component.add(patch);
    }
    for (port, workload) in std::mem::take(&mut component.bypassed_ports) {
        component.refuse_new_network_policies(manifests, port, &workload);
    }
    let Component { generators, patches, replacements, transformers, .. } = component;
    let mut all = json!({"apiVersion": "kustomize.config.k8s.io/v1alpha1", "kind": "Component"});
    set(&mut all, "configMapGenerator", Some(generators).filter(|list| !list.is_empty()));
    set(&mut all, "patches", patches);
    set(&mut all, "replacements", Some(replacements).filter(|list| !list.is_empty()));
    set(&mut all, "transformers", Some(transformers).filter(|list| !list.is_empty()));
    to_yaml(&all)
}

impl<'v> Patch<'v> {
    /// `None` only if the container or the port that the plan names is not there.
    fn edit(&mut self, edit: &Edit, component: &mut Component) -> Option<()> {
        match edit {
            Edit::AddToPod(list, item) if list.has(Workload(self.object.0).pod(), item) => {}
            Edit::AddToPod(list, item) => self.append(&list.pointer(), item),
            Edit::RaiseResources(raised) => self.put(&raised.pointer(), &json!(raised.to)),
            Edit::RenamePort { container, from, to } => {
                self.change_port(container, PortRef::Name(from), PortRef::Name(to))?;
                self.has_no_more(&format!("no-new-probe-on-{from}"), &field("port", from));
            }
            Edit::RenumberPort { container, from, to } => {
                let (webhook, start) = self.container(container)?;
                let host_port =
                    webhook.port_pointer(PortRef::Number(*from)).map(|port| format!("{start}{port}/hostPort"));
                let host_port = host_port.filter(|it| self.object.0.pointer(it).is_some());
                self.operations.extend(host_port.map(|path| json!({"op": "remove", "path": path})));
                self.change_port(container, PortRef::Number(*from), PortRef::Number(*to))?;
            }
            Edit::RestatePorts { container, restatements } => {
                let (webhook, start) = self.container(container)?;
                webhook
                    .rewrites(restatements)
                    .iter()
                    .for_each(|it| self.put(&format!("{start}{}", it.pointer), &json!(it.new)));
            }
            Edit::AddSetting { container, name, item } => {
                self.append(&(self.container(container)?.1 + list_of(name)), item)
            }
            Edit::SetPreStop { container, hook } => {
                self.put(&(self.container(container)?.1 + "/lifecycle/preStop"), hook)
            }
            Edit::ExtendMeshLists { lists, .. } => {
                lists.iter().for_each(|(key, list)| self.put(&child(TEMPLATE_ANNOTATIONS, key), &json!(list)));
            }
            Edit::Retarget { port, target } => self.put(&(self.service_port(*port)? + "/targetPort"), target),
            Edit::Select(labels) => self.put("/spec/selector", labels),
            Edit::AddIngressRule(rule) => self.append(NetworkPolicy::INGRESS, rule),
            Edit::Create(object) => component.create(Object(object)),
            Edit::Record(record) => component.annotate(self.object, &record.to_text()),
        }
        Some(())
    }

    fn require(&mut self, requirement: &Requirement, component: &mut Component) -> Option<()> {
        let pod = Workload(self.object.0).pod();
        match requirement {
            Requirement::Serves { container, port, name } => {
                self.has_no_more(&format!("no-other-port-named-{name}"), &field("name", name));
                self.test_container(container, "/name")?;
                self.test_port(container, *port, "/containerPort")?;
            }
            Requirement::StatesPort { container, port } => {
                for field in ["/command", "/args", "/env"] {
                    let items = list(pod.container(container)?.0, field).enumerate();
                    for (index, _) in items.filter(|(_, it)| has_number(&it.to_string(), *port)) {
                        self.test_container(container, &format!("{field}/{index}"))?;
                    }
                }
            }
            Requirement::StatesPortNoMore { port, .. } | Requirement::NoNewRuleFor(port) => {
                self.has_no_more(&format!("no-new-use-of-port-{port}"), &format!(r"\b{port}\b"));
            }
            Requirement::ListensOnLoopback { port, .. } => {
                self.has_no_more(&format!("port-{port}-is-on-loopback"), &format!(r"\):{port}\b"));
            }
            Requirement::Mounts { container, volume } => {
                self.test(&format!("{POD}/volumes/{}/name", pod.volumes().position(|it| it.name() == volume)?));
                let index = pod.container(container)?.mounts().position(|it| it.name() == volume)?;
                self.test_container(container, &format!("/volumeMounts/{index}/name"))?;
            }
            Requirement::NoPreStop { container } => self.test_container(container, "/lifecycle/preStop")?,
            Requirement::NeedsNoSeccomp { .. } if pod.security().seccomp().is_some() => {
                self.test(&format!("{POD}/securityContext/seccompProfile"));
            }
            Requirement::NeedsNoSeccomp { .. } => self.has_no_more("no-new-seccomp-profile", "seccompProfile"),
            Requirement::SameHostPort { container, port } => self.test_port(container, *port, "/hostPort")?,
            Requirement::PortIsFree(port) => self.has_no_more(&format!("port-{port}-is-free"), &format!(r"\b{port}\b")),
            Requirement::PortNameIsFree(name) | Requirement::NameIsFree(_, name) => {
                self.has_no_more(&format!("name-{}-is-free", name.replace('.', "-")), &field("name", name));
            }
            Requirement::UserIsNotRoot => self.has_no_more("user-is-not-root", &field("runAsUser", "0")),
            Requirement::SameKindOfPod => {
                self.test(&format!("{POD}/resources"));
                pod.is_on_host_network().then(|| self.test(&format!("{POD}/hostNetwork")));
                self.has_no_more("same-network", &field("hostNetwork", "true"));
                self.has_no_more("not-on-windows", &field("(name|os)", "windows"));
            }
            Requirement::PoliciesAdmit { port, .. } => {
                _ = component.bypassed_ports.insert(*port, selector(self.object))
            }
            // It does not hold yet, and the report says so.
            Requirement::ForeignPolicyAdmits { .. } => {}
            Requirement::Targets { port, .. } => {
                let start = self.service_port(*port)?;
                ["/port", "/targetPort"].iter().for_each(|field| self.test(&format!("{start}{field}")));
            }
            Requirement::HookIsUnchanged(index) => {
                let policy = Hook::all_in(self.object).nth(*index)?.ignores().then_some("failurePolicy");
                let fields = ["clientConfig/service", "clientConfig/url"].into_iter().chain(policy);
                fields.for_each(|field| self.test(&format!("/webhooks/{index}/{field}")));
            }
            Requirement::NoNewHook => self.has_no_more("no-new-hook", "clientConfig"),
        }
        Some(())
    }

    fn container(&self, name: &str) -> Option<(Container<'v>, String)> {
        let pod = Workload(self.object.0).pod();
        pod.container(name).zip(pod.container_pointer(name))
    }

    fn test_container(&mut self, name: &str, field: &str) -> Option<()> {
        self.test(&(self.container(name)?.1 + field));
        Some(())
    }

    fn test_port(&mut self, container: &str, port: u16, field: &str) -> Option<()> {
        self.test_container(container, &(self.container(container)?.0.port_pointer(PortRef::Number(port))? + field))
    }

    fn service_port(&self, number: u16) -> Option<String> {
        let index = Service(self.object.0).ports().position(|port| port.tcp_number() == Some(number))?;
        Some(format!("{SERVICE_PORTS}/{index}"))
    }

    fn change_port(&mut self, container: &str, from: PortRef<'_>, to: PortRef<'_>) -> Option<()> {
        let (webhook, start) = self.container(container)?;
        webhook.port_references(from).iter().for_each(|pointer| self.put(&format!("{start}{pointer}"), &to.into()));
        Some(())
    }

    /// The pointer itself if its parent is there, and otherwise the first step on its way that is not.
    fn first_absent<'p>(&self, pointer: &'p str) -> &'p str {
        match pointer.rsplit_once('/') {
            Some((parent, _)) if self.object.0.pointer(parent).is_none_or(Value::is_null) => self.first_absent(parent),
            _ => pointer,
        }
    }

    /// The base must have what it has now. A test for null passes only where there is nothing.
    fn test(&mut self, pointer: &str) {
        let pointer = self.first_absent(pointer);
        self.once(json!({"op": "test", "path": pointer, "value": self.object.0.pointer(pointer)}));
    }

    fn put(&mut self, pointer: &str, value: &Value) {
        self.test(pointer);
        if let Some((parent, _)) = pointer.rsplit_once('/').filter(|_| self.first_absent(pointer) != pointer) {
            self.put(parent, &json!({}));
        }
        let is_there = self.object.0.pointer(pointer).is_some_and(|it| !it.is_null());
        self.once(json!({"op": if is_there { "replace" } else { "add" }, "path": pointer, "value": value}));
    }

    fn append(&mut self, list: &str, item: &Value) {
        if self.object.0.pointer(list).is_none_or(Value::is_null) {
            self.put(list, &json!([]));
        }
        self.once(json!({"op": "add", "path": format!("{list}/-"), "value": item}));
    }

    fn once(&mut self, operation: Value) {
        self.operations.extend((!self.operations.contains(&operation)).then_some(operation));
    }

    /// Where the searches look.
    fn spec(&self) -> &'static str {
        match self.object.kind() {
            Some(Kind::Workload) => POD,
            Some(Kind::WebhookConfiguration) => "/webhooks",
            _ => "/spec",
        }
    }

    /// The spec must not match a pattern more often than it does now. Kustomize would take a dot or a bracket in the
    /// pattern for part of the path.
    fn has_no_more(&mut self, name: &str, pattern: &str) {
        let text =
            to_yaml(self.object.0.pointer(self.spec()).unwrap_or_default()).replace("\\n", "\n").replace("\\t", " ");
        let pattern = match Regex::new(pattern).map_or(0, |it| it.find_iter(&text).count()) {
            0 => pattern.to_owned(),
            count => format!(r"({pattern}(\s|\S)*){{{}}}", count + 1),
        };
        self.searches.insert(name.to_owned(), pattern);
    }
}

/// A pattern for a field with this value, however YAML quotes them.
fn field(key: &str, value: &str) -> String {
    format!(r#"\b{key}"?: "?{}("|,|}}|\s|$)"#, escape(value))
}

fn escape(text: &str) -> String {
    text.chars()
        .map(|it| if ".[]*".contains(it) { format!("\\x{:02x}", u32::from(it)) } else { it.to_string() })
        .collect()
}

impl Component {
    /// Moves each operation on an item of a list to a copy of that item.
    fn add(&mut self, patch: Patch<'_>) {
        let (spec, Patch { object, operations, searches }) = (patch.spec(), patch);
        let path = |operation: &Value| text(operation, "/path").to_owned();
        let is_change = |operation: &&Value| operation.get("op").is_some_and(|op| op != "test");
        let changed: Vec<_> = operations.iter().filter(is_change).map(path).collect();
        let (mut direct, mut on_copies, mut items, mut copies) = (Vec::new(), Vec::new(), Vec::new(), Map::new());
        for mut operation in operations {
            let Some((item, rest)) = innermost_item(object.0, &path(&operation), changed.contains(&path(&operation)))
            else {
                direct.push(operation);
                continue;
            };
            if item.is_text {
                copies.insert(item.name.clone(), operation.get("value").cloned().unwrap_or_default());
            } else {
                set(&mut operation, "path", format!("/{COPIES}/{}{rest}", item.name));
                on_copies.push(operation);
            }
            items.extend((!items.contains(&item)).then_some(item));
        }
        // An outer item is copied back first, since it still holds the inner ones as they were.
        items.sort_by_key(|item| item.source.len());
        let copy = |item: &Item| replacement(object, &item.source, &[format!("{COPIES}.{}", item.name)], true);
        self.replacements.extend(items.iter().filter(|item| !item.is_text).map(copy));
        let is_changed = |item: &&Item| {
            let start = format!("/{COPIES}/{}/", item.name);
            item.is_text || on_copies.iter().filter(is_change).any(|it| path(it).starts_with(&start))
        };
        let copy_back = |item: &Item| {
            replacement(object, &format!("{COPIES}.{}", item.name), std::slice::from_ref(&item.target), false)
        };
        let copies_back: Vec<_> = items.iter().filter(is_changed).map(copy_back).collect();

        if !searches.is_empty() {
            let results: Value = searches.keys().map(|name| (name, true)).chain([(&"text".to_owned(), true)]).collect();
            copies.extend([("mark".to_owned(), json!(false)), ("searches".to_owned(), json!([results, results]))]);
            let paths =
                searches.iter().map(|(name, pattern)| search_path(&format!("{COPIES}.searches"), name, pattern));
            self.replacements.push(replacement(object, &format!("{COPIES}.mark"), &paths.collect::<Vec<_>>(), false));
            direct.insert(0, json!({"op": "copy", "from": spec, "path": format!("/{COPIES}/searches/1/text")}));
            let test = |name| json!({"op": "test", "path": format!("/{COPIES}/searches/1/{name}"), "value": true});
            on_copies.splice(0..0, searches.keys().map(test));
        }
        if !items.is_empty() || !searches.is_empty() {
            direct.insert(0, json!({"op": "add", "path": format!("/{COPIES}"), "value": copies}));
            if !copies_back.is_empty() {
                self.transform("PatchTransformer", &json_patch(object, &std::mem::take(&mut on_copies)));
                self.transform("ReplacementTransformer", &json!({"replacements": copies_back}));
            }
            on_copies.push(json!({"op": "remove", "path": format!("/{COPIES}")}));
            self.transform("PatchTransformer", &json_patch(object, &on_copies));
        }
        self.patches.extend((!direct.is_empty()).then(|| json_patch(object, &direct)));
    }

    /// Searches every NetworkPolicy but ours, and those that have the port today, which `NoNewRuleFor` watches.
    fn refuse_new_network_policies(&mut self, manifests: &Manifests, port: u16, workload: &Value) {
        let (name, pattern) = (format!("no-new-policy-for-port-{port}"), format!(r"\b{port}\b|endPort"));
        let has_port = Regex::new(&pattern).ok();
        let policies = manifests.within("", Kind::NetworkPolicy).into_iter().map(|id| manifests.object(id));
        let known = policies.filter(|it| has_port.as_ref().is_some_and(|port| port.is_match(&it.0.to_string())));
        let spared: Value = known.map(selector).chain([json!({"labelSelector": own_selector()})]).collect();
        let (all, entry) = (json!({"kind": "NetworkPolicy"}), json!({"text": true, &name: "none"}));
        let patch = |operations: Value| json!({"target": all, "patch": to_yaml(&operations)});
        let copy = json!([
            {"op": "add", "path": format!("/{COPIES}"), "value": [entry, entry]},
            {"op": "copy", "from": "/spec", "path": format!("/{COPIES}/1/text")},
        ]);
        let mut source = workload.clone();
        set(&mut source, "fieldPath", "kind");
        let target = json!({"select": all, "reject": spared, "fieldPaths": [search_path(COPIES, &name, &pattern)]});
        let test = json!([
            {"op": "test", "path": format!("/{COPIES}/1/{name}"), "value": "none"},
            {"op": "remove", "path": format!("/{COPIES}")},
        ]);
        self.transform("PatchTransformer", &patch(copy));
        self.transform("ReplacementTransformer", &json!({"replacements": [{"source": source, "targets": [target]}]}));
        self.transform("PatchTransformer", &patch(test));
    }

    /// Runs one of Kustomize's built-in transformers after the patches and the replacements.
    fn transform(&mut self, kind: &str, fields: &Value) {
        let metadata = json!({"name": format!("failopen-{}", self.transformers.len() + 1)});
        let mut transformer = json!({"apiVersion": "builtin", "kind": kind, "metadata": metadata});
        json_patch::merge(&mut transformer, fields);
        self.transformers.push(to_yaml(&transformer).into());
    }

    /// With no `target`, a merge patch fails the build if its object is gone. It keeps the base's other annotations.
    fn annotate(&mut self, object: Object<'_>, record: &str) {
        let mut metadata = json!({"name": object.name()});
        set(&mut metadata, "namespace", Some(object.namespace()).filter(|namespace| !namespace.is_empty()));
        set(&mut metadata, "annotations", json!({ANNOTATION: record}));
        let patch = json!({"apiVersion": object.api_version(), "kind": object.kind_name(), "metadata": metadata});
        self.patches.push(json!({"patch": to_yaml(&patch)}));
    }

    /// A component takes new objects only from other files. So it generates an empty ConfigMap, and patches that into one.
    fn create(&mut self, object: Object<'_>) {
        let name = [object.name(), object.namespace(), object.kind_name()].join("-").to_lowercase();
        self.generators.push(json!({"name": name, "options": {"disableNameSuffixHash": true}}));
        let fields = object.0.as_object().into_iter().flatten();
        let operations = fields.map(|(key, value)| json!({"op": "add", "path": format!("/{key}"), "value": value}));
        let generated = json!({"kind": "ConfigMap", "metadata": {"name": name}});
        self.patches.push(json_patch(Object(&generated), &operations.collect::<Vec<_>>()));
    }
}

/// The path to the field `name` in each entry of a list whose `text` matches. A replacement fails if it matches nothing,
/// so the list starts with an entry whose text is `true`, which every search matches.
fn search_path(list: &str, name: &str, pattern: &str) -> String {
    format!("{list}.[text=^true|{pattern}].{name}")
}

fn replacement(object: Object<'_>, from: &str, to: &[String], creates: bool) -> Value {
    let (mut source, mut target) = (selector(object), json!({"select": selector(object), "fieldPaths": to}));
    set(&mut source, "fieldPath", from);
    set(&mut target, "options", creates.then(|| json!({"create": true})));
    json!({"source": source, "targets": [target]})
}

/// The entry of `patches`, or the fields of a PatchTransformer, for a JSON patch on the object.
fn json_patch(object: Object<'_>, operations: &[Value]) -> Value {
    let mut target = selector(object);
    // A patch's target has a regular expression for its name.
    set(&mut target, "name", object.name().replace('.', "\\."));
    json!({"target": target, "patch": to_yaml(&operations.into())})
}

fn selector(object: Object<'_>) -> Value {
    let mut selector = json!({"kind": object.kind_name(), "name": object.name()});
    // Charts often give a webhook configuration a namespace, and a patch that named it would match nothing.
    let has_namespace = !object.namespace().is_empty() && object.kind() != Some(Kind::WebhookConfiguration);
    set(&mut selector, "namespace", has_namespace.then(|| object.namespace()));
    selector
}

/// The last item on a pointer's way that can be found without its index, and the rest of the pointer from there.
fn innermost_item(object: &Value, pointer: &str, is_changed: bool) -> Option<(Item, String)> {
    let (mut value, mut found) = (object, None);
    let [mut source, mut target, mut name]: [Vec<String>; 3] = Default::default();
    let steps: Vec<_> = pointer.split('/').skip(1).collect();
    for (depth, &step) in steps.iter().enumerate() {
        let Value::Array(list) = value else {
            let Some(inner) = value.get(step) else { break };
            value = inner;
            [&mut source, &mut target].into_iter().for_each(|path| path.push(step.to_owned()));
            continue;
        };
        let Some(item) = step.parse().ok().and_then(|index: usize| list.get(index)) else { break };
        let Some((key, text)) = identify(item, list, is_changed) else { break };
        let label = if key.is_empty() { step.to_owned() } else { text.replace('.', "_") };
        name.extend(source.last().cloned().into_iter().chain([label]));
        source.push(format!("[{key}={text}]"));
        target.push(format!(r#"[{key}=^("|')?{}("|')?$]"#, escape(&text)));
        let located =
            Item { name: name.join("-"), source: source.join("."), target: target.join("."), is_text: key.is_empty() };
        (value, found) = (item, Some((located, steps.iter().skip(depth + 1).map(|step| format!("/{step}")).collect())));
    }
    found
}

/// The key that tells an item from the others of its list, and its value. For an argument, the key is empty.
fn identify(item: &Value, list: &[Value], is_changed: bool) -> Option<(&'static str, String)> {
    let has_only = |text: &str, signs: &str| {
        !text.is_empty() && text.chars().all(|it| it.is_ascii_alphanumeric() || signs.contains(it))
    };
    if let Some(text) = item.as_str() {
        // A bare number may be the value of some other flag, which must not be changed with it.
        let is_distinct = text.contains('=') || !is_changed;
        return (is_distinct && has_only(text, "-_.:=/[]*")).then(|| ("", text.to_owned()));
    }
    let key =
        ["name", "port", "containerPort"].into_iter().find(|key| item.get(key).is_some_and(|it| !it.is_null()))?;
    let value = item.get(key)?;
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let is_unique = list.iter().filter(|other| other.get(key) == Some(value)).count() == 1;
    (is_unique && has_only(&text, "-_.")).then_some((key, text))
}
