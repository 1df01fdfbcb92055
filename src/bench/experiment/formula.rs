//! `{{ … }}` in an experiment's settings: a parameter, or arithmetic on sizes and numbers. It is
//! what lets one file keep its ratios on any machine.

use std::iter::Peekable;

use anyhow::{Context, Result, anyhow, bail, ensure};

use crate::text::printable;
use crate::units::{Amount, Bytes, parse_share};

const MOST_TOKENS: usize = 200;
const LONGEST_TEXT: usize = 1 << 16;
/// Larger sizes are cut to whole MiB, which QEMU and people both prefer.
const ROUNDED_FROM: Bytes = Bytes::mib(16);

pub type Lookup<'a> = &'a dyn Fn(&str) -> Result<String>;

pub fn expand(template: &str, lookup: Lookup) -> Result<String> {
    let (mut out, mut rest) = (String::new(), template);
    while let Some((before, after)) = rest.split_once("{{") {
        let (formula, after) = after.split_once("}}").context("a {{ is never closed\nAdd }}.")?;
        out += before;
        out += &evaluate(formula.trim(), lookup)?;
        ensure!(out.len() <= LONGEST_TEXT, "it grows past {LONGEST_TEXT} characters");
        rest = after;
    }
    Ok(out + rest)
}

fn evaluate(formula: &str, lookup: Lookup) -> Result<String> {
    let tokens = tokens(formula);
    if let [name] = tokens[..]
        && is_name(name)
    {
        return lookup(name);
    }
    ensure!(tokens.len() <= MOST_TOKENS, "the formula is too long\nSplit it into parameters.");
    let mut parser = Parser { tokens: tokens.into_iter().peekable(), lookup };
    let value = parser.sum()?;
    if let Some(token) = parser.tokens.next() {
        bail!(unexpected(token));
    }
    value.spell()
}

pub fn is_name(word: &str) -> bool {
    word.starts_with(|c: char| c.is_ascii_alphabetic())
        && word.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

fn tokens(formula: &str) -> Vec<&str> {
    let is_sign = |c| "+-*/(),".contains(c);
    let pieces = formula.split_inclusive(is_sign);
    let split = pieces.flat_map(|piece| {
        let word = piece.strip_suffix(is_sign).unwrap_or(piece);
        [word.trim(), &piece[word.len()..]]
    });
    split.filter(|token| !token.is_empty()).collect()
}

fn unexpected(token: &str) -> anyhow::Error {
    anyhow!(
        "\"{}\" is not a number, a size or a share\n\
         A formula has those, parameters, + - * / ( ), min, max and floor.",
        printable(token)
    )
}

#[derive(Clone, Copy)]
struct Quantity {
    value: f64,
    /// 1 for a size, 0 for a plain number.
    power_of_bytes: i32,
}

impl Quantity {
    fn read(text: &str) -> Result<Self> {
        let plain = text.trim().parse().ok().or_else(|| parse_share(text).ok());
        let plain = plain.map(|value| Self { value, power_of_bytes: 0 });
        let size =
            text.parse().ok().map(|Bytes(size)| Self { value: size as f64, power_of_bytes: 1 });
        plain.or(size).ok_or_else(|| unexpected(text))
    }

    fn with_alike(self, other: Self, join: fn(f64, f64) -> f64) -> Result<Self> {
        ensure!(
            self.power_of_bytes == other.power_of_bytes,
            "the formula mixes a size with a plain number\nGive the number a unit, such as 64M."
        );
        Ok(Self { value: join(self.value, other.value), ..self })
    }

    fn spell(self) -> Result<String> {
        ensure!(self.value.is_finite(), "the formula divides by zero");
        match self.power_of_bytes {
            0 => Ok(((self.value * 1e6).round() / 1e6).to_string()),
            1 if self.value < 0.0 => bail!("the formula gives a negative size"),
            1 => Ok(match Bytes(self.value as u64) {
                size if size >= ROUNDED_FROM => Amount::Size(Bytes::mib(size.0 >> 20)).to_string(),
                size => format!("{}B", size.0),
            }),
            _ => bail!("the formula gives neither a size nor a number\nCheck its units."),
        }
    }
}

struct Parser<'a> {
    tokens: Peekable<std::vec::IntoIter<&'a str>>,
    lookup: Lookup<'a>,
}

impl Parser<'_> {
    fn take(&mut self, sign: &str) -> bool {
        self.tokens.next_if_eq(&sign).is_some()
    }

    fn sum(&mut self) -> Result<Quantity> {
        let mut total = self.product()?;
        while let Some(sign) = self.tokens.next_if(|token| ["+", "-"].contains(token)) {
            total = total.with_alike(
                self.product()?,
                if sign == "+" { |a, b| a + b } else { |a, b| a - b },
            )?;
        }
        Ok(total)
    }

    fn product(&mut self) -> Result<Quantity> {
        let mut total = self.term()?;
        while let Some(sign) = self.tokens.next_if(|token| ["*", "/"].contains(token)) {
            let Quantity { value, power_of_bytes } = self.term()?;
            if sign == "*" {
                total.value *= value;
                total.power_of_bytes += power_of_bytes;
            } else {
                total.value /= value;
                total.power_of_bytes -= power_of_bytes;
            }
        }
        Ok(total)
    }

    fn term(&mut self) -> Result<Quantity> {
        match self.tokens.next().context("the formula ends too soon")? {
            "(" => self.closed(Self::sum),
            "floor" if self.take("(") => {
                self.closed(Self::sum).map(|whole| Quantity { value: whole.value.floor(), ..whole })
            }
            "min" if self.take("(") => self.closed(|parser| parser.list(f64::min)),
            "max" if self.take("(") => self.closed(|parser| parser.list(f64::max)),
            name if is_name(name) => Quantity::read(&(self.lookup)(name)?),
            literal => Quantity::read(literal),
        }
    }

    fn closed(&mut self, inside: fn(&mut Self) -> Result<Quantity>) -> Result<Quantity> {
        let value = inside(self)?;
        ensure!(self.take(")"), "the formula lacks a )");
        Ok(value)
    }

    fn list(&mut self, pick: fn(f64, f64) -> f64) -> Result<Quantity> {
        let mut picked = self.sum()?;
        while self.take(",") {
            picked = picked.with_alike(self.sum()?, pick)?;
        }
        Ok(picked)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expanded(template: &str) -> Result<String> {
        expand(template, &|name| match name {
            "memory" => Ok("1.5 GiB".into()),
            "wait" => Ok("2m".into()),
            _ => bail!("unknown"),
        })
    }

    #[test]
    fn sizes_and_numbers_keep_their_kind() {
        for (formula, expected) in [
            ("{{memory * 1.06}}", "1628M"),
            ("-m {{ memory / 1M }} ${HOME}", "-m 1536 ${HOME}"),
            ("{{ floor(memory / 2320B) }}", "694229"),
            ("{{ max(1, min(8, 2 + 3 * (4 - 1))) }}", "8"),
            ("{{ memory * 25% - 64M }}", "320M"),
            ("{{ 2 * 1K }}", "2048B"),
            ("{{ wait }} {{ 120 / 48 }}s", "2m 2.5s"),
        ] {
            assert_eq!(expanded(formula).unwrap(), expected);
        }
    }

    #[test]
    fn nonsense_is_refused() {
        let deep = format!("{{{{{}1}}}}", "(".repeat(100_000));
        for formula in [
            "{{memory + 1}}",
            "{{1 / 0}}",
            "{{(1}}",
            "{{1 2}}",
            "{{}}",
            "{{x}}",
            "{{1",
            "{{1G*1G}}",
            "{{1M-2M}}",
            &deep,
        ] {
            assert!(expanded(formula).is_err(), "{formula}");
        }
    }
}
