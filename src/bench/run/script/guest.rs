//! One guest that runs the experiment's script: starting it, and following what it prints.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, Signal, kill_process_group};

use super::timed::{self, Work};
use crate::bench::experiment::trial::Script;
use crate::bench::run::context::{Role, RunContext};
use crate::bench::run::output::{self, last_lines};
use crate::linux::child::OwnedChild;
use crate::qemu::running::Running;
use crate::units::Bytes;

/// The script prints these around its measured part.
const BEGIN: &str = "overbook-bench: begin";
const END: &str = "overbook-bench: end";
const POLL_EVERY: Duration = Duration::from_millis(100);
/// Of what a guest prints, at least this much of the end is kept.
const KEPT_OUTPUT: Bytes = Bytes::mib(4);

/// One shell runs all three parts, so a server that `prepare` starts is there for `run`.
pub fn whole_text(script: &Script, overbook: &Path, number: u32) -> Result<String> {
    let Script { prepare, run, check, .. } = script;
    let overbook = shlex::try_quote(overbook.to_str().context("overbook's path is not UTF-8")?)?;
    // A signal would stop it too late, with some or all of the measured part done off the clock.
    let wait = if script.twins { "read _ <&9 || true\n" } else { "" };
    let (timed, run) = match script.fleet {
        Some(_) => (timed::FUNCTION, &format!("while :; do\n{run}\necho '{END}'\ndone")),
        None => ("", run),
    };
    Ok(format!(
        "exec 2>&1\n\
         export GUEST={number} SCRATCH=/dev/shm OVERBOOK={overbook}\n\
         mount -t tmpfs -o size=100% scratch $SCRATCH\n\
         overbook() {{ \"$OVERBOOK\" \"$@\"; }}\n\
         {timed}{prepare}\necho '{BEGIN}'\n{wait}{run}\necho '{END}'\n{check}\n"
    ))
}

enum Shell {
    /// It lingers after its script until `stdin` is closed, so that its memory can be counted.
    Process {
        child: OwnedChild,
        output: PipeReader,
        stdin: Option<PipeWriter>,
    },
    Qemu(Running),
}

impl Shell {
    /// In namespaces of its own, so that all it starts, and its tmpfs, end with it or with us.
    fn process(context: &mut RunContext, script: &Script, role: Role, number: u32) -> Result<Self> {
        let (output, writer) = io::pipe()?;
        rustix::io::ioctl_fionbio(&output, true)?;
        let mut command = Command::new("unshare");
        command.args(["--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-ec"]);
        let text = whole_text(script, &std::env::current_exe()?, number)?;
        command.arg(format!("exec 9<&0 </dev/null; {text}ended=$?; read _ <&9 || exit $ended"));
        command.current_dir(&context.session.plan.dir);
        let (input, stdin) = io::pipe()?;
        command.stdin(input).stderr(writer.try_clone()?).stdout(writer);
        if script.twins {
            command.process_group(0);
        }
        context.assign_cgroup(role, &mut command)?;
        Ok(Self::Process { child: OwnedChild::spawn(&mut command)?, output, stdin: Some(stdin) })
    }

    /// Adds new output to `into`. Gives the exit status once there is one and no more output.
    fn poll(&mut self, into: &mut Vec<u8>) -> Result<Option<i32>> {
        match self {
            Self::Qemu(qemu) => Ok(qemu.poll(into, &mut io::sink())?.map(i32::from)),
            Self::Process { child, output, .. } => {
                let status = child.try_wait()?;
                match output.take(KEPT_OUTPUT.0).read_to_end(into) {
                    Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error.into()),
                    _ => Ok(status
                        .and_then(|status| status.code().or(status.signal().map(|n| 128 + n)))),
                }
            }
        }
    }
}

pub struct Guest {
    name: String,
    shell: Shell,
    unfinished_line: Vec<u8>,
    pub text: String,
    pub began: Option<Instant>,
    pub took: Option<Duration>,
    pub speed: Option<f64>,
    pub work: Work,
    pub exited: bool,
}

impl Guest {
    pub fn start_all(context: &mut RunContext, script: &Script, role: Role) -> Result<Vec<Self>> {
        (1..=context.trial.guests)
            .map(|number| Self::start(context, script, role, number))
            .collect()
    }

    pub fn start(
        context: &mut RunContext,
        script: &Script,
        role: Role,
        number: u32,
    ) -> Result<Self> {
        let shell = match &script.qemu {
            Some(qemu) => {
                Shell::Qemu(context.session.kernels.start(context, qemu, script, number)?)
            }
            None => Shell::process(context, script, role, number)?,
        };
        Ok(Self {
            name: format!("{role} {number}"),
            shell,
            unfinished_line: Vec::new(),
            text: String::new(),
            began: None,
            took: None,
            speed: None,
            work: Work::default(),
            exited: false,
        })
    }

    /// Stops all its processes for the moment, or lets them go on. Only where there are twins.
    pub fn hold(&self, held: bool) -> Result<()> {
        let (Shell::Process { child, .. }, false) = (&self.shell, self.exited) else {
            return Ok(());
        };
        let signal = if held { Signal::STOP } else { Signal::CONT };
        Ok(kill_process_group(Pid::from_child(child), signal)?)
    }

    /// With twins, its measured part waits for this.
    pub fn allow_run(&mut self) -> Result<()> {
        if let Shell::Process { stdin: Some(stdin), .. } = &mut self.shell {
            stdin.write_all(b"\n").with_context(|| format!("{} has ended", self.name))?;
        }
        Ok(())
    }

    /// Lets it end, if it has done its measured part.
    pub fn release(&mut self) {
        if let (Shell::Process { stdin, .. }, Some(_)) = (&mut self.shell, self.took) {
            *stdin = None;
        }
    }

    /// Says whether the guest has reported a new speed.
    fn follow(&mut self, script: &Script) -> Result<bool> {
        let status = self.shell.poll(&mut self.unfinished_line)?;
        let whole = match self.unfinished_line.iter().rposition(|byte| *byte == b'\n') {
            _ if status.is_some() || self.unfinished_line.len() as u64 > KEPT_OUTPUT.0 => {
                self.unfinished_line.len()
            }
            newline => newline.map_or(0, |at| at + 1),
        };
        let fresh: Vec<u8> = self.unfinished_line.drain(..whole).collect();
        let mut reported = false;
        for line in String::from_utf8_lossy(&fresh).lines() {
            reported |= self.take_line(line, script);
        }
        if self.text.len() as u64 > 2 * KEPT_OUTPUT.0 {
            let from = self.text.len() - KEPT_OUTPUT.0 as usize;
            self.text.drain(..(from..).find(|at| self.text.is_char_boundary(*at)).unwrap_or(0));
        }
        if let Some(status) = status {
            self.exited = true;
            let part = [("prepare", self.began.is_none()), ("run", self.took.is_none())];
            let part = part
                .into_iter()
                .find(|(_, unfinished)| *unfinished)
                .map_or("check", |(name, _)| name);
            let how = match status {
                0 => "ended the script early\nAll its parts share one shell: remove `exit`.".into(),
                137 => "was killed, as the kernel does when memory runs out".into(),
                status => format!("exited with status {status}"),
            };
            ensure!(
                status == 0 && self.took.is_some(),
                "its {part} commands {how}{}",
                last_lines(&self.text)
            );
        }
        Ok(reported)
    }

    fn take_line(&mut self, line: &str, script: &Script) -> bool {
        if self.work.take_line(line) {
            return false;
        }
        let mut line = line;
        if let Some(before) = line.strip_suffix(BEGIN) {
            (line, self.began) = (before, Some(Instant::now()));
        } else if let Some(before) = line.strip_suffix(END) {
            (line, self.took) = (before, self.began.map(|began| began.elapsed()));
        }
        self.text.extend([line, "\n"]);
        let speed =
            script.speed_pattern.as_ref().and_then(|pattern| output::matched(pattern, line));
        self.speed = speed.or(self.speed);
        speed.is_some()
    }
}

/// Waits up to `longest` for output, and takes it in. Says whether a new speed was reported.
pub fn follow_all(
    context: &mut RunContext,
    script: &Script,
    guests: &mut [Guest],
    longest: Duration,
) -> Result<bool> {
    wait_for_output(guests, longest.min(POLL_EVERY))?;
    context.check().map_err(|error| anyhow!("{error:#}{}", last_lines(&guests[0].text)))?;
    let mut reported = false;
    for guest in guests.iter_mut().filter(|guest| !guest.exited) {
        reported |= guest.follow(script).with_context(|| guest.name.clone())?;
    }
    Ok(reported)
}

/// Returns as soon as a process prints, so that the measured part is timed exactly.
fn wait_for_output(guests: &[Guest], longest: Duration) -> Result<()> {
    let pipes =
        guests.iter().filter(|guest| !guest.exited).filter_map(|guest| match &guest.shell {
            Shell::Process { output, .. } => Some(PollFd::new(output, PollFlags::IN)),
            Shell::Qemu(_) => None,
        });
    match poll(&mut pipes.collect::<Vec<_>>(), Some(&Timespec::try_from(longest)?)) {
        Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
