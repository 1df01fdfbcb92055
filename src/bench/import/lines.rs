//! Tools that print a run's figure on a line: ebizzy, multichase, and any list of numbers.

use anyhow::{Result, anyhow, bail};

use super::{Imported, finite, measured};
use crate::bench::analysis::RunSet;
use crate::bench::record::{Better, Figure};
use crate::text::printable;

fn quote(line: &str) -> String {
    format!("\"{}\"", printable(line.trim().chars().take(40).collect::<String>()))
}

pub fn ebizzy(text: &str) -> Result<Option<Imported>> {
    let figure = Figure::new("records_per_second", "throughput", "records/s", Some(Better::Higher));
    let mut runs = RunSet::default();
    for (number, line) in (1..).zip(text.lines()) {
        let mut words = line.split_whitespace();
        if let (Some(count), Some(unit)) = (words.next(), words.next())
            && unit.eq_ignore_ascii_case("records/s")
            && count.starts_with(|c: char| c.is_ascii_digit())
        {
            let rate = finite(count).ok_or_else(|| not_a_number(number, count))?;
            runs.add_run(measured(rate).map(|rate| (&*figure.name, rate)));
        }
    }
    Ok((!runs.is_empty()).then(|| Imported::one_set("ebizzy", vec![figure], runs)))
}

/// Quiet multichase prints a bare number. With `-v` that number follows rows of samples.
pub fn numbers(text: &str) -> Result<Imported> {
    let (mut runs, mut title) = (RunSet::default(), None);
    if text.contains("one column per thread") {
        let figure = Figure::new("latency_ns", "latency", "ns", Some(Better::Lower));
        for latency in text.lines().filter_map(|line| line.trim().parse().ok()) {
            runs.add_run(measured(latency).map(|latency| (&*figure.name, latency)));
        }
        return Ok(Imported::one_set("multichase", vec![figure], runs));
    }
    for (number, line) in (1..).zip(text.lines()) {
        let content = line.split('#').next().unwrap_or_default().trim();
        match finite(content) {
            Some(value) => runs.add_run([("", value)]),
            None if content.is_empty() => {}
            None if runs.is_empty() && is_title(content) => title = Some(number),
            None => bail!(not_a_number(number, content)),
        }
    }
    let mut imported = Imported::one_set("numbers", vec![Figure::new("", "value", "", None)], runs);
    imported.notes.extend(title.map(|last| format!("the text up to line {last} is its title")));
    Ok(imported)
}

/// Words, as opposed to a measurement that is spelled in a way that would have to be guessed.
fn is_title(line: &str) -> bool {
    let wordy = |word: &&str| word.starts_with(char::is_alphabetic) && word.parse::<f64>().is_err();
    let words: Vec<_> = line.split_whitespace().collect();
    !line.contains(|c: char| c.is_alphanumeric())
        || words.first().is_some_and(wordy)
        || words.iter().filter(|word| wordy(word)).count() > 1
}

fn not_a_number(line: usize, text: &str) -> anyhow::Error {
    anyhow!(
        "line {line}: {} is not a number\n\
         Write one number to a line, such as 1234.5, with no unit and no commas. \
         Start any other line with #.",
        quote(text)
    )
}
