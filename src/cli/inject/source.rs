//! What `inject` plans from: a file, or a cluster.

use super::arguments::Arguments;
use crate::cli::process::Failure;
use crate::policy::yaml::{Document, Encoding};
use crate::tools::inject::{self, FEATURE_FLAGS, Form, Injected, Refusal, Request, policy_api_version};
use crate::tools::input::Input;
use crate::tools::live::{Scope, Snapshot};

pub(super) struct Source {
    text: String,
    documents: Vec<Document>,
    pub encoding: Encoding,
    /// The cluster's version.
    kube_minor: Option<u32>,
    /// What could not be read, which may be why a webhook cannot be covered.
    pub unknowns: Vec<String>,
    pub warnings: Vec<String>,
}

impl Source {
    pub fn read(arguments: &Arguments, request: &Request) -> Result<Self, Failure> {
        if request.is_live {
            return Self::from_cluster(arguments, request);
        }
        let (Input { text, encoding, .. }, documents) = Input::read_manifests(&arguments.manifest.file)?;
        let encoding = if request.form == Form::Yaml { encoding } else { Encoding::Utf8 };
        Ok(Self { text, documents, encoding, kube_minor: None, unknowns: Vec::new(), warnings: Vec::new() })
    }

    fn from_cluster(arguments: &Arguments, request: &Request) -> Result<Self, Failure> {
        let cluster = arguments.cluster_flags.connect()?;
        let Snapshot { objects, unknowns } = cluster
            .read_webhooks(&Scope { services: &request.services, names: request.names() })
            .map_err(Failure::Unusable)?;
        let (kube_minor, mut warnings) = (cluster.minor_version(), Vec::new());
        let version = policy_api_version(request.kube_minor.or(kube_minor));
        if request.form == Form::AdmissionPolicy && !cluster.serves(version, "mutatingadmissionpolicies")? {
            warnings.push(format!(
                "this cluster has no MutatingAdmissionPolicy in {version}, and will refuse the output. Before \
                 Kubernetes 1.36, its apiserver needs {FEATURE_FLAGS}"
            ));
        }
        let documents = objects.into_iter().map(Document::of).collect();
        Ok(Self { text: String::new(), documents, encoding: Encoding::Utf8, kube_minor, unknowns, warnings })
    }

    pub fn inject(&self, request: Request) -> Result<Injected, Refusal> {
        let request = Request { kube_minor: request.kube_minor.or(self.kube_minor), ..request };
        inject::inject(&self.text, &self.documents, &request)
    }
}
