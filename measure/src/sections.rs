//! The words around the figures. A section or a row whose measurement was not taken is left out.

use crate::measurements::PEERS;
use crate::page::PLOT_FILE;
use crate::record::{Output, Records};

pub const ALL: [fn(&Records) -> Option<String>; 7] =
    [real_guests, saved_against_waited, guests_that_fit, waking, nothing_cold, packing, daemon];

const ROLES: [&str; 3] = ["idle", "web", "db"];

/// Of the recorded size, which the targets for memory are of too.
const SHRUNK: f64 = 1000.0 / 1024.0;

pub fn table(head: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let line = |cells: String| format!("| {cells} |");
    let mut lines = vec![line(head.join(" | ")), line(vec!["---"; head.len()].join(" | "))];
    lines.extend(rows.into_iter().map(|row| line(row.join(" | "))));
    lines.join("\n")
}

/// Nothing, if no row was measured.
fn section<const N: usize>(
    before: &str,
    head: &[&str],
    rows: [Option<Vec<String>>; N],
    after: &str,
) -> Option<String> {
    let rows: Vec<_> = rows.into_iter().flatten().collect();
    let text =
        (!rows.is_empty()).then(|| format!("{before}\n\n{}\n\n{after}", table(head, rows)))?;
    Some(text.trim_end().into())
}

fn verdict(target: &str, is_met: bool) -> String {
    format!("{target}: {}", if is_met { "met" } else { "**missed**" })
}

fn by_role(output: &Output, arm: &str, figure: &str) -> Option<Vec<f64>> {
    ROLES.iter().map(|role| output.mean("", arm, &format!("{role}_{figure}"))).collect()
}

/// In the busiest arm.
fn busy_percent(records: &Records, name: &str) -> Option<f64> {
    let idle = |arm| records.output(name)?.mean("", arm, "idle_percent");
    let least = ["overbook", "kernel", "senpai"].into_iter().filter_map(idle).reduce(f64::min)?;
    Some(100.0 - least)
}

fn real_guests(records: &Records) -> Option<String> {
    let row = |name, label: &str, figure, digits: usize, most: &[f64]| {
        let values = by_role(records.output(name)?, "overbook", figure)?;
        let over = ROLES.iter().zip(&values).zip(most).filter(|((_, value), most)| value > most);
        let over: Vec<_> = over.map(|((role, _), _)| *role).collect();
        let targets = Vec::from_iter(most.iter().map(f64::to_string)).join(", ");
        let mut row = vec![label.into()];
        row.extend(values.iter().map(|value| format!("{value:.digits$}")));
        row.push(match (most, over.len()) {
            ([], _) => String::new(),
            (_, 0 | 3) => verdict(&targets, over.is_empty()),
            _ => format!("{} by {}", verdict(&targets, false), over.join(" and ")),
        });
        Some(row)
    };
    let shrunk = |mib: &[f64]| Vec::from_iter(mib.iter().map(|it| (it * SHRUNK).floor()));
    let busy = busy_percent(records, "traces")?;
    section(
        "## Real guests\n\n\
         An hour of three Debian guests of 1 GiB was recorded page by page, and is replayed in huge \
         pages. They are shrunk to 1,000 MiB, to stay within 3 GiB of swap, and so are the targets. \
         [The figures](experiments.md#how-traces-counts) are of the second half of one run. The \
         generated guests have 256 MiB, and run for half an hour.",
        &["", "idle", "web", "db", "target: at most"],
        [
            row("traces", "MiB held", "held_mib", 0, &shrunk(&[150.0, 350.0, 450.0])),
            row("traces", "% of the time waited", "waited_percent", 3, &[0.02, 0.05, 0.15]),
            row("traces", "the longest wait, s", "longest_wait_seconds", 2, &[0.25; 3]),
            row(
                "traces",
                "MiB held in the sixth minute",
                "sixth_minute_mib",
                0,
                &shrunk(&[200.0; 2]),
            ),
            row("traces-generated", "generated guests: MiB held", "held_mib", 0, &[]),
            row("traces-generated", "generated guests: % waited", "waited_percent", 3, &[]),
        ],
        &format!(
            "A wait is all the time that a guest takes to touch its pages, any wait for a CPU \
         included, and other work kept the CPUs {busy:.0}% busy over the hour. The database keeps \
         reusing frames that only held old cache, which no policy foresees."
        ),
    )
}

fn saved_against_waited(records: &Records) -> Option<String> {
    let output = records.output(PEERS)?;
    let figures =
        |arm| by_role(output, arm, "held_mib").zip(by_role(output, arm, "waited_percent"));
    let row = |label: &str, arm| {
        let (held, waited) = figures(arm)?;
        let cells =
            held.iter().zip(waited).map(|(held, waited)| format!("{held:.0}, {waited:.3}%"));
        Some(Vec::from_iter([label.into()].into_iter().chain(cells)))
    };
    let [ours, kernel, senpai] = ["overbook", "kernel-limited", "senpai"].map(figures);
    let (ours, kernel, senpai) = (ours?, kernel?, senpai?);
    let under = |a: &[f64], b: &[f64], share: f64| a.iter().zip(b).all(|(a, b)| *a <= share * b);
    let times = |a: &[f64], b: &[f64]| a.iter().sum::<f64>() / b.iter().sum::<f64>();
    section(
        &format!(
            "## Saved against waited\n\nThe two baselines replay the same hour 10 times as fast.\n\n\
             ![Memory saved, against time waited]({PLOT_FILE})"
        ),
        &["MiB held, time waited", "idle", "web", "db"],
        [
            row("`overbook`", "overbook"),
            row("the kernel alone, limited to that mean", "kernel-limited"),
            row("[Senpai's rule](experiments.md#senpais-rule)", "senpai"),
        ],
        &format!(
            "{}. The three waited {:.2} times as long in all. The kernel is given each limit, which \
             `overbook` has to find by taking pages and seeing which come back.\n\n\
             {}. That rule takes little: it held {:.1} times the memory, for {:.2} times the waiting.",
            verdict("Half the kernel's waiting, for each guest", under(&ours.1, &kernel.1, 0.5)),
            times(&ours.1, &kernel.1),
            verdict(
                "Ahead of Senpai's rule in both",
                under(&ours.0, &senpai.0, 1.0) && under(&ours.1, &senpai.1, 1.0)
            ),
            times(&senpai.0, &ours.0),
            times(&senpai.1, &ours.1),
        ),
    )
}

/// A figure with the kernel alone, and with `overbook`.
fn against_kernel(records: &Records, name: &str, case: &str, figure: &str) -> Option<(f64, f64)> {
    let mean = |arm| records.output(name)?.mean(case, arm, figure);
    mean("kernel").zip(mean("overbook"))
}

fn guests_that_fit(records: &Records) -> Option<String> {
    let replayed = |name, label: &str| {
        let (kernel, ours) = against_kernel(records, name, "", "guests_fit")?;
        let senpai = records.output(name)?.mean("", "senpai", "guests_fit")?;
        let target = verdict("twice the better", ours >= 2.0 * kernel.max(senpai));
        Some(vec![label.into(), kernel.to_string(), senpai.to_string(), ours.to_string(), target])
    };
    let cause = || {
        let held = records.output("fit")?.mean("", "overbook", "memory_mib")?;
        let busy = busy_percent(records, "fit")?;
        (held < 256.0).then(|| format!(
            "`overbook` ended with only {held:.0} of those 512 MiB in use. It takes cold memory \
             while there is room too, and the first run of a job then waits for that. Other work \
             kept the CPUs up to {busy:.0}% busy."
        ))
    };
    let fleet = || {
        let (kernel, ours) = against_kernel(records, "fleet", "arrivals", "guests_fit")?;
        let label = "[Linux guests](experiments.md#how-fleet-counts) of 256 MiB, in 384: emulated, \
                     on a clock 5 times as fast";
        let target = verdict("8", ours >= 8.0);
        Some(vec![label.into(), kernel.to_string(), String::new(), ours.to_string(), target])
    };
    section(
        "## Guests that fit\n\n\
         Guests arrive one by one in a fixed amount of memory, \
         [until one waits too much](experiments.md#how-traces-fit-counts). Every arm has the same \
         swap, and one run.",
        &["", "kernel alone", "Senpai's rule", "`overbook`", "target"],
        [
            replayed("fit", "recorded guests, shrunk to 128 MiB, in 512"),
            replayed("fit-generated", "generated ones, on a clock 5 times as fast"),
            fleet(),
        ],
        &cause().unwrap_or_default(),
    )
}

fn waking(records: &Records) -> Option<String> {
    let row = |case, label: &str| {
        let (kernel, ours) = against_kernel(records, "wake", case, "first_pass_seconds")?;
        let (times, target) = (kernel / ours, verdict("5", kernel >= 5.0 * ours));
        let cells = [format!("{kernel:.1} s"), format!("{ours:.1} s"), format!("{times:.1}")];
        Some([vec![label.into()], cells.into(), vec![target]].concat())
    };
    section(
        "## Waking\n\n\
         A guest of 1 GiB is all in swap on disk, and then uses 60% of its memory in scattered \
         order. Each time is the mean of three rounds.",
        &["guest RAM", "kernel alone", "`overbook`", "times as fast", "target"],
        [row("4k", "4 KiB pages"), row("thp", "huge pages")],
        "",
    )
}

fn change(records: &Records, name: &str, figure: &str) -> Option<(String, [f64; 2])> {
    let change = records.output(name)?.changes.iter().find(|it| it.figure == figure)?;
    let (percent, [low, high]) = (change.percent, change.interval);
    Some((format!("{percent:+.1}% ({low:+.1} to {high:+.1})"), change.interval))
}

fn nothing_cold(records: &Records) -> Option<String> {
    let row = |name, label: &str, figure| {
        let (change, [low, high]) = change(records, name, figure)?;
        let is_resolved = low > 0.0 || high < 0.0 || high - low <= 10.0;
        let remark = if is_resolved { "" } else { ": this machine does not resolve 5%" };
        Some(vec![label.into(), change + remark])
    };
    let cause = || {
        let refaults = |arm| records.output("memcached")?.mean("uniform", arm, "refaults");
        let times = refaults("overbook")? / refaults("kernel")?;
        Some(format!(
            "Measuring costs faults: memcached read {times:.1} times as many pages back from swap."
        ))
    };
    section(
        "## Where nothing is cold\n\n\
         Guests use a little more memory than there is. `overbook` has `--overflow`, and a clock 60 \
         times as fast. memcached and Spark are plain processes.",
        &["", "against the kernel alone, with the 95% interval"],
        [
            row("multichase", "`multichase`: hops a second", "hops_per_second"),
            row("memcached", "`memcached`: speed, as a share of its twin's", "twin_speed_percent"),
            row("spark", "`spark`: wall time", "seconds"),
        ],
        &cause().unwrap_or_default(),
    )
}

fn packing(records: &Records) -> Option<String> {
    let row = |label: &str, figure, unit: f64| {
        let mean = |arm| Some(records.output("packing")?.mean("light", arm, figure)? / unit);
        Some(vec![
            label.into(),
            format!("{:.2}", mean("kernel")?),
            format!("{:.2}", mean("packed")?),
        ])
    };
    let (throughput, _) = change(records, "packing", "records_per_second")?;
    section(
        "## Core packing\n\nThe load is light, and of plain processes.",
        &["", "kernel alone", "`--pack`"],
        [
            row("cores awake", "cores_awake", 1.0),
            row("time to finish a burst, p99, ms", "burst_p99_us", 1000.0),
        ],
        &format!("Throughput changed by {throughput}."),
    )
}

fn daemon(records: &Records) -> Option<String> {
    let row = |name| {
        let line = records.output(name)?.lines.first()?;
        let (cpu, peak) = (line["cpu_percent"].as_f64()?, line["peak_mib"].as_f64()?);
        let minutes = line["cpu_percent_by_minute"].as_array()?;
        let (first, last) = (minutes.first()?.as_f64()?, minutes.last()?.as_f64()?);
        let targets = (line["guests"] == 64).then(|| {
            let cpu = verdict("1%, in the first minute too", cpu.max(first) <= 1.0);
            format!("{cpu}. {}", verdict("32 MiB", peak <= 32.0))
        });
        let shares = [cpu, first, last].map(|it| format!("{it:.2}%"));
        let rest = vec![format!("{peak:.0} MiB"), targets.unwrap_or_default()];
        Some([vec![line["guests"].to_string()], shares.into(), rest].concat())
    };
    let soak = || {
        let lines = &records.output("soak")?.lines;
        let heap = |minute: usize| lines.get(minute - 1)?["heap_mib"].as_f64();
        Some(format!(
            "While {} guests came and went, its heap and stacks took {:.1} MiB in the third minute, \
             {:.1} in the tenth and {:.1} in the twentieth. {}. What grows is glibc's cache for \
             each thread, which has a bound.",
            lines.last()?["guests"],
            heap(3)?,
            heap(10)?,
            heap(20)?,
            verdict("Level to within 2% over the second half", heap(20)? <= 1.02 * heap(10)?),
        ))
    };
    section(
        "## The daemon's own cost\n\n\
         Idle guests of 16 MiB, for six minutes. The time includes the kernel's work in the \
         daemon's threads, such as writing all their cold memory to swap in the first minute.",
        &["guests", "of one core", "first minute", "last minute", "memory", "targets"],
        [row("daemon-64"), row("daemon-640")],
        &soak().unwrap_or_default(),
    )
}

/// For the README.
pub fn gains(records: &Records) -> String {
    let held = || {
        let by_role = |figure| by_role(records.output("traces")?, "overbook", figure);
        Some(format!(
            "- **Three recorded Debian guests hold {:.0} of their 3,000 MiB:** an idle one, a web \
             server and a database. Over half an hour, none waits for more than {:.2}% of the time.",
            by_role("held_mib")?.iter().sum::<f64>(),
            (100.0 * by_role("waited_percent")?.into_iter().fold(0.0, f64::max)).ceil() / 100.0,
        ))
    };
    let fleet = against_kernel(records, "fleet", "arrivals", "guests_fit").map(|(kernel, ours)| {
        format!(
            "- **{ours} Linux guests fit where the kernel alone fits {kernel}** with the same swap. \
             These were emulated, on a clock 5 times as fast."
        )
    });
    let fit = against_kernel(records, "fit", "", "guests_fit").map(|(kernel, ours)| {
        format!(
            "\nUnder a strict limit on waiting in any 5 minutes, {}{ours} small recorded guests \
             fit in the RAM of 4, against the kernel's {kernel}.",
            if ours <= kernel { "**it does no better than the kernel alone:** " } else { "" }
        )
    });
    let wake = against_kernel(records, "wake", "4k", "first_pass_seconds").map(|(kernel, ours)| {
        format!(
            "- **A guest of 1 GiB that sleeps in swap has 60% of it back in {ours:.1} s.** With the \
             kernel alone that takes {kernel:.1} s."
        )
    });
    let plot =
        records.output(PEERS).map(|_| format!("\n![Saved against waited](docs/{PLOT_FILE})"));
    Vec::from_iter([held(), wake, fleet, fit, plot].into_iter().flatten()).join("\n")
}
