//! Bytes to text and back: UTF-8, with or without a byte order mark, and the UTF-16 that PowerShell writes.

/// Where a stream is unusable, and why.
#[derive(Debug, thiserror::Error)]
#[error("document {document}, line {line}: {cause}")]
pub(crate) struct Error {
    /// Documents and lines count from 1.
    pub document: usize,
    pub line: usize,
    pub cause: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Encoding {
    Utf8,
    Utf8WithMark,
    Utf16 { big_endian: bool },
}

pub(crate) fn decode(bytes: &[u8]) -> Result<(String, Encoding), String> {
    let (bytes, encoding) = match bytes {
        [0xef, 0xbb, 0xbf, rest @ ..] => (rest, Encoding::Utf8WithMark),
        [0xff, 0xfe, rest @ ..] => (rest, Encoding::Utf16 { big_endian: false }),
        [0xfe, 0xff, rest @ ..] => (rest, Encoding::Utf16 { big_endian: true }),
        [0x1f, 0x8b, ..] => return Err("this is gzip data: decompress it first".to_owned()),
        _ => (bytes, Encoding::Utf8),
    };
    let text = match encoding {
        Encoding::Utf16 { big_endian } => {
            let (pairs, odd) = bytes.as_chunks();
            let unit = |pair: &[u8; 2]| if big_endian { u16::from_be_bytes(*pair) } else { u16::from_le_bytes(*pair) };
            let text = char::decode_utf16(pairs.iter().map(unit)).collect::<Result<String, _>>().ok();
            text.filter(|_| odd.is_empty()).ok_or("this is not valid UTF-16: it may be cut off")?
        }
        _ => String::from_utf8(bytes.to_vec())
            .map_err(|error| format!("line {}: this is not UTF-8", line_at(bytes, error.utf8_error().valid_up_to())))?,
    };
    match text.find('\0') {
        Some(at) => Err(format!("line {}: a NUL byte: save the file as UTF-8", line_at(text.as_bytes(), at))),
        None => Ok((text, encoding)),
    }
}

impl Encoding {
    pub fn encode(self, text: &str) -> Vec<u8> {
        match self {
            Self::Utf8 => text.into(),
            Self::Utf8WithMark => format!("\u{feff}{text}").into(),
            Self::Utf16 { big_endian } => {
                let units = [0xfeff].into_iter().chain(text.encode_utf16());
                units.flat_map(|unit| if big_endian { unit.to_be_bytes() } else { unit.to_le_bytes() }).collect()
            }
        }
    }
}

/// A CR with no LF after it is a line break in YAML, but edits find lines by their LF, as kubectl finds documents.
pub(crate) fn replace_lone_cr(text: &str) -> String {
    text.split("\r\n").map(|part| part.replace('\r', "\n")).collect::<Vec<_>>().join("\r\n")
}

/// Lines count from 1.
pub(crate) fn line_at(bytes: &[u8], offset: usize) -> usize {
    1 + bytes.iter().take(offset).filter(|&&byte| byte == b'\n').count()
}
