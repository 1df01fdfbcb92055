//! `overbook fit`

use std::cmp::Reverse;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::options::{StateDir, require_root};
use super::output;
use super::reservations::{LIFETIME, Reservations};
use super::table::{Align, Table};
use crate::daemon::config::{self, Config, Settings};
use crate::daemon::{NoDaemon, Remote};
use crate::linux::cgroup::Cgroup;
use crate::linux::numa::memory_nodes;
use crate::linux::process::Pid;
use crate::linux::root::Root;
use crate::memory::admission::{Claim, Claims};
use crate::memory::pools::Pool;
use crate::targets::Name;
use crate::text::{first_few, printable};
use crate::units::{Bytes, show_duration};
use overbook_policy::capacity::{Balance, Basis, Constraint, Demand};

const NO: u8 = 1;
const ERROR: u8 = 2;

#[derive(clap::Args)]
#[command(after_help = "It exits with 0 for yes, 1 for no, and 2 for an error.")]
pub struct Args {
    /// The new VM's RAM, such as 8G
    #[arg(value_parser = parse_size)]
    size: Bytes,

    /// The cgroup that it will start in or below, such as machine.slice
    #[arg(long, value_name = "PATH")]
    cgroup: Option<PathBuf>,

    /// The NUMA node that its RAM will be bound to
    #[arg(long, value_name = "N")]
    node: Option<u32>,

    /// On a yes, keep the room until the VM of this name or Proxmox id starts, or for 2 minutes
    #[arg(long, value_name = "NAME")]
    reserve: Option<OsString>,

    #[command(flatten)]
    state: StateDir,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn parse_size(text: &str) -> Result<Bytes> {
    let size = text.parse()?;
    ensure!(size >= Bytes::mib(1), "no VM is that small; give a unit, as in 4096M or 4G");
    Ok(size)
}

#[derive(Serialize)]
struct Answer {
    fits: bool,
    size_bytes: Bytes,
    room_bytes: Bytes,
    limited_by: Constraint,
    pool: String,
    daemon: bool,
    pools: Vec<PoolRow>,
    targets: Vec<TargetRow>,
}

#[derive(Serialize)]
struct PoolRow {
    pool: String,
    room_bytes: Bytes,
    limited_by: Constraint,
    reserved_bytes: Bytes,
    #[serde(flatten)]
    balance: Balance,
}

#[derive(Serialize)]
struct TargetRow {
    target: String,
    pid: Pid,
    size_bytes: Bytes,
    peak_bytes: Option<Bytes>,
    watched_seconds: f64,
    counted_bytes: Bytes,
    counted_as: Basis,
}

/// Elsewhere an error exits with 1, which a hook would take for a no.
pub fn run(args: Args) -> ExitCode {
    let answered = answer(&args).map(|(answer, text)| {
        (answer.fits, if args.json { output::json(&answer) } else { output::line(text) })
    });
    match answered {
        // The answer stands if nobody reads it.
        Ok((_, Err(error))) if output::fail(&error) != ExitCode::SUCCESS => ERROR.into(),
        Ok((true, _)) => ExitCode::SUCCESS,
        Ok((false, _)) => NO.into(),
        Err(error) => {
            output::fail(&error);
            ERROR.into()
        }
    }
}

fn answer(args: &Args) -> Result<(Answer, String)> {
    require_root("fit")?;
    let mut pools = args.cgroup.as_deref().map(limits_above).transpose()?.unwrap_or_default();
    let node = args.node.map(one_of_several).transpose()?.flatten();
    let state_dir = &args.state.state_dir;
    let name = args.reserve.as_ref().map(|it| Name::new(it.as_encoded_bytes()));
    let mut reservations = Reservations::load(state_dir, name.as_ref());
    let (mut claims, daemon) = match (Remote { state_dir }).claims() {
        Err(error) if error.is::<NoDaemon>() => (without_daemon(state_dir)?, false),
        claims => (claims?, true),
    };
    claims.add_other_vms(node.is_some())?;
    claims.vms.sort_by_key(|it| (Reverse(it.demand.counted), it.pid));
    pools.extend(node.into_iter().flat_map(|node| claims.pools_with_node(node)));

    reservations.settle(claims.vms.iter().map(|it| (it.pid, it.demand.ram.size + it.hugetlb)));
    let row = |(pool, balance): &(Pool, Balance)| {
        let reserved = reservations.in_pool(&pool.to_string());
        PoolRow {
            pool: pool.to_string(),
            room_bytes: balance.room() - reserved,
            limited_by: balance.constraint(args.size, reserved),
            reserved_bytes: reserved,
            balance: *balance,
        }
    };
    let mut balances = claims.balances(pools)?;
    balances.sort_by_key(|it| row(it).room_bytes);
    let first @ (pool, balance) = balances.first().context("the host has no memory")?;
    let tightest = row(first);
    let answer = Answer {
        fits: args.size <= tightest.room_bytes,
        size_bytes: args.size,
        room_bytes: tightest.room_bytes,
        limited_by: tightest.limited_by,
        pool: pool.to_string(),
        daemon,
        pools: balances.iter().map(row).collect(),
        targets: claims.vms.iter().map(target_row).collect(),
    };
    let members: Vec<&Claim> = claims.vms.iter().filter(|it| it.is_in(pool)).collect();
    let mut text = format!("{}\n\n{}", verdict(&answer, balance), table(&tightest, &members));
    if let Some(name) = name.filter(|_| answer.fits) {
        let lifetime = show_duration(LIFETIME);
        text += &format!("\n\nThe room is kept for {name} until it starts, or for {lifetime}.");
        reservations.add(&name, args.size, answer.pools.iter().map(|it| it.pool.clone()).collect());
    }
    Ok((answer, text))
}

fn limits_above(path: &Path) -> Result<Vec<Pool>> {
    let cgroup = Cgroup::named(path).and_then(|it| it.with("memory")).with_context(|| {
        format!(
            "there is no memory cgroup {}\n\
             Name one that exists, such as machine.slice; the VM's own is not made yet.",
            printable(path.as_os_str().as_encoded_bytes())
        )
    })?;
    Ok(cgroup.lineage().map(|it| Pool::Limit(it.path().into())).collect())
}

/// `None` for the only node, which is the host.
fn one_of_several(node: u32) -> Result<Option<u32>> {
    let mut nodes = memory_nodes(&Root::host());
    nodes.extend(nodes.is_empty().then_some(0));
    let listed: Vec<String> = nodes.iter().map(u32::to_string).collect();
    ensure!(
        nodes.contains(&node),
        "this host has no NUMA node {node} with memory\nChoose from: {}.",
        listed.join(", ")
    );
    Ok((nodes.len() > 1).then_some(node))
}

fn without_daemon(state_dir: &Path) -> Result<Claims> {
    let file = config::of_host(state_dir).as_deref().map(Config::read).transpose()?;
    let keep_free = Settings::new(&Config::default(), file.unwrap_or_default()).host.keep_free;
    Ok(Claims { keep_free, vms: Vec::new() })
}

fn target_row(claim: &Claim) -> TargetRow {
    let Demand { ram, peak, watched, counted, basis } = claim.demand;
    TargetRow {
        target: claim.target.clone(),
        pid: claim.pid,
        size_bytes: ram.size + claim.hugetlb,
        peak_bytes: peak,
        watched_seconds: watched.as_secs_f64(),
        counted_bytes: counted,
        counted_as: basis,
    }
}

fn verdict(answer: &Answer, balance: &Balance) -> String {
    let Answer { size_bytes: size, room_bytes: room, pool, .. } = answer;
    let word =
        if answer.fits { format!("yes: {size} fits") } else { format!("no: {size} does not fit") };
    let limit = match answer.limited_by {
        Constraint::Memory => "its memory".into(),
        Constraint::KeepFree => "keep-free".into(),
        Constraint::Floors => "floors".into(),
        Constraint::KeepWarm => "keep-warm".into(),
        Constraint::NotWatched => "VMs that have not been watched for trust-after yet".into(),
        Constraint::NotReclaimed => "VMs that are not being reclaimed".into(),
        Constraint::Reserved => "what is reserved for VMs that are starting".into(),
        Constraint::CommitLimit => {
            "the kernel's commit limit, which vm.overcommit_memory=2 enforces".into()
        }
        Constraint::Swap => format!(
            "swap: its VMs may fill {}, and can have only {} of that in swap",
            balance.full_bytes, balance.swap_bytes
        ),
    };
    let caveat = match answer.daemon {
        true => "",
        false => "\nNo daemon is running, so every VM counts at its full size.",
    };
    format!("{word}. There is room for {room} in {pool}, limited by {limit}.{caveat}")
}

/// `members` are the pool's VMs, the largest first.
fn table(PoolRow { balance, reserved_bytes, .. }: &PoolRow, members: &[&Claim]) -> Table {
    let mut table =
        Table::new(&[("MEMORY", Align::Left), ("SIZE", Align::Right), ("VMS", Align::Left)]);
    table.row(["free, or held by VMs".into(), balance.usable_bytes.to_string()]);
    for (label, bytes, basis) in [
        ("keep-free", balance.keep_free_bytes, None),
        ("peak working sets", balance.peak_bytes, Some(Basis::Peak)),
        ("floors", balance.floor_bytes, Some(Basis::Floor)),
        ("keep-warm", balance.keep_warm_bytes, Some(Basis::KeepWarm)),
        ("not watched for long enough", balance.not_watched_bytes, Some(Basis::NotWatched)),
        ("not reclaimed", balance.not_reclaimed_bytes, Some(Basis::NotReclaimed)),
        ("compressed swap", balance.compressed_bytes, None),
        ("reserved for VMs that are starting", *reserved_bytes, None),
    ] {
        let those = members.iter().filter(|it| Some(it.demand.basis) == basis);
        let names: Vec<&str> = those.map(|it| it.target.as_str()).collect();
        if bytes > Bytes::ZERO {
            table.row([format!("- {label}"), bytes.to_string(), first_few(&names)]);
        }
    }
    table
}
