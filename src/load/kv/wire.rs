//! memcached's binary and text protocols, as far as `get` and `set` need them. No I/O.

use anyhow::{Result, anyhow, ensure};

use crate::text::printable;

/// memcached's own limits.
pub const LONGEST_KEY: usize = 250;
pub const LARGEST_VALUE: usize = 1 << 30;

const LONGEST_LINE: usize = 1024;

const HEADER: usize = 24;
const REQUEST: u8 = 0x80;
const RESPONSE: u8 = 0x81;
const GET: u8 = 0;
const SET: u8 = 1;
/// Flags and expiry time, both zero.
const SET_EXTRAS: [u8; 8] = [0; 8];
const SUCCESS: u16 = 0;
const NOT_FOUND: u16 = 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    #[default]
    Binary,
    #[value(alias = "ascii")]
    Text,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Reply<'a> {
    Stored,
    Value(&'a [u8]),
    Missing,
    /// With the server's reason.
    Refused(&'a [u8]),
}

/// A reply and the bytes that it takes up, or `None` until all of it has arrived.
type Parsed<'a> = Option<(Reply<'a>, usize)>;

impl Protocol {
    pub fn get(self, key: &[u8], out: &mut Vec<u8>) {
        match self {
            Self::Binary => binary_request(GET, &[], key, 0, out),
            Self::Text => append(&[b"get ", key, b"\r\n"], out),
        }
    }

    /// `value` must append exactly `len` bytes.
    pub fn set(self, key: &[u8], len: usize, value: impl FnOnce(&mut Vec<u8>), out: &mut Vec<u8>) {
        match self {
            Self::Binary => {
                binary_request(SET, &SET_EXTRAS, key, len, out);
                value(out);
            }
            Self::Text => {
                let mut digits = itoa::Buffer::new();
                append(&[b"set ", key, b" 0 0 ", digits.format(len).as_bytes(), b"\r\n"], out);
                value(out);
                out.extend_from_slice(b"\r\n");
            }
        }
    }

    pub fn parse(self, input: &[u8]) -> Result<Parsed<'_>> {
        match self {
            Self::Binary => parse_binary(input),
            Self::Text => parse_text(input),
        }
    }
}

fn append(parts: &[&[u8]], out: &mut Vec<u8>) {
    parts.iter().for_each(|part| out.extend_from_slice(part));
}

fn binary_request(opcode: u8, extras: &[u8], key: &[u8], value_len: usize, out: &mut Vec<u8>) {
    let mut header = [0; HEADER];
    header[..5].copy_from_slice(&[REQUEST, opcode, 0, key.len() as u8, extras.len() as u8]);
    let body_len = extras.len() + key.len() + value_len;
    header[8..12].copy_from_slice(&(body_len as u32).to_be_bytes());
    append(&[&header, extras, key], out);
}

fn foreign(input: &[u8]) -> anyhow::Error {
    anyhow!(
        "it answered \"{}\"\nCheck that it is memcached, and that it speaks this --protocol.",
        printable(&input[..input.len().min(40)])
    )
}

fn parse_binary(input: &[u8]) -> Result<Parsed<'_>> {
    ensure!(input.first().is_none_or(|magic| *magic == RESPONSE), foreign(input));
    let Some((header, rest)) = input.split_first_chunk::<HEADER>() else { return Ok(None) };
    let [_, opcode, key0, key1, extras_len, _, status0, status1, b0, b1, b2, b3, ..] = *header;
    let body_len = u32::from_be_bytes([b0, b1, b2, b3]) as usize;
    let value_at = usize::from(extras_len) + usize::from(u16::from_be_bytes([key0, key1]));
    ensure!((value_at..=value_at + LARGEST_VALUE).contains(&body_len), foreign(input));
    let Some(value) = rest.get(value_at..body_len) else { return Ok(None) };
    let reply = match (u16::from_be_bytes([status0, status1]), opcode) {
        (SUCCESS, SET) => Reply::Stored,
        (SUCCESS, _) => Reply::Value(value),
        (NOT_FOUND, _) => Reply::Missing,
        _ => Reply::Refused(value),
    };
    Ok(Some((reply, HEADER + body_len)))
}

fn parse_text(input: &[u8]) -> Result<Parsed<'_>> {
    const AFTER_VALUE: &[u8] = b"\r\nEND\r\n";
    let Some(newline) = input.iter().take(LONGEST_LINE).position(|byte| *byte == b'\n') else {
        ensure!(input.len() < LONGEST_LINE && input.first() != Some(&RESPONSE), foreign(input));
        return Ok(None);
    };
    let (line, rest) = input.split_at(newline + 1);
    let mut words = line.trim_ascii_end().split(|byte| *byte == b' ');
    let reply = match words.next().unwrap_or_default() {
        b"STORED" => Reply::Stored,
        b"END" => Reply::Missing,
        b"NOT_STORED" | b"SERVER_ERROR" => Reply::Refused(line.trim_ascii_end()),
        b"VALUE" => {
            let len = words.nth(2).and_then(|len| str::from_utf8(len).ok()?.parse::<usize>().ok());
            let len = len.filter(|len| *len <= LARGEST_VALUE).ok_or_else(|| foreign(line))?;
            let Some(body) = rest.get(..len + AFTER_VALUE.len()) else { return Ok(None) };
            let value = body.strip_suffix(AFTER_VALUE).ok_or_else(|| foreign(line))?;
            return Ok(Some((Reply::Value(value), line.len() + body.len())));
        }
        _ => return Err(foreign(line)),
    };
    Ok(Some((reply, line.len())))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const TEXT_HIT: &[u8] = b"VALUE k 0 7\r\n\r\nEND\r\n\r\nEND\r\n";
    const BINARY_HIT: &[u8] =
        b"\x81\0\0\0\x04\0\0\0\0\0\0\x0b\0\0\0\0\0\0\0\0\0\0\0\x01\0\0\0\0\r\nEND\r\n";

    #[test]
    fn a_reply_is_taken_only_once_it_is_whole() {
        for (protocol, hit) in [(Protocol::Text, TEXT_HIT), (Protocol::Binary, BINARY_HIT)] {
            for arrived in 0..hit.len() {
                assert_eq!(protocol.parse(&hit[..arrived]).unwrap(), None);
            }
            let whole = Some((Reply::Value(b"\r\nEND\r\n"), hit.len()));
            assert_eq!(protocol.parse(&hit.repeat(2)).unwrap(), whole);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_garbled_reply_never_reaches_past_its_input(at in 0..TEXT_HIT.len(), byte: u8) {
            for (protocol, hit) in [(Protocol::Text, TEXT_HIT), (Protocol::Binary, BINARY_HIT)] {
                let mut garbled = hit.to_vec();
                garbled[at] = byte;
                if let Ok(Some((_, taken))) = protocol.parse(&garbled) {
                    prop_assert!(taken <= garbled.len());
                }
            }
        }
    }
}
