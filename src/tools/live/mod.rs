//! Reads a cluster as kubectl does, for `--live` and for `missed`.

mod audit;
mod inject;
mod pods;
mod reader;
mod webhooks;

use std::path::Path;

use tokio::runtime::Runtime;

use crate::tools::inject::{Options, Source};
use crate::tools::missed::Missed;
pub(crate) use audit::Read;
use pods::Progress;
use reader::{Api, Need, Reader};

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

    /// `flags` tell kubectl which cluster this is.
    pub fn find_missed(&self, flags: &[String], progress: Progress<'_>) -> Result<Missed, String> {
        let namespace = self.namespace.as_deref().unwrap_or_default();
        self.runtime.block_on(pods::missed(Reader::new(&self.api), namespace, flags, progress))
    }

    /// `flags` tell kubectl which cluster this is.
    pub fn read_for_audit(&self, flags: Vec<String>) -> Result<Read, String> {
        self.runtime.block_on(audit::read(Reader::new(&self.api), self.namespace.as_deref(), flags))
    }

    /// The error has a line for each problem.
    pub fn read_for_inject(&self, options: &Options) -> Result<Source, Vec<String>> {
        let reader = Reader::new(&self.api);
        let source =
            self.runtime.block_on(inject::read(&reader, self.namespace.as_deref(), options)).map_err(|it| vec![it])?;
        if reader.lacking(Need::Required).is_empty() { Ok(source) } else { Err(source.unknowns) }
    }
}
