//! `CAPTURE_DIR`: the last bad patches, each with its review, for the webhook's author.
//!
//! These hold the values of objects, so they go to files of the container's own and nowhere else.

use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::log::Occasional;
use crate::verdict::json;
use crate::verdict::review::{Reach, Review};

const MAX_FILES: usize = 20;
/// The most bytes of captures in the folder.
pub(crate) const MAX_STORED: usize = 16 << 20;
/// The most bytes of captures that may be waiting to be written.
const MAX_QUEUED: usize = 8 << 20;
const PREFIX: &str = "capture-";
/// The kinds whose objects are credentials.
const NEVER: [&str; 3] = ["Secret", "TokenRequest", "TokenReview"];

pub(crate) struct Captures {
    queue: mpsc::Sender<Capture>,
    room: Arc<Semaphore>,
}

struct Capture {
    request: Vec<u8>,
    answer: Vec<u8>,
    _room: OwnedSemaphorePermit,
}

/// Its parts stay as they were written, since a verdict can depend on their spelling.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct AdmissionReview<'t> {
    #[serde(borrow)]
    kind: Option<&'t RawValue>,
    api_version: Option<&'t RawValue>,
    request: Option<&'t RawValue>,
    response: Option<&'t RawValue>,
}

impl Captures {
    pub fn start(folder: PathBuf) -> Self {
        let (queue, waiting) = mpsc::channel::<Capture>();
        std::thread::spawn(move || {
            let warning = Occasional::default();
            for error in
                waiting.into_iter().filter_map(|capture| store(&folder, &capture).err()).filter(|_| warning.is_due())
            {
                tracing::warn!(%error, "cannot write to FAILOPEN_CAPTURE_DIR");
            }
        });
        Self { queue, room: Arc::new(Semaphore::new(MAX_QUEUED)) }
    }

    /// Never waits: if the disk is behind, this one is lost. It is copied, so that it holds none of `MAX_BUFFERED`.
    pub fn offer(&self, request: &[u8], answer: &[u8]) {
        let size = u32::try_from(request.len() + answer.len()).unwrap_or(u32::MAX);
        if let Ok(_room) = self.room.clone().try_acquire_many_owned(size) {
            let _ = self.queue.send(Capture { request: request.into(), answer: answer.into(), _room });
        }
    }
}

/// The folder's captures, the newest first.
pub(crate) fn list(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let names = std::fs::read_dir(folder)?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let mut paths: Vec<_> = names
        .filter(|name| name.starts_with(PREFIX) && name.ends_with(".json"))
        .map(|name| folder.join(name))
        .collect();
    paths.sort_by(|a, b| b.cmp(a));
    Ok(paths)
}

fn store(folder: &Path, capture: &Capture) -> io::Result<()> {
    let Some(text) = render(capture) else { return Ok(()) };
    std::fs::create_dir_all(folder)?;
    // Old captures are deleted before the new one is written, since the disk may be full of them.
    let mut stored = text.len() as u64;
    for (index, path) in list(folder)?.into_iter().enumerate() {
        stored += path.metadata()?.len();
        if index + 1 >= MAX_FILES || stored > MAX_STORED as u64 {
            std::fs::remove_file(path)?;
        }
    }
    let partial = folder.join(".partial");
    let mut file = std::fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(&partial)?;
    file.write_all(&text)?;
    std::fs::rename(
        partial,
        folder.join(format!("{PREFIX}{}.json", jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%.9fZ"))),
    )
}

fn render(Capture { request, answer, .. }: &Capture) -> Option<Vec<u8>> {
    let (request, answer) = (json::lossy(request), json::lossy(answer));
    let review = Review::read(&request, Reach::Attributes).ok()?;
    if NEVER.contains(&&*review.gvk().kind) || review.field("resource").get("resource").is("secrets") {
        return None;
    }
    let response = serde_json::from_str::<AdmissionReview<'_>>(&answer).ok()?.response;
    let text = serde_json::to_string(&AdmissionReview { response, ..serde_json::from_str(&request).ok()? }).ok()?;
    // A line break in JSON is never inside a string.
    Some((text.replace(['\r', '\n'], " ") + "\n").into())
}
