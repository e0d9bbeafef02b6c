//! What a real apiserver answered, kept so that tests can read a cluster where none is installed.

use std::sync::mpsc;

use serde_json::{Value, json};

use super::http::Message;
use super::sidecar::Volume;
use super::webhook::Webhook;
use super::{kubeconfig, repository};

const FILE: &str = "tests/recordings/cluster.jsonl";

/// Each exchange has a `target`, the `sent` body or null, a `status` and an `answer`.
pub struct Recording(Vec<Value>);

/// A kubeconfig for a server that a test has started.
pub struct Login(Volume);

impl Login {
    pub fn to(server: &Webhook) -> Self {
        Self(Volume::with(&[("config", &kubeconfig(server.port, json!({"token": "abc"})))]))
    }

    pub fn path(&self) -> String {
        self.0.path("config")
    }
}

impl Recording {
    /// Runs `client` against a server that passes each request on to `apiserver`.
    pub fn of(apiserver: impl Fn(&str, &str, &Value) -> Message, client: fn(&Login)) -> Self {
        let (server, (requests, received), mut exchanges) = (Webhook::start(), mpsc::channel(), Vec::new());
        let (done, login) = (requests.clone(), Login::to(&server));
        server.script(move |request| {
            let (reply, replied) = mpsc::channel::<Message>();
            requests.send(Some((request.target().to_owned(), sent(request), reply))).unwrap();
            replied.recv().unwrap()
        });
        let client = std::thread::spawn(move || (std::panic::catch_unwind(|| client(&login)), done.send(None)).0);
        while let Some((target, sent, reply)) = received.recv().unwrap() {
            let answer = apiserver(if sent.is_null() { "GET" } else { "POST" }, &target, &sent);
            let is_read = |line: &&str| {
                line.starts_with("process_start")
                    || (line.starts_with("apiserver_admission_webhook") && !line.contains("le="))
            };
            let metrics = || answer.text().lines().filter(is_read).collect::<Vec<_>>().join("\n").into();
            let mut body: Value = if target == "/metrics" { metrics() } else { answer.json() };
            // The apiserver's own roles would be half of the file.
            let is_built_in = |item: &Value| item["metadata"]["labels"]["kubernetes.io/bootstrapping"].is_string();
            body.get_mut("items")
                .and_then(Value::as_array_mut)
                .into_iter()
                .for_each(|it| it.retain(|it| !is_built_in(it)));
            let exchange = json!({"target": target, "sent": sent, "status": answer.status(), "answer": body});
            reply.send(response(&exchange)).unwrap();
            exchanges.extend((!exchanges.contains(&exchange)).then_some(exchange));
        }
        client.join().unwrap().unwrap();
        Self(exchanges)
    }

    pub fn read() -> Self {
        let text = std::fs::read_to_string(repository(FILE)).unwrap();
        Self(text.lines().map(|line| serde_json::from_str(line).unwrap()).collect())
    }

    pub fn save(&self) {
        std::fs::write(repository(FILE), self.0.iter().map(|it| it.to_string() + "\n").collect::<String>()).unwrap();
    }

    /// The same, but a request with this in its target is forbidden.
    pub fn forbidding(mut self, part: &str) -> Self {
        let matching = self.0.iter_mut().filter(|it| it["target"].as_str().unwrap().contains(part));
        assert!(matching.map(|it| it["status"] = 403.into()).count() > 0);
        self
    }

    /// Gives each list an item at a time, since a page may be shorter than its limit.
    pub fn serve(&self) -> (Webhook, Login) {
        let (server, exchanges) = (Webhook::start(), self.0.clone());
        server.script(move |request| {
            let (target, page) = request.target().split_once("&continue=").unwrap_or((request.target(), "0"));
            let is_it = |it: &&Value| it["target"] == target && it["sent"] == sent(request);
            let Some(mut exchange) = exchanges.iter().find(is_it).cloned() else {
                return Message::response(500, json!({"message": "not recorded: see docs/development.md"}).to_string());
            };
            if let Some(items) = exchange["answer"]["items"].as_array().cloned() {
                let page: usize = page.parse().unwrap();
                exchange["answer"]["items"] = items.get(page).into_iter().cloned().collect();
                exchange["answer"]["metadata"]["continue"] =
                    (page + 1 < items.len()).then(|| (page + 1).to_string()).into();
            }
            response(&exchange)
        });
        let login = Login::to(&server);
        (server, login)
    }
}

fn sent(request: &Message) -> Value {
    serde_json::from_slice(&request.body).unwrap_or_default()
}

fn response(exchange: &Value) -> Message {
    let body = exchange["answer"].as_str().map_or_else(|| exchange["answer"].to_string(), str::to_owned);
    Message::response(serde_json::from_value(exchange["status"].clone()).unwrap(), body)
}
