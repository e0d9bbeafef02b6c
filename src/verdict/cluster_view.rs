//! What a cluster can tell the checks and the rules.

use std::sync::Arc;

use serde_json::Value;

use super::json::Json;
use super::review::{Gvk, Review};
use super::schema::Published;
use crate::verdict::quantity::Quantity;

/// In the server, none of these waits.
pub(crate) trait ClusterView: Send + Sync {
    /// A request for this kind has come, so its schema may soon be needed.
    fn prefetch(&self, _: &Gvk<'_>) {}
    fn schema(&self, gvk: &Gvk<'_>) -> Option<Arc<Published>>;
    /// A patch was faulted by the schema of this kind, which may be out of date.
    fn request_refresh(&self, _: &Gvk<'_>) {}
    fn facts(&self, namespace: &str) -> Option<Facts>;
    /// The apiserver's minor version.
    fn minor_version(&self) -> Option<u32> {
        None
    }
    fn hooks(&self, _path: &str) -> HooksOnPath {
        HooksOnPath::default()
    }
    /// Whether it is certain that no other mutating webhook sees this request after the hook that calls `path`.
    fn is_last_to_mutate(&self, _path: &str, _: &Review<'_>, _patched: Json<'_>) -> bool {
        false
    }
}

/// What `SERVICE` shows now of the hooks that call one path. Without that setting, all are false.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct HooksOnPath {
    /// There is one at least, and each has `failurePolicy: Ignore`.
    pub all_ignore: bool,
    /// There is one at least, and each has `failurePolicy: Fail`.
    pub all_fail: bool,
    /// One has `reinvocationPolicy: IfNeeded`.
    pub any_reinvoked: bool,
    /// One is a validating hook, or none is known.
    pub may_validate: bool,
}

/// What bears on how failopen treats the calls of one hook.
#[derive(Clone, Copy)]
pub(crate) struct HookPolicies {
    pub is_mutating: bool,
    pub ignores: bool,
    pub is_reinvoked: bool,
}

impl HooksOnPath {
    pub fn of(hooks: impl Iterator<Item = HookPolicies>) -> Self {
        let all = |known: Self, hook: Self| Self {
            all_ignore: known.all_ignore && hook.all_ignore,
            all_fail: known.all_fail && hook.all_fail,
            any_reinvoked: known.any_reinvoked || hook.any_reinvoked,
            may_validate: known.may_validate || hook.may_validate,
        };
        let each = hooks.map(|hook| Self {
            all_ignore: hook.ignores,
            all_fail: !hook.ignores,
            any_reinvoked: hook.is_reinvoked,
            may_validate: !hook.is_mutating,
        });
        each.reduce(all).unwrap_or(Self { may_validate: true, ..Self::default() })
    }
}

// What the cluster says that bears on a pod, with only the fields that the rules need.

/// The newest Kubernetes whose lists of allowed values we have.
pub(crate) const NEWEST: u32 = 37;
const ENFORCE: &str = "pod-security.kubernetes.io/enforce";
/// What a quota demands of every container, if it limits it.
pub(super) const DEMANDS: [(&str, &str, &str); 6] = [
    ("cpu", "requests", "cpu"),
    ("memory", "requests", "memory"),
    ("requests.cpu", "requests", "cpu"),
    ("requests.memory", "requests", "memory"),
    ("limits.cpu", "limits", "cpu"),
    ("limits.memory", "limits", "memory"),
];

/// Objects by name. `None` while they are not known.
pub(crate) type Known<T> = Option<Vec<(Box<str>, Arc<T>)>>;

/// What bears on the pods of one namespace.
pub(crate) struct Facts {
    /// The apiserver's minor version.
    pub minor: Option<u32>,
    pub security: Option<Security>,
    pub limit_ranges: Known<LimitRange>,
    pub quotas: Known<Quota>,
    pub priority_classes: Known<PriorityClass>,
    pub runtime_classes: Known<RuntimeClass>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Level {
    Baseline,
    Restricted,
}

/// What a namespace enforces.
#[derive(Clone, Copy)]
pub(crate) struct Security {
    pub level: Level,
    /// The minor version that it is pinned to.
    pub version: Option<u32>,
}

/// Resources with their amounts, in thousandths.
#[derive(Default, PartialEq)]
pub(super) struct Amounts(pub Box<[(Box<str>, i128)]>);

#[derive(Default)]
pub(super) struct Bounds {
    pub min: Amounts,
    pub max: Amounts,
    pub max_ratio: Amounts,
}

pub(crate) struct LimitRange {
    pub(super) container: Bounds,
    pub(super) pod: Bounds,
    pub(super) default_limits: Amounts,
    pub(super) default_requests: Amounts,
}

pub(crate) struct Quota {
    /// Which of [`DEMANDS`] the quota makes.
    pub(super) demands: [bool; DEMANDS.len()],
    pub(super) scopes: Box<[Scope]>,
}

pub(super) struct Scope {
    pub name: String,
    pub operator: String,
    pub values: Vec<String>,
}

pub(crate) struct PriorityClass {
    pub(super) value: i64,
    pub(super) is_default: bool,
    pub(super) preemption_policy: Option<String>,
}

pub(crate) struct RuntimeClass {
    pub(super) overhead: Amounts,
    pub(super) node_selector: Vec<(String, String)>,
}

impl Facts {
    pub(super) const UNKNOWN: Self = Self {
        minor: None,
        security: None,
        limit_ranges: None,
        quotas: None,
        priority_classes: None,
        runtime_classes: None,
    };

    /// The facts of a cluster that is as new as any we know, and has nothing but Pod Security.
    pub fn newest(security: Security) -> Self {
        Self { minor: Some(NEWEST), security: Some(security), ..Self::UNKNOWN }
    }
}

impl Security {
    /// With no label, the level is the cluster's default, which cannot be read.
    pub fn of<'l>(label: impl Fn(&str) -> Option<&'l str>) -> Option<Self> {
        let version =
            label(&format!("{ENFORCE}-version")).and_then(|version| version.strip_prefix("v1.")?.parse().ok());
        Some(Self { level: Level::parse(label(ENFORCE)?)?, version })
    }
}

impl Level {
    pub fn parse(text: &str) -> Option<Self> {
        [("baseline", Self::Baseline), ("restricted", Self::Restricted)]
            .into_iter()
            .find(|it| it.0 == text)
            .map(|it| it.1)
    }
}

impl Amounts {
    fn read(map: Option<&Value>) -> Self {
        let amount = |(name, amount): (&String, &Value)| {
            Some((name.as_str().into(), Quantity::parse(amount.as_str()?)?.millis()?))
        };
        Self(map.and_then(Value::as_object).into_iter().flatten().filter_map(amount).collect())
    }

    pub fn get(&self, resource: &str) -> Option<i128> {
        self.iter().find(|(name, _)| *name == resource).map(|(_, amount)| amount)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, i128)> {
        self.0.iter().map(|(name, amount)| (&**name, *amount))
    }
}

impl LimitRange {
    pub fn read(object: &Value) -> Self {
        let amounts = |sort: &str, field: &str| {
            let item = list(object, "/spec/limits").find(|item| text(item, "/type") == sort);
            Amounts::read(item.and_then(|item| item.get(field)))
        };
        let bounds = |sort| Bounds {
            min: amounts(sort, "min"),
            max: amounts(sort, "max"),
            max_ratio: amounts(sort, "maxLimitRequestRatio"),
        };
        Self {
            container: bounds("Container"),
            pod: bounds("Pod"),
            default_limits: amounts("Container", "default"),
            default_requests: amounts("Container", "defaultRequest"),
        }
    }
}

impl Quota {
    /// `None` if it demands nothing, as it does until its controller has written its status.
    pub fn read(object: &Value) -> Option<Self> {
        let hard = object.pointer("/status/hard")?;
        let demands = DEMANDS.map(|(name, ..)| hard.get(name).is_some());
        let plain = list(object, "/spec/scopes").map(|name| Scope {
            name: text(name, ""),
            operator: "Exists".to_owned(),
            values: Vec::new(),
        });
        let selected = list(object, "/spec/scopeSelector/matchExpressions").map(|scope| Scope {
            name: text(scope, "/scopeName"),
            operator: text(scope, "/operator"),
            values: list(scope, "/values").map(|value| text(value, "")).collect(),
        });
        demands.contains(&true).then(|| Self { demands, scopes: plain.chain(selected).collect() })
    }
}

impl PriorityClass {
    pub fn read(object: &Value) -> Self {
        Self {
            value: object.get("value").and_then(Value::as_i64).unwrap_or(0),
            is_default: object.get("globalDefault").is_some_and(|flag| flag == true),
            preemption_policy: Some(text(object, "/preemptionPolicy")).filter(|policy| !policy.is_empty()),
        }
    }
}

impl RuntimeClass {
    pub fn read(object: &Value) -> Self {
        let labels = object.pointer("/scheduling/nodeSelector").and_then(Value::as_object).into_iter().flatten();
        Self {
            overhead: Amounts::read(object.pointer("/overhead/podFixed")),
            node_selector: labels.map(|(key, value)| (key.clone(), text(value, ""))).collect(),
        }
    }
}

fn list<'v>(value: &'v Value, pointer: &str) -> impl Iterator<Item = &'v Value> + use<'v> {
    value.pointer(pointer).and_then(Value::as_array).into_iter().flatten()
}

fn text(value: &Value, pointer: &str) -> String {
    value.pointer(pointer).and_then(Value::as_str).unwrap_or_default().to_owned()
}
