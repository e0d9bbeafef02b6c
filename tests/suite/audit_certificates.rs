//! What `failopen audit` says of certificates. `cluster/audit.rs` has the apiserver judge the same ones.

use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{BasicConstraints, CertificateParams, ExtendedKeyUsagePurpose, IsCa, KeyPair, SanType};
use serde_json::{Value, json};

use crate::audit::{definition, hook, ids, input, on};
use crate::support::pki::{self, Authority, Pair};
use crate::support::repository;
use crate::support::sidecar::{command, run};

/// Makes a certificate begin and end this many hours from now.
fn valid(from: i64, until: i64) -> impl Fn(&mut CertificateParams) {
    let at = |hours: i64| {
        let span = Duration::from_secs(hours.unsigned_abs() * 3600);
        if hours < 0 { SystemTime::now() - span } else { SystemTime::now() + span }
    };
    move |params| (params.not_before, params.not_after) = (at(from).into(), at(until).into())
}

fn named(host: &'static str) -> impl Fn(&mut CertificateParams) {
    move |params| params.subject_alt_names = vec![SanType::DnsName(host.try_into().unwrap())]
}

/// Each has a name, a `caBundle`, what the webhook serves, and the finding.
pub fn cases() -> Vec<(&'static str, String, Pair, &'static str)> {
    const BAD: &str = "untrusted-certificate";
    const ENDING: &str = "expiring-certificate";
    const YEAR: i64 = 365 * 24;
    let (ca, leaf, other) = (pki::CA.pem(), pki::LEAF.clone(), Authority::new("other"));
    let [ended, ending] = [valid(-YEAR, -1), valid(-YEAR, 48)].map(|it| Authority::below(None, "old", it));
    let middle = Authority::below(Some(&pki::CA), "intermediate", |_| {});
    let below_middle = middle.issue(|_| {});
    let whole_chain = Pair { cert: below_middle.cert.clone() + &middle.pem(), ..below_middle.clone() };
    let (key, mut params) =
        (KeyPair::generate().unwrap(), CertificateParams::new(["hook.default.svc".into()]).unwrap());
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let self_signed = Pair { cert: params.self_signed(&key).unwrap().pem(), key: key.serialize_pem() };
    let for_clients = pki::CA.issue(|it| it.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth]);
    vec![
        ("sound", ca.clone(), leaf.clone(), ""),
        ("the second CA of two", other.pem() + &ca, leaf.clone(), ""),
        ("beside a CA that has ended", ended.pem() + &ca, leaf.clone(), ""),
        ("beside a CA that is ending", ending.pem() + &ca, leaf.clone(), ""),
        ("itself in the bundle", leaf.cert.clone(), leaf.clone(), ""),
        ("self-signed", self_signed.cert.clone(), self_signed, ""),
        ("a wildcard", ca.clone(), pki::CA.issue(named("*.default.svc")), ""),
        ("with its intermediate", ca.clone(), whole_chain, ""),
        ("six days of seven used", ca.clone(), pki::CA.issue(valid(-6 * 24, 24)), ""),
        ("hours of a week left", ca.clone(), pki::CA.issue(valid(-7 * 24, 5)), ENDING),
        ("a week of a year left", ca.clone(), pki::CA.issue(valid(-YEAR, 7 * 24)), ENDING),
        ("from a CA that is ending", ending.pem() + &ca, ending.issue(|_| {}), ENDING),
        ("no bundle", String::new(), leaf.clone(), BAD),
        ("another CA", other.pem(), leaf.clone(), BAD),
        ("another CA of the same name", Authority::new("test CA").pem(), leaf, BAD),
        ("without its intermediate", ca.clone(), below_middle, BAD),
        ("expired", ca.clone(), pki::CA.issue(valid(-48, -1)), BAD),
        ("not yet valid", ca.clone(), pki::CA.issue(valid(24, 48)), BAD),
        ("from a CA that has ended", ended.pem() + &ca, ended.issue(|_| {}), BAD),
        ("another namespace", ca.clone(), pki::CA.issue(named("hook.other.svc")), BAD),
        ("only the long name", ca.clone(), pki::CA.issue(named("hook.default.svc.cluster.local")), BAD),
        ("no names", ca.clone(), pki::CA.issue_version_1(), BAD),
        ("for clients", ca, for_clients, BAD),
    ]
}

/// `operator-serving` and `operator-metrics` are those that the webhook mounts.
pub fn secret(name: &str, Pair { cert, key }: &Pair) -> Value {
    let data = json!({"tls.crt": BASE64_STANDARD.encode(cert), "tls.key": BASE64_STANDARD.encode(key)});
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name, "namespace": "default"}, "data": data})
}

/// A webhook with this bundle, whose configuration has this among its metadata.
fn install(bundle: &str, metadata: &str, secrets: &[Value]) -> String {
    let mut hook = hook("a", json!({"rules": on("example.test", "widgets")}));
    hook["clientConfig"]["caBundle"] = BASE64_STANDARD.encode(bundle).into();
    input(&[hook], secrets).replace(r#"{"name":"a"}"#, &format!(r#"{{"name":"a",{metadata}}}"#))
}

const STORED: &str = r#""uid":"1""#;
const RENDERED: &str = r#""labels":{}"#;

#[test]
fn each_certificate_gets_its_finding_and_none_is_printed() {
    for (name, bundle, pair, expected) in cases() {
        let input = install(&bundle, STORED, &[secret("operator-serving", &pair)]);
        assert_eq!(ids(&input), expected, "{name}");
        let text = run(command(&[]).arg("audit"), &input).stdout;
        let mut words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && !"+/=".contains(letter));
        assert!(words.all(|word| word.len() < 40), "{text}");
    }
}

#[test]
fn sha_1_is_refused_and_a_short_key_is_not() {
    for (file, expected) in [("sha256", ""), ("rsa1024", ""), ("sha1", "untrusted-certificate")] {
        let pem = std::fs::read_to_string(repository(&format!("tests/certificates/{file}.pem"))).unwrap();
        let (leaf, ca) = pem.split_at(pem.rfind("-----BEGIN").unwrap());
        let pair = Pair { cert: leaf.to_owned(), key: String::new() };
        assert_eq!(ids(&install(ca, STORED, &[secret("operator-serving", &pair)])), expected, "{file}");
    }
}

#[test]
fn a_bundle_that_is_filled_in_later_is_no_finding() {
    let (serving, other) = ([secret("operator-serving", &pki::LEAF)], Authority::new("other").pem());
    for placeholder in ["", "\n"] {
        assert_eq!(ids(&install(placeholder, RENDERED, &serving)), "");
        assert_eq!(ids(&install(placeholder, STORED, &[])), "untrusted-certificate");
    }
    assert_eq!(ids(&install(&other, RENDERED, &serving)), "untrusted-certificate");
    assert_eq!(ids(&install(&other, r#""annotations":{"cert-manager.io/inject-ca-from":"a/b"}"#, &serving)), "");
    let by_url = json!({"rules": on("example.test", "widgets"), "clientConfig": {"url": "https://far.example.test"}});
    assert_eq!(ids(&input(&[hook("a", by_url)], &[]).replace(r#"{"name":"a"}"#, r#"{"name":"a","uid":"1"}"#)), "");
}

#[test]
fn a_mounted_certificate_that_serves_something_else_is_no_error() {
    let (ca, other) = (pki::CA.pem(), Authority::new("other"));
    let [foreign, sibling] =
        [&other, &*pki::CA].map(|it| secret("operator-metrics", &it.issue(named("metrics.default.svc"))));
    let signer = secret("operator-serving", &Pair { cert: ca.clone(), key: pki::CA.key() });
    let [mounted, unmounted] = ["operator-serving", "read-through-the-api"].map(|name| secret(name, &pki::LEAF));
    let stale = secret("operator-serving", &other.issue(|_| {}));
    for (secrets, expected) in [
        (vec![foreign.clone(), mounted], ""),
        (vec![sibling, unmounted.clone()], ""),
        (vec![signer], ""),
        (vec![foreign], "untrusted-certificate?"),
        (vec![stale, unmounted], "untrusted-certificate"),
    ] {
        assert_eq!(ids(&install(&ca, STORED, &secrets)), expected, "{secrets:?}");
    }
}

#[test]
fn a_conversion_webhook_is_held_to_the_same() {
    let mut definition = definition("hook");
    let client = definition.pointer_mut("/spec/conversion/webhook/clientConfig").unwrap();
    client["caBundle"] = BASE64_STANDARD.encode(Authority::new("other").pem()).into();
    assert_eq!(ids(&input(&[], &[definition, secret("operator-serving", &pki::LEAF)])), "untrusted-certificate");
}
