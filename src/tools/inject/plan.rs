//! What `inject` has decided. Making a plan changes no object: `manifests`, `kustomize` and `policy` each write it out.

use std::collections::{BTreeMap, HashMap, HashSet};

use indexmap::IndexMap;
use serde_json::{Value, json};

use super::earlier::Earlier;
use super::options::Options;
use super::record::{ANNOTATION, Raised, Record, Sidecar, Slot};
use super::refusal::{Problem, Result};
use super::report::Report;
use crate::tools::manifest::value::{list, put, set};
use crate::tools::manifest::{ANNOTATIONS, Hook, Id, Object, POD, Pod, Restatement, Topology};

/// Each edit and each requirement comes with the object that it is about.
#[derive(Default)]
pub(super) struct Plan {
    pub edits: Vec<(Id, Edit)>,
    pub requirements: Vec<(Id, Requirement)>,
    pub report: Report,
}

/// What changes. Containers, ports and the items of lists are found by name.
pub(super) enum Edit {
    /// Appends to a list of the pod's, unless that has an item of this name.
    AddToPod(PodList, Value),
    /// Of the pod's own `resources`.
    RaiseResources(Raised),
    /// In the container's probes and hooks too.
    RenamePort {
        container: String,
        from: String,
        to: String,
    },
    /// The same for its number. Its `hostPort` goes, since failopen takes that.
    RenumberPort {
        container: String,
        from: u16,
        to: u16,
    },
    /// Tells the webhook its new ports, in the arguments or variables that state the old ones.
    RestatePorts {
        container: String,
        restatements: Vec<Restatement>,
    },
    /// Tells it with a new argument or variable, which is `item`.
    AddSetting {
        container: String,
        name: String,
        item: Value,
    },
    SetPreStop {
        container: String,
        hook: Value,
    },
    /// Adds a port to a mesh's lists of those that it leaves alone. `lists` are the annotations that have `port` now,
    /// each with its new text.
    ExtendMeshLists {
        port: u16,
        listen: u16,
        lists: Vec<(String, String)>,
    },
    /// Gives a Service's port a new `targetPort`.
    Retarget {
        port: u16,
        target: Value,
    },
    /// Gives a Service a new selector.
    Select(Value),
    /// Appends to a NetworkPolicy's `ingress`.
    AddIngressRule(Value),
    /// A new object, for the sake of this one.
    Create(Value),
    /// Says what the other edits of this object did.
    Record(Box<Record>),
}

/// What must still be true of the chart for the edits to be safe.
pub(super) enum Requirement {
    /// The container is there, and declares the port as it does now. No other port has `name`, which failopen's takes.
    Serves {
        container: String,
        port: u16,
        name: String,
    },
    /// Its arguments and variables still mention the port.
    StatesPort {
        container: String,
        port: u16,
    },
    /// None but those that do now, since another could have the webhook listen where failopen is.
    StatesPortNoMore {
        container: String,
        port: u16,
    },
    /// It is not told to listen on the pod's address alone.
    ListensOnLoopback {
        container: String,
        port: u16,
    },
    /// The pod has this volume. If the container mounts it now, it still does.
    Mounts {
        container: String,
        volume: String,
    },
    /// failopen's time to drain was chosen for a webhook with no `preStop` of its own.
    NoPreStop {
        container: String,
    },
    /// Under the restricted Pod Security level a container needs a profile unless its pod has one, and failopen has none.
    NeedsNoSeccomp {
        container: String,
    },
    /// The port has the `hostPort` that failopen takes over, or still has none.
    SameHostPort {
        container: String,
        port: u16,
    },
    PortIsFree(u16),
    PortNameIsFree(String),
    NameIsFree(PodList, String),
    /// failopen takes its user from the pod, and does not start as root.
    UserIsNotRoot,
    /// The pod runs on Linux, on the same network, with the same `resources` of its own, and is not meant to complete.
    SameKindOfPod,
    /// Each NetworkPolicy over these pods that admits `port` by its number admits `listen` too.
    PoliciesAdmit {
        port: u16,
        listen: u16,
    },
    /// A network plugin's policy must first be given this port by hand.
    ForeignPolicyAdmits {
        policy: String,
        port: u16,
    },
    /// This NetworkPolicy has no further rule for the webhook's port.
    NoNewRuleFor(u16),
    /// This port of a Service leads to the webhook's. `by_name` is set if only a name can lead to failopen.
    Targets {
        port: u16,
        by_name: Option<NamedPort>,
    },
    /// The hook at this position of a configuration calls the same path, and is still Ignore if it is now.
    HookIsUnchanged(usize),
    /// A rule of `--policy Ignore` opens a path, and so would open a Fail hook that is added on it.
    NoNewHook,
}

/// A port that is the webhook's in a pod with no sidecar, and failopen's in a pod that has one.
pub(super) struct NamedPort {
    /// The webhook's number.
    pub number: u16,
    /// `None` if the Service's workloads have different names for it.
    pub name: Option<String>,
    /// The chart has the name, so that pods from before any change have it too.
    pub is_charts_name: bool,
}

/// A mesh's annotations with the inbound ports that it leaves alone. The apiserver is no member of any mesh.
pub(super) const MESH_LISTS: [&str; 6] = [
    "traffic.sidecar.istio.io/excludeInboundPorts",
    "config.linkerd.io/skip-inbound-ports",
    "config.linkerd.io/opaque-ports",
    "traffic.kuma.io/exclude-inbound-ports",
    "consul.hashicorp.com/transparent-proxy-exclude-inbound-ports",
    "openservicemesh.io/inbound-port-exclusion-list",
];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum PodList {
    Containers,
    InitContainers,
    Volumes,
    PullSecrets,
    Sysctls,
}

impl PodList {
    /// From the pod's `spec`.
    pub fn field(self) -> &'static str {
        match self {
            Self::Containers => "/containers",
            Self::InitContainers => "/initContainers",
            Self::Volumes => "/volumes",
            Self::PullSecrets => "/imagePullSecrets",
            Self::Sysctls => "/securityContext/sysctls",
        }
    }

    /// From a workload.
    pub fn pointer(self) -> String {
        format!("{POD}{}", self.field())
    }

    pub fn has(self, pod: Pod<'_>, item: &Value) -> bool {
        list(pod.0, self.field()).any(|other| other.get("name") == item.get("name"))
    }
}

/// All that a plan has for one object.
#[derive(Default)]
pub(super) struct ObjectPlan<'p> {
    pub edits: Vec<&'p Edit>,
    pub requirements: Vec<&'p Requirement>,
}

impl Plan {
    pub fn by_object(&self) -> BTreeMap<Id, ObjectPlan<'_>> {
        let mut all = BTreeMap::<_, ObjectPlan<'_>>::new();
        self.edits.iter().for_each(|(id, edit)| all.entry(*id).or_default().edits.push(edit));
        self.requirements.iter().for_each(|(id, it)| all.entry(*id).or_default().requirements.push(it));
        all
    }
}

/// A plan while it is being made.
pub(super) struct Planner<'p> {
    pub topology: &'p Topology<'p>,
    pub options: &'p Options,
    pub earlier: &'p Earlier,
    pub plan: Plan,
    /// What is to be recorded on each object that changes.
    pub records: IndexMap<Id, Record>,
    /// Each failopen, by the workload and the port that it stands in front of. For a standalone one, those are the Service's.
    pub placed: HashMap<(Id, u16), Placed>,
    /// The new objects, as they display.
    pub created: HashSet<String>,
}

pub(super) struct Placed {
    pub sidecar: Sidecar,
    pub container: Value,
    pub port_name: String,
    /// What may yet keep calls from it.
    pub obstacle: Option<String>,
    /// The record of a standalone Deployment.
    pub deployment: Option<Record>,
}

impl<'p> Planner<'p> {
    pub fn new(topology: &'p Topology<'p>, options: &'p Options, earlier: &'p Earlier) -> Self {
        let (plan, records, placed, created) = Default::default();
        Self { topology, options, earlier, plan, records, placed, created }
    }

    pub fn edit(&mut self, id: Id, edit: Edit) {
        self.plan.edits.push((id, edit));
    }

    pub fn require(&mut self, id: Id, requirements: impl IntoIterator<Item = Requirement>) {
        self.plan.requirements.extend(requirements.into_iter().map(|requirement| (id, requirement)));
    }

    /// `subject` may be empty.
    pub fn note(&mut self, subject: impl ToString, message: impl Into<String>) {
        self.plan.report.notes.add(subject, message);
    }

    pub fn warn(&mut self, subject: impl ToString, message: impl Into<String>) {
        self.plan.report.notes.warn(subject, message);
    }

    pub fn record(&mut self, id: Id) -> &mut Record {
        self.records.entry(id).or_default()
    }

    /// An edit will put something in a list or a map, which is like `empty`. Records whether that has to be made first.
    pub fn will_fill(&mut self, id: Id, pointer: &str, empty: &Value) -> Result<()> {
        let (object, parent) = (self.topology.object(id).0, pointer.rsplit_once('/').unwrap_or_default().0);
        let slot = Slot::of(object, pointer);
        if slot == Slot::Present {
            let fits =
                object.pointer(pointer).is_some_and(|it| std::mem::discriminant(it) == std::mem::discriminant(empty));
            let expected = if empty.is_array() { "list" } else { "map" };
            return if fits {
                Ok(())
            } else {
                Err(Problem::Unusable(format!("{pointer} is not a {expected}")).about(Object(object)))
            };
        }
        self.will_fill(id, parent, &json!({}))?;
        let record = self.record(id);
        let made = if slot == Slot::Null { &mut record.nulls } else { &mut record.created };
        if !made.iter().any(|it| it == pointer) {
            made.push(pointer.to_owned());
        }
        Ok(())
    }

    /// Adds an object of our own for the sake of `owner`. `fields` are all but its type and its metadata.
    pub fn create(
        &mut self,
        owner: Id,
        [api_version, kind, namespace, name]: [&str; 4],
        fields: Value,
        mut record: Record,
    ) -> Result<()> {
        let mut object = labelled([api_version, kind, namespace, name], fields);
        record.created.push(ANNOTATIONS.to_owned());
        put(&mut object, ANNOTATIONS, json!({ANNOTATION: record.to_text()}));
        let new = Object(&object);
        let is_there = new.kind().is_some_and(|kind| !self.topology.named(namespace, kind, name).is_empty());
        if is_there || !self.created.insert(new.to_string()) {
            return Err(Problem::AlreadyThere(new.to_string()).into());
        }
        self.edit(owner, Edit::Create(object));
        Ok(())
    }

    /// A chart often leaves the namespace out of its objects, but never out of its hooks.
    pub fn namespace_of(&self, object: Id, hooks: &[Hook<'_>]) -> Option<String> {
        namespace_of(self.topology.object(object), hooks, self.options)
    }

    /// Puts each record on its object.
    pub fn finish(mut self) -> Result<Plan> {
        for id in self.records.keys().copied().collect::<Vec<_>>() {
            self.will_fill(id, ANNOTATIONS, &json!({}))?;
        }
        self.plan.edits.extend(self.records.into_iter().map(|(id, record)| (id, Edit::Record(record.into()))));
        Ok(self.plan)
    }
}

pub(super) fn namespace_of(object: Object<'_>, hooks: &[Hook<'_>], options: &Options) -> Option<String> {
    let services = hooks.iter().filter_map(|hook| hook.service()).chain(options.services.iter().cloned());
    [object.namespace().to_owned()].into_iter().chain(services.map(|it| it.namespace)).find(|it| !it.is_empty())
}

/// The label that all objects of ours have.
const OWN_LABEL: (&str, &str) = ("app.kubernetes.io/name", "failopen");

/// A label selector for all objects of ours.
pub(crate) fn own_selector() -> String {
    format!("{}={}", OWN_LABEL.0, OWN_LABEL.1)
}

/// A new object with [`OWN_LABEL`]. An empty namespace is left out.
pub(super) fn labelled([api_version, kind, namespace, name]: [&str; 4], fields: Value) -> Value {
    let mut metadata = json!({"name": name, "labels": {OWN_LABEL.0: OWN_LABEL.1}});
    set(&mut metadata, "namespace", Some(namespace).filter(|namespace| !namespace.is_empty()));
    let mut object = json!({"apiVersion": api_version, "kind": kind, "metadata": metadata});
    fields.as_object().into_iter().flatten().for_each(|(key, value)| set(&mut object, key, value.clone()));
    object
}
