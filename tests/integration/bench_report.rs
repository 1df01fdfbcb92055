//! `bench report` on a made-up result, in every format, and the page in a real browser.

use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::program::{Finished, command};
use crate::support::{is_root, require};

const HOSTILE: &str = "<script>x</script>|*\u{1b}[2J";

/// Three arms of four runs: a baseline, one that is faster, and one that is not and once fails.
fn stored_result() -> TempDir {
    let figures = json!([
        {"name": "rate", "label": "throughput", "unit": "ops/s", "better": "higher",
         "headline": true, "tolerance_percent": 2.0},
        {"name": "refaults", "label": "refaults", "better": "lower"},
    ]);
    let arms = [("plain", 1000.0), ("faster", 1200.0), (HOSTILE, 1001.0)];
    let lscpu = json!([{"command": "lscpu", "output": format!("Model name: {HOSTILE}\n```")}]);
    let mut lines = vec![
        json!({"format": "overbook-bench", "version": 1}),
        json!({"experiment": {"name": "made-up", "title": "A made-up result", "scale": "tiny",
            "figures": figures, "cases": [""], "arms": arms.map(|(name, _)| json!({"name": name}))}}),
        json!({"host": {"kernel": "6.12", "command": "overbook bench run", "hardware": lscpu}}),
    ];
    for (round, noise) in (1..).zip([-30.0, 10.0, 25.0, -5.0]) {
        for (arm, rate) in arms {
            let failed = arm == HOSTILE && round == 4;
            let rate = if failed { 3.0 } else { rate + noise };
            let moment = |t: u64| json!({"seconds": t, "memory_bytes": (t * rate as u64) << 18, "swapped_bytes": 0});
            lines.push(
                json!({"run": {"arm": arm, "round": round, "way": "KVM microVMs", "seconds": 3,
                "failure": failed.then_some("guest 2 died"),
                "values": {"rate": rate, "refaults": round},
                "timeline": ([0, 1, 2, 3].map(moment)),
                "speed": {"unit": "ops/s", "points": [[1, rate / 2.0], [2, rate], [3, rate]]}}}),
            );
        }
    }
    let dir = tempfile::tempdir().unwrap();
    let text: String = lines.iter().map(|line| format!("{line}\n")).collect();
    std::fs::write(dir.path().join("r.jsonl"), text).unwrap();
    dir
}

fn bench(dir: &TempDir, args: &[&str]) -> Finished {
    Finished::of(command(["bench"]).args(args).current_dir(dir))
}

fn report(dir: &TempDir, flags: &[&str]) -> Finished {
    bench(dir, &[&["report", "r.jsonl"], flags].concat())
}

#[test]
fn the_tldr_claims_only_what_is_significant_and_owns_up_to_failures() {
    let json = report(&stored_result(), &["--json"]).succeeds().json();
    let line = |at: usize| json["tldr"][at].as_str().unwrap();
    assert!(line(0).starts_with("faster against plain: throughput +20.00% (better"), "{json:#}");
    assert!(line(1).contains("no significant change in throughput"), "{}", line(1));
    assert!(line(2).ends_with("FAILED in 1 of 4 runs."), "{}", line(2));
    let survivor = &json["findings"][0]["arms"][2];
    assert_eq!(
        (&survivor["summary"]["n"], &survivor["summary"]["min"]),
        (&json!(3), &json!(971.0))
    );
}

#[test]
fn text_is_laid_out_for_a_mailing_list_and_names_stay_text() {
    let dir = stored_result();
    let text = report(&dir, &[]).succeeds().stdout;
    let lines: Vec<_> = text.lines().collect();
    let headings = lines.windows(2).filter(|pair| pair[1].starts_with("===")).map(|pair| pair[0]);
    assert!(
        headings.eq(["TLDR", "Hardware", "Software", "Procedure", "Results", "Notes"]),
        "{text}"
    );
    assert!(text.contains("HOST $ lscpu") && text.contains("guest 2 died"), "{text}");
    assert!(!text.contains('\u{1b}'));

    let markdown = report(&dir, &["--format", "markdown"]).succeeds().stdout;
    assert!(markdown.contains(r"| \<script>x\</script>\|\*"), "{markdown}");
    assert!(markdown.contains("````\nHOST $ lscpu"), "{markdown}");
}

#[test]
fn one_plot_is_a_whole_svg_file() {
    let dir = stored_result();
    let svg = report(&dir, &["--plot", "memory-over-time"]).succeeds().stdout;
    assert!(svg.starts_with("<svg xmlns=") && svg.matches("<polyline").count() == 12, "{svg}");
    report(&dir, &["--plot", "nope"]).exits(1, &["rate, memory-over-time, speed-over-time"]);
}

#[test]
fn the_settings_of_one_method_share_a_line_in_the_plot_of_freed_against_refaults() {
    let arms = ["one", "two-slow", "two-fast"];
    let mut lines = vec![
        json!({"format": "overbook-bench", "version": 1}),
        json!({"experiment": {"cases": [""], "arms": arms.map(|name| json!({"name": name}))}}),
    ];
    lines.extend(arms.iter().zip([0, 100, 50]).map(|(arm, freed)| {
        json!({"run": {"arm": arm, "values": {"cold_freed_percent": freed, "refaults": freed}}})
    }));
    let dir = tempfile::tempdir().unwrap();
    let text: String = lines.iter().map(|line| format!("{line}\n")).collect();
    std::fs::write(dir.path().join("r.jsonl"), text).unwrap();
    let svg = report(&dir, &["--plot", "freed-against-refaults"]).succeeds().stdout;
    assert_eq!(svg.matches("<polyline").count(), 2, "{svg}");
    assert!(svg.contains("points=\"294.0,172.0 536.0,52.0 \""), "{svg}");
}

#[test]
fn stored_results_compare_arm_by_arm() {
    let dir = stored_result();
    let json = bench(&dir, &["compare", "r.jsonl#plain", "r.jsonl#faster", "--json"]).json();
    assert_eq!((&json["change_percent"], &json["significant"]), (&json!(20.0), &json!(true)));
    let json = bench(&dir, &["compare", "r.jsonl", "r.jsonl", "--json"]).json();
    assert_eq!(json["pairs"][2]["b"]["failed_runs"], 1);
}

/// The report forbids scripts, so this page frames it and measures it from outside.
const INSPECTOR: &str = r#"<body><script>
function inspect(frame) {
  const page = frame.contentDocument, all = (query) => [...page.querySelectorAll(query)];
  const inside = (element) => {
    const a = element.getBoundingClientRect(), b = element.ownerSVGElement.getBoundingClientRect();
    return a.width > 0 && a.left >= b.left && a.right <= b.right && a.top >= b.top && a.bottom <= b.bottom;
  };
  return {
    dots: all('circle.run').filter(inside).length,
    lines: all('polyline.run').filter(inside).length,
    failures: all('svg .failed').filter(inside).length,
    clipped_labels: all('svg text').filter((text) => !inside(text)).length,
    scripts_and_fetches: all('script, [src], link').length,
    scrolls_sideways: page.documentElement.scrollWidth > frame.contentWindow.innerWidth,
    name_is_text: all('td').some((cell) => cell.textContent.includes('script>x')),
  };
}
onload = () => document.body.textContent = JSON.stringify([...document.querySelectorAll('iframe')].map(inspect));
</script><iframe src="r.html" width="1200"></iframe><iframe src="r.html" width="380"></iframe>"#;

#[test]
fn the_page_plots_every_run_in_chromium_at_desktop_and_phone_widths() {
    require!(Command::new("chromium").arg("--version").output().is_ok(), "no chromium on PATH");
    let dir = stored_result();
    let page = report(&dir, &["--format", "html"]).succeeds().stdout;
    std::fs::write(dir.path().join("r.html"), page).unwrap();
    std::fs::write(dir.path().join("inspect.html"), INSPECTOR).unwrap();

    let mut chromium = Command::new("chromium");
    chromium
        .args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"])
        .args(["--disable-background-networking", "--disable-component-update"])
        .args(["--host-resolver-rules=MAP * ~NOTFOUND", "--allow-file-access-from-files"])
        .args(is_root().then_some("--no-sandbox"))
        .arg(format!("--user-data-dir={}/profile", dir.path().display()))
        .args(["--dump-dom", &format!("file://{}/inspect.html", dir.path().display())]);
    let dom = Finished::of(&mut chromium).succeeds().stdout;
    let body = dom.split_once("<body>").unwrap().1.split_once("</body>").unwrap().0;
    let expected = json!({"dots": 11, "lines": 24, "failures": 3, "clipped_labels": 0,
        "scripts_and_fetches": 0, "scrolls_sideways": false, "name_is_text": true});
    assert_eq!(serde_json::from_str::<Value>(body).unwrap(), json!([expected, expected]));
}
