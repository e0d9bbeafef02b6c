//! Reads a cluster as kubectl does, for `--live` and for `missed`.

mod api;
mod audit;
mod pods;
mod reader;
mod webhooks;

use std::path::PathBuf;

use clap::Args;

use super::process::{Failure, runtime};
use crate::tools::inject::object_name;
use crate::tools::missed::Missed;
use api::Api;
pub(super) use audit::Read;
use reader::Reader;
pub(super) use reader::Snapshot;
pub(super) use webhooks::Scope;

/// The flags that say which cluster to read.
#[derive(Args)]
#[command(next_help_heading = "Reading a cluster")]
pub(super) struct Flags {
    /// The kubeconfig [default: KUBECONFIG, or ~/.kube/config, or the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context [default: its current one]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// Only this namespace: its pods for missed, and otherwise the webhooks whose Service is there [default: all]
    #[arg(long, short, value_name = "NAME", value_parser = object_name)]
    namespace: Option<String>,
}

pub(super) struct Cluster {
    api: Api,
    namespace: Option<String>,
    runtime: tokio::runtime::Runtime,
}

impl Flags {
    /// What is wrong with them, for a command that reads a cluster only with `--live`.
    pub fn mistake(&self, is_live: bool) -> Option<&'static str> {
        let is_any_given = self.kubeconfig.is_some() || self.context.is_some() || self.namespace.is_some();
        (is_any_given && !is_live).then_some("--kubeconfig, --context and --namespace need --live")
    }

    /// What makes a kubectl command reach the same cluster.
    pub fn for_kubectl(&self) -> Vec<String> {
        let kubeconfig = self.kubeconfig.iter().map(|path| ["--kubeconfig".to_owned(), path.display().to_string()]);
        kubeconfig.chain(self.context.iter().map(|name| ["--context".to_owned(), name.clone()])).flatten().collect()
    }

    pub fn connect(&self) -> Result<Cluster, Failure> {
        let runtime = runtime(1)?;
        let api = runtime.block_on(Api::connect(self.kubeconfig.as_deref(), self.context.clone()));
        Ok(Cluster { api: api.map_err(Failure::unusable)?, namespace: self.namespace.clone(), runtime })
    }
}

impl Cluster {
    pub fn minor_version(&self) -> Option<u32> {
        self.api.minor_version
    }

    /// Whether the apiserver has a resource, such as `deployments` in `apps/v1`.
    pub fn serves(&self, group_version: &str, resource: &str) -> Result<bool, Failure> {
        self.runtime.block_on(self.api.serves(group_version, resource)).map_err(Failure::unusable)
    }

    /// `flags` are [`Flags::for_kubectl`].
    pub fn find_missed(&self, flags: &[String]) -> Result<Missed, Failure> {
        let namespace = self.namespace.as_deref().unwrap_or_default();
        self.runtime.block_on(pods::missed(Reader::new(&self.api), namespace, flags)).map_err(Failure::unusable)
    }

    /// `flags` are [`Flags::for_kubectl`].
    pub fn read_for_audit(&self, flags: Vec<String>) -> Result<Read, Failure> {
        let read = audit::read(Reader::new(&self.api), self.namespace.as_deref(), flags);
        self.runtime.block_on(read).map_err(Failure::unusable)
    }

    /// The webhook configurations, and what their hooks lead to.
    pub fn read_webhooks(&self, scope: &Scope<'_>) -> Result<Snapshot, Failure> {
        let reader = Reader::new(&self.api);
        let objects = self.runtime.block_on(webhooks::read(&reader, self.namespace.as_deref(), scope));
        reader.finish(objects.map_err(Failure::unusable)?).map_err(Failure::Unusable)
    }
}
