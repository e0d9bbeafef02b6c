//! Why something cannot be done, and which change to the command would cure that.

use crate::tools::manifest::Id;

pub(crate) type Result<T, E = Refusal> = std::result::Result<T, E>;

#[derive(Clone)]
pub(crate) struct Refusal {
    /// A line for each.
    pub reasons: Vec<String>,
    /// Empty if no flag is known to help.
    pub cure: Vec<Change>,
    /// The Services that cannot be covered. Empty if the whole run is at fault.
    pub(super) services: Vec<Id>,
}

#[derive(Clone, PartialEq)]
pub(crate) enum Change {
    Add(Flag),
    /// With no value, this is every use of the flag. If it was not typed, it came from an earlier run.
    Remove(Flag),
}

/// A flag of `inject`, by its name less the dashes.
#[derive(Clone, PartialEq)]
pub(crate) struct Flag {
    pub name: String,
    pub value: Option<String>,
}

impl Refusal {
    /// One for all, with each reason once.
    pub(super) fn of_all<'r>(refusals: impl Iterator<Item = &'r Self> + Clone) -> Self {
        let mut reasons: Vec<_> = refusals.clone().flat_map(|refusal| refusal.reasons.clone()).collect();
        reasons.sort();
        reasons.dedup();
        Self { reasons, cure: refusals.flat_map(|refusal| refusal.cure.clone()).collect(), services: Vec::new() }
    }

    /// Names the object that the reasons are about.
    pub(super) fn about(self, who: &str) -> Self {
        Self { reasons: self.reasons.iter().map(|reason| format!("{who}: {reason}")).collect(), ..self }
    }

    pub(super) fn against(self, services: impl IntoIterator<Item = Id>) -> Self {
        Self { services: services.into_iter().collect(), ..self }
    }

    pub(super) fn cured_by(self, cure: impl IntoIterator<Item = Change>) -> Self {
        Self { cure: cure.into_iter().collect(), ..self }
    }
}

impl<T: Into<String>> From<T> for Refusal {
    fn from(reason: T) -> Self {
        Self { reasons: vec![reason.into()], cure: Vec::new(), services: Vec::new() }
    }
}

impl Change {
    pub(super) fn add(name: &str) -> Self {
        Self::Add(Flag::bare(name))
    }

    pub(super) fn add_with(name: &str, value: impl ToString) -> Self {
        Self::Add(Flag { name: name.to_owned(), value: Some(value.to_string()) })
    }

    pub(super) fn remove(name: &str) -> Self {
        Self::Remove(Flag::bare(name))
    }
}

impl Flag {
    pub fn bare(name: &str) -> Self {
        Self { name: name.to_owned(), value: None }
    }
}
