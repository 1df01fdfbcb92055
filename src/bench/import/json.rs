//! JSON objects, one after another, read without a tree of all that is in them.

use std::borrow::Cow;
use std::fmt;

use anyhow::{Context, Result};
use regex_lite::Regex;
use serde::de::{
    Deserialize, DeserializeOwned, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor,
};

pub struct Documents(String);

impl Documents {
    /// Those that follow any title lines; `None` if no line starts an object.
    pub fn find(text: &str) -> Result<Option<Self>> {
        let is_title = |line: &&str| !line.trim_start().starts_with('{');
        let title = text.split_inclusive('\n').take_while(is_title);
        let (lines, bytes) = title.fold((0, 0), |sum, line| (sum.0 + 1, sum.1 + line.len()));
        let mut body = Cow::from(&text[bytes..]);
        if body.is_empty() {
            return Ok(None);
        }
        // memtier_benchmark 2.1.0 prints C's spelling of a division by zero.
        if body.contains("nan") || body.contains("inf") {
            body = Regex::new(r#"":\s*-?(nan|inf)\b"#)?.replace_all(&text[bytes..], "\":null");
        }
        // Blank lines stand in for the title, so that errors keep their line numbers.
        Ok(Some(Self("\n".repeat(lines) + &body)))
    }

    pub fn each<T: DeserializeOwned>(&self) -> impl Iterator<Item = serde_json::Result<T>> {
        serde_json::Deserializer::from_str(&self.0).into_iter()
    }

    pub fn outlines(&self) -> impl Iterator<Item = Result<Outline>> {
        self.each().map(|outline| outline.context("its JSON is malformed"))
    }
}

/// A JSON value without its lists and text, which is where the bulk is.
pub enum Outline {
    Number(f64),
    Object(Box<[(String, Outline)]>),
    Other,
}

impl Outline {
    pub fn fields(&self) -> impl Iterator<Item = (&str, &Self)> {
        let fields = if let Self::Object(fields) = self { &fields[..] } else { &[] };
        fields.iter().map(|(name, value)| (name.as_str(), value))
    }

    pub fn get(&self, name: &str) -> Option<&Self> {
        self.fields().find(|(own, _)| *own == name).map(|(_, value)| value)
    }

    pub fn number(&self) -> Option<f64> {
        if let Self::Number(number) = self { Some(*number) } else { None }
    }
}

impl<'de> Deserialize<'de> for Outline {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(OutlineVisitor)
    }
}

struct OutlineVisitor;

impl<'de> Visitor<'de> for OutlineVisitor {
    type Value = Outline;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_f64<E>(self, number: f64) -> Result<Outline, E> {
        Ok(Outline::Number(number))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Outline, E> {
        Ok(Outline::Number(number as f64))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Outline, E> {
        Ok(Outline::Number(number as f64))
    }

    fn visit_bool<E>(self, _: bool) -> Result<Outline, E> {
        Ok(Outline::Other)
    }

    fn visit_str<E>(self, _: &str) -> Result<Outline, E> {
        Ok(Outline::Other)
    }

    fn visit_unit<E>(self) -> Result<Outline, E> {
        Ok(Outline::Other)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Outline, A::Error> {
        IgnoredAny.visit_seq(list).map(|_| Outline::Other)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Outline, A::Error> {
        let fields = std::iter::from_fn(|| object.next_entry().transpose());
        fields.collect::<Result<_, _>>().map(Outline::Object)
    }
}
