//! The settings of the failopen container, and the rules that narrow its policy to what the hooks on each path allow.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::options::{Flag, Options, StoredOptions};
use super::record::Paths;
use super::refusal::{Problem, Result};
use super::report::Notes;
use crate::policy::Policy;
use crate::policy::deadline::{DEFAULT_MARGIN, LEASE_REQUEST_TIMEOUT, LEASES};
use crate::sidecar::config::Settings;
use crate::sidecar::config::table::PREFIX;
use crate::tools::manifest::value::set;
use crate::tools::manifest::{Hook, OWN_NAMESPACE};

const NO_MARGIN: &str = "--set TIMEOUT_MARGIN=0 turns this off";

/// The paths on which a first run gives a hung call a margin. `hooks` are those of one webhook.
pub(crate) fn margin_paths(hooks: &[Hook<'_>]) -> Vec<String> {
    paths(hooks, false, None).margin_paths
}

/// With no hook in the input, what an `earlier` run found still stands.
pub(super) fn paths(hooks: &[Hook<'_>], is_named: bool, earlier: Option<&Paths>) -> Paths {
    let is_named = is_named || earlier.is_some_and(|earlier| earlier.is_named);
    if let ([], Some(earlier)) = (hooks, earlier) {
        return Paths { is_named, ..earlier.clone() };
    }
    let those = |is_it: &dyn Fn(Hook<'_>) -> bool| -> BTreeSet<_> {
        hooks
            .iter()
            .filter(|hook| is_it(**hook))
            .map(|hook| hook.path())
            .filter(|it| !it.contains(['*', '?']))
            .collect()
    };
    let where_all = |holds: &dyn Fn(Hook<'_>) -> bool| {
        those(&|_| true).difference(&those(&|hook| !hook.ignores() || !holds(hook))).cloned().collect()
    };
    Paths {
        // A validating hook is often installed as Ignore, and turned to Fail once its webhook is ready.
        ignore_paths: where_all(&|hook| hook.is_mutating() || is_named),
        mutating_paths: where_all(&|hook| hook.is_mutating()),
        margin_paths: where_all(&|hook| {
            hook.is_mutating() && hook.timeout_seconds() >= LEASE_REQUEST_TIMEOUT.as_secs()
        }),
        validating_paths: those(&|hook| !hook.is_mutating()).into_iter().collect(),
        is_named,
    }
}

/// What the server will make of the operator's settings over `ours`.
pub(super) fn parse(options: &Options, stored: &StoredOptions, ours: &[(&str, String)]) -> Result<Settings> {
    if stored.mark && options.takes_back(Flag::Cluster) {
        return Err(Problem::MarkWithoutCluster.into());
    }
    let expanded: Vec<_> = ours.iter().map(|(name, value)| (*name, value.replace(OWN_NAMESPACE, "default"))).collect();
    let mut settings = stored.parse(&expanded).map_err(Problem::Settings)?;
    if !stored.uses_cluster() && stored.setting("KUBECONFIG").is_none() {
        let needs = [
            (settings.judging.judge.may_admit(), "FAILOPEN_CHECKS: admit, here or in a rule,"),
            (settings.judging.service.is_some(), "FAILOPEN_SERVICE"),
        ];
        if let Some((_, what)) = needs.into_iter().find(|(is_set, _)| *is_set) {
            let is_unwanted = options.takes_back(Flag::Cluster) || options.takes_back(Flag::Mark);
            return Err(Problem::NeedsCluster { what, is_unwanted }.into());
        }
        settings.judging.kubeconfig = None;
    }
    Ok(settings)
}

/// The container's `env`: first `ours`, less those that the operator gives, and then the operator's.
pub(super) fn variables(
    ours: &[(&str, String)],
    options: &StoredOptions,
    settings: &Settings,
    paths: &Paths,
    notes: &mut Notes,
) -> Vec<Value> {
    let ours = ours.iter().filter(|(name, _)| !options.settings.contains_key(*name));
    let field = json!({"apiVersion": "v1", "fieldPath": "metadata.namespace"});
    let namespace = ours.clone().any(|(_, value)| value.contains(OWN_NAMESPACE));
    let namespace = namespace.then(|| json!({"name": "POD_NAMESPACE", "valueFrom": {"fieldRef": field}}));
    let variable = |name: &str, value: &str| json!({"name": format!("{PREFIX}{name}"), "value": value});
    // The kubelet expands $(NAME) in a value, and takes $$ for $.
    let given = with_policy(options, settings, paths, notes)
        .into_iter()
        .map(|(name, value)| variable(&name, &value.replace('$', "$$")));
    namespace.into_iter().chain(ours.map(|(name, value)| variable(name, value))).chain(given).collect()
}

/// Whether a rule has the form of one that some release writes for these paths. Older ones gave Leases no rule of their own.
pub(super) fn is_generated(rule: &Value, paths: &Paths) -> bool {
    let (margin, repair) = (&paths.margin_paths, json!({"paths": paths.validating_paths, "policy": "Repair"}));
    let unmargined: Vec<_> = paths.mutating_paths.iter().filter(|path| !margin.contains(path)).collect();
    let forms = [
        margin_rule(margin, false),
        margin_rule(margin, true),
        mark_rule(json!(paths.mutating_paths), Policy::Inherit),
        mark_rule(json!(unmargined), Policy::Inherit),
        without_margin(repair.clone()),
    ];
    *rule == for_leases(repair) || forms.into_iter().any(|form| *rule == form || *rule == for_leases(form))
}

/// The operator's settings, with the policy narrowed to what the hooks on each path allow.
fn with_policy(
    options: &StoredOptions,
    settings: &Settings,
    paths: &Paths,
    notes: &mut Notes,
) -> BTreeMap<String, String> {
    let judge = &settings.judging.judge;
    let (mut given, mut rules) = (options.settings.clone(), judge.rules.written.clone());
    let is_marking = options.mark && can_mark(settings, paths, notes);
    let mut marked = paths.mutating_paths.clone();
    if judge.default == Policy::Inherit && !paths.margin_paths.is_empty() && settings.deadline.margin.is_none() {
        paths.margin_paths.iter().for_each(|path| notes.add(path, format!("{}. {NO_MARGIN}", margin_effect())));
        // The first rule that matches decides, so a request with a margin gets its mark from the same rule.
        let rule = margin_rule(&paths.margin_paths, is_marking);
        if settings.judging.service.is_some() {
            // The sidecar gives the margin itself, for as long as the path's hooks are all mutating and Ignore. Leases
            // keep theirs even while it cannot see the hooks.
            rules.push(for_leases(rule));
        } else {
            marked.retain(|path| !paths.margin_paths.contains(path));
            rules.push(rule);
        }
    }
    rules.extend((is_marking && !marked.is_empty()).then(|| mark_rule(marked.into(), judge.default)));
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

fn margin_rule(paths: &[String], is_marking: bool) -> Value {
    let mut rule =
        json!({"paths": paths, "policy": "Inherit", "timeoutMargin": format!("{}ms", DEFAULT_MARGIN.as_millis())});
    set(&mut rule, "mark", is_marking.then_some(true));
    rule
}

fn mark_rule(paths: Value, policy: Policy) -> Value {
    json!({"paths": paths, "policy": policy.name(), "mark": true})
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
    let rule = json!({"paths": paths, "policy": policy.name()});
    vec![for_leases(rule.clone()), without_margin(rule)]
}

fn without_margin(mut rule: Value) -> Value {
    set(&mut rule, "timeoutMargin", "0");
    rule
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

pub(super) fn warn_of_hooks(settings: &Settings, hooks: &[Hook<'_>], notes: &mut Notes) {
    for hook in hooks {
        if hook.ignores() && !hook.has_rules() && hook.path() == "/" {
            notes.warn(hook.name(), "it may get its path at run time; if so, name that in --rules");
        }
        if let Some(index) = settings.judging.judge.rules.may_ignore(&hook.path()).filter(|_| !hook.ignores()) {
            notes.warn(hook.name(), format!("rule {index} can open this Fail hook"));
        }
    }
}
