//! What a cluster can tell the checks and the rules.

use std::sync::Arc;

use super::facts::Facts;
use super::json::Json;
use super::review::{Gvk, Review};
use super::schema::Published;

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
