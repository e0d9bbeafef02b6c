//! OpenAPI v3 documents in, the text of a type table out.

use std::collections::BTreeMap;
use std::fmt::Write;

use crate::verdict::json::Json;

/// Struct name to field name to its type, and whether it is held by value.
type Structs = BTreeMap<String, BTreeMap<String, (String, bool)>>;

const GVK: &str = "x-kubernetes-group-version-kind";

/// `oldest` holds the oldest supported version's documents, or none. They add the kinds removed since.
pub(crate) fn compile(current: &[Json<'_>], oldest: &[Json<'_>]) -> String {
    let (mut kinds, mut structs, mut old_structs) = (BTreeMap::new(), Structs::new(), Structs::new());
    oldest.iter().for_each(|document| collect(*document, &mut kinds, &mut old_structs));
    structs.clone_from(&old_structs);
    current.iter().for_each(|document| collect(*document, &mut kinds, &mut structs));

    let mut text = String::new();
    for (gvk, name) in &kinds {
        let _ = writeln!(text, "kind {gvk} {name}");
    }
    for (name, fields) in &structs {
        let _ = write!(text, "type {name}");
        for (field, (ty, by_value)) in fields {
            let recent = old_structs.get(name).is_some_and(|old| !old.contains_key(field));
            let _ = write!(text, " {}{}{field}:{ty}", if recent { "+" } else { "" }, if *by_value { "=" } else { "" });
        }
        text.push('\n');
    }
    text
}

fn collect(document: Json<'_>, kinds: &mut BTreeMap<String, String>, structs: &mut Structs) {
    let schemas = document.at(&["components", "schemas"]);
    for (name, schema) in schemas.members().filter(|(_, schema)| !schema.get("properties").is_empty()) {
        let name = short_name(&name.text());
        let field = |(field, schema): (Json<'_>, Json<'_>)| {
            let by_value = schema.has("default") && schema.has("allOf");
            (field.text().into_owned(), (type_of(schema, schemas), by_value))
        };
        structs.insert(name.clone(), schema.get("properties").members().map(field).collect());
        // DeleteOptions, Status and the like are registered in every group, and are never reviewed. Nor is a list.
        if !name.starts_with("meta.") && !name.ends_with("List") {
            kinds.extend(schema.get(GVK).items().map(|gvk| (gvk_key(gvk), name.clone())));
        }
    }
    // The options of a CONNECT have no schema. Their fields are the route's query parameters.
    for (_, route) in document.get("paths").members() {
        let operation = route.get("get");
        if operation.get("x-kubernetes-action").is("connect") {
            let name = format!("connect.{}", operation.at(&[GVK, "kind"]).text());
            let parameters = route.get("parameters").items().filter(|parameter| parameter.get("in").is("query"));
            let fields = parameters.map(|parameter| {
                let field = parameter.get("name").text().into_owned();
                let ty = match (&*field, type_of(parameter.get("schema"), schemas)) {
                    // OpenAPI gives only the item type of a parameter that repeats.
                    ("command", _) => "[string".to_owned(),
                    ("ports", _) => "[int32".to_owned(),
                    (_, ty) => ty,
                };
                (field, (ty, false))
            });
            structs.insert(name.clone(), fields.collect());
            kinds.insert(gvk_key(operation.get(GVK)), name);
        }
    }
}

fn type_of(schema: Json<'_>, schemas: Json<'_>) -> String {
    let schema = schema.get("allOf").items().next().unwrap_or(schema);
    if let Some(target) = schema.get("$ref").text().strip_prefix("#/components/schemas/") {
        return match target.rsplit('.').next() {
            // These decode themselves, in ways that OpenAPI cannot express.
            Some(scalar @ ("Quantity" | "IntOrString" | "Time" | "MicroTime")) => scalar.to_owned(),
            _ if schemas.get(target).get("properties").is_empty() => "any".to_owned(),
            _ => short_name(target),
        };
    }
    let values = schema.get("additionalProperties");
    match (&*schema.get("type").text(), &*schema.get("format").text()) {
        ("array", _) => format!("[{}", type_of(schema.get("items"), schemas)),
        ("object", _) if values.exists() => format!("{{{}", type_of(values, schemas)),
        ("boolean", _) => "bool".to_owned(),
        ("integer", "int32") => "int32".to_owned(),
        ("integer", _) => "int64".to_owned(),
        ("number", _) => "float".to_owned(),
        ("string", "byte") => "bytes".to_owned(),
        ("string", _) => "string".to_owned(),
        _ => "any".to_owned(),
    }
}

/// `io.k8s.api.core.v1.Pod` becomes `core.v1.Pod`.
fn short_name(name: &str) -> String {
    let start = name.rmatch_indices('.').nth(2).map_or(0, |(at, _)| at + 1);
    name.get(start..).unwrap_or(name).to_owned()
}

fn gvk_key(gvk: Json<'_>) -> String {
    ["group", "version", "kind"].map(|part| gvk.get(part).text()).join("/")
}
