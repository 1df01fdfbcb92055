//! Which host kernels an arm runs under.

use std::fmt;
use std::str::FromStr;

use anyhow::{Result, ensure};

#[derive(Clone, Debug, PartialEq)]
pub enum KernelRule {
    /// The start of `uname -r`, up to the end of a number or a word.
    Release(String),
    Before(Vec<u32>),
    From(Vec<u32>),
}

fn version(release: &str) -> Vec<u32> {
    let numbers = release.trim().split(|c: char| c != '.' && !c.is_ascii_digit()).next();
    numbers.unwrap_or_default().split('.').map_while(|part| part.parse().ok()).collect()
}

impl KernelRule {
    pub fn admits(&self, release: &str) -> bool {
        match self {
            Self::Release(start) => release
                .strip_prefix(start.as_str())
                .is_some_and(|rest| !rest.starts_with(|c: char| c.is_ascii_alphanumeric())),
            Self::Before(bound) => version(release) < *bound,
            Self::From(bound) => version(release) >= *bound,
        }
    }
}

impl FromStr for KernelRule {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let release = text.strip_prefix('<').or(text.strip_prefix(">=")).unwrap_or(text);
        let numbers = version(release);
        ensure!(
            !numbers.is_empty(),
            "this names no kernel\nWrite the start of `uname -r`, such as 6.12, or <6.15, or >=6.15."
        );
        Ok(match text.chars().next() {
            Some('<') => Self::Before(numbers),
            Some('>') => Self::From(numbers),
            _ => Self::Release(text.into()),
        })
    }
}

impl fmt::Display for KernelRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dotted = |parts: &[u32]| parts.iter().map(u32::to_string).collect::<Vec<_>>().join(".");
        match self {
            Self::Release(start) => write!(f, "kernel {}", crate::text::printable(start)),
            Self::Before(bound) => write!(f, "a kernel before {}", dotted(bound)),
            Self::From(bound) => write!(f, "kernel {} or later", dotted(bound)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_as_numbers() {
        let admits = |rule: &str, release| rule.parse::<KernelRule>().unwrap().admits(release);
        assert!(admits("6.1", "6.1.0-28-amd64") && !admits("6.1", "6.12.9"));
        assert!(admits("6.4.0-rc5+", "6.4.0-rc5+") && !admits("6.4.0-rc5+", "6.4.0-rc5"));
        assert!(admits("<6.15", "6.8.12-4-pve") && !admits("< 6.15", "6.15.0-rc1"));
        assert!(admits(">=6.15", "7.3+deb13") && !admits(">=6.15", "6.9"));
        assert!("<=6.15".parse::<KernelRule>().is_err());
    }
}
