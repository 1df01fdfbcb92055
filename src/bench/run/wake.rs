//! Guests that sleep in swap, and wake together. How long does their first pass take?

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::context::RunContext;
use super::guests::Guests;
use super::pinning::on_cpus;
use crate::bench::experiment::trial::Chase;
use crate::bench::figures;
use crate::linux::affinity::{self, THIS_THREAD};
use crate::linux::cpu_layout;
use crate::linux::process::Process;
use crate::linux::root::{Root, field};
use crate::load::guest::{Guest, GuestSpec, Speed};
use crate::units::Bytes;

const READ_EVERY: Duration = Duration::from_millis(10);
/// Between going to swap and waking: the writes end, and the neighbour shows its usual speed.
const SLEEP: Duration = Duration::from_secs(3);

pub fn run(context: &mut RunContext, chase: &Chase) -> Result<()> {
    let (count, stop, mut guests) =
        (context.trial.guests as usize, context.session.stop, Guests::default());
    let asleep = Chase { guest: GuestSpec { duty: 0.0, ..chase.guest.clone() }, ..*chase };
    let mut pass = 0;
    for at in 0..count {
        guests.start(context, &asleep)?;
        pass = guests.wait_ready(context, at, Duration::MAX)?.hot_bytes.0 / Bytes::kib(4).0;
    }
    let (filled, huge) = (chase.guest.filled().scale(count as f64), in_huge_pages(&guests, count)?);
    let mut neighbour = chase.neighbour.then(|| start_neighbour(context, chase)).transpose()?;
    stop.sleep(chase.warm_up)?;
    put_in_swap(context, filled)?;

    let mut neighbour_hops = || neighbour.as_mut().map(Guest::hops).transpose();
    let before_sleep = neighbour_hops()?;
    stop.sleep(SLEEP)?;
    let (before_wake, least) = (neighbour_hops()?, context.memcg().charge()?);
    context.begin_measuring()?;
    let woke = Instant::now();
    let passes = first_passes(context, &mut guests, pass, chase.guest.duty)?;
    if let [Some(first), Some(second), Some(third)] = [before_sleep, before_wake, neighbour_hops()?]
    {
        context.record(
            figures::NEIGHBOUR,
            100.0 * Speed::since(&third, &second) / second.since(&first),
        );
    }
    context.record(figures::FIRST_PASS, passes[count - 1].1.as_secs_f64());
    if count > 1 {
        context.record(figures::FASTEST_PASS, passes[0].1.as_secs_f64());
        context.record(figures::FIRST_AWAKE, (passes[0].0 + 1) as f64);
    }

    let mut most = context.memcg().charge()?;
    while woke.elapsed() < chase.duration {
        stop.sleep(10 * READ_EVERY)?;
        context.check()?;
        most = most.max(context.memcg().charge()?);
    }
    context.record(figures::CAME_BACK, 100.0 * (most - least).share_of(filled));
    context
        .record(figures::STAYED_BACK, 100.0 * (context.memcg().charge()? - least).share_of(filled));
    if huge > Bytes::ZERO {
        context.record(figures::HUGE_AGAIN, 100.0 * in_huge_pages(&guests, count)?.share_of(huge));
    }
    guests.verify(context)
}

/// Out of the controller's reach, and on a CPU that the experiment has been kept off, if any.
fn start_neighbour(context: &RunContext, chase: &Chase) -> Result<Guest> {
    let ours = affinity::get(THIS_THREAD)?;
    let last = cpu_layout::online(&Root::host())?.iter().max_by_key(|cpu| !ours.contains(*cpu));
    let spec = GuestSpec { memory: Bytes::mib(128), kvm: chase.guest.kvm, ..GuestSpec::default() };
    let mut guest = on_cpus(&last.into_iter().collect(), || Guest::start(spec.command()))?;
    guest.wait_ready(context.session.stop).context("cannot start the neighbour")?;
    Ok(guest)
}

/// The same in every arm, so that they differ only in how the memory comes back.
fn put_in_swap(context: &mut RunContext, filled: Bytes) -> Result<()> {
    const TIMEOUT: Duration = Duration::from_secs(10);
    let (mut least, mut since) = (Bytes::MAX, Instant::now());
    loop {
        context.check()?;
        let held = context.memcg().fresh_stat()?.swappable;
        if held <= filled.scale(0.002) {
            return Ok(());
        }
        if held < least {
            (least, since) = (held, Instant::now());
        }
        if since.elapsed() > TIMEOUT {
            ensure!(
                held <= filled.scale(0.05),
                "{held} of the guests would not go to swap\nAdd swap."
            );
            return Ok(());
        }
        context.memcg().reclaim(held, Duration::from_millis(200))?;
        context.session.stop.sleep(READ_EVERY)?;
    }
}

/// Each guest with its time, the fastest first. It goes on at `duty` after its `pass` hops.
fn first_passes(
    context: &mut RunContext,
    guests: &mut Guests,
    pass: u64,
    duty: f64,
) -> Result<Vec<(usize, Duration)>> {
    let (mut left, mut done): (Vec<usize>, _) =
        ((0..context.trial.guests as usize).collect(), Vec::new());
    let woke = Instant::now();
    guests.set_duty(context, 1.0)?;
    while !left.is_empty() {
        context.session.stop.sleep(READ_EVERY)?;
        context.check()?;
        for at in std::mem::take(&mut left) {
            if guests.hops(context, at)? < pass {
                left.push(at);
            } else {
                done.push((at, woke.elapsed()));
                guests.set_duty_of(context, at, duty)?;
            }
        }
    }
    Ok(done)
}

fn in_huge_pages(guests: &Guests, count: usize) -> Result<Bytes> {
    let of_guest = |at| {
        let totals = Process::open(guests.pid(at))?.read("smaps_rollup")?;
        Ok(Bytes::kib(field(&totals, "AnonHugePages").unwrap_or(0)))
    };
    (0..count).map(of_guest).sum()
}
