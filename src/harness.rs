//! What this package's own examples, benchmarks, fuzz targets and tests need. Settings are the environment's
//! variables, as pairs.

use std::net::SocketAddr;
use std::sync::Arc;

use crate::cli;
use crate::policy::{self, yaml};
use crate::sidecar::config::{Judging, Settings};
use crate::sidecar::server::{Server, StartError};
use crate::tools::{inject, status};
use crate::verdict::envelope::Answer;
use crate::verdict::json::{Json, Scan, Token};
use crate::verdict::types;

/// Starts the proxy on the current runtime, and returns where it listens.
pub fn spawn(settings: &[(&str, &str)]) -> Result<SocketAddr, String> {
    let settings = Settings::parse(&lookup(settings)).map_err(|errors| errors.join("\n"))?;
    let server = Server::bind(settings).map_err(|error| match error {
        StartError::Settings(errors) => errors.join("\n"),
        StartError::Listen(error) => error,
    })?;
    let address = server.address().map_err(|error| error.to_string())?;
    tokio::spawn(server.run(std::future::pending()));
    Ok(address)
}

/// The lines that `failopen status` prints for the proxy with this admin address.
pub async fn status(admin: SocketAddr) -> Result<Vec<String>, String> {
    status::fetch(admin).await.map(|status| cli::status::render(&status, None)).map_err(|error| error.to_string())
}

/// The rules, the verdict and the policy, without a network.
pub struct Judge(Arc<policy::Judge>);

/// What the proxy would do with an answer, by its metric labels.
#[derive(Debug)]
#[non_exhaustive]
pub struct Judgement {
    pub outcome: &'static str,
    pub reason: &'static str,
    /// The words for the fault, if there is one.
    pub fault: Option<String>,
}

impl Judge {
    pub fn new(settings: &[(&str, &str)]) -> Result<Self, String> {
        Judging::parse(&lookup(settings)).map(|judging| Self(judging.judge.into())).map_err(|errors| errors.join("\n"))
    }

    /// `None` if the request is no review.
    pub fn judge(&self, request: &[u8], status: u16, body: &[u8]) -> Option<Judgement> {
        let (choice, assessment) = self.0.judge("/", request, Answer { status, ..Answer::ok(body) })?;
        let (outcome, fault) =
            (choice.policy.action(&assessment).outcome(), assessment.fault().map(ToString::to_string));
        Some(Judgement { outcome, reason: assessment.reason().label(), fault })
    }
}

/// The embedded type table, from the OpenAPI v3 documents of the newest and the oldest supported apiserver.
pub fn type_table(newest: &[String], oldest: &[String]) -> Option<String> {
    fn scan(documents: &[String]) -> Option<Vec<Vec<Token<'_>>>> {
        documents.iter().map(|text| Scan::STRICT.read(text).ok()).collect()
    }
    fn roots<'a>(documents: &'a [Vec<Token<'a>>]) -> Vec<Json<'a>> {
        documents.iter().map(|tokens| Json(tokens)).collect()
    }
    Some(types::compile(&roots(&scan(newest)?), &roots(&scan(oldest)?)))
}

/// The documents of a stream, as `inject` reads them.
pub fn read_yaml(text: &str) -> Result<Vec<serde_json::Value>, String> {
    Ok(yaml::read(text).map_err(|error| error.to_string())?.into_iter().map(|document| document.value).collect())
}

/// Injects, injects again, and undoes. Says whether anything was injected, or which promise was broken.
pub fn inject_round_trip(text: &str, standalone: bool) -> Result<bool, String> {
    let options =
        inject::Options { image: Some("failopen".to_owned()), standalone, switch_service: true, ..Default::default() };
    let read = |text: &str| yaml::read(text).map_err(|error| format!("{error}, in:\n{text}"));
    let inject = |text: &str| {
        inject::output(
            &inject::Source { text: text.to_owned(), documents: read(text)?, ..Default::default() },
            options.clone(),
        )
    };
    let undo = |text: &str| {
        let values = read_yaml(&inject::uninject(text, &read(text)?)?.0)?;
        Ok::<Vec<_>, String>(values.into_iter().filter(|value| !value.is_null()).collect())
    };
    let text = &yaml::replace_lone_cr(text);
    let Ok(once) = inject(text) else { return Ok(false) };
    if inject(&once)? != once {
        return Err(format!("a second run changed:\n{once}"));
    }
    if undo(&once)? != undo(text)? {
        return Err(format!("uninject did not restore:\n{text}"));
    }
    Ok(once != *text)
}

fn lookup<'a>(settings: &'a [(&str, &str)]) -> impl Fn(&str) -> Option<String> + 'a {
    |name| settings.iter().rfind(|(key, _)| *key == name).map(|(_, value)| (*value).to_owned())
}
