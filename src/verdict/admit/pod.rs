//! A pod, with what the cluster says that bears on it.

use crate::verdict::facts::Facts;
use crate::verdict::json::Json;
use crate::verdict::rule::Check;

pub(super) struct Pod<'a> {
    pub spec: Json<'a>,
    pub facts: &'a Facts,
    /// The mutating plugins may not run after this patch, so they may neither fill in a default nor refuse the pod.
    pub may_be_reinvoked: bool,
}

impl<'a> Pod<'a> {
    pub fn of(check: &Check<'a>, object: Json<'a>) -> Self {
        let (facts, may_be_reinvoked) = (check.case.facts, check.case.may_be_reinvoked);
        Self { spec: object.get("spec"), facts, may_be_reinvoked }
    }

    /// The containers that have resources, which ephemeral ones do not.
    pub fn containers(&self) -> impl Iterator<Item = Json<'a>> + use<'a> {
        self.spec.get("containers").items().chain(self.spec.get("initContainers").items())
    }
}
