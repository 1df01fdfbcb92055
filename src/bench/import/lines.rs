//! Tools that print a run's figure on a line: ebizzy, multichase, and any list of numbers.

use anyhow::{Result, anyhow, bail};

use super::{Imported, finite};
use crate::bench::record::{Better, Figure, Values};
use crate::text::printable;

fn single_figure(tool: &'static str, figure: Figure, values: Vec<f64>) -> Imported {
    let runs = values.into_iter().map(|value| Values::from([(figure.name.clone(), value)]));
    let runs = runs.collect();
    Imported::one_set(tool, vec![figure], runs)
}

fn quote(line: &str) -> String {
    format!("\"{}\"", printable(line.trim().chars().take(40).collect::<String>()))
}

pub fn ebizzy(text: &str) -> Result<Option<Imported>> {
    let mut values = Vec::new();
    for (number, line) in (1..).zip(text.lines()) {
        let mut words = line.split_whitespace();
        if let (Some(count), Some(unit)) = (words.next(), words.next())
            && unit.eq_ignore_ascii_case("records/s")
            && count.starts_with(|c: char| c.is_ascii_digit())
        {
            values.push(finite(count).ok_or_else(|| not_a_number(number, count))?);
        }
    }
    let figure = Figure::new("records_per_second", "throughput", "records/s", Some(Better::Higher));
    Ok((!values.is_empty()).then(|| single_figure("ebizzy", figure, values)))
}

/// Quiet multichase prints a bare number. With `-v` that number follows rows of samples.
pub fn numbers(text: &str) -> Result<Imported> {
    if text.contains("one column per thread") {
        let values = text.lines().filter_map(|line| finite(line.trim())).collect();
        let figure = Figure::new("latency_ns", "latency", "ns", Some(Better::Lower));
        return Ok(single_figure("multichase", figure, values));
    }
    let (mut values, mut title) = (Vec::new(), None);
    for (number, line) in (1..).zip(text.lines()) {
        let content = line.split('#').next().unwrap_or_default().trim();
        match finite(content) {
            Some(value) => values.push(value),
            None if content.is_empty() => {}
            None if values.is_empty() && is_title(content) => title = Some(number),
            None => bail!(not_a_number(number, content)),
        }
    }
    let mut imported = single_figure("numbers", Figure::new("", "value", "", None), values);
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
