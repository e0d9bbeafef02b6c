//! YAML and JSON as people save them, with the meaning that kubectl gives them.

mod text;
pub(crate) mod tree;

use std::ops::Range;
use std::rc::Rc;

use serde_json::Value;

pub(crate) use text::{Encoding, Error, decode, line_at, replace_lone_cr};
pub(crate) use tree::MAX_INPUT;

pub(crate) struct Document {
    /// Null if the document is empty.
    pub value: Value,
    /// The ranges of a stream's documents cover it with no gap.
    pub range: Range<usize>,
    pub line: usize,
    /// A key that one map has twice. kubectl takes the last.
    pub repeated_key: Option<String>,
    /// `None` for JSON.
    pub tree: Option<Rc<tree::Node>>,
}

impl Document {
    /// For a value that came from no text.
    pub fn of(value: Value) -> Self {
        Self { value, range: 0..0, line: 1, repeated_key: None, tree: None }
    }
}

/// Reads a stream of YAML documents, or of JSON values one after another.
pub(crate) fn read(text: &str) -> Result<Vec<Document>, Error> {
    if !text.trim_start().starts_with('{') {
        return read_yaml(text);
    }
    tree::check_json(text)?;
    // A YAML flow map starts in the same way. If it is neither, the parser that got further knows better.
    read_json(text).or_else(|json| read_yaml(text).map_err(|yaml| if yaml.line > json.line { yaml } else { json }))
}

pub(crate) fn read_yaml(text: &str) -> Result<Vec<Document>, Error> {
    let roots = tree::parse(text)?;
    let ends: Vec<_> = roots.iter().skip(1).map(|root| root.start).chain([text.len()]).collect();
    let documents = roots.into_iter().zip(ends).enumerate().map(|(index, (root, end))| Document {
        value: root.node.to_value(),
        range: if index == 0 { 0 } else { root.start }..end,
        line: root.line,
        repeated_key: root.repeated_key,
        tree: Some(root.node),
    });
    Ok(documents.collect())
}

fn read_json(text: &str) -> Result<Vec<Document>, Error> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    let (mut documents, mut start, mut line) = (Vec::new(), 0, 1);
    while let Some(value) = values.next() {
        let value = value.map_err(|error| Error {
            document: documents.len() + 1,
            line: error.line(),
            cause: error.to_string(),
        })?;
        let end = text.len() - text.get(values.byte_offset()..).unwrap_or_default().trim_start().len();
        documents.push(Document { value, range: start..end, line, repeated_key: None, tree: None });
        line += text.get(start..end).unwrap_or_default().matches('\n').count();
        start = end;
    }
    Ok(documents)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn value(text: &str) -> Value {
        read(text).unwrap().remove(0).value
    }

    #[test]
    fn scalars_mean_what_they_mean_to_kubectl() {
        let read =
            value("[0644, 0o17, 0x1F, 1_000, 1e3, 1.5, 089, on, No, ~, '0755', \"on\", !!str 1, 2024-01-02, 1:30, _1]");
        assert_eq!(
            read,
            json!([420, 15, 31, 1000, 1000, 1.5, 89, true, false, null, "0755", "on", "1", "2024-01-02", "1:30", "_1"])
        );
    }

    #[test]
    fn anchors_and_merge_keys_are_resolved() {
        assert_eq!(value("a: &x {k: 1, j: 1}\nb: {<<: *x, j: 2}\nc: *x")["b"], json!({"k": 1, "j": 2}));
    }

    #[test]
    fn documents_cover_the_stream() {
        for text in
            ["# head\n---\na: 1\n---\n# none\n---\nb: 2\n...\n", "{\"a\":\t1}\n{\"b\": 2} \n", "é: 1\r\n---\r\nb: 2"]
        {
            let parts: String = read(text).unwrap().iter().map(|document| &text[document.range.clone()]).collect();
            assert_eq!(parts, text);
        }
    }

    #[test]
    fn an_error_names_its_document_and_line() {
        let error = read("a: 1\n---\nb: 1\n  c: : 2\n").err().unwrap();
        assert_eq!((error.document, error.line), (2, 4));
    }

    #[test]
    fn aliases_that_explode_are_refused() {
        let mut text = "a0: &a0 [x, x]\n".to_owned();
        for level in 1..40 {
            text += &format!("a{level}: &a{level} [*a{0}, *a{0}]\n", level - 1);
        }
        assert!(read(&text).err().unwrap().cause.starts_with("aliases"));
    }
}
