//! Whether the apiserver trusts a webhook's certificate, and for how much longer.

use super::availability::effect;
use super::hook::AuditedHook;
use super::report::{Audit, Conclusion, Id, Statement};
use crate::sidecar::tls::{Diagnosis, Flaw, Roots, Validity};
use crate::tools::manifest::{Kind, Object, Secret, Target};

/// Webhooks renew with a tenth of a certificate's lifetime left, or sooner. So this is one that was not renewed.
const LAST_PART_OF_LIFETIME: i64 = 10;

pub(super) fn check(audited: &AuditedHook<'_>, audit: &mut Audit) {
    let roots = Roots::read(&audited.hook.ca_bundle());
    let found = match roots.longest() {
        None => empty_bundle(audited),
        Some(longest) if longest.until < audited.context.now => {
            let problem = format!("the last certificate in its caBundle expired on {}", day(longest.until));
            Some((
                Id::ExpiredCa,
                failing(audited, &problem, "Renew the webhook's certificate, and put its CA in the caBundle"),
            ))
        }
        Some(longest) => {
            let of_pods = audited.targets.iter().filter_map(|target| mounted(audited, &roots, target));
            let of_bundle = expiring(audited, "the last certificate in its caBundle", longest);
            of_pods.chain(of_bundle).min_by_key(|(id, conclusion)| (matches!(conclusion, Conclusion::Unknown(_)), *id))
        }
    };
    if let Some((id, conclusion)) = found {
        audited.report(audit, id, Some(conclusion));
    }
}

/// With no bundle the apiserver goes by the system's CAs, which may know a URL and cannot know a Service.
fn empty_bundle(audited: &AuditedHook<'_>) -> Option<(Id, Conclusion)> {
    let AuditedHook { hook, .. } = audited;
    let is_needed = hook.called_service().is_some() || !hook.ca_bundle().is_empty();
    let cure = "Put the webhook's CA there, or see why whatever injects it has not";
    (is_needed && hook.configuration.has_uid() && (hook.has_rules() || hook.is_conversion()))
        .then(|| (Id::UntrustedCertificate, failing(audited, "its caBundle has no certificate", cure)))
}

/// A container may mount several certificates, or serve one that it does not mount. So any that is trusted will do, and
/// one that is not must have some sign of being the webhook's.
fn mounted(audited: &AuditedHook<'_>, roots: &Roots, target: &Target) -> Option<(Id, Conclusion)> {
    let AuditedHook { hook, context, .. } = audited;
    let (manifests, host) = (context.topology, hook.called_service()?.host());
    if hook.awaits_ca_bundle() {
        return None;
    }
    let pod = manifests.workload(target.workload).pod();
    let names: Vec<_> = pod.secrets_of(manifests.container(target)?).map(|secret| secret.name()).collect();
    let secrets = manifests.beside(target.workload, Kind::Secret).into_iter().map(|id| manifests.object(id));
    let (own, others): (Vec<_>, Vec<_>) = secrets.partition(|secret| names.contains(&secret.name()));
    let diagnose = |secret: &Object<'_>| roots.diagnose(&Secret(secret.0).certificates(), &host, context.now);

    let all = own.iter().flat_map(|secret| diagnose(secret).into_iter().map(move |it| (secret, it)));
    let (secret, Diagnosis { flaw, is_for_service, leaf, issuers }) =
        all.max_by_key(|(_, it)| (it.flaw.is_none(), it.is_for_service, it.issuers.is_some(), it.leaf.until))?;
    let what = format!("the certificate in {secret}");
    let Some(flaw) = flaw else {
        let of_issuer = |&issuer| expiring(audited, &format!("a CA of the certificate in {secret}"), issuer);
        return expiring(audited, &what, leaf).or_else(|| issuers.iter().flatten().find_map(of_issuer));
    };
    let conclusion = match issuers {
        _ if !is_for_service && others.iter().flat_map(diagnose).any(|it| it.flaw.is_none()) => return None,
        None if !is_for_service => Conclusion::Unknown(
            Statement::new("The input has no certificate that fits it")
                .with_fact(format!("its pods mount {secret}, which has neither its name nor its CA")),
        ),
        _ => {
            let (problem, cure) = describe(flaw, &host);
            failing(audited, &format!("{what} {problem}"), cure)
        }
    };
    Some((Id::UntrustedCertificate, conclusion))
}

/// What is wrong with a certificate, and what cures it.
fn describe(flaw: Flaw, host: &str) -> (String, &'static str) {
    match flaw {
        Flaw::UnknownAuthority => ("is not from a CA in the caBundle".to_owned(), "Put its CA in the caBundle"),
        Flaw::Expired(until) => (format!("expired on {}", day(until)), "Renew it"),
        Flaw::NotYetValid(from) => {
            (format!("is not valid until {}", day(from)), "Issue it again, with the right clock")
        }
        Flaw::IssuerExpired(until) => (format!("is from a CA that expired on {}", day(until)), "Renew both"),
        Flaw::WrongName => (format!("lacks the DNS name {host}"), "Issue it with that name in its subjectAltName"),
        Flaw::Sha1 => ("is signed with SHA-1, or a CA in its chain is".to_owned(), "Sign it with SHA-256"),
        Flaw::NotForServers => ("is not for servers".to_owned(), "Issue it with the extended key usage serverAuth"),
    }
}

fn expiring(audited: &AuditedHook<'_>, what: &str, Validity { from, until }: Validity) -> Option<(Id, Conclusion)> {
    let statement = || {
        let problem = "A certificate has under a tenth of its lifetime left. Once it expires, every call fails, and";
        Statement::new(format!("{problem} {}", effect(audited.hook)))
            .with_fact(format!("{what} expires on {}", day(until)))
            .with_cure("See why it has not been renewed")
    };
    (until - audited.context.now < (until - from) / LAST_PART_OF_LIFETIME)
        .then(|| (Id::ExpiringCertificate, Conclusion::Found(statement())))
}

fn failing(audited: &AuditedHook<'_>, fact: &str, cure: &str) -> Conclusion {
    let problem =
        format!("The apiserver does not trust its certificate, so every call fails, and {}", effect(audited.hook));
    Conclusion::Found(Statement::new(problem).with_fact(fact).with_cure(cure))
}

fn day(time: i64) -> String {
    jiff::Timestamp::from_second(time).unwrap_or(jiff::Timestamp::MAX).strftime("%F").to_string()
}
