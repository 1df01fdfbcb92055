//! `load numbers`

use std::collections::BTreeSet;

use serde_json::json;

use crate::support::program::overbook;

#[test]
fn the_answer_is_the_start_of_the_file_sorted_as_text() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = file.path().to_str().unwrap();
    let report =
        overbook(["load", "numbers", "--count", "50003", "-o", path, "--json"]).succeeds().json();
    let text = std::fs::read_to_string(path).unwrap();

    let lines: Vec<Vec<&str>> = text.lines().map(|line| line.split(',').collect()).collect();
    assert!(lines[..5000].iter().all(|line| line.len() == 10));
    let sorted: BTreeSet<&str> = lines.concat().into_iter().collect();
    assert_eq!(sorted.len(), 50_003);
    assert_eq!(report["first_ten"], json!(sorted.iter().take(10).collect::<Vec<_>>()));
    assert_eq!(report["size_bytes"], text.len());

    let negative = sorted.iter().filter(|number| number.parse::<i64>().unwrap() < 0).count();
    assert!((24_000..26_000).contains(&negative), "{negative}");
}

#[test]
fn a_size_ends_with_a_whole_line_and_the_seed_decides_the_numbers() {
    let write =
        |seed| overbook(["load", "numbers", "--size", "300K", "--seed", seed]).succeeds().stdout;
    let text = write("1");
    assert!((307_200..307_200 + 210).contains(&text.len()));
    assert!(text.lines().all(|line| line.split(',').count() == 10));
    assert!(text == write("1") && text != write("2"));
}

#[test]
fn a_full_disk_is_an_error() {
    overbook(["load", "numbers", "--count", "10", "-o", "/dev/full"]).exits(1, &["No space left"]);
}
