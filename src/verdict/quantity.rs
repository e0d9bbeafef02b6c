//! Resource quantities, such as `100m`, `1.5Gi` and `12e6`, and how they add up over a pod.

use super::json::{Json, Kind};

const NANO: i128 = 1_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Quantity {
    /// `None` from 2^63 up, or with too many digits: Go caps or wraps there, so no rule relies on the amount.
    nanos: Option<i128>,
}

impl Quantity {
    /// Go takes the quotes off without resolving escapes, and trims spaces. Null is zero.
    pub fn from_json(value: Json<'_>) -> Option<Self> {
        match value.kind() {
            Kind::Null => Some(Self { nanos: Some(0) }),
            Kind::String | Kind::Number => Self::parse(value.raw().trim()),
            _ => None,
        }
    }

    pub fn parse(text: &str) -> Option<Self> {
        let negative = *text.as_bytes().first()? == b'-';
        let (whole, rest) = split_digits(text.strip_prefix(['+', '-']).unwrap_or(text));
        let (fraction, suffix) = rest.strip_prefix('.').map_or(("", rest), split_digits);
        let (binary, decimal): (u32, i64) = match suffix.as_bytes() {
            b"n" => (0, -9),
            b"u" => (0, -6),
            b"m" => (0, -3),
            b"" => (0, 0),
            [unit, b'i'] => (10 * power(b"KMGTPE", *unit)?, 0),
            [unit] => (0, 3 * i64::from(power(b"kMGTPE", *unit)?)),
            _ => (0, suffix.strip_prefix(['e', 'E'])?.parse().ok()?),
        };
        let nanos = nanos(whole, fraction, binary, decimal).filter(|nanos| nanos / NANO < i128::from(i64::MAX));
        Some(Self { nanos: nanos.map(|nanos| if negative { -nanos } else { nanos }) })
    }

    /// As Go writes it back: with the largest suffix of its own sort that leaves a whole number.
    pub fn canonical(text: &str) -> Option<String> {
        let nanos = Self::parse(text)?.nanos.filter(|_| !text.contains(['e', 'E']))?;
        let (mut amount, step, suffixes): (_, _, &[_]) = if text.ends_with('i') && nanos % NANO == 0 {
            (nanos / NANO, 1024, &["", "Ki", "Mi", "Gi", "Ti", "Pi"])
        } else {
            (nanos, 1000, &["n", "u", "m", "", "k", "M", "G", "T", "P"])
        };
        let mut suffixes = suffixes.iter().peekable();
        while let Some(suffix) = suffixes.next().filter(|_| amount != 0) {
            if amount % step != 0 || suffixes.peek().is_none() {
                return Some(format!("{amount}{suffix}"));
            }
            amount /= step;
        }
        Some("0".to_owned())
    }

    pub fn nanos(self) -> Option<i128> {
        self.nanos
    }

    /// Defaulting rounds the amounts in a resource list to thousandths, away from zero.
    pub fn millis(self) -> Option<i128> {
        self.nanos.map(|nanos| nanos.signum() * ((nanos.abs() + 999_999) / 1_000_000))
    }
}

fn split_digits(text: &str) -> (&str, &str) {
    text.split_at(text.bytes().take_while(u8::is_ascii_digit).count())
}

fn power(units: &[u8], unit: u8) -> Option<u32> {
    units.iter().position(|&known| known == unit).map(|index| index as u32 + 1)
}

fn nanos(whole: &str, fraction: &str, binary: u32, decimal: i64) -> Option<i128> {
    let mut digits = whole.bytes().chain(fraction.bytes());
    let number = digits.try_fold(0_u128, |sum, digit| sum.checked_mul(10)?.checked_add(u128::from(digit - b'0')))?;
    let number = number.checked_mul(1 << binary)?;
    let exponent = decimal.checked_add(9)?.checked_sub(fraction.len().try_into().ok()?)?;
    let scale = 10_u128.checked_pow(exponent.unsigned_abs().try_into().ok()?)?;
    (if exponent < 0 { number.div_ceil(scale) } else { number.checked_mul(scale)? }).try_into().ok()
}

// How much of a resource a container asks for, and how that adds up over a pod.

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Amount {
    Absent,
    Millis(i128),
    /// It is too large to hold, LimitRanges disagree on its default, or their plugin may not run again.
    Unknown,
}

impl Amount {
    /// What a container or a pod spec has for a resource under `field`, which is `requests` or `limits`.
    pub fn stated(owner: Json<'_>, field: &str, resource: &str) -> Option<Self> {
        let amount = owner.at(&["resources", field]).member(resource);
        let read = || Quantity::from_json(amount).and_then(Quantity::millis).map_or(Self::Unknown, Self::Millis);
        amount.exists().then(read)
    }

    /// The most that runs at once: all containers with the sidecars, or an init container with the sidecars before it.
    pub fn total<'a>(spec: Json<'a>, amount: impl Fn(Json<'a>) -> Self) -> Self {
        let join = |one, other, by: fn(i128, i128) -> i128| match (one, other) {
            (Self::Absent, only) | (only, Self::Absent) => only,
            (Self::Millis(one), Self::Millis(other)) => Self::Millis(by(one, other)),
            _ => Self::Unknown,
        };
        let sum = |one, other| join(one, other, i128::saturating_add);
        let (mut sidecars, mut peak) = (Self::Absent, Self::Absent);
        for container in spec.get("initContainers").items() {
            let running = sum(sidecars, amount(container));
            peak = join(peak, running, i128::max);
            if container.get("restartPolicy").is("Always") {
                sidecars = running;
            }
        }
        join(peak, spec.get("containers").items().map(amount).fold(sidecars, sum), i128::max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn millis(text: &str) -> Option<i128> {
        Quantity::parse(text).unwrap().millis()
    }

    #[test]
    fn spellings_of_one_amount_are_equal() {
        for text in ["1000m", "1.0", "+1", "1e0", "0.001k", "10E-1", "1000000000n", "0.9991"] {
            assert_eq!(millis(text), Some(1000), "{text}");
        }
        assert_eq!(millis("1.5Gi"), millis("1536Mi"));
        assert_eq!(millis("-1u"), Some(-1));
        assert_eq!(millis("9e99"), None);
    }

    #[test]
    fn other_units_are_refused() {
        for text in ["", "128MB", "1K", "1ki", "1 Gi", "1e", "1e1.5", "1.2.3", "--1", "0x10", "1é"] {
            assert_eq!(Quantity::parse(text), None, "{text}");
        }
    }

    #[test]
    fn random_amounts_survive_a_change_of_unit() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..10_000 {
            let amount = random.i64(-1_000_000_000..1_000_000_000);
            assert_eq!(millis(&format!("{amount}m")), Some(amount.into()));
            assert_eq!(millis(&format!("{amount}Ki")), millis(&(amount * 1024).to_string()));
            assert_eq!(millis(&format!("{amount}e3")), millis(&format!("{amount}k")));
        }
    }
}
