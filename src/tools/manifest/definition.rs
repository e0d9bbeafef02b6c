//! A CustomResourceDefinition.

use serde_json::Value;

use super::value::{at, list, text, texts, views};

views! {
    Definition;
}

impl<'v> Definition<'v> {
    pub fn group(self) -> &'v str {
        text(self.0, "/spec/group")
    }

    /// The kind that it defines.
    pub fn kind(self) -> &'v str {
        text(self.0, "/spec/names/kind")
    }

    /// Its conversion webhook. `None` also if that is never called, because all objects are served and stored in one
    /// version.
    pub(super) fn conversion_webhook(self) -> Option<&'v Value> {
        let in_use =
            list(self.0, "/spec/versions").filter(|it| at(it, "/served") != false || at(it, "/storage") == true);
        let mut names = in_use.map(|version| text(version, "/name")).chain(texts(self.0, "/status/storedVersions"));
        let converts = names.next().is_some_and(|first| names.any(|name| name != first));
        (converts && at(self.0, "/spec/conversion/strategy") == "Webhook")
            .then(|| at(self.0, "/spec/conversion/webhook"))
    }
}
