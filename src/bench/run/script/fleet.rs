//! A script's guests arrive one by one in a fixed amount of memory. How many fit?
//!
//! Fitting goes by major faults, since a count means the same under KVM and under emulation.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::guest::{Guest, follow_all};
use super::timed::Done;
use crate::bench::experiment::trial::{Fleet, Script};
use crate::bench::figures;
use crate::bench::record::Arrival;
use crate::bench::run::context::{Role, RunContext};

#[derive(Default)]
struct Guests {
    running: Vec<Guest>,
    /// Of those that are prepared: the major faults that this took, which are no request's.
    faults_to_prepare: BTreeMap<usize, u64>,
}

pub fn run(context: &mut RunContext, script: &Script, fleet: Fleet) -> Result<()> {
    let (mut guests, began) = (Guests::default(), Instant::now());
    context.record(figures::GUESTS_FIT, 0.0);
    context.begin_measuring()?;
    let (most, mut all_fit) = (f64::from(fleet.most_faults), true);
    for number in 1..=context.trial.guests {
        guests.running.push(Guest::start(context, script, Role::Guest, number)?);
        let mut rate = guests.watch(context, script, fleet.arrive_every, most)?;
        // One guest's busy hour may be all that was seen. Two spells in a row count.
        if all_fit && rate > most {
            rate = guests.watch(context, script, fleet.arrive_every, most)?;
        }
        guests.record_spell(context, rate)?;
        all_fit &= rate <= most;
        if all_fit {
            context.record(figures::GUESTS_FIT, number.into());
        } else if fleet.stay.is_none() {
            break;
        }
    }
    let left = fleet.stay.unwrap_or_default().saturating_sub(began.elapsed());
    if left >= fleet.arrive_every {
        let rate = guests.watch(context, script, left, most)?;
        guests.record_spell(context, rate)?;
    }
    if all_fit {
        context.run.remark =
            Some(format!("all {} guests fit, so more might have", context.trial.guests));
    }
    guests.record_work(context, script)?;
    super::record_readings(context, script, &guests.running)?;
    // While the guests still hold their memory.
    context.stop_and_raise_limit()
}

impl Guests {
    /// Gives the major faults a guest a second, over `time` or until every guest has been through
    /// `run`. Where they thrash that may be never, so it is not waited for above `most`.
    fn watch(
        &mut self,
        context: &mut RunContext,
        script: &Script,
        time: Duration,
        most: f64,
    ) -> Result<f64> {
        let total = |context: &RunContext| context.major_faults().map(|it| it.iter().sum::<u64>());
        let (since, before) = (Instant::now(), total(context)?);
        loop {
            follow_all(context, script, &mut self.running, Duration::MAX)?;
            for (at, guest) in self.running.iter().enumerate() {
                if guest.began.is_some() && !self.faults_to_prepare.contains_key(&at) {
                    self.faults_to_prepare.insert(at, context.major_faults()?[at]);
                }
            }
            if since.elapsed() >= time {
                let guest_seconds = since.elapsed().as_secs_f64() * self.running.len() as f64;
                let rate = total(context)?.saturating_sub(before) as f64 / guest_seconds;
                if self.running.iter().all(|guest| guest.took.is_some()) || rate > most {
                    return Ok(rate);
                }
            }
        }
    }

    fn record_spell(&self, context: &mut RunContext, rate: f64) -> Result<()> {
        let (guests, memory) = (self.running.len() as u32, context.memcg().charge()?);
        tracing::debug!("{guests} guests in {memory}, with {rate:.1} major faults a second each");
        let arrival = Arrival { guests, faults_per_guest_second: rate, memory_bytes: memory.0 };
        context.run.arrivals.push(arrival);
        context.record(figures::FAULT_RATE, rate);
        Ok(())
    }

    /// All of a guest's faults count against each kind of work that it does.
    fn record_work(&self, context: &mut RunContext, script: &Script) -> Result<()> {
        let mut kinds: BTreeMap<&str, (u64, Done)> = BTreeMap::new();
        let in_all = context.major_faults()?;
        for (&at, to_prepare) in &self.faults_to_prepare {
            for (kind, more) in &self.running[at].work.0 {
                let (faults, done) = kinds.entry(kind).or_default();
                *faults += in_all[at].saturating_sub(*to_prepare);
                (done.count, done.seconds) = (done.count + more.count, done.seconds + more.seconds);
            }
        }
        let is_emulated =
            script.qemu.as_ref().is_some_and(|qemu| context.session.kernels.is_emulated(qemu));
        for (kind, (faults, Done { count, seconds })) in kinds {
            context.record(&format!("{}{kind}", figures::FAULTS_PER), faults as f64 / count);
            if !is_emulated {
                context.record(&format!("{}{kind}", figures::MS_PER), 1e3 * seconds / count);
            }
        }
        Ok(())
    }
}
