//! Which trackers this kernel offers for guests, and what each costs.

use super::Check;
use super::Status::{Ok, Warning};
use crate::memory::swap::swap_room;
use crate::memory::track::self_test::Subject;
use crate::memory::track::{idle, mglru};

pub fn checks() -> Vec<Check> {
    let by_idle = idle::support::check_for_guests();
    let by_paging = || swap_room(None, 0.0).map(|_| String::new()).map_err(|it| it.to_string());
    let mut checks = vec![
        offer(
            "mglru",
            mglru::support::check(Subject::Guest)
                .map(|_| String::new())
                .map_err(|it| it.to_string()),
            "walks the page tables up to three times a window, and splits a few huge pages to see into them",
        ),
        offer(
            "idle",
            by_idle.as_ref().map(|evidence| format!(" ({evidence})")).map_err(|it| it.to_string()),
            "reads a sample of page flags, and every flag before it reclaims; measuring disturbs nothing",
        ),
        offer(
            "sample",
            by_paging(),
            "pages out up to 1,024 pages a window; each hot one is a fault",
        ),
        offer(
            "probe",
            by_paging(),
            "as sample, and to reclaim it pages hot pages out too, ever more seldom",
        ),
    ];
    // A kernel without it is no fault, but one that has it should be able to use it.
    if let Err(unusable) = by_idle
        && unusable != idle::support::Unusable::Absent
    {
        checks[1] = Check::refusal(Warning, "tracker idle", &format!("not offered: {unusable}"));
    }
    checks
}

/// `offered` has how that is known, or else why not.
fn offer(name: &str, offered: Result<String, String>, cost: &str) -> Check {
    let detail = match offered {
        Result::Ok(evidence) => format!("offered{evidence}: {cost}"),
        Err(why) => format!("not offered: {}", why.lines().next().unwrap_or_default()),
    };
    Check::new(Ok, &format!("tracker {name}"), detail)
}
