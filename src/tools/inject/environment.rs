//! The settings of the failopen container.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::options::Options;
use super::plan::Plan;
use super::record::Paths;
use super::refusal::{Change, Refusal, Result};
use super::report::Notes;
use crate::policy::Policy;
use crate::policy::deadline::{DEFAULT_MARGIN, LEASES};
use crate::sidecar::config::Settings;
use crate::sidecar::config::table::PREFIX;
use crate::sidecar::config::values::Listen;
use crate::tools::manifest::Hook;
use crate::tools::manifest::value::set;

/// What a setting says for the pod's own namespace. The kubelet fills it in.
pub(super) const OWN_NAMESPACE: &str = "$(POD_NAMESPACE)";
const NO_MARGIN: &str = "--set TIMEOUT_MARGIN=0 turns this off";

pub(super) struct Environment {
    /// The container's `env`.
    pub variables: Vec<Value>,
    /// What the server will make of it.
    pub settings: Settings,
}

/// The port of `--set ADMIN_ADDR`, if it is given.
pub(super) fn admin_port(options: &Options) -> Result<Option<u16>> {
    let reachable = |listen: &Listen| listen.ip.is_none_or(|ip| ip.is_unspecified()) && listen.port != 0;
    let port = |text| Listen::parse(text).ok().filter(reachable).map(|listen| listen.port);
    let problem = || "FAILOPEN_ADMIN_ADDR must be :PORT, for the kubelet to probe it".into();
    options.setting("ADMIN_ADDR").map(|text| port(text).ok_or_else(problem)).transpose()
}

/// The operator's settings go over `ours`.
pub(super) fn build(
    plan: &mut Plan<'_>,
    mut ours: Vec<(&str, String)>,
    options: &Options,
    paths: &Paths,
    hooks: &[Hook],
) -> Result<Environment> {
    let expanded: Vec<_> = ours.iter().map(|(name, value)| (*name, value.replace(OWN_NAMESPACE, "default"))).collect();
    if options.mark && plan.request.takes_back("cluster") {
        let refusal = Refusal::from("--mark needs the cluster, to mark only while a hook is Ignore");
        return Err(refusal.cured_by([Change::remove("mark")]));
    }
    let settings = options.parse(&expanded).map_err(|errors| refusal(plan, &errors))?;
    ours.retain(|(name, _)| !options.settings.contains_key(*name));

    let mut variables = Vec::new();
    if ours.iter().any(|(_, value)| value.contains(OWN_NAMESPACE)) {
        let field = json!({"apiVersion": "v1", "fieldPath": "metadata.namespace"});
        variables.push(json!({"name": "POD_NAMESPACE", "valueFrom": {"fieldRef": field}}));
    }
    let variable = |name: &str, value: &str| json!({"name": format!("{PREFIX}{name}"), "value": value});
    variables.extend(ours.iter().map(|(name, value)| variable(name, value)));
    warn_of_hooks(&settings, hooks, &mut plan.notes);
    let given = with_policy(options, &settings, paths, &mut plan.notes);
    // The kubelet expands $(NAME) in a value, and takes $$ for $.
    variables.extend(given.iter().map(|(name, value)| variable(name, &value.replace('$', "$$"))));
    Ok(Environment { variables, settings })
}

/// The operator's settings, with the policy narrowed to what the hooks on each path allow.
fn with_policy(options: &Options, settings: &Settings, paths: &Paths, notes: &mut Notes) -> BTreeMap<String, String> {
    let judge = &settings.judging.judge;
    let (mut given, mut rules) = (options.settings.clone(), judge.rules.written.clone());
    let is_marking = options.mark && can_mark(settings, paths, notes);
    let mut marked = paths.mutating_paths.clone();
    if judge.default == Policy::Inherit && !paths.margin_paths.is_empty() && settings.deadline.margin.is_none() {
        // The first rule that matches decides, so a request with a margin gets its mark from the same rule.
        let mut rule = margin_rule(&paths.margin_paths, notes);
        set(&mut rule, "mark", is_marking.then_some(true));
        if settings.judging.service.is_some() {
            // The sidecar gives the margin itself, for as long as the path's hooks are all mutating and Ignore. Leases
            // keep theirs even while it cannot see the hooks.
            rule = for_leases(rule);
        } else {
            marked.retain(|path| !paths.margin_paths.contains(path));
        }
        rules.push(rule);
    }
    if is_marking && !marked.is_empty() {
        rules.push(json!({"paths": marked, "policy": judge.default.name(), "mark": true}));
    }
    match judge.default {
        Policy::Ignore => rules.extend(ignore(settings, paths, notes)),
        Policy::Repair => rules.extend(repair(settings, paths, notes)),
        Policy::Inherit | Policy::Fail => {}
    }
    let default = if judge.default == Policy::Ignore { Policy::Inherit } else { judge.default };
    given.insert("POLICY".to_owned(), if options.has_policy("Watch") { "Watch" } else { default.name() }.to_owned());
    given.remove("RULES");
    given.extend((!rules.is_empty()).then(|| ("RULES".to_owned(), Value::from(rules).to_string())));
    given
}

fn margin_rule(paths: &[String], notes: &mut Notes) -> Value {
    let effect = format!("{}. {NO_MARGIN}", margin_effect());
    paths.iter().for_each(|path| notes.add(path, &effect));
    json!({"paths": paths, "policy": "Inherit", "timeoutMargin": format!("{}ms", DEFAULT_MARGIN.as_millis())})
}

fn ignore(settings: &Settings, Paths { ignore_paths, mutating_paths, .. }: &Paths, notes: &mut Notes) -> Vec<Value> {
    if ignore_paths.is_empty() {
        notes.warn(
            "",
            "--policy Ignore opens nothing here, since no path is known to have only mutating Ignore hooks; --rules can",
        );
        return Vec::new();
    }
    ignore_paths.iter().for_each(|path| notes.add(path, "policy Ignore; all other paths are Inherit"));
    let validated: Vec<_> = ignore_paths.iter().filter(|path| !mutating_paths.contains(path)).cloned().collect();
    let mut rules = spare_validators(settings, &validated, Policy::Ignore);
    rules.push(json!({"paths": ignore_paths, "policy": "Ignore"}));
    rules
}

fn repair(settings: &Settings, Paths { validating_paths: paths, .. }: &Paths, notes: &mut Notes) -> Vec<Value> {
    notes.add(
        "",
        "policy Repair: a bad patch is mended if it can be, and otherwise blocks the request, as with no sidecar",
    );
    if settings.deadline.margin.is_none() {
        let but = if paths.is_empty() { "" } else { ". On a validating hook's path, that is only so for Leases" };
        notes.add("", format!("{}{but}. {NO_MARGIN}", margin_effect()));
    }
    spare_validators(settings, paths, Policy::Repair)
}

/// The rules that take a policy's default margin off the paths of validating hooks, for all but Leases. With it, a
/// requester could give a short timeout, and so get past a webhook that was about to deny.
fn spare_validators(settings: &Settings, paths: &[String], policy: Policy) -> Vec<Value> {
    if paths.is_empty() || settings.deadline.margin.is_some() {
        return Vec::new();
    }
    let policy = policy.name();
    vec![
        for_leases(json!({"paths": paths, "policy": policy})),
        json!({"paths": paths, "policy": policy, "timeoutMargin": "0"}),
    ]
}

fn for_leases(mut rule: Value) -> Value {
    set(&mut rule, "apiGroups", json!([LEASES.group]));
    set(&mut rule, "resources", json!([LEASES.name]));
    rule
}

fn margin_effect() -> String {
    let seconds = DEFAULT_MARGIN.as_secs_f32();
    format!(
        "a hung call fails {seconds} s early, so that the request has time to go on; an answer in the last {seconds} s \
         is lost"
    )
}

/// Only an allow of our own can carry a mark. Under Inherit there is one for as long as `SERVICE` shows an Ignore hook.
fn can_mark(settings: &Settings, Paths { mutating_paths: paths, .. }: &Paths, notes: &mut Notes) -> bool {
    let policy = settings.judging.judge.default;
    let obstacle = match policy {
        Policy::Fail => Some("under --policy Watch"),
        Policy::Repair => Some("under --policy Repair"),
        _ if paths.is_empty() => Some("with no path that has only mutating Ignore hooks"),
        Policy::Inherit if settings.judging.service.is_none() => {
            Some("unless just one Service of the input leads here")
        }
        _ => None,
    };
    if let Some(obstacle) = obstacle {
        notes.warn("", format!("--mark marks nothing {obstacle}"));
        return false;
    }
    let when = if policy == Policy::Inherit { "while the hook is Ignore, " } else { "" };
    paths.iter().for_each(|path| notes.add(path, format!("{when}what is let through gets the label failopen/skipped")));
    true
}

fn warn_of_hooks(settings: &Settings, hooks: &[Hook], notes: &mut Notes) {
    for Hook { name, path, ignores, has_rules, .. } in hooks {
        if *ignores && !has_rules && path == "/" {
            notes.warn(name, "it may get its path at run time; if so, name that in --rules");
        }
        if let Some(index) = settings.judging.judge.rules.may_ignore(path).filter(|_| !ignores) {
            notes.warn(name, format!("rule {index} can open this Fail hook"));
        }
    }
}

/// Some settings are usable only with the cluster's help.
fn refusal(plan: &Plan<'_>, errors: &[String]) -> Refusal {
    const NEED: &str = "needs FAILOPEN_KUBECONFIG";
    let is_unwanted = plan.request.takes_back("cluster") || plan.request.takes_back("mark");
    let cure = if is_unwanted { Change::add_with("set", "CHECKS=") } else { Change::add("cluster") };
    let cure = errors.iter().any(|error| error.contains(NEED)).then_some(cure);
    Refusal::from(errors.join("; ").replace(NEED, "needs --cluster")).cured_by(cure)
}
