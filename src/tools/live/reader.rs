//! Lists that go on past what RBAC forbids, so that every missing permission is named at once.

use std::cell::RefCell;
use std::collections::BTreeSet;

use kube::api::ListParams;
use serde_json::Value;

use super::api::{Api, Error, Resource};
use crate::tools::manifest::value::set_metadata;

pub(super) struct Reader<'a> {
    pub api: &'a Api,
    lacking: RefCell<BTreeSet<(Need, String)>>,
    /// Each list that was forbidden, with its namespace.
    forbidden: RefCell<Vec<(Resource, String)>>,
}

/// Whether the command can do without a resource.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Need {
    Required,
    Optional,
    /// It only makes the report more exact.
    Advisory,
}

pub(super) const fn required(group: &'static str, plural: &'static str) -> (Resource, Need) {
    (Resource { group, plural }, Need::Required)
}

pub(super) const fn optional(group: &'static str, plural: &'static str) -> (Resource, Need) {
    (Resource { group, plural }, Need::Optional)
}

pub(super) const fn advisory(group: &'static str, plural: &'static str) -> (Resource, Need) {
    (Resource { group, plural }, Need::Advisory)
}

impl<'a> Reader<'a> {
    pub fn new(api: &'a Api) -> Self {
        Self { api, lacking: RefCell::default(), forbidden: RefCell::default() }
    }

    /// Hands over each object, a page at a time. False if RBAC forbids the list.
    pub async fn for_each(
        &self,
        (resource, need): (Resource, Need),
        namespace: &str,
        selectors: ListParams,
        take: impl FnMut(Value),
    ) -> Result<bool, String> {
        match self.api.for_each(resource, namespace, selectors, take).await {
            Err(Error::Forbidden(permission)) => {
                self.lacking.borrow_mut().insert((need, permission));
                self.forbidden.borrow_mut().push((resource, namespace.to_owned()));
                Ok(false)
            }
            listed => Ok(listed.map(|()| true)?),
        }
    }

    /// The objects that `keep` wants, less their `managedFields`. What is forbidden reads as empty.
    pub async fn list(
        &self,
        resource: (Resource, Need),
        namespace: &str,
        selectors: ListParams,
        keep: impl Fn(&Value) -> bool,
    ) -> Result<Vec<Value>, String> {
        let mut kept = Vec::new();
        let take = |mut object: Value| {
            set_metadata(&mut object, "managedFields", Value::Null);
            kept.extend(Some(object).filter(&keep));
        };
        self.for_each(resource, namespace, selectors, take).await?;
        Ok(kept)
    }

    /// The same for several resources, with no selector.
    pub async fn list_all(
        &self,
        resources: &[(Resource, Need)],
        namespace: &str,
        keep: impl Fn(&Value) -> bool,
    ) -> Result<Vec<Value>, String> {
        let mut objects = Vec::new();
        for &resource in resources {
            objects.extend(self.list(resource, namespace, ListParams::default(), &keep).await?);
        }
        Ok(objects)
    }

    /// Whether a list that has been tried was allowed, so that what it lacked is not there.
    pub fn could_list(&self, resource: Resource, namespace: &str) -> bool {
        !self.forbidden.borrow().contains(&(resource, namespace.to_owned()))
    }

    /// What RBAC forbade, as in `list pods`.
    pub fn lacking(&self, wanted: Need) -> Vec<String> {
        self.lacking.borrow().iter().filter(|(need, _)| *need == wanted).map(|(_, what)| what.clone()).collect()
    }

    /// A line for each missing permission that may change the result.
    pub fn unknowns(&self) -> Vec<String> {
        [Need::Required, Need::Optional]
            .into_iter()
            .flat_map(|it| self.lacking(it))
            .map(|it| Error::Forbidden(it).into())
            .collect()
    }
}
