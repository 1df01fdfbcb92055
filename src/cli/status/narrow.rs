//! Which of the daemon's targets some specs stand for.

use anyhow::{Error, anyhow};

use crate::daemon::status::{Status, TargetStatus};
use crate::targets::{Finder, Selection, Spec};
use crate::text::nearest;

/// Keeps only the targets that `specs` stand for, if there are any, and gives an error for each
/// spec that stands for none.
pub fn narrow(status: &mut Status, specs: &[Spec]) -> Vec<Error> {
    let (mut wanted, mut errors) = (vec![specs.is_empty(); status.targets.len()], Vec::new());
    for spec in specs {
        let matched = matches(&status.targets, spec);
        matched.iter().for_each(|&index| wanted[index] = true);
        if matched.is_empty() {
            let known = status.targets.iter().map(|it| it.target.as_str());
            let hint = nearest(&spec.to_string(), known).map(|it| format!("Did you mean {it}? "));
            errors.push(anyhow!(
                "the daemon has no target {spec}\n{}`overbook status` lists them.",
                hint.unwrap_or_default()
            ));
        }
    }
    let mut wanted = wanted.into_iter();
    status.targets.retain(|_| wanted.next() == Some(true));
    errors
}

fn matches(targets: &[TargetStatus], spec: &Spec) -> Vec<usize> {
    let those = |test: &dyn Fn(&TargetStatus) -> bool| {
        (0..targets.len()).filter(|&index| test(&targets[index])).collect::<Vec<_>>()
    };
    match spec {
        Spec::Pid(pid) => those(&|it| it.memory.pid == Some(*pid)),
        // As it is displayed, or else as it is.
        Spec::Vm(name) => match those(&|it| it.target.strip_prefix("vm:") == Some(&name.text())) {
            shown if shown.is_empty() => those(&|it| it.target == spec.to_string()),
            shown => shown,
        },
        Spec::Cgroup(_) => {
            let selection = Selection { specs: vec![spec.clone()], firecracker: true };
            let found = Finder::new(selection).find().unwrap_or_default();
            those(&|it| found.targets.iter().any(|target| it.is(target)))
        }
    }
}
