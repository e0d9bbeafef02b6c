//! The sidecar's image: the one that `--image` names, or else that of the release.

use crate::tools::manifest::{Kind, Manifests};
use crate::tools::shell::is_hidden;

/// `release/compile` sets this, as `REPOSITORY:VERSION`. A build from source has none.
pub(crate) const RELEASE_IMAGE: Option<&str> = option_env!("FAILOPEN_RELEASE_IMAGE");

pub(super) fn check(given: Option<&str>) -> Result<(), &'static str> {
    match given.or(RELEASE_IMAGE) {
        None => Err("give --image: a build from source has no image of its own. To make one, run \
                     `release/build FOLDER REPOSITORY` in the source tree, and push it as docs/install.md says"),
        Some(image) if image.is_empty() || image.contains(|c: char| c.is_whitespace() || is_hidden(c)) => {
            Err("--image must be an image's name, with no white space")
        }
        Some(_) => Ok(()),
    }
}

/// The release's image must not replace one from a mirror unasked, since the nodes may reach no other registry.
pub(super) fn check_no_mirror(manifests: &Manifests, release: &str) -> Result<(), String> {
    let repository = release.rsplit_once(':').map_or(release, |(repository, _)| repository);
    // A template has the sidecar as JSON, and an admission policy as CEL. Both put its image in double quotes.
    let has_other_image = |spec: String| {
        spec.contains("FAILOPEN_UPSTREAM")
            && ![':', '@'].iter().any(|end| spec.contains(&format!("\"{repository}{end}")))
    };
    let ids = manifests.ids().filter(|&id| matches!(manifests.kind(id), Some(Kind::Workload | Kind::AdmissionPolicy)));
    let mut objects = ids.map(|id| manifests.object(id));
    match objects.find(|object| object.0.get("spec").is_some_and(|spec| has_other_image(spec.to_string()))) {
        Some(object) => Err(format!(
            "{object} has a failopen image that is not from {repository}. Give --image, with your copy of {release} or \
             with that image itself"
        )),
        None => Ok(()),
    }
}
