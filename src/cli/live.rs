//! The flags of the commands that read a cluster.

use std::path::PathBuf;

use clap::Args;

use super::process::{Failure, runtime};
use crate::tools::inject::object_name;
use crate::tools::live::Cluster;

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

impl Flags {
    /// For a command that reads a cluster only with `--live`.
    pub fn check(&self, is_live: bool) -> Result<(), Failure> {
        let is_any_given = self.kubeconfig.is_some() || self.context.is_some() || self.namespace.is_some();
        if is_any_given && !is_live {
            Err(Failure::unusable("--kubeconfig, --context and --namespace need --live"))
        } else {
            Ok(())
        }
    }

    /// What makes a kubectl command reach the same cluster.
    pub fn for_kubectl(&self) -> Vec<String> {
        let kubeconfig = self.kubeconfig.iter().map(|path| ["--kubeconfig".to_owned(), path.display().to_string()]);
        kubeconfig.chain(self.context.iter().map(|name| ["--context".to_owned(), name.clone()])).flatten().collect()
    }

    pub fn connect(&self) -> Result<Cluster, Failure> {
        Ok(Cluster::connect(runtime(1)?, self.kubeconfig.as_deref(), self.context.clone(), self.namespace.clone())?)
    }
}
