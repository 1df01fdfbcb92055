//! Picks the best tracker that works for a target.

use std::sync::Once;

use anyhow::Result;

use super::mglru::Mglru;
use super::mglru::support::Unusable;
use super::probe::Probe;
use super::referenced::Referenced;
use super::sample::Sample;
use super::{Plan, Tracker, TrackerKind};
use crate::target::Target;

pub fn choose(target: &Target, plan: Plan) -> Result<Box<dyn Tracker>> {
    if let Some(kind) = plan.tracker {
        return build(kind, target, plan);
    }
    let refusal = match build(TrackerKind::Mglru, target, plan) {
        Ok(tracker) => return Ok(tracker),
        Err(refusal) => refusal,
    };
    let shares_cgroup = target.vm().is_some() && target.own_memcg().is_err();
    let by_paging = if shares_cgroup { TrackerKind::Probe } else { TrackerKind::Sample };
    // If nothing works, the error to show is that of the tracker which works most widely.
    let tracker = build(by_paging, target, plan)
        .or_else(|error| build(TrackerKind::Referenced, target, plan).map_err(|_| error))?;
    explain(target, tracker.kind(), &refusal);
    Ok(tracker)
}

fn build(kind: TrackerKind, target: &Target, plan: Plan) -> Result<Box<dyn Tracker>> {
    Ok(match kind {
        TrackerKind::Mglru => Box::new(Mglru::new(target, plan)?),
        TrackerKind::Sample => Box::new(Sample::new(target, plan)?),
        TrackerKind::Probe => Box::new(Probe::new(target, plan)?),
        TrackerKind::Referenced => Box::new(Referenced::new(target, plan)?),
    })
}

/// On a host with MGLRU on, people expect it to be used, so they are told why it is not.
fn explain(target: &Target, chosen: TrackerKind, refusal: &anyhow::Error) {
    static SAID_OF_THE_HOST: Once = Once::new();
    let refusal_text = format!("{refusal:#}");
    let cause = refusal_text.lines().next().unwrap_or_default();
    match refusal.downcast_ref() {
        Some(Unusable::Absent | Unusable::Off) => tracing::debug!("{target}: {cause}"),
        Some(_) => {
            SAID_OF_THE_HOST.call_once(|| tracing::info!("using {chosen}, not mglru: {cause}"))
        }
        None => tracing::info!("{target}: using {chosen}, not mglru: {cause}"),
    }
}
