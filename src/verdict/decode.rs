//! Whether Go can decode the patched object. Only what the patch touched is looked at.

use super::envelope;
use super::fault::{Fault, Located, Reason};
use super::json::{Json, Kind};
use super::quantity::Quantity;
use super::review::Gvk;
use super::types::{Table, Type};

/// The rule of a value that Go cannot decode.
pub(super) const FIELD_TYPE: &str = "field-type";

/// What the patched object says that it is.
#[derive(PartialEq, Eq)]
pub(super) enum KindMatch {
    Same,
    /// Perhaps another version of the same kind, which the apiserver would convert.
    Unsure,
}

/// A built-in kind may leave `kind` and `apiVersion` out. A custom resource has no Go type to supply them.
pub(super) fn kind_match<'a>(gvk: &Gvk<'_>, object: Json<'a>, built_in: bool) -> Result<KindMatch, Located<'a>> {
    let changed = |field| {
        let fault = Fault::new(Reason::PatchDecode, "kind-changed", "kind and apiVersion must stay as they are");
        Located { fault: fault.hint("Do not patch kind or apiVersion.").into(), value: object, field }
    };
    if object.kind() != Kind::Map {
        return Err(mismatch(object, "an object must be a map"));
    }
    let (kind, api_version) = (object.get("kind"), object.get("apiVersion"));
    let omitted = |value: Json<'_>| built_in && (value.is_null() || value.is(""));
    if !kind.is(&gvk.kind) && !omitted(kind) {
        return Err(changed("kind"));
    }
    let text = api_version.text();
    let (group, version) = text.split_once('/').unwrap_or(("", &text));
    if omitted(api_version) || (group == gvk.group && version == gvk.version) {
        return Ok(KindMatch::Same);
    }
    let other = Gvk { group: group.into(), version: version.into(), kind: gvk.kind.clone() };
    // Versions that are no longer served are missing from the table, yet still convert.
    let retired = !gvk.group.is_empty() && (version.contains("alpha") || version.contains("beta"));
    let convertible = if built_in {
        Table::embedded().kind(&other).is_some() || retired || (version.is_empty() && !text.is_empty())
    } else {
        group == gvk.group && !version.is_empty()
    };
    if convertible { Ok(KindMatch::Unsure) } else { Err(changed("apiVersion")) }
}

/// Go drops unknown fields, and takes null for any type.
pub(super) fn check<'a>(table: &Table, ty: &Type, value: Json<'a>) -> Result<(), Located<'a>> {
    if !value.touched() || value.is_null() {
        return Ok(());
    }
    let is_int32 = || value.int().is_some_and(|int| i32::try_from(int).is_ok());
    let (fits, expected) = match (ty, value.kind()) {
        (Type::Any, _) => return Ok(()),
        (Type::List(item), Kind::List) => return value.items().try_for_each(|value| check(table, item, value)),
        (Type::Map(_) | Type::Struct(_), Kind::Map) => {
            let mut touched = value.members().filter(|(_, member)| member.touched());
            return touched.try_for_each(|(key, member)| {
                table.child(ty, &key.text()).map_or(Ok(()), |ty| check(table, ty, member))
            });
        }
        (Type::List(_), _) => (false, "this field must be a list"),
        (Type::Map(_) | Type::Struct(_), _) => (false, "this field must be a map"),
        (Type::Bool, kind) => (matches!(kind, Kind::True | Kind::False), "this field must be true or false"),
        (Type::Int32, _) => (is_int32(), "this field must be a 32-bit integer"),
        (Type::Int64, _) => (value.int().is_some(), "this field must be a 64-bit integer"),
        (Type::Float, _) => (value.float().is_some_and(f64::is_finite), "this field must be a number"),
        (Type::String, kind) => (kind == Kind::String, "this field must be a string"),
        (Type::Bytes, _) => (envelope::bytes(value).is_some(), "this field must be base64"),
        (Type::Quantity, _) => (Quantity::from_json(value).is_some(), "this field must be a quantity, such as 128Mi"),
        (Type::IntOrString, kind) => (kind == Kind::String || is_int32(), "this field must be an integer or a string"),
        (Type::Time, _) => (timestamp(&value.text(), None).is_some(), "this field must be an RFC 3339 time"),
        (Type::MicroTime, _) => {
            (timestamp(&value.text(), Some(6)).is_some(), "this field must be an RFC 3339 time with microseconds")
        }
    };
    if fits { Ok(()) } else { Err(mismatch(value, expected)) }
}

/// A custom resource decodes into plain maps, where only a number too large for a float fails.
pub(super) fn check_untyped(object: Json<'_>) -> Result<(), Located<'_>> {
    let mut numbers = object.0.chunks(1).map(Json).filter(|value| value.touched() && value.kind() == Kind::Number);
    let infinite = numbers.find(|number| number.float().is_some_and(f64::is_infinite));
    infinite.map_or(Ok(()), |number| Err(mismatch(number, "this number is out of range")))
}

fn mismatch<'a>(value: Json<'a>, expected: &'static str) -> Located<'a> {
    let fault = Fault::new(Reason::PatchDecode, FIELD_TYPE, expected)
        .hint("See the field's type with kubectl explain. Labels, annotations and env values are always strings.");
    Located { fault: fault.into(), value, field: "" }
}

/// Go's `time.Parse` for RFC 3339, which also takes a one-digit hour and a comma before the fraction.
fn timestamp(text: &str, fraction_digits: Option<usize>) -> Option<()> {
    let number = |text: &str, widths: &[usize], max: u32| {
        let plain = widths.contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_digit());
        text.parse::<u32>().ok().filter(|&number| plain && number <= max)
    };
    let (date, rest) = text.split_once('T')?;
    let (time, zone) = rest.split_at(rest.find(['Z', '+', '-'])?);
    let (time, fraction) = time.split_once(['.', ',']).map_or((time, None), |(time, digits)| (time, Some(digits)));
    let ([year, month, day], [hour, minute, second]) = (three(date, '-')?, three(time, ':')?);

    let year = number(year, &[4], 9999)?;
    let days = match number(month, &[2], 12)? {
        0 => return None,
        2 => 28 + u32::from(year % 4 == 0 && (year % 100 != 0 || year % 400 == 0)),
        4 | 6 | 9 | 11 => 30,
        _ => 31,
    };
    number(day, &[2], days).filter(|&day| day > 0)?;
    number(hour, &[1, 2], 23).and(number(minute, &[2], 59)).and(number(second, &[2], 59))?;
    if zone != "Z" {
        let (hours, minutes) = zone.strip_prefix(['+', '-'])?.split_once(':')?;
        number(hours, &[2], 24).and(number(minutes, &[2], 60))?;
    }
    let sound = fraction.is_none_or(|digits| !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit()));
    (sound && fraction_digits.is_none_or(|count| fraction.map(str::len) == Some(count))).then_some(())
}

fn three(text: &str, separator: char) -> Option<[&str; 3]> {
    text.split(separator).collect::<Vec<_>>().try_into().ok()
}
