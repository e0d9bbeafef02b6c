//! Reads a cluster as kubectl does, for `--live` and for `missed`.

mod api;
mod audit;
mod pods;
mod reader;
mod webhooks;

use std::path::Path;

use tokio::runtime::Runtime;

use crate::tools::missed::Missed;
use api::Api;
pub(crate) use audit::Read;
use pods::Progress;
use reader::Reader;
pub(crate) use reader::Snapshot;
pub(crate) use webhooks::Scope;

pub(crate) struct Cluster {
    api: Api,
    namespace: Option<String>,
    runtime: Runtime,
}

impl Cluster {
    pub fn connect(
        runtime: Runtime,
        kubeconfig: Option<&Path>,
        context: Option<String>,
        namespace: Option<String>,
    ) -> Result<Self, String> {
        Ok(Self { api: runtime.block_on(Api::connect(kubeconfig, context))?, namespace, runtime })
    }

    pub fn minor_version(&self) -> Option<u32> {
        self.api.minor_version
    }

    /// Whether the apiserver has a resource, such as `deployments` in `apps/v1`.
    pub fn serves(&self, group_version: &str, resource: &str) -> Result<bool, String> {
        self.runtime.block_on(self.api.serves(group_version, resource))
    }

    /// `flags` tell kubectl which cluster this is.
    pub fn find_missed(&self, flags: &[String], progress: Progress<'_>) -> Result<Missed, String> {
        let namespace = self.namespace.as_deref().unwrap_or_default();
        self.runtime.block_on(pods::missed(Reader::new(&self.api), namespace, flags, progress))
    }

    /// `flags` tell kubectl which cluster this is.
    pub fn read_for_audit(&self, flags: Vec<String>) -> Result<Read, String> {
        self.runtime.block_on(audit::read(Reader::new(&self.api), self.namespace.as_deref(), flags))
    }

    /// The webhook configurations, and what their hooks lead to.
    pub fn read_webhooks(&self, scope: &Scope<'_>) -> Result<Snapshot, Vec<String>> {
        let reader = Reader::new(&self.api);
        let objects = self.runtime.block_on(webhooks::read(&reader, self.namespace.as_deref(), scope));
        reader.finish(objects.map_err(|error| vec![error])?)
    }
}
