//! The objects as they are being changed, and what is to be said about them.

use serde_json::Value;

use super::hooks::{self, Hook};
use super::object::{self, Object, WORKLOADS};
use super::record::{self, Record};
use super::{Options, Request, Result, certificate, network_policy, service, standalone};

/// Objects are named by their index here.
pub(super) struct Plan<'r> {
    pub request: &'r Request,
    pub objects: Vec<Object>,
    pub hooks: Vec<Hook>,
    /// More than one workload is being injected.
    pub has_several: bool,
    pub report: Vec<String>,
}

impl<'r> Plan<'r> {
    /// Starts from the objects as they were before any earlier run.
    pub fn new(request: &'r Request, given: &[Object]) -> Result<Self> {
        let mut objects = given.to_vec();
        objects.iter_mut().try_for_each(record::undo)?;
        let mut plan = Self { request, objects, hooks: Vec::new(), has_several: false, report: Vec::new() };
        plan.keep_what_is_out_of_reach(given);
        plan.hooks = hooks::find(&plan);
        Ok(plan)
    }

    pub fn value(&self, index: usize) -> &Value {
        self.objects.get(index).map_or(&Value::Null, |object| &object.value)
    }

    /// What an earlier run did to an object.
    pub fn earlier(&self, index: usize) -> Option<&Record> {
        self.objects.get(index)?.earlier.as_ref()
    }

    pub fn object(&mut self, index: usize) -> Result<&mut Object> {
        self.objects.get_mut(index).ok_or_else(|| "an object went missing".to_owned())
    }

    /// The objects of these kinds that may be in the same namespace as `near`, with their indices.
    pub fn beside<'p>(&'p self, near: &'p Value, kinds: &'p [&str]) -> impl Iterator<Item = (usize, &'p Value)> {
        let namespace = object::namespace(near);
        self.objects.iter().enumerate().filter_map(move |(index, object)| {
            let is_it = object.may_be_in(namespace) && kinds.contains(&&*object.kind) && !object.value.is_null();
            is_it.then_some((index, &object.value))
        })
    }

    /// The options for one webhook. Among several, `--tls-secret` is for those that mount no certificate.
    pub fn options(&self, earlier: Option<&Record>, workload: &Value, container: &Value) -> Options {
        let mut asked = self.request.options.clone();
        if self.has_several && certificate::find(self, workload, container, &Options::default()).is_ok() {
            asked.tls_secret = None;
        }
        asked.over(earlier.and_then(|record| record.options.as_ref()))
    }

    pub fn note(&mut self, line: String) {
        if !self.report.contains(&line) {
            self.report.push(line);
        }
    }

    /// A Service or a NetworkPolicy whose workload is not in the input cannot be planned again, so it stays injected.
    fn keep_what_is_out_of_reach(&mut self, given: &[Object]) {
        for (index, original) in given.iter().enumerate() {
            let value = self.value(index);
            let reaches = match object::kind(value) {
                _ if *value == original.value => continue,
                "Service" => !service::workloads(self, value).is_empty() || standalone::earlier(self, index).is_some(),
                "NetworkPolicy" => self.beside(value, WORKLOADS).any(|(_, pods)| network_policy::selects(value, pods)),
                _ => true,
            };
            if !reaches && let Some(object) = self.objects.get_mut(index) {
                object.clone_from(original);
            }
        }
    }
}
