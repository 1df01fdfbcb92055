//! QEMU guests: the lab's, with the experiment's hardware and its script as their command.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::context::{Role, RunContext};
use super::pinning::on_cpus;
use super::script::whole_text;
use crate::bench::experiment::Need;
use crate::bench::experiment::trial::{Qemu, Script, Trial, Work};
use crate::linux::cpus::CpuSet;
use crate::linux::root::Root;
use crate::linux::signals::Stop;
use crate::qemu::arch::Arch;
use crate::qemu::cache::Cache;
use crate::qemu::kernel::{Kernel, KernelSpec, Search};
use crate::qemu::lab::Lab;
use crate::qemu::launch::{Accel, Hardware};
use crate::qemu::running::Running;
use crate::qemu::trial::best_accel;

/// Where a guest with a root of its own finds the host's files.
const HOST_FILES: &str = "/run/host";

pub fn need(qemu: &Qemu) -> Need {
    let arch = qemu.machine.arch();
    Need {
        name: arch.qemu_program().into(),
        check: format!("{} --version", arch.qemu_program()),
        install: format!("apt install {}", arch.qemu_package()),
    }
}

fn node_cpus(node: u32) -> Result<CpuSet> {
    let cpus = Root::host().value(format!("/sys/devices/system/node/node{node}/cpulist"));
    cpus.with_context(|| format!("it has no NUMA node {node}\nChange numa_node in [qemu]."))
}

pub fn check(qemu: &Qemu) -> Result<()> {
    let (machine, arch) = (qemu.machine, qemu.machine.arch());
    ensure!(
        arch.is_native() || qemu.disk.is_some(),
        "a {machine} guest is {arch}, and cannot run this host's programs\n\
         Choose a machine of this host's kind, as in --set machine=q35, or give the guest a disk."
    );
    if let Some(disk) = &qemu.disk {
        ensure!(disk.exists(), "there is no disk image {}\nCheck disk in [qemu].", disk.display());
    }
    qemu.numa_node.map(node_cpus).transpose()?;
    lab(qemu, Accel::Tcg, 1, "true".into()).check()
}

fn lab(qemu: &Qemu, accel: Accel, number: u32, script: String) -> Lab {
    let hardware = Hardware::new(&Role::Guest.name(number), qemu.machine, accel, qemu.memory);
    let balloon = qemu.balloon.then(|| "<socket>".into());
    let hardware = Hardware {
        cpus: qemu.vcpus,
        host_node: qemu.numa_node,
        balloon,
        code_cache: qemu.code_cache,
        ..hardware
    };
    Lab {
        root_image: qemu.disk.clone(),
        kernel_args: qemu.append.iter().cloned().collect(),
        ..Lab::new(hardware, ["sh".into(), "-ec".into(), script])
    }
}

struct Fetched {
    spec: KernelSpec,
    arch: Arch,
    kernel: Kernel,
    accel: Accel,
}

/// The guests' kernels, and whether KVM can boot each.
#[derive(Default)]
pub struct Kernels(Vec<Fetched>);

impl Kernels {
    pub fn fetch(trials: &[&Trial], stop: &Stop) -> Result<Self> {
        let mut kernels = Self::default();
        for trial in trials {
            if let Work::Script(Script { qemu: Some(qemu), .. }) = &trial.work
                && kernels.get(qemu).is_none()
            {
                let (arch, cache) = (qemu.machine.arch(), Cache::of_user()?);
                let kernel = Kernel::get(&qemu.kernel, arch, &cache, &Search::default())?;
                let accel = best_accel(&kernel, arch, &cache, stop)?;
                kernels.0.push(Fetched { spec: qemu.kernel.clone(), arch, kernel, accel });
            }
        }
        Ok(kernels)
    }

    fn get(&self, qemu: &Qemu) -> Option<&Fetched> {
        self.0.iter().find(|known| (&known.spec, known.arch) == (&qemu.kernel, qemu.machine.arch()))
    }

    /// A dry run boots nothing, and shows what is meant.
    fn accel(&self, qemu: &Qemu) -> Accel {
        self.get(qemu).map_or(Accel::Kvm, |known| known.accel)
    }

    pub fn is_emulated(&self, qemu: &Qemu) -> bool {
        self.accel(qemu) == Accel::Tcg
    }

    pub fn way(&self, qemu: &Qemu) -> String {
        match self.accel(qemu) {
            Accel::Kvm => "QEMU with KVM".into(),
            Accel::Tcg => "QEMU under emulation, which is no evidence of speed".into(),
        }
    }

    pub fn preview(&self, qemu: &Qemu) -> Command {
        let image = match &qemu.kernel {
            KernelSpec::Own(path) => path.clone(),
            KernelSpec::Debian(version) => format!("<Linux {version}>").into(),
        };
        let mut command = lab(qemu, self.accel(qemu), 1, String::new()).preview(&image);
        command.args(&qemu.arguments);
        let Some(node) = qemu.numa_node else { return command };
        let mut bound = Command::new("numactl");
        bound.args(["-N", &node.to_string()]).arg(command.get_program()).args(command.get_args());
        bound
    }

    pub fn start(
        &self,
        context: &mut RunContext,
        qemu: &Qemu,
        script: &Script,
        number: u32,
    ) -> Result<Running> {
        let Fetched { kernel, accel, .. } = self.get(qemu).context("the kernel was not fetched")?;
        let in_guest = |path: &Path| match qemu.disk {
            Some(_) => Root::at(HOST_FILES).path(path),
            None => path.into(),
        };
        let text = whole_text(script, &in_guest(&std::env::current_exe()?), number)?;
        let directory = in_guest(&context.session.plan.dir.canonicalize()?);
        let mut lab = Lab { directory, ..lab(qemu, *accel, number, text) };
        if let Some(socket) = &mut lab.hardware.balloon {
            *socket = context.scratch_dir()?.join("qmp");
        }
        let mut prepared = lab.prepare(kernel)?;
        context.assign_cgroup(Role::Guest, prepared.command.args(&qemu.arguments))?;
        match qemu.numa_node.map(node_cpus).transpose()? {
            Some(cpus) => on_cpus(&cpus, || prepared.start()),
            None => prepared.start(),
        }
    }
}
