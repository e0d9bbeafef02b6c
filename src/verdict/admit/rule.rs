//! What a rule of this stage is, and what it is given.

use super::facts::Facts;
use crate::verdict::json::Json;

/// Where a rule is broken: a field of a value, or with `""` the value itself.
pub(super) type Site<'a> = (Json<'a>, &'static str);

pub(super) struct Rule {
    pub name: &'static str,
    /// The requirement, with no value in it.
    pub problem: &'static str,
    pub find: for<'a> fn(&Pod<'a, '_>) -> Option<Site<'a>>,
}

pub(super) const fn rule(
    name: &'static str,
    problem: &'static str,
    find: for<'a> fn(&Pod<'a, '_>) -> Option<Site<'a>>,
) -> Rule {
    Rule { name, problem, find }
}

pub(super) struct Pod<'a, 'f> {
    pub metadata: Json<'a>,
    pub spec: Json<'a>,
    pub facts: &'f Facts,
}

impl<'a> Pod<'a, '_> {
    /// Those that have resources, which ephemeral ones do not.
    pub fn containers(&self) -> impl Iterator<Item = Json<'a>> + use<'a> {
        self.spec.get("containers").items().chain(self.spec.get("initContainers").items())
    }

    pub fn all_containers(&self) -> impl Iterator<Item = Json<'a>> + use<'a> {
        self.containers().chain(self.spec.get("ephemeralContainers").items())
    }
}
