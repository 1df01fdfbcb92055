//! `timed KIND COUNT COMMAND…`, by which a script says how many requests or jobs it has done.

use std::collections::BTreeMap;

const MARK: &str = "overbook-bench: did ";

/// It reads the clock without starting a process, which under emulation would outlast a request.
pub const FUNCTION: &str = r#"timed() {
    timed_work="$1 $2"; shift 2
    read -r timed_from _ </proc/uptime
    "$@"
    read -r timed_to _ </proc/uptime
    printf '\noverbook-bench: did %s %s %s\n' "$timed_work" "$timed_from" "$timed_to"
}
"#;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Done {
    pub count: f64,
    pub seconds: f64,
}

/// What one guest has done, by kind.
#[derive(Debug, Default)]
pub struct Work(pub BTreeMap<String, Done>);

impl Work {
    /// False if the line is not one of `timed`'s.
    pub fn take_line(&mut self, line: &str) -> bool {
        let Some((kind, numbers)) = line.strip_prefix(MARK).and_then(|it| it.split_once(' '))
        else {
            return false;
        };
        let numbers: Result<Vec<f64>, _> = numbers.split(' ').map(str::parse).collect();
        let Ok(&[count, from, to]) = numbers.as_deref() else { return false };
        let done = self.0.entry(kind.into()).or_default();
        (done.count, done.seconds) = (done.count + count, done.seconds + to - from);
        true
    }
}
