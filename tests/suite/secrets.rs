//! Which Secret `inject` takes, suggests and refuses.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::support::chart::{
    chart, hook, next_command, object, plain, run_next, secret, secret_volume, served_secret, service, text, unmounted,
};
use crate::support::manifest::{inject, objects, try_inject, uninject};
use crate::support::pki::{self, Authority};

/// The Secret that is taken with no flag.
fn taken(input: &str) -> Option<String> {
    let output = try_inject(input, &[]);
    let name = || served_secret(&output.stdout, "hook", "failopen")["secretName"].as_str().unwrap().to_owned();
    (output.code == 0).then(name)
}

/// The flags that a refusal adds.
#[track_caller]
fn suggested(input: &str, flags: &[&str]) -> String {
    let refusal = try_inject(input, flags);
    assert!(refusal.code == 1 && refusal.bytes.is_empty(), "{}", refusal.stderr);
    let Some(command) = next_command(&refusal) else { return String::new() };
    run_next(&refusal, input);
    command.strip_prefix("failopen inject --image failopen:1").unwrap().trim().replace('\'', "")
}

fn certificate(name: &str, host: &str) -> Value {
    object("cert-manager.io/v1", "Certificate", name, json!({"spec": {"secretName": name, "dnsNames": [host]}}))
}

fn mounting(volumes: &[Value]) -> String {
    let mount =
        |volume: &Value| json!({"name": volume["name"], "mountPath": format!("/{}", volume["name"].as_str().unwrap())});
    let mounts: Vec<_> = volumes.iter().map(mount).collect();
    text(&chart("hook", json!({"volumeMounts": mounts}), json!({"volumes": volumes})), &[])
}

#[test]
fn an_optional_secret_is_taken_if_it_is_the_only_one_and_may_be_the_webhooks() {
    let optional = |name| secret_volume(name, name, true);
    let only = mounting(&[optional("serving-tls")]);
    assert_eq!(taken(&only).unwrap(), "serving-tls");
    assert!(inject(&only, &[]).stderr.contains("covered if the optional Secret serving-tls comes to hold"));
    assert_eq!(taken(&mounting(&[optional("pair")])).unwrap(), "pair");
    assert_eq!(taken(&mounting(&[optional("tls"), json!({"name": "certs", "emptyDir": {}})])).unwrap(), "tls");
    assert_eq!(suggested(&mounting(&[secret_volume("settings", "settings", false)]), &[]), "");
    assert_eq!(suggested(&mounting(&[optional("tls"), optional("settings")]), &[]), "--tls-secret tls");
    for volumes in [&[optional("a-tls"), optional("b-tls")][..], &[optional("grpc-tls")], &[optional("webhook-token")]]
    {
        assert_eq!(suggested(&mounting(volumes), &[]), "", "{volumes:?}");
    }
}

#[test]
fn a_secret_that_a_setting_names_is_taken_unless_it_is_for_something_else() {
    let variable = |name: &str, value: &str| json!({"env": [{"name": name, "value": value}]});
    let table = [
        (json!({"args": ["--caSecretName=root", "--tlsSecretName=pair"]}), true),
        (json!({"args": ["--webhook-secret-name", "pair"]}), true),
        (json!({"args": ["--tls-secret=$(POD_NAMESPACE)/pair"]}), true),
        (json!({"args": ["--cert-secret=$(NAME)"], "env": [{"name": "NAME", "value": "pair"}]}), true),
        (
            json!({"args": ["--metrics-tls-secret=other", "--cert-secret-name=pair", "--cert-secret-namespace=demo"]}),
            true,
        ),
        (variable("HOOK_TLS_SECRET_NAME", "pair"), true),
        (variable("ACME_ADMISSION_CERTIFICATE_SECRET_NAME", "pair"), true),
        (json!({"args": ["--cert-secret-name=pair", "--cert-secret-namespace=elsewhere"]}), false),
        (json!({"args": ["--database-tls-secret=pair"]}), false),
        (json!({"args": ["--slack-webhook-secret-name=pair"]}), false),
        (json!({"args": ["--image-pull-secret=pair", "--tls-secret-key=pair"]}), false),
        (variable("WEBHOOK_SECRET", "pair"), false),
    ];
    for (container, is_taken) in table {
        let input = text(&unmounted("hook", container.clone()), &[]);
        assert_eq!(taken(&input).as_deref(), is_taken.then_some("pair"), "{container}");
        let report = try_inject(&input, &[]).stderr;
        assert!(if is_taken { report.contains("): covered\n") } else { !report.contains("pair") }, "{report}");
    }
}

#[test]
fn a_named_secret_goes_before_a_copy_or_a_guess_and_after_the_volume_that_the_webhook_is_told_to_read() {
    let with = |args: &[&str], pod: Value| text(&chart("hook", json!({"args": args}), pod), &[]);
    let copy = json!({"volumes": [{"name": "tls", "emptyDir": {}}], "securityContext": {"runAsUser": 0}});
    assert_eq!(taken(&with(&["--cert-dir=/tls", "--webhook-secret-name=pair"], copy)).unwrap(), "pair");
    assert_eq!(taken(&with(&["--webhook-secret-name=pair"], json!({}))).unwrap(), "pair");
    assert_eq!(taken(&with(&["--cert-dir=/tls", "--webhook-secret-name=pair"], json!({}))).unwrap(), "hook-tls");
}

#[test]
fn the_likeliest_secret_of_the_input_is_suggested_and_never_taken() {
    let bare = unmounted("hook", json!({}));
    let job = json!({"spec": {"template": {"spec": {"containers": [{"args": ["--secret-name=hook-admission"]}]}}}});
    let table = [
        (vec![secret("db-tls", json!({})), secret("webhook-certs", json!({}))], "--tls-secret webhook-certs"),
        (vec![certificate("webhook-tls", "other.demo.svc")], ""),
        (vec![object("batch/v1", "Job", "create", job)], "--tls-secret hook-admission"),
        (vec![secret("hook-ca", json!({}))], "--ca-secret hook-ca"),
        (
            vec![secret("hook-tls", json!({"tls.crt": "", "tls.key": "", "token": "x"}))],
            "--tls-secret hook-tls:tls.crt:tls.key",
        ),
        (vec![secret("hook-ca", json!({"ca.crt": "-----BEGIN CERTIFICATE-----"}))], ""),
        (vec![secret("a-tls", json!({})), secret("b-tls", json!({}))], ""),
        (vec![secret("settings", json!({})), secret("metrics-tls", json!({}))], ""),
    ];
    for (more, flags) in table {
        assert_eq!(suggested(&text(&bare, &more), &[]), flags, "{more:?}");
    }
    let unknown = try_inject(text(&bare, &[]), &[]).stderr;
    assert!(unknown.contains("only the cluster knows") && unknown.contains("--live"), "{unknown}");
}

#[test]
fn a_secret_with_a_credential_is_never_suggested_or_mounted() {
    let read =
        json!({"env": [{"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "webhook-tls", "key": "apiKey"}}}]});
    let table = [
        (json!({}), vec![secret("webhook-tls", json!({"api-key": ""}))]),
        (json!({}), vec![object("v1", "Secret", "webhook-tls", json!({"data": {"config.yaml": "eA=="}}))]),
        (json!({}), vec![object("v1", "Secret", "webhook-tls", json!({"type": "kubernetes.io/dockerconfigjson"}))]),
        (json!({"args": ["--webhook-secret-name=webhook-tls"]}), vec![secret("webhook-tls", json!({"password": "x"}))]),
        (read, vec![]),
    ];
    for (container, more) in table {
        let input = text(&unmounted("hook", container), &more);
        assert!(!try_inject(&input, &[]).stderr.contains("webhook-tls"), "{input}");
        for flag in ["--tls-secret", "--ca-secret"] {
            assert_eq!(suggested(&input, &[flag, "webhook-tls"]), "", "{input}");
        }
    }
    let naming = unmounted("hook", json!({"args": ["--tls-secret=all"]}));
    let mixed = secret("all", json!({"tls.crt": "", "tls.key": "", "api-key": "x"}));
    assert_eq!(suggested(&text(&naming, &[mixed]), &[]), "--tls-secret all:tls.crt:tls.key");
    let login = secret("login", json!({"api-key": "hunter2"}));
    let refusal = try_inject(text(&plain(), std::slice::from_ref(&login)), &["--tls-secret", "login:api-key:api-key"]);
    assert_eq!(next_command(&refusal), Some("failopen inject --image failopen:1"));
    assert!(refusal.stderr.contains("it has the key api-key") && !refusal.stderr.contains("hunter2"));
    let own = chart("hook", json!({}), json!({"volumes": [secret_volume("tls", "login", true)]}));
    assert_eq!(taken(&text(&own, &[login])), None);
}

#[test]
fn a_folder_of_the_nodes_is_not_taken_for_the_certificate() {
    let refusal = try_inject(mounting(&[json!({"name": "ssl-certs", "hostPath": {"path": "/etc/ssl/certs"}})]), &[]);
    assert!(refusal.stderr.contains("no certificate volume found"), "{}", refusal.stderr);
}

#[test]
fn each_service_gets_its_own_secret() {
    let two = [unmounted("first", json!({})), unmounted("second", json!({}))].concat();
    let served =
        |output: &str| ["first", "second"].map(|name| served_secret(output, name, "failopen")["secretName"].take());
    let input = text(&two, &[]);
    let once = inject(&input, &["--tls-secret", "first=a", "--ca-secret", "demo/second:443=b"]).stdout;
    assert_eq!(served(&once), ["a", "b"]);
    assert_eq!(inject(&once, &[]).stdout, once);
    assert_eq!(served(&inject(&once, &["--tls-secret", "second=c"]).stdout), ["a", "c"]);

    let refusal = try_inject(&input, &["--tls-secret", "second-pair"]);
    assert!(refusal.code == 1 && refusal.stderr.contains("give --tls-secret first=NAME"), "{}", refusal.stderr);
    let with_secrets = text(&two, &[secret("first-tls", json!({})), secret("second-tls", json!({}))]);
    assert_eq!(suggested(&with_secrets, &[]), "--tls-secret first=first-tls --tls-secret second=second-tls");
    assert_eq!(
        suggested(&with_secrets, &["--tls-secret", "second-tls"]),
        "--tls-secret second-tls --tls-secret first=first-tls"
    );
    // The second webhook lacks a certificate, but this CA is the first one's.
    let signing =
        [chart("first", json!({"args": ["--ca-secret-name=root"]}), json!({})), unmounted("second", json!({}))];
    let refusal = try_inject(text(&signing.concat(), &[]), &["--ca-secret", "root"]);
    assert!(refusal.code == 1 && refusal.stderr.contains("give --tls-secret second=NAME"), "{}", refusal.stderr);
    assert_eq!(try_inject(&input, &["--tls-secret", "a", "--tls-secret", "b"]).code, 2);
    assert!(try_inject(&input, &["--tls-secret", "third=a"]).stderr.contains("third, which is not in the input"));
}

#[test]
fn two_ports_of_one_container_can_have_two_secrets() {
    let ports = json!([{"name": "https", "containerPort": 9443}, {"name": "other", "containerPort": 9444}]);
    let mounts = json!([{"name": "tls", "mountPath": "/tls"}, {"name": "more", "mountPath": "/more"}]);
    let volumes = [secret_volume("tls", "hook-tls", false), secret_volume("more", "second-tls", false)];
    let container = json!({"ports": ports, "volumeMounts": mounts, "args": ["--cert-dir=/tls"]});
    let input = text(
        &chart("hook", container, json!({"volumes": volumes})),
        &[service("second", "hook", 9444), hook("second")],
    );
    assert_eq!(inject(&input, &[]).stderr.matches("covered if ports 9443 and 9444 serve the same").count(), 2);

    let once = inject(&input, &["--tls-secret", "second=second-tls"]);
    let served = ["failopen", "failopen-2"].map(|name| served_secret(&once.stdout, "hook", name)["secretName"].take());
    assert_eq!(served, ["hook-tls", "second-tls"]);
    let conditions: Vec<_> = once.stderr.lines().filter_map(|line| Some(line.split_once("covered if ")?.1)).collect();
    assert_eq!(conditions, ["firewalls admit the apiserver to port 10251"]);
    assert_eq!(inject(&once.stdout, &[]).stdout, once.stdout);
    assert_eq!(objects(&uninject(&once.stdout).stdout), objects(&input));
}

#[test]
fn evidence_outweighs_names_in_the_designs_order() {
    let pair = |name, authority: &Authority| {
        let pki::Pair { cert, key } = authority.issue_to("hook.demo.svc");
        secret(name, json!({"tls.crt": cert, "tls.key": key}))
    };
    let mut objects = chart("hook", json!({"args": ["--webhook-secret-name=named"]}), json!({}));
    objects[2]["webhooks"][0]["clientConfig"]["caBundle"] = BASE64_STANDARD.encode(pki::CA.pem()).into();
    objects.extend([pair("webhook-tls", &Authority::new("other CA")), certificate("elsewhere", "other.demo.svc")]);
    assert_eq!(taken(&text(&objects, &[])).unwrap(), "named");
    for (stronger, name) in [(certificate("issued", "hook.demo.svc"), "issued"), (pair("x", &pki::CA), "x")] {
        objects.push(stronger);
        let output = inject(&text(&objects, &[]), &[]).stdout;
        assert_eq!(served_secret(&output, "hook", "failopen")["secretName"], name);
        assert_eq!(inject(&output, &[]).stdout, output);
    }
}

#[test]
fn a_certificate_whose_keystore_alone_is_mounted_needs_no_flag() {
    let items = json!([{"key": "keystore.p12", "path": "keystore.p12"}]);
    let volumes = json!({"volumes": [{"name": "tls", "secret": {"secretName": "issued", "items": items}}]});
    let output = inject(&text(&chart("hook", json!({}), volumes), &[certificate("issued", "hook.demo.svc")]), &[]);
    assert_eq!(served_secret(&output.stdout, "hook", "failopen"), json!({"secretName": "issued", "optional": true}));
    assert!(output.stderr.contains("): covered\n"), "{}", output.stderr);
}

#[test]
fn a_file_is_a_ca_only_if_a_whole_word_says_so() {
    for (name, is_taken) in [("capsule", true), ("keycloak", true), ("cache-root2", true), ("root-ca", false)] {
        let items = [["tls.crt", "crt"], ["tls.key", "key"]]
            .map(|[key, end]| json!({"key": key, "path": format!("{name}.{end}")}));
        let input = mounting(&[json!({"name": "certs", "secret": {"secretName": "pair", "items": items}})]);
        assert_eq!(taken(&input).is_some(), is_taken, "{name}");
    }
}

#[test]
fn an_empty_secret_is_no_proof_unless_the_webhook_is_told_to_read_it() {
    for (container, outcome) in [
        (json!({}), "): covered if the Secret hook-tls comes to hold"),
        (json!({"args": ["--cert-dir=/tls"]}), "): covered\n"),
    ] {
        for data in [json!({}), json!({"tls.crt": "", "tls.key": ""})] {
            let input = text(&chart("hook", container.clone(), json!({})), &[secret("hook-tls", data)]);
            assert!(inject(&input, &[]).stderr.contains(outcome), "{}", inject(&input, &[]).stderr);
        }
    }
}
