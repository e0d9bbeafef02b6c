//! Reads a cluster as kubectl does, for `--live` and for `missed`, and evicts pods for `missed --restart`.

mod api;
mod audit;
mod inject;
mod pods;
mod reader;
mod restart;
mod webhooks;

use std::path::Path;

use tokio::runtime::Runtime;

use crate::tools::inject::{Options, Source};
use crate::tools::missed::Missed;
use api::{Api, Evictor};
pub(crate) use audit::Read;
use pods::{PodChecker, Progress};
use reader::{Need, Reader};
pub(crate) use restart::Restart;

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

    /// Runs `work` inside the runtime that this cluster's requests use.
    pub fn in_runtime<T>(&self, work: impl FnOnce() -> T) -> T {
        let _entered = self.runtime.enter();
        work()
    }

    /// `flags` tell kubectl which cluster this is.
    pub fn find_missed(&self, flags: &[String], progress: Progress<'_>) -> Result<Missed, String> {
        self.runtime.block_on(self.missed(flags, progress))
    }

    /// Restarts what `find_missed` finds, and then looks again. `stop` completes each time that the user asks for that.
    pub fn restart_missed(
        &self,
        restart: &Restart<'_>,
        flags: &[String],
        progress: Progress<'_>,
        mut stop: impl AsyncFnMut(),
    ) -> Result<Missed, String> {
        self.runtime.block_on(async {
            let find = async {
                let checker = self.pod_checker(flags, progress).await?;
                let groups = checker.read_pods(progress).await?;
                restart.check_names(&groups)?;
                Ok((checker.check(groups, progress).await?, checker))
            };
            let (found, checker) = unless_stopped(find, stop()).await?;
            if found.workloads.is_empty() {
                return Ok(found);
            }
            let evictor = Evictor::new(&self.api)?;
            tokio::select! {
                biased;
                () = stop() => (restart.say)("Interrupted: no more pods are evicted. Looking at what is left"),
                () = restart.run(&checker, &evictor, &found) => {}
            }
            drop((found, checker));
            unless_stopped(self.missed(flags, progress), stop()).await
        })
    }

    async fn missed(&self, flags: &[String], progress: Progress<'_>) -> Result<Missed, String> {
        let checker = self.pod_checker(flags, progress).await?;
        checker.check(checker.read_pods(progress).await?, progress).await
    }

    async fn pod_checker<'a>(&'a self, flags: &'a [String], progress: Progress<'_>) -> Result<PodChecker<'a>, String> {
        PodChecker::read(Reader::new(&self.api), self.namespace.as_deref().unwrap_or_default(), flags, progress).await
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

async fn unless_stopped<T>(work: impl Future<Output = Result<T, String>>, stop: impl Future) -> Result<T, String> {
    tokio::select! {
        result = work => result,
        _ = stop => Err("interrupted".to_owned()),
    }
}
