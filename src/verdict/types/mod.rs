//! The Go types of built-in kinds, as far as decoding can tell them apart.
//!
//! `table.txt` is compiled from the apiserver's OpenAPI v3 by [`compile()`]. It has two sorts of line:
//!
//! ```text
//! kind GROUP/VERSION/KIND STRUCT
//! type STRUCT FIELD:TYPE...
//! ```
//!
//! A type is a scalar's name or a struct's, after a `[` for each list and a `{` for each map around it.
//! A `+` before a field means that the oldest supported Kubernetes lacks it, and a `=` that it is a struct
//! held by value, so that absent and `{}` are the same.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt::Write;
use std::sync::LazyLock;

use crate::verdict::json::Json;
use crate::verdict::review::Gvk;

static EMBEDDED: LazyLock<Table> = LazyLock::new(|| Table::parse(include_str!("table.txt")));

#[derive(Debug)]
pub(crate) enum Type {
    Any,
    Bool,
    Int32,
    Int64,
    Float,
    String,
    Bytes,
    Quantity,
    IntOrString,
    Time,
    MicroTime,
    List(Box<Type>),
    Map(Box<Type>),
    Struct(usize),
}

#[derive(Debug)]
pub(crate) struct Struct {
    /// The struct's name without its package, such as `Container`.
    pub name: Box<str>,
    pub fields: Vec<Field>,
}

#[derive(Debug)]
pub(crate) struct Field {
    pub name: Box<str>,
    pub ty: Type,
    /// The oldest supported Kubernetes does not have it.
    pub recent: bool,
    pub by_value: bool,
}

/// What JSON a type is written as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    Map,
    List,
    Scalar,
}

#[derive(Debug, Default)]
pub(crate) struct Table {
    structs: Vec<Struct>,
    kinds: HashMap<Box<str>, Vec<Served>>,
    groups: HashSet<Box<str>>,
    object_meta: Option<Type>,
}

/// A kind in one group and version.
#[derive(Debug)]
struct Served {
    group: Box<str>,
    version: Box<str>,
    ty: Type,
}

impl Table {
    pub fn embedded() -> &'static Table {
        &EMBEDDED
    }

    pub fn parse(text: &str) -> Table {
        let lines = |sort: &'static str| text.lines().filter_map(move |line| line.strip_prefix(sort)?.split_once(' '));
        let ids: HashMap<&str, usize> = lines("type ").enumerate().map(|(id, (name, _))| (name, id)).collect();
        let field = |text: &str| {
            let (name, ty) = text.split_once(':')?;
            let (recent, by_value) = (name.contains('+'), name.contains('='));
            Some(Field { name: name.trim_start_matches(['+', '=']).into(), ty: parse_type(ty, &ids), recent, by_value })
        };
        let mut table =
            Table { object_meta: ids.get("meta.v1.ObjectMeta").copied().map(Type::Struct), ..Table::default() };
        for (name, fields) in lines("type ") {
            let name = name.rsplit('.').next().unwrap_or(name).into();
            table.structs.push(Struct { name, fields: fields.split(' ').filter_map(field).collect() });
        }
        for (gvk, name) in lines("kind ") {
            if let [group, version, kind] = gvk.split('/').collect::<Vec<_>>()[..] {
                table.groups.insert(group.into());
                table.kinds.entry(kind.into()).or_default().push(Served {
                    group: group.into(),
                    version: version.into(),
                    ty: parse_type(name, &ids),
                });
            }
        }
        table
    }

    pub fn kind(&self, gvk: &Gvk<'_>) -> Option<&Type> {
        let mut versions = self.kinds.get(&*gvk.kind)?.iter();
        versions.find(|served| *served.group == *gvk.group && *served.version == *gvk.version).map(|served| &served.ty)
    }

    pub fn has_group(&self, group: &str) -> bool {
        self.groups.contains(group)
    }

    pub fn object_meta(&self) -> &Type {
        self.object_meta.as_ref().unwrap_or(&Type::Any)
    }

    pub fn as_struct(&self, ty: &Type) -> Option<&Struct> {
        let Type::Struct(id) = ty else { return None };
        self.structs.get(*id)
    }

    /// The first struct of that name, in any package.
    pub fn struct_named(&self, name: &str) -> Option<&Struct> {
        self.structs.iter().find(|found| *found.name == *name)
    }

    /// The type of a struct's field, a map's value or a list's item. Go matches field names by exact case.
    pub fn child<'t>(&'t self, ty: &'t Type, key: &str) -> Option<&'t Type> {
        match ty {
            Type::List(inner) | Type::Map(inner) => Some(inner),
            _ => self.as_struct(ty)?.fields.iter().find(|field| *field.name == *key).map(|field| &field.ty),
        }
    }

    pub fn form_at(&self, root: &Type, keys: &[Cow<'_, str>]) -> Option<Form> {
        match keys.iter().try_fold(root, |ty, key| self.child(ty, key))? {
            Type::Any => None,
            Type::Map(_) | Type::Struct(_) => Some(Form::Map),
            Type::List(_) => Some(Form::List),
            _ => Some(Form::Scalar),
        }
    }
}

fn parse_type(text: &str, ids: &HashMap<&str, usize>) -> Type {
    if let Some(item) = text.strip_prefix('[') {
        return Type::List(Box::new(parse_type(item, ids)));
    }
    if let Some(value) = text.strip_prefix('{') {
        return Type::Map(Box::new(parse_type(value, ids)));
    }
    match text {
        "bool" => Type::Bool,
        "int32" => Type::Int32,
        "int64" => Type::Int64,
        "float" => Type::Float,
        "string" => Type::String,
        "bytes" => Type::Bytes,
        "Quantity" => Type::Quantity,
        "IntOrString" => Type::IntOrString,
        "Time" => Type::Time,
        "MicroTime" => Type::MicroTime,
        name => ids.get(name).copied().map_or(Type::Any, Type::Struct),
    }
}

// OpenAPI v3 documents in, the text of a type table out.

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
