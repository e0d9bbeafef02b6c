//! What a cluster publishes at `/openapi/v3` for one group and version.

use std::borrow::Cow;
use std::collections::HashMap;

use regex_lite::Regex;

use super::json::{Json, Kind, Scan, ScanError};
use super::review::Gvk;
use super::types::{self, Form, Table};

const GVK: &str = "x-kubernetes-group-version-kind";

#[derive(Debug)]
pub(crate) enum Published {
    BuiltIn(Table),
    /// The schemas of custom resources, by kind.
    Custom(HashMap<String, Custom>),
}

#[derive(Debug)]
pub(crate) struct Custom {
    pub shape: Shape,
    /// With a status subresource, a write to the resource itself cannot change `status`.
    pub has_status_subresource: bool,
}

impl Published {
    pub fn read(group: &str, document: &str) -> Result<Self, ScanError> {
        // The operations' parameters and responses are most of a document, and none of its schemas.
        let scan = Scan { unread: &[(4, "parameters"), (4, "responses"), (4, "requestBody")], ..Scan::STRICT };
        let tokens = scan.read(document)?;
        let document = Json(&tokens);
        if Table::embedded().has_group(group) {
            return Ok(Self::BuiltIn(Table::parse(&types::compile(&[document], &[]))));
        }
        let mut kinds = HashMap::new();
        for (_, schema) in document.at(&["components", "schemas"]).members() {
            for gvk in schema.get(GVK).items().filter(|gvk| gvk.get("group").is(group)) {
                let kind = gvk.get("kind").text();
                let has_status_subresource = document.get("paths").members().any(|(path, route)| {
                    path.text().ends_with("}/status") && route.at(&["put", GVK, "kind"]).is(&kind)
                });
                // An aggregated API describes Go types, by reference. Its own code validates, and not its schema.
                let by_reference = |(name, field): (Json<'_>, Json<'_>)| !name.is("metadata") && refers(field);
                if !schema.get("properties").members().any(by_reference) {
                    kinds.insert(kind.into_owned(), Custom { shape: Shape::read(schema), has_status_subresource });
                }
            }
        }
        Ok(Self::Custom(kinds))
    }

    /// From the `openAPIV3Schema` of one version in a CustomResourceDefinition.
    pub fn of_definition(kind: &str, schema: &str, has_status_subresource: bool) -> Option<Self> {
        let shape = Shape::read(Json(&Scan::STRICT.read(schema).ok()?));
        Some(Self::Custom([(kind.to_owned(), Custom { shape, has_status_subresource })].into()))
    }

    pub fn has(&self, gvk: &Gvk<'_>) -> bool {
        match self {
            Self::BuiltIn(table) => table.kind(gvk).is_some(),
            Self::Custom(kinds) => kinds.contains_key(&*gvk.kind),
        }
    }

    pub fn table(&self) -> Option<&Table> {
        let Self::BuiltIn(table) = self else { return None };
        Some(table)
    }

    pub fn custom(&self, kind: &str) -> Option<&Custom> {
        let Self::Custom(kinds) = self else { return None };
        kinds.get(kind)
    }
}

fn refers(schema: Json<'_>) -> bool {
    schema.has("$ref") || schema.get("allOf").items().any(|part| part.has("$ref"))
}

/// The part of a structural schema that we hold values against.
#[derive(Debug, Default)]
pub(crate) struct Shape {
    pub ty: Option<ShapeType>,
    pub nullable: bool,
    /// The default, in the form of [`canonical`].
    pub default: Option<String>,
    /// The values of an enum, in the form of [`canonical`].
    pub one_of: Vec<String>,
    pub minimum: Option<Bound>,
    pub maximum: Option<Bound>,
    /// The least number of characters, items or properties.
    pub min_size: Option<usize>,
    pub max_size: Option<usize>,
    pub pattern: Option<Pattern>,
    pub required: Vec<String>,
    pub properties: HashMap<String, Shape>,
    /// The shape of a list's items, or of a map's values.
    pub each: Option<Box<Shape>>,
    pub unique: Option<Unique>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ShapeType {
    Object,
    Array,
    String,
    Integer,
    Number,
    Boolean,
    IntOrString,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Bound {
    pub limit: f64,
    pub exclusive: bool,
}

#[derive(Debug)]
pub(crate) enum Unique {
    Items,
    Keys(Vec<String>),
}

impl Shape {
    fn read(schema: Json<'_>) -> Shape {
        let ty = match &*schema.get("type").text() {
            _ if schema.get("x-kubernetes-int-or-string").is_true() => Some(ShapeType::IntOrString),
            "object" => Some(ShapeType::Object),
            "array" => Some(ShapeType::Array),
            "string" => Some(ShapeType::String),
            "integer" => Some(ShapeType::Integer),
            "number" => Some(ShapeType::Number),
            "boolean" => Some(ShapeType::Boolean),
            _ => None,
        };
        let size = |end: &str| {
            let unit = match ty? {
                ShapeType::Array => "Items",
                ShapeType::Object => "Properties",
                _ => "Length",
            };
            schema.get(&format!("{end}{unit}")).int()?.try_into().ok()
        };
        let bound =
            |name, flag| schema.get(name).float().map(|limit| Bound { limit, exclusive: schema.get(flag).is_true() });
        let strings = |name| schema.get(name).items().map(|item| item.text().into_owned()).collect();
        let each = ["items", "additionalProperties"].map(|name| schema.get(name));
        let properties = schema.get("properties").members();
        Shape {
            ty,
            nullable: schema.get("nullable").is_true(),
            default: schema.has("default").then(|| canonical(schema.get("default"))),
            one_of: schema.get("enum").items().map(canonical).collect(),
            minimum: bound("minimum", "exclusiveMinimum"),
            maximum: bound("maximum", "exclusiveMaximum"),
            min_size: size("min"),
            max_size: size("max"),
            pattern: schema.has("pattern").then(|| Pattern::new(&schema.get("pattern").text())).flatten(),
            required: strings("required"),
            properties: properties.map(|(name, schema)| (name.text().into_owned(), Shape::read(schema))).collect(),
            each: each.into_iter().find(|each| each.kind() == Kind::Map).map(|each| Box::new(Shape::read(each))),
            unique: match &*schema.get("x-kubernetes-list-type").text() {
                "set" => Some(Unique::Items),
                "map" => Some(Unique::Keys(strings("x-kubernetes-list-map-keys"))),
                _ => None,
            },
        }
    }

    pub fn child(&self, key: &str) -> Option<&Shape> {
        self.properties.get(key).or(self.each.as_deref())
    }

    pub fn form_at(&self, keys: &[Cow<'_, str>]) -> Option<Form> {
        Some(match keys.iter().try_fold(self, |shape, key| shape.child(key))?.ty? {
            ShapeType::Object => Form::Map,
            ShapeType::Array => Form::List,
            _ => Form::Scalar,
        })
    }
}

/// Text that is the same for equal values, however they are spelt or ordered.
pub(crate) fn canonical(value: Json<'_>) -> String {
    match value.kind() {
        Kind::Null => "null".to_owned(),
        Kind::String => format!("{:?}", value.text()),
        Kind::Number => {
            value.int().map_or_else(|| value.float().unwrap_or_default().to_string(), |int| int.to_string())
        }
        Kind::List => format!("[{}]", value.items().map(canonical).collect::<Vec<_>>().join(",")),
        Kind::Map => {
            let mut members: Vec<_> = value.members().map(|(key, value)| canonical(key) + &canonical(value)).collect();
            members.sort_unstable();
            format!("{{{}}}", members.join(","))
        }
        Kind::True | Kind::False | Kind::Unread => value.raw().to_owned(),
    }
}

// A schema's `pattern`, where our engine is known to read it as Go's does.

#[derive(Debug)]
pub(crate) struct Pattern(Regex);

impl Pattern {
    /// `None` if it uses any syntax beyond what the two agree on.
    pub fn new(pattern: &str) -> Option<Self> {
        is_common_syntax(pattern).then(|| Regex::new(pattern).ok()).flatten().map(Self)
    }

    /// Whether Go would find no match. False where regex-lite may differ, since it folds case in ASCII only and takes
    /// a vertical tab for a space, or may be slow, since it costs the pattern's length times the text's.
    pub fn surely_misses(&self, text: &str) -> bool {
        let pattern = self.0.as_str();
        let is_comparable = (text.is_ascii() || !pattern.contains("(?i")) && !text.contains('\x0b');
        is_comparable && text.len() * pattern.len() < 1 << 22 && !self.0.is_match(text)
    }
}

fn is_common_syntax(pattern: &str) -> bool {
    let (mut rest, mut in_class) = (pattern.chars(), false);
    while let Some(c) = rest.next() {
        let ahead = rest.as_str();
        let agrees = match c {
            // regex-lite takes `\<`, `\>` and `\b{…}` for the edges of a word.
            '\\' => rest.next().is_some_and(|escaped| {
                (escaped.is_ascii_punctuation() && !"<>".contains(escaped)) || "dDwWsSfnrtAz".contains(escaped)
            }),
            '[' => !std::mem::replace(&mut in_class, true) && !ahead.trim_start_matches('^').starts_with(']'),
            ']' => std::mem::take(&mut in_class),
            // regex-lite reads `&&`, `--` and `~~` as operations on sets.
            '&' | '-' | '~' if in_class => !ahead.starts_with(c),
            _ if in_class => true,
            // Go takes anything else in braces for text.
            '{' => ahead.split_once('}').is_some_and(|(counts, _)| {
                let is_count = |text: &str| text.parse::<u16>().is_ok_and(|count| count.to_string() == text);
                counts
                    .split_once(',')
                    .map_or(is_count(counts), |(least, most)| is_count(least) && (most.is_empty() || is_count(most)))
            }),
            '(' => !ahead.starts_with('?') || ["?:", "?i)", "?i:"].iter().any(|start| ahead.starts_with(start)),
            _ => true,
        };
        if !agrees {
            return false;
        }
    }
    pattern.is_ascii() || !pattern.contains("(?i")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_syntax_that_is_known_to_agree_is_enforced() {
        for pattern in [r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$", r"^\d{1,3}(?:\.\d{2,})*$", r"(?i)^[^\]]\+$"] {
            assert!(Pattern::new(pattern).is_some_and(|pattern| pattern.surely_misses("!!")), "{pattern}");
        }
        for pattern in
            [r"\<a", r"a\b{end}", "a{1, 2}", "a{,2}", "a{01}", "[a&&b]", "[+--]", "[[a]]", "(?x)a b", r"\x41", r"\Qa\E"]
        {
            assert!(Pattern::new(pattern).is_none(), "{pattern}");
        }
        assert!(!Pattern::new(r"^\S+$").unwrap().surely_misses("a\x0bb"));
    }
}
