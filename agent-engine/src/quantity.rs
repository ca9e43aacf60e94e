//! Kubernetes resource quantities such as `2`, `1500m` or `64Mi`.

use std::fmt;
use std::iter::Sum;
use std::ops::Add;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::text::Text;

const TEXT_LIMIT: usize = 64;

/// A quantity in thousandths, rounded up as the API server rounds it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Quantity(u128);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum QuantityError {
    #[error("\"{0}\" is not a quantity; write one such as 2, 1500m or 64Mi")]
    Malformed(Text),
    #[error("the quantity \"{0}\" is out of range")]
    OutOfRange(Text),
}

impl Quantity {
    pub const ZERO: Self = Self(0);

    pub const fn from_milli(milli: u64) -> Self {
        Self(milli as u128)
    }

    pub const fn from_whole(units: usize) -> Self {
        Self(units as u128 * 1000)
    }

    pub const fn milli(self) -> u128 {
        self.0
    }

    /// The number of whole units, if there is at least one and no fraction: the test for exclusive CPUs.
    pub fn whole(self) -> Option<usize> {
        (self.0 > 0 && self.0.is_multiple_of(1000)).then(|| self.rounded_up())
    }

    /// The number of whole units, rounded up.
    pub fn rounded_up(self) -> usize {
        usize::try_from(self.0.div_ceil(1000)).unwrap_or(usize::MAX)
    }

    #[expect(clippy::cast_precision_loss, reason = "for display and metrics only")]
    pub fn as_f64(self) -> f64 {
        self.0 as f64 / 1000.0
    }

    pub(crate) fn saturating_sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Add for Quantity {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sum for Quantity {
    fn sum<I: Iterator<Item = Self>>(quantities: I) -> Self {
        quantities.fold(Self::ZERO, Add::add)
    }
}

/// The multiplier of a suffix such as `m`, `Gi` or `e3`, as exponents of ten and of two.
fn scale(suffix: &str) -> Option<(i32, u32)> {
    const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
    const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
    let decimal = (-9..).step_by(3).zip(DECIMAL).find(|(_, name)| *name == suffix).map(|(power, _)| (power, 0));
    let binary = || (10..).step_by(10).zip(BINARY).find(|(_, name)| *name == suffix).map(|(power, _)| (0, power));
    let exponent = || Some((suffix.strip_prefix(['e', 'E'])?.parse::<i16>().ok()?.into(), 0));
    decimal.or_else(binary).or_else(exponent)
}

impl FromStr for Quantity {
    type Err = QuantityError;

    fn from_str(text: &str) -> Result<Self, QuantityError> {
        let malformed = || QuantityError::Malformed(Text::excerpt(text));
        let out_of_range = || QuantityError::OutOfRange(Text::excerpt(text));
        let unsigned = text.trim().strip_prefix('+').unwrap_or(text.trim());
        if unsigned.len() > TEXT_LIMIT || unsigned.starts_with('-') {
            return Err(out_of_range());
        }
        let end = unsigned.find(|character: char| !character.is_ascii_digit() && character != '.');
        let (number, suffix) = unsigned.split_at(end.unwrap_or(unsigned.len()));
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if fraction.contains('.') || (whole.is_empty() && fraction.is_empty()) {
            return Err(malformed());
        }
        let (tens, twos) = scale(suffix).ok_or_else(malformed)?;
        let digits: u128 = format!("{whole}{fraction}").parse().map_err(|_| out_of_range())?;
        let digits = digits.checked_mul(1 << twos).ok_or_else(out_of_range)?;
        let tens = tens + 3 - i32::try_from(fraction.len()).map_err(|_| out_of_range())?;
        let power = 10u128.checked_pow(tens.unsigned_abs());
        if tens >= 0 {
            power.and_then(|power| digits.checked_mul(power)).map(Self).ok_or_else(out_of_range)
        } else {
            Ok(Self(digits.div_ceil(power.unwrap_or(u128::MAX))))
        }
    }
}

impl fmt::Display for Quantity {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&if self.0.is_multiple_of(1000) { (self.0 / 1000).to_string() } else { format!("{}m", self.0) })
    }
}

impl Serialize for Quantity {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Amount;
        impl de::Visitor<'_> for Amount {
            type Value = Quantity;

            fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.write_str("a quantity such as 2, 1500m or 64Mi")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Quantity, E> {
                text.parse().map_err(E::custom)
            }

            fn visit_u64<E: de::Error>(self, number: u64) -> Result<Quantity, E> {
                self.visit_str(&number.to_string())
            }

            fn visit_i64<E: de::Error>(self, number: i64) -> Result<Quantity, E> {
                self.visit_str(&number.to_string())
            }

            fn visit_f64<E: de::Error>(self, number: f64) -> Result<Quantity, E> {
                self.visit_str(&number.to_string())
            }
        }
        deserializer.deserialize_any(Amount)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_two_is_two_whole_cpus() {
        for json in
            ["2", "2.0", r#""2""#, r#""2.""#, r#""2000m""#, r#""+2""#, r#""0.002k""#, r#""20e-1""#, r#""1.9999""#]
        {
            assert_eq!(serde_json::from_str::<Quantity>(json).unwrap().whole(), Some(2), "{json}");
        }
    }

    #[test]
    fn suffixes_scale_and_fractions_round_up() {
        for (text, milli) in [("1500m", 1500), (".5", 500), ("1n", 1), ("1e-900", 1), ("1Ki", 1_024_000), ("0", 0)] {
            assert_eq!(text.parse::<Quantity>().unwrap().milli(), milli, "{text}");
        }
    }

    #[test]
    fn nonsense_is_refused() {
        for text in ["", ".", "two", "1.2.3", "2 cpus", "-1", "1e900", "1K"] {
            assert!(text.parse::<Quantity>().is_err(), "{text}");
        }
    }
}
