//! Picks the best tracker that works for a target.

use anyhow::Result;

use super::referenced::Referenced;
use super::sample::Sample;
use super::{Plan, Tracker, TrackerKind};
use crate::target::Target;

pub fn choose(target: &Target, plan: Plan) -> Result<Box<dyn Tracker>> {
    if let Some(kind) = plan.tracker {
        return build(kind, target, plan);
    }
    // If nothing works, the error to show is that of the tracker which works most widely.
    build(TrackerKind::Sample, target, plan)
        .or_else(|error| build(TrackerKind::Referenced, target, plan).map_err(|_| error))
}

fn build(kind: TrackerKind, target: &Target, plan: Plan) -> Result<Box<dyn Tracker>> {
    Ok(match kind {
        TrackerKind::Sample => Box::new(Sample::new(target, plan)?),
        TrackerKind::Referenced => Box::new(Referenced::new(target, plan)?),
    })
}
