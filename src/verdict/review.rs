//! The request: an AdmissionReview, read no further than the caller needs.

use std::borrow::Cow;
use std::sync::LazyLock;

use memchr::memmem::Finder;

use super::json::{self, Json, Kind, Scan, ScanError, Token};

/// The apiserver has written a review's operation by this byte, unless its names are very long.
pub(super) const ATTRIBUTES_END: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Version {
    V1,
    V1beta1,
}

impl Version {
    pub fn api_version(self) -> &'static str {
        match self {
            Self::V1 => "admission.k8s.io/v1",
            Self::V1beta1 => "admission.k8s.io/v1beta1",
        }
    }
}

/// What it takes to read an answer's envelope, and to write one.
#[derive(Clone, Debug)]
pub(crate) struct Head {
    pub version: Version,
    pub uid: String,
}

impl Head {
    /// `None` if the body is no AdmissionReview.
    pub fn read(body: &[u8]) -> Option<Head> {
        Self::from_first_bytes(body).or_else(|| Review::read(&json::lossy(body), Reach::Attributes).ok()?.head())
    }

    /// The apiserver always starts a review in the same way.
    pub fn from_first_bytes(body: &[u8]) -> Option<Head> {
        let rest = body.strip_prefix(br#"{"kind":"AdmissionReview","apiVersion":"admission.k8s.io/v1"#)?;
        let (version, rest) = rest.strip_prefix(b"beta1").map_or((Version::V1, rest), |rest| (Version::V1beta1, rest));
        let rest = rest.strip_prefix(br#"","request":{"uid":""#)?;
        let (uid, rest) = rest.split_at_checked(memchr::memchr2(b'"', b'\\', rest)?)?;
        rest.starts_with(b"\"").then(|| Head { version, uid: json::lossy(uid).into_owned() })
    }
}

/// How much of a review to read.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reach {
    /// Neither object.
    Attributes,
    /// The new object, less the bulk of each container, which no rule for another container looks at.
    Outline,
    /// The new object, less its `managedFields`.
    Object,
    /// Both objects, less their `managedFields`.
    BothObjects,
}

pub(crate) struct Review<'a> {
    tokens: Vec<Token<'a>>,
}

impl<'a> Review<'a> {
    /// What the request is for: its kind, resource, name, namespace and operation. The apiserver writes those first,
    /// and `userInfo` next, so the rest is left alone. `None` for a review in any other form.
    pub fn read_target(body: &'a [u8]) -> Option<Self> {
        static USER_INFO: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(r#","userInfo":{"username":"#));
        let start = body.get(..USER_INFO.find(body.get(..ATTRIBUTES_END).unwrap_or(body))?)?;
        let this = Self { tokens: Scan::TRUSTED.read_start(str::from_utf8(start).ok()?) };
        let (last_key, _) = Json(&this.tokens).get("request").members().last()?;
        (last_key.is("operation") && this.field("requestResource").exists()).then_some(this)
    }

    pub fn read(text: &'a str, reach: Reach) -> Result<Self, ScanError> {
        let unread: &[_] = match reach {
            Reach::Attributes => &[(2, "object"), (2, "oldObject")],
            Reach::Outline => &[
                (2, "oldObject"),
                (2, "requestKind"),
                (2, "requestResource"),
                (2, "userInfo"),
                (2, "options"),
                (4, "managedFields"),
                (4, "tolerations"),
                (6, "env"),
                (6, "resources"),
                (6, "livenessProbe"),
                (6, "readinessProbe"),
                (8, "env"),
            ],
            Reach::Object => &[(2, "oldObject"), (4, "managedFields")],
            Reach::BothObjects => &[(4, "managedFields")],
        };
        Ok(Self { tokens: Scan { unread, ..Scan::TRUSTED }.read(text)? })
    }

    /// As much of the attributes and of the object's metadata as there is in a review that may be cut off.
    pub fn read_start(text: &'a str) -> Self {
        let unread = &[(3, "spec"), (3, "status"), (3, "data"), (4, "managedFields")];
        Self { tokens: Scan { unread, ..Scan::TRUSTED }.read_start(text) }
    }

    pub fn head(&self) -> Option<Head> {
        let root = Json(&self.tokens);
        let version =
            [Version::V1, Version::V1beta1].into_iter().find(|v| root.get("apiVersion").is(v.api_version()))?;
        let uid = self.field("uid");
        (root.get("kind").is("AdmissionReview") && uid.kind() == Kind::String)
            .then(|| Head { version, uid: uid.text().into_owned() })
    }

    /// A field of `request`.
    pub fn field(&self, name: &str) -> Json<'_> {
        Json(&self.tokens).get("request").get(name)
    }

    pub fn gvk(&self) -> Gvk<'_> {
        let kind = self.field("kind");
        Gvk { group: kind.get("group").text(), version: kind.get("version").text(), kind: kind.get("kind").text() }
    }

    /// The resource as RBAC writes it, less the group: `pods` or `pods/status`.
    pub fn resource(&self) -> String {
        let resource = self.field("resource").get("resource").text();
        match &*self.field("subResource").text() {
            "" => resource.into_owned(),
            subresource => format!("{resource}/{subresource}"),
        }
    }

    /// Scans an `oldObject` that was left unread.
    pub fn scan_old_object(&self) -> Result<Vec<Token<'_>>, ScanError> {
        match self.field("oldObject") {
            old if old.kind() == Kind::Unread => {
                Scan { unread: &[(2, "managedFields")], ..Scan::TRUSTED }.read(old.raw())
            }
            old => Ok(old.0.to_vec()),
        }
    }
}

/// The group, version and kind of the reviewed object.
pub(crate) struct Gvk<'a> {
    pub group: Cow<'a, str>,
    pub version: Cow<'a, str>,
    pub kind: Cow<'a, str>,
}

impl Gvk<'_> {
    /// The group and version whose OpenAPI document has this kind. One that is only ever a subresource is published
    /// with the resources that have it, and the core group has one of each.
    pub fn published_in(&self) -> (&str, &str) {
        match (&*self.group, &*self.kind) {
            ("autoscaling", "Scale") | ("policy", "Eviction") | ("authentication.k8s.io", "TokenRequest") => ("", "v1"),
            _ => (&self.group, &self.version),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_target_is_read_from_the_start_of_every_recorded_review() {
        for line in include_str!("../../tests/cases/reviews.jsonl").lines() {
            let text = serde_json::from_str::<serde_json::Value>(line).unwrap()["review"].to_string();
            let (start, whole) = (Review::read_target(text.as_bytes()), Review::read(&text, Reach::Attributes));
            let [start, whole] = [start.unwrap(), whole.unwrap()].map(|review| {
                let names = ["name", "namespace", "operation"].map(|field| review.field(field).text().into_owned());
                (names, review.resource().to_string(), review.gvk().kind.into_owned())
            });
            assert_eq!(start, whole);
        }
    }

    #[test]
    fn a_review_in_another_order_is_not_taken_at_its_start() {
        let text = r#"{"request":{"requestResource":{},"userInfo":{"username":"a"},"operation":"DELETE"}}"#;
        assert!(Review::read_target(text.as_bytes()).is_none());
    }
}
