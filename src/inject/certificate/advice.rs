//! What to tell an operator whose webhook mounts no certificate.

use super::names::suggests_ca;
use crate::manifest::{Container, Id, Kind, Manifests};
use crate::verdict::names::is_dns_subdomain;

/// By a part of the image's name: where a webhook with its default settings keeps its key, going by its source.
const WELL_KNOWN: [(&str, &str); 7] = [
    ("knative.dev/serving/cmd/webhook", "--tls-secret webhook-certs"),
    ("/policy-controller", "--tls-secret webhook-certs"),
    ("longhorn-manager", "--tls-secret longhorn-webhook-tls"),
    ("/pilot", "--ca-secret istio-ca-secret"),
    ("dapr/injector", "--ca-secret dapr-trust-bundle"),
    ("daprio/injector", "--ca-secret dapr-trust-bundle"),
    ("vault-k8s", ""),
];

pub(super) fn advice(manifests: &Manifests, workload: Id, webhook: Container<'_>) -> String {
    let named = webhook.settings().into_iter().find(|setting| {
        let is_of_ca =
            setting.name.contains("secret") && !setting.name.contains("namespace") && suggests_ca(&setting.name);
        is_of_ca && is_dns_subdomain(setting.value)
    });
    match (WELL_KNOWN.iter().find(|(image, _)| webhook.image().contains(image)), named) {
        (Some((_, "")), _) => "by default this webhook keeps its key only in memory, where failopen cannot reach it. \
                               Have its chart mount a certificate from a Secret"
            .to_owned(),
        (Some((_, flag)), _) => format!("with this webhook's default settings, give {flag}"),
        (None, Some(setting)) => format!("if it signs one from the CA in {0}, give --ca-secret {0}", setting.value),
        (None, None) => {
            let secrets = manifests.beside(workload, Kind::Secret).into_iter().take(5);
            let secrets: Vec<_> = secrets.map(|secret| manifests.object(secret).name()).collect();
            let listed =
                if secrets.is_empty() { String::new() } else { format!(" (the input has {})", secrets.join(", ")) };
            format!(
                "if its certificate is in a Secret{listed}, give --tls-secret NAME; if it signs one from a CA in a \
                 Secret, give --ca-secret NAME. A key that is only in memory is out of failopen's reach"
            )
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_gives_the_same_flags() {
        let manual = include_str!("../../../docs/install.md");
        assert_eq!(super::WELL_KNOWN.iter().find(|(_, flag)| !manual.contains(flag)), None);
    }
}
