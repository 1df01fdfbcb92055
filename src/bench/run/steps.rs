//! A trial in words and command lines: the Procedure of its report, and of a dry run.

use super::controller::CONFIG;
use super::qemu::Kernels;
use super::{guests, senpai};
use crate::bench::experiment::plan::Plan;
use crate::bench::experiment::trial::{Chase, Controller, Fleet, Replays, Script, Trial, Work};
use crate::bench::record::{Procedure, Setup};
use crate::load::guest::GuestSpec;
use crate::qemu::launch::command_line;
use crate::units::{Amount, show_duration};

pub fn setup(plan: &Plan, kernels: &Kernels) -> Setup {
    let procedure = |trial: &Trial| Procedure {
        case: trial.case.clone(),
        arm: trial.arm.clone(),
        steps: steps(trial, kernels),
    };
    Setup {
        name: plan.name.clone(),
        title: plan.title.clone(),
        scale: plan.scale.clone(),
        seed: 0,
        figures: plan.figures.clone(),
        cases: plan.cases.clone(),
        arms: plan.arms.clone(),
        procedures: plan.trials.iter().filter(|trial| trial.chosen).map(procedure).collect(),
        notes: plan.notes.clone(),
    }
}

pub fn way(trial: &Trial, kernels: &Kernels) -> String {
    match &trial.work {
        Work::Chase(chase) if chase.guest.kvm => "built-in KVM microVMs".into(),
        Work::Script(Script { qemu: Some(qemu), .. }) => kernels.way(qemu),
        Work::Replay(Replays { dir: None, .. }) => "KVM microVMs, with generated traces".into(),
        Work::Replay(Replays { dir: Some(dir), .. }) => {
            format!("KVM microVMs, with the recorded traces in {}", dir.display())
        }
        _ => "processes in cgroups".into(),
    }
}

fn steps(trial: &Trial, kernels: &Kernels) -> Vec<String> {
    let mut steps = vec![sizes(trial)];
    steps.extend(trial.kernel.as_ref().map(|rule| format!("# The host runs {rule}.")));
    steps.extend(trial.setup.as_deref().map(|command| prompted("HOST", command)));
    steps.extend(match &trial.controller {
        Controller::None => None,
        Controller::Senpai(rule) => Some(senpai::describe(rule)),
        Controller::Overbook { arguments, config } => {
            let mut command = std::process::Command::new("overbook");
            command.args(["run", "cgroup:GUESTS"]).args(arguments);
            command.args(config.iter().flat_map(|_| ["--config", CONFIG]));
            let file = config
                .as_ref()
                .map(|text| format!("# {CONFIG}:\n#   {}\n", text.trim().replace('\n', "\n#   ")));
            Some(format!("{}HOST $ {} &", file.unwrap_or_default(), command_line(&command)))
        }
    });
    match &trial.work {
        Work::Chase(chase) => steps.extend(chasing(chase)),
        Work::Replay(replays) => steps.extend(replaying(replays)),
        Work::Script(script) => {
            let qemu = script.qemu.as_ref();
            steps.extend(
                qemu.map(|qemu| prompted("HOST", &folded(&command_line(&kernels.preview(qemu))))),
            );
            let parts = [
                ("To prepare", &script.prepare),
                ("Measured", &script.run),
                ("To check", &script.check),
            ];
            let parts = parts.into_iter().filter(|(_, commands)| !commands.is_empty());
            steps.extend(
                parts.map(|(title, commands)| {
                    format!("# {title}:\n{}", prompted("GUEST", commands))
                }),
            );
            let twins = "# Twins do the same, with as much memory and no controller. In the\n\
                         # measured part they and the guests take short turns.";
            steps.extend(script.twins.then(|| twins.into()));
            let unmanaged = "# The controller is held back until the measured part begins.";
            steps.extend(script.prepare_unmanaged.then(|| unmanaged.into()));
            steps.extend(script.fleet.map(arriving));
        }
    }
    steps.extend(
        trial.teardown.as_deref().map(|command| prompted("HOST", command) + "  # afterwards"),
    );
    steps
}

fn arriving(Fleet { arrive_every, most_faults, stay }: Fleet) -> String {
    let end = stay
        .map_or("at the first guest too many".into(), |it| format!("after {}", show_duration(it)));
    format!(
        "# One arrives every {}, and repeats the measured part. They fit while\n\
         # they take at most {most_faults} major faults a second each, on average. That is\n\
         # a count, and no speed. The run ends {end}.",
        show_duration(arrive_every)
    )
}

fn sizes(trial: &Trial) -> String {
    let (count, each) = match &trial.work {
        Work::Chase(chase) => (trial.guests, Some(chase.guest.ram())),
        Work::Script(script) => (trial.guests, script.memory),
        Work::Replay(Replays { guests, .. }) => {
            let size = guests.first().map(|(_, guest)| guest.ram());
            (guests.len() as u32, size.filter(|size| guests.iter().all(|it| it.1.ram() == *size)))
        }
    };
    let size = each.map(|each| format!(" of {each}")).unwrap_or_default();
    let guests = match count {
        1 => format!("# One guest{size}, in a cgroup"),
        count => format!("# {count} guests{size}, in a cgroup each"),
    };
    let guests = match &trial.limit_as {
        Some(arm) => format!("{guests}, each limited to the mean that it held\n# in arm {arm}"),
        None if trial.host_memory.is_none() => guests + ", with ample memory",
        None => guests,
    };
    let Some(limit) = trial.host_memory else { return guests + "." };
    let ratio = each.map(|each| each.share_of(limit) * f64::from(count));
    let ratio = ratio.map(|ratio| format!("\n# Memory promised over memory present: {ratio:.2}."));
    format!("{guests}, under a limit of {limit}.{}", ratio.unwrap_or_default())
}

fn starting(guest: &GuestSpec) -> String {
    let mut command = std::process::Command::new("overbook");
    prompted("HOST", &folded(&command_line(command.args(guest.arguments()))))
}

fn replaying(replays: &Replays) -> impl Iterator<Item = String> {
    let timing = match replays.arrivals {
        None => format!(
            "# Once all have filled their memory, they replay {} of their traces.",
            show_duration(replays.duration)
        ),
        Some(rule) => format!(
            "# One arrives every {}. They fit while each waits for under {} of any\n\
             # {} of its trace, and never for more than {} at once. Once one does not, the\n\
             # latest leave one by one, until the rest have fitted for {}.",
            show_duration(rule.every),
            Amount::Share(rule.most_waited),
            show_duration(replays.duration),
            show_duration(rule.longest_wait),
            show_duration(rule.window),
        ),
    };
    let guests = replays.guests.iter().map(|(_, guest)| starting(guest));
    guests.chain([timing + "\n# Every page is then checked."])
}

fn chasing(chase: &Chase) -> [String; 2] {
    let duration = show_duration(chase.duration);
    let timing = match chase.arrivals {
        None if chase.wake => format!(
            "# Each fills its memory and sleeps. After {}, whatever is still in memory is put\n\
             # in swap. All then wake, and their first pass over the hot set is timed. They go\n\
             # on at the duty above until {duration} after they woke.{}",
            show_duration(chase.warm_up),
            if chase.neighbour {
                "\n# A busy neighbour runs on one CPU, outside their affinity if it can."
            } else {
                ""
            }
        ),
        None => format!(
            "# All start at once. Once they have filled their memory and run for\n\
             # {}, their speed is measured for {duration}.",
            show_duration(chase.warm_up)
        ),
        Some(arrivals) => format!(
            "# One arrives every {}, each pinned to the next CPU. Speeds are measured\n\
             # for {duration} before the next. Guests fit while they keep {}% of the speed\n\
             # of their twins, which are in 4 KiB pages.\n\
             # The run ends at the first guest below {}%.",
            show_duration(arrivals.every),
            (arrivals.keep_speed * 100.0).round(),
            (arrivals.stop_below * 100.0).round(),
        ),
    };
    let twins = "\n# Each is measured in short turns with a twin on the same CPU, which has\n\
                 # ample memory and no controller.";
    let timing = timing + if chase.twins { twins } else { "" };
    [starting(&guests::spec(chase, 1)), timing + "\n# Every page is then checked."]
}

/// Puts a prompt before each command, but not before a comment or a line that continues one.
fn prompted(place: &str, commands: &str) -> String {
    let mut continued = false;
    let lines = commands.lines().map(|line| {
        let bare = continued || line.is_empty() || line.starts_with([' ', '\t', '#']);
        continued = line.ends_with('\\');
        if bare { line.into() } else { format!("{place} $ {line}") }
    });
    lines.collect::<Vec<String>>().join("\n")
}

/// Breaks a long command before its options.
fn folded(command: &str) -> String {
    const WIDTH: usize = 64;
    let mut lines: Vec<String> = Vec::new();
    for (at, option) in command.split(" -").enumerate() {
        let dash = if at == 0 { "" } else { "-" };
        match lines.last_mut() {
            Some(line) if line.len() + option.len() < WIDTH => *line += &format!(" -{option}"),
            _ => lines.push(format!("{dash}{option}")),
        }
    }
    lines.join(" \\\n    ")
}
