//! A VMM's arguments, in the spellings that QEMU and the Rust VMMs take.

use std::collections::HashMap;

pub struct CommandLine<'a>(pub &'a [Vec<u8>]);

impl CommandLine<'_> {
    /// Each value of `-option V`, `--option V` or `--option=V`.
    pub fn values(&self, option: &str) -> impl Iterator<Item = &[u8]> {
        (1..self.0.len()).filter_map(move |index| {
            let word = self.0[index].strip_prefix(b"-")?;
            match word.strip_prefix(b"-").unwrap_or(word).strip_prefix(option.as_bytes())? {
                [] => self.0.get(index + 1).map(Vec::as_slice),
                rest => rest.strip_prefix(b"="),
            }
        })
    }

    /// The last, which is the one that counts.
    pub fn value(&self, option: &str) -> Option<&[u8]> {
        self.values(option).last()
    }

    /// `flag` is spelled in full, with its dashes.
    pub fn has(&self, flag: &str) -> bool {
        let names =
            self.0.iter().skip(1).filter_map(|word| word.split(|byte| *byte == b'=').next());
        names.into_iter().any(|name| name == flag.as_bytes())
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.0.iter().any(|word| word.windows(text.len()).any(|window| window == text.as_bytes()))
    }
}

/// Splits at commas. A doubled comma is a comma.
pub fn items(option: &[u8]) -> Vec<Vec<u8>> {
    let (mut items, mut item) = (Vec::new(), Vec::new());
    let mut bytes = option.iter().copied().peekable();
    while let Some(byte) = bytes.next() {
        if byte == b',' && bytes.next_if_eq(&b',').is_none() {
            items.push(std::mem::take(&mut item));
        } else {
            item.push(byte);
        }
    }
    items.push(item);
    items
}

/// `FIRST,key=value`, in which the bare item is the value of `first`, or libvirt's JSON.
pub fn properties(option: &[u8], first: &str) -> HashMap<String, String> {
    if let Ok(object) = serde_json::from_slice::<HashMap<String, serde_json::Value>>(option) {
        let text =
            |value: serde_json::Value| value.as_str().map_or(value.to_string(), String::from);
        return object.into_iter().map(|(key, value)| (key, text(value))).collect();
    }
    let property = |item: &Vec<u8>| {
        let item = String::from_utf8_lossy(item);
        let (key, value) = item.split_once('=').unwrap_or((first, &item));
        (key.to_string(), value.to_string())
    };
    items(option).iter().rev().map(property).collect()
}
