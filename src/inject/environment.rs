//! The settings of the failopen container.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::options::{Options, Result};
use super::record::Paths;
use crate::config::Settings;
use crate::config::table::PREFIX;
use crate::config::values::Listen;
use crate::manifest::Hook;
use crate::policy::Policy;
use crate::policy::deadline::IGNORE_MARGIN;

/// What a setting says for the pod's own namespace. The kubelet fills it in.
pub(super) const OWN_NAMESPACE: &str = "$(POD_NAMESPACE)";

pub(super) struct Environment {
    /// The container's `env`.
    pub variables: Vec<Value>,
    /// What the server will make of it.
    pub settings: Settings,
    pub notes: Vec<String>,
}

/// The port of `--set ADMIN_ADDR`, if it is given.
pub(super) fn admin_port(options: &Options) -> Result<Option<u16>> {
    let reachable = |listen: &Listen| listen.ip.is_none_or(|ip| ip.is_unspecified()) && listen.port != 0;
    let port = |text| Listen::parse(text).ok().filter(reachable).map(|listen| listen.port);
    let problem = || "FAILOPEN_ADMIN_ADDR must be :PORT, for the kubelet to probe it".to_owned();
    options.setting("ADMIN_ADDR").map(|text| port(text).ok_or_else(problem)).transpose()
}

/// The operator's settings go over `ours`.
pub(super) fn build(
    mut ours: Vec<(&str, String)>,
    options: &Options,
    paths: &Paths,
    hooks: &[Hook],
) -> Result<Environment> {
    let expanded: Vec<_> = ours.iter().map(|(name, value)| (*name, value.replace(OWN_NAMESPACE, "default"))).collect();
    let settings = options
        .parse(&expanded)
        .map_err(|errors| errors.join("; ").replace("needs FAILOPEN_KUBECONFIG", "needs --cluster"))?;
    ours.retain(|(name, _)| !options.settings.contains_key(*name));

    let mut variables = Vec::new();
    if ours.iter().any(|(_, value)| value.contains(OWN_NAMESPACE)) {
        let field = json!({"apiVersion": "v1", "fieldPath": "metadata.namespace"});
        variables.push(json!({"name": "POD_NAMESPACE", "valueFrom": {"fieldRef": field}}));
    }
    let variable = |name: &str, value: &str| json!({"name": format!("{PREFIX}{name}"), "value": value});
    variables.extend(ours.iter().map(|(name, value)| variable(name, value)));
    // The kubelet expands $(NAME) in a value, and takes $$ for $.
    let mut notes = warnings(&settings, hooks);
    let given = with_policy(options, &settings, paths, &mut notes);
    variables.extend(given.iter().map(|(name, value)| variable(name, &value.replace('$', "$$"))));
    Ok(Environment { variables, settings, notes })
}

/// The operator's settings, with the policy narrowed to what the hooks on each path allow.
fn with_policy(
    options: &Options,
    settings: &Settings,
    paths: &Paths,
    notes: &mut Vec<String>,
) -> BTreeMap<String, String> {
    let judge = &settings.judging.judge;
    let (mut given, mut rules) = (options.settings.clone(), judge.rules.written.clone());
    let Paths { ignore_paths, margin_paths, .. } = paths;
    let marking = if options.mark { marking_rules(settings, paths, notes) } else { Vec::new() };
    let has_marks = !marking.is_empty();
    rules.extend(marking);
    match judge.default {
        Policy::Ignore if ignore_paths.is_empty() => notes.push(
            "--policy Ignore opens nothing here, since no path is known to have only mutating Ignore hooks; --rules can"
                .to_owned(),
        ),
        Policy::Ignore => {
            rules.push(json!({"paths": ignore_paths, "policy": "Ignore"}));
            notes.push(format!("policy Ignore on {}; Inherit on all other paths", ignore_paths.join(", ")));
        }
        Policy::Inherit if !has_marks && !margin_paths.is_empty() && settings.deadline.margin.is_none() => {
            let margin = format!("{}ms", IGNORE_MARGIN.as_millis());
            rules.push(json!({"paths": margin_paths, "policy": "Inherit", "timeoutMargin": margin}));
            notes.push(format!(
                "on {}, a hung call fails {1} s before its timeout, so that the request has time to go on; \
                 an answer in the last {1} s is lost. --set TIMEOUT_MARGIN=0 turns this off",
                margin_paths.join(", "),
                IGNORE_MARGIN.as_secs_f32()
            ));
        }
        _ => {}
    }
    let default = if judge.default == Policy::Ignore { Policy::Inherit } else { judge.default };
    let is_watching = options.setting("POLICY").is_some_and(|policy| policy.eq_ignore_ascii_case("Watch"));
    given.insert("POLICY".to_owned(), if is_watching { "Watch" } else { default.name() }.to_owned());
    given.remove("RULES");
    given.extend((!rules.is_empty()).then(|| ("RULES".to_owned(), Value::from(rules).to_string())));
    given
}

/// Only an allow of our own can carry a mark. With `SERVICE`, there is one for as long as the hook is Ignore.
fn marking_rules(
    settings: &Settings,
    Paths { mutating_paths: paths, .. }: &Paths,
    notes: &mut Vec<String>,
) -> Vec<Value> {
    let policy = match settings.judging.judge.default {
        Policy::Inherit if settings.judging.service.is_some() => Policy::Inherit,
        Policy::Fail => Policy::Fail,
        _ => Policy::Ignore,
    };
    if paths.is_empty() || policy == Policy::Fail {
        notes.push(
            "warning: --mark marks nothing under --policy Watch, or with no path that has only mutating Ignore hooks"
                .to_owned(),
        );
        return Vec::new();
    }
    let cost = if policy == Policy::Ignore {
        "; this stays open if a hook turns to Fail, unless you give --cluster"
    } else {
        ""
    };
    notes.push(format!("on {}, what is let through gets the label failopen/skipped, and an answer in a call's last 1.25 s is lost{cost}", paths.join(", ")));
    vec![json!({"paths": paths, "policy": policy.name(), "mark": true})]
}

fn warnings(settings: &Settings, hooks: &[Hook]) -> Vec<String> {
    let warning = |hook: &Hook| {
        let Hook { name, path, .. } = hook;
        if hook.ignores {
            let is_unfinished = !hook.has_rules && path == "/";
            return is_unfinished
                .then(|| format!("warning: {name} may get its path at run time; if so, name it in --rules"));
        }
        let index = settings.judging.judge.rules.may_ignore(path)?;
        Some(format!("warning: rule {index} can open the Fail hook {name} ({path})"))
    };
    hooks.iter().filter_map(warning).collect()
}
