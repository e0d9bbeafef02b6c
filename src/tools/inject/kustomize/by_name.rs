//! JSON patch operations that go on working when the base's lists gain items or change their order.
//!
//! A JSON patch can find an item only by its index. A replacement can find it by name, and fails if it is gone, but can
//! only copy. So each item is copied to a temporary field of its object, tested and patched there, and copied back.

use serde_json::{Map, Value, json};

use crate::policy::yaml::to_yaml;
use crate::tools::manifest::value::set;
use crate::tools::manifest::{Kind, Object};

/// The temporary field.
const COPIES: &str = "failopen";

pub(super) struct Edit<'v> {
    object: Object<'v>,
    /// The operations that need no copy. They run first.
    pub direct: Vec<Value>,
    /// The operations on the copies.
    on_copies: Vec<Value>,
    items: Vec<Item>,
}

/// An item of a list.
#[derive(PartialEq)]
struct Item {
    /// The name of its copy, which shows in Kustomize's errors.
    name: String,
    /// The path to it as a replacement's source, and as its target, where a name is a regular expression.
    source: String,
    target: String,
    /// It is an argument, which is found by its text. Its copy comes from us, and not from the base.
    is_text: bool,
}

impl<'v> Edit<'v> {
    pub fn new(object: Object<'v>, operations: Vec<Value>) -> Self {
        let (mut this, mut texts) =
            (Self { object, direct: Vec::new(), on_copies: Vec::new(), items: Vec::new() }, Map::new());
        let path = |operation: &Value| operation.get("path").and_then(Value::as_str).unwrap_or_default().to_owned();
        let changed: Vec<_> = operations.iter().filter(|it| !is_test(it)).map(path).collect();
        for mut operation in operations {
            let Some((item, rest)) = innermost_item(object.0, &path(&operation), changed.contains(&path(&operation)))
            else {
                this.direct.push(operation);
                continue;
            };
            if item.is_text {
                texts.insert(item.name.clone(), operation.get("value").cloned().unwrap_or_default());
            } else {
                set(&mut operation, "path", format!("/{COPIES}/{}{rest}", item.name));
                this.on_copies.push(operation);
            }
            this.items.extend((!this.items.contains(&item)).then_some(item));
        }
        // An outer item is copied back first, since it still holds the inner ones as they were.
        this.items.sort_by_key(|item| item.source.len());
        this.direct
            .extend(this.items.first().map(|_| json!({"op": "add", "path": format!("/{COPIES}"), "value": texts})));
        this
    }

    /// The replacements that make the copies.
    pub fn copies_out(&self) -> impl Iterator<Item = Value> {
        let copied = self.items.iter().filter(|item| !item.is_text);
        copied.map(|item| self.replacement(&item.source, &format!("{COPIES}.{}", item.name), true))
    }

    /// The kind and the fields of each of Kustomize's built-in transformers that are to follow.
    pub fn transformers(&self) -> Vec<(&'static str, Value)> {
        let is_changed = |item: &&Item| {
            let start = format!("/{COPIES}/{}/", item.name);
            let mut changes = self.on_copies.iter().filter(|operation| !is_test(operation));
            item.is_text
                || changes.any(|it| it.get("path").and_then(Value::as_str).is_some_and(|it| it.starts_with(&start)))
        };
        let copy_back = |item: &Item| self.replacement(&format!("{COPIES}.{}", item.name), &item.target, false);
        let copies_back: Vec<_> = self.items.iter().filter(is_changed).map(copy_back).collect();
        let removal = [json!({"op": "remove", "path": format!("/{COPIES}")})];
        match copies_back[..] {
            _ if self.items.is_empty() => Vec::new(),
            [] => vec![("PatchTransformer", patch(self.object, &[&self.on_copies[..], &removal].concat()))],
            _ => vec![
                ("PatchTransformer", patch(self.object, &self.on_copies)),
                ("ReplacementTransformer", json!({"replacements": copies_back})),
                ("PatchTransformer", patch(self.object, &removal)),
            ],
        }
    }

    fn replacement(&self, from: &str, to: &str, creates: bool) -> Value {
        let (mut source, mut target) =
            (selector(self.object), json!({"select": selector(self.object), "fieldPaths": [to]}));
        set(&mut source, "fieldPath", from);
        set(&mut target, "options", creates.then(|| json!({"create": true})));
        json!({"source": source, "targets": [target]})
    }
}

/// The entry of `patches`, or the fields of a PatchTransformer, for a JSON patch on the object.
pub(super) fn patch(object: Object<'_>, operations: &[Value]) -> Value {
    let mut target = selector(object);
    // A patch's target has a regular expression for its name.
    set(&mut target, "name", object.name().replace('.', "\\."));
    json!({"target": target, "patch": to_yaml(&operations.into())})
}

fn selector(object: Object<'_>) -> Value {
    let mut selector = json!({"kind": object.kind_name(), "name": object.name()});
    // Charts often give a webhook configuration a namespace, and a patch that named it would match nothing.
    let has_namespace = !object.namespace().is_empty() && object.kind() != Some(Kind::WebhookConfiguration);
    set(&mut selector, "namespace", has_namespace.then(|| object.namespace()));
    selector
}

fn is_test(operation: &Value) -> bool {
    operation.get("op").is_some_and(|op| op == "test")
}

/// The last item on a pointer's way that can be found without its index, and the rest of the pointer from there.
fn innermost_item(object: &Value, pointer: &str, is_changed: bool) -> Option<(Item, String)> {
    let (mut value, mut found) = (object, None);
    let [mut source, mut target, mut name]: [Vec<String>; 3] = Default::default();
    let steps: Vec<_> = pointer.split('/').skip(1).collect();
    for (depth, &step) in steps.iter().enumerate() {
        let Value::Array(list) = value else {
            let Some(inner) = value.get(step) else { break };
            value = inner;
            [&mut source, &mut target].into_iter().for_each(|path| path.push(step.to_owned()));
            continue;
        };
        let Some(item) = step.parse().ok().and_then(|index: usize| list.get(index)) else { break };
        let Some((key, text)) = identify(item, list, is_changed) else { break };
        let label = if key.is_empty() { step.to_owned() } else { text.replace('.', "_") };
        name.extend(source.last().cloned().into_iter().chain([label]));
        source.push(format!("[{key}={text}]"));
        target.push(format!("[{key}={}]", exactly(&text)));
        let located =
            Item { name: name.join("-"), source: source.join("."), target: target.join("."), is_text: key.is_empty() };
        (value, found) = (item, Some((located, steps.iter().skip(depth + 1).map(|step| format!("/{step}")).collect())));
    }
    found
}

/// The key that tells an item from the others of its list, and its value. For an argument, the key is empty.
fn identify(item: &Value, list: &[Value], is_changed: bool) -> Option<(&'static str, String)> {
    let has_only = |text: &str, signs: &str| {
        !text.is_empty() && text.chars().all(|it| it.is_ascii_alphanumeric() || signs.contains(it))
    };
    if let Some(text) = item.as_str() {
        // A bare number may be the value of some other flag, which must not be changed with it.
        let is_distinct = text.contains('=') || !is_changed;
        return (is_distinct && has_only(text, "-_.:=/[]*")).then(|| ("", text.to_owned()));
    }
    let key =
        ["name", "port", "containerPort"].into_iter().find(|key| item.get(key).is_some_and(|it| !it.is_null()))?;
    let value = item.get(key)?;
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let is_unique = list.iter().filter(|other| other.get(key) == Some(value)).count() == 1;
    (is_unique && has_only(&text, "-_.")).then_some((key, text))
}

/// A regular expression for the text as YAML may quote it. Kustomize would take a dot or a bracket for part of the path.
fn exactly(text: &str) -> String {
    let escape = |it: char| if ".[]*".contains(it) { format!("\\x{:02x}", u32::from(it)) } else { it.to_string() };
    format!(r#"^("|')?{}("|')?$"#, text.chars().map(escape).collect::<String>())
}
