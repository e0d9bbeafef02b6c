//! What the hooks on each path allow failopen to do there.

use std::collections::BTreeSet;

use super::record::Paths;
use crate::policy::deadline::LEASE_REQUEST_TIMEOUT;
use crate::tools::manifest::Hook;

/// The paths on which a first run gives a hung call a margin. `hooks` are those of one webhook.
pub(crate) fn margin_paths(hooks: &[Hook]) -> Vec<String> {
    of(hooks, false, None).margin_paths
}

/// With no hook in the input, what an `earlier` run found still stands.
pub(super) fn of(hooks: &[Hook], is_named: bool, earlier: Option<&Paths>) -> Paths {
    let is_named = is_named || earlier.is_some_and(|earlier| earlier.is_named);
    if let ([], Some(earlier)) = (hooks, earlier) {
        return Paths { is_named, ..earlier.clone() };
    }
    let paths: BTreeSet<_> = hooks.iter().map(|hook| &hook.path).filter(|path| !path.contains(['*', '?'])).collect();
    let where_all = |holds: &dyn Fn(&Hook) -> bool| {
        let all_hold = |path: &&String| hooks.iter().all(|hook| hook.path != **path || (hook.ignores && holds(hook)));
        paths.iter().copied().filter(all_hold).cloned().collect()
    };
    let is_validated = |path: &&String| hooks.iter().any(|hook| hook.path == **path && !hook.is_mutating);
    Paths {
        // A validating hook is often installed as Ignore, and turned to Fail once its webhook is ready.
        ignore_paths: where_all(&|hook| hook.is_mutating || is_named),
        mutating_paths: where_all(&|hook| hook.is_mutating),
        margin_paths: where_all(&|hook| hook.is_mutating && hook.timeout_seconds >= LEASE_REQUEST_TIMEOUT.as_secs()),
        validating_paths: paths.iter().copied().filter(is_validated).cloned().collect(),
        is_named,
    }
}
