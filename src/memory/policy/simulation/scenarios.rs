//! Each at the default settings, unless it says otherwise.

use super::guest::{CHUNKS, Fault};
use super::*;
use crate::memory::model::TrackerKind;
use crate::memory::obstacle::Obstacle;
use crate::units::Amount;

fn alone(guest: Guest) -> SimulatedHost {
    SimulatedHost::new(guest.size.0 >> 18, [guest])
}

fn has_given(host: &SimulatedHost, share: f64) -> bool {
    let has_given =
        |it: &Guest| it.filled - it.resident >= (it.filled - it.hot_bytes()).scale(share);
    host.guests.iter().all(has_given)
}

#[test]
fn at_ease_nothing_goes_before_it_is_cold_and_8_gib_have_gone_within_five_minutes() {
    for tracker in [TrackerKind::Sample, TrackerKind::Mglru, TrackerKind::Idle, TrackerKind::Probe]
    {
        let mut guest = Guest::new(8192, 3);
        guest.tracker = tracker;
        let mut host = alone(guest);
        host.run(2 * MINUTE);
        assert!(!has_given(&host, 1.0 / 30.0), "only priming may take any");
        let took = 120.0 + host.run_until(3 * MINUTE, |host| has_given(host, 0.9));
        eprintln!("{tracker}: {took} s");
        host.run(10 * MINUTE);
        assert!(has_given(&host, 0.99) && host.guests[0].refaulted == Bytes::ZERO);
    }
}

#[test]
fn a_guest_of_256_gib_is_reclaimed_at_the_full_rate_with_no_stall() {
    let mut host = alone(Guest::new(256 << 10, 10));
    host.run_until(10 * MINUTE, |host| matches!(host.reason(0), Reason::Idle(_)));
    while !has_given(&host, 0.95) {
        let before = host.swapped();
        host.run(10);
        assert!(host.swapped() - before >= EASY_RATE.scale(9.7), "at {:?}", host.now);
    }
    eprintln!("{:?}", host.now);
}

/// Its first fifth is hot, and the second is used ever more seldom.
fn run_skewed(quiet: std::ops::Range<usize>) -> SimulatedHost {
    let mut host = alone(Guest::new(2048, 20));
    host.guests[0].quiet = quiet;
    for (chunk, seconds) in (40..80).zip((1..).map(|it| it / 2 + 1)) {
        host.run(seconds);
        host.guests[0].touch(chunk..chunk + 1);
        if host.now.as_secs() > 4 * MINUTE {
            break;
        }
    }
    assert_eq!(host.reason(0), Reason::StillReturning);
    host
}

#[test]
fn a_skewed_guest_first_gives_what_is_surely_cold() {
    let mut host = run_skewed(80..CHUNKS);
    assert!(host.swapped() > Bytes::mib(1200), "{}", host.swapped());
    host.guests[0].touch(40..80);
    assert!(host.guests[0].refaulted < Bytes::mib(32), "no more than priming took");

    let mut scattered = run_skewed(0..0);
    assert!(scattered.swapped() < Bytes::mib(100), "{}", scattered.swapped());
    scattered.ram = Bytes::mib(2048);
    assert!(scattered.run_until(5, |host| !host.is_short()) < 2.0);
}

#[test]
fn at_ease_one_guest_gives_all_before_the_next_begins() {
    let mut host = SimulatedHost::new(16384, [Guest::new(2048, 25), Guest::new(2000, 25)]);
    host.run_until(4 * MINUTE, |host| host.residents().iter().any(|it| *it < 700));
    assert!(host.residents().iter().any(|it| *it > 1800), "{:?}", host.residents());
    host.run_until(MINUTE, |host| has_given(host, 0.9));
}

#[test]
fn a_guest_that_boots_is_not_measured_until_it_has() {
    let mut host = alone(Guest::unfilled(4096).with(|it| it.cold_after = Duration::from_secs(2)));
    for chunk in (0..CHUNKS).step_by(3) {
        host.guests[0].touch(chunk..chunk + 3);
        host.round();
        if host.now > Duration::from_secs(25) {
            break;
        }
    }
    assert!(host.swapped() == Bytes::ZERO && host.guests[0].lifecycle.settled().is_none());
    host.run_until(2 * MINUTE, |host| has_given(host, 0.9));
}

#[test]
fn on_a_short_host_a_pulse_waits_for_a_whole_window_after_a_boot_but_swap_does_not() {
    let (mut booting, mut running) = (Guest::unfilled(1024), Guest::new(1024, 10));
    for guest in [&mut booting, &mut running] {
        guest.configure(|it| it.balloon = true);
    }
    let mut host = SimulatedHost::new(1024, [booting, running]);
    for chunk in (0..CHUNKS).step_by(4) {
        host.guests[0].touch(chunk..chunk + 4);
        host.round();
    }
    let booted = host.now;
    let last_pulse = |host: &SimulatedHost, guest: usize| {
        host.guests[guest].lifecycle.drops().last.as_ref().map(|(at, ..)| *at - booted)
    };
    host.run_until(MINUTE, |host| host.residents()[0] < 900);
    host.run_until(MINUTE, |host| last_pulse(host, 1).is_some());
    host.run_until(20 * MINUTE, |host| last_pulse(host, 0).is_some());
    let after_boot = last_pulse(&host, 0).unwrap().as_secs();
    assert!(after_boot >= 2 * MINUTE, "{after_boot} s");
}

#[test]
fn a_working_set_that_grows_stops_reclaim_within_a_step_and_one_that_shrinks_is_followed() {
    let mut host = alone(Guest::new(4096, 5));
    host.run_until(3 * MINUTE, |host| has_given(host, 0.2));
    let before = host.guests[0].lifecycle.totals().0;
    host.guests[0].set_hot(0..CHUNKS);
    host.round();
    assert_eq!(host.reason(0), Reason::Refaults);
    host.run(30 * MINUTE);
    assert!(host.guests[0].lifecycle.totals().0 - before <= limits::STEP);
    host.guests[0].set_hot(0..20);
    host.run_until(15 * MINUTE, |host| has_given(host, 0.95));
}

/// The share of what the hot set moved onto that came from swap, and the mean share in swap.
fn drift(seconds_a_chunk: u64) -> (f64, f64) {
    let (mut host, mut swapped) = (alone(Guest::new(200, 25)), Bytes::ZERO);
    host.least_round = Duration::from_secs(1);
    let moves = (6 * HOUR / seconds_a_chunk) as usize;
    for moved in 0..moves {
        host.guests[0].set_hot(moved..moved + 50);
        host.run(seconds_a_chunk);
        swapped += host.swapped();
    }
    let all = |each: u64| Bytes::mib(each * moves as u64);
    (host.guests[0].refaulted.share_of(all(1)), swapped.share_of(all(150)))
}

#[test]
fn a_drift_is_followed_only_as_far_as_the_budget_allows() {
    let (_, of_cold) = drift(10 * MINUTE);
    assert!(of_cold > 0.7, "{of_cold}");
    // Twenty times the budget, if all that is idle were taken.
    let (refaulted, _) = drift(6);
    assert!(refaulted < 0.1, "{refaulted}");
}

#[test]
fn a_little_cold_memory_is_taken_seldom_unless_the_host_is_very_short() {
    let mut host = alone(Guest::new(1000, 92));
    host.run_until(5 * MINUTE, |host| has_given(host, 0.7) && host.reason(0) == Reason::Measuring);
    let resident = host.residents();
    host.guests[0].set_hot(0..170);
    host.run(20 * MINUTE);
    assert_eq!(host.residents(), resident);
    host.ram = Bytes::mib(940);
    host.run_until(MINUTE, |host| host.residents()[0] < 890);
}

#[test]
fn an_all_hot_guest_loses_nothing_even_when_the_host_is_short() {
    let mut host = SimulatedHost::new(1050, [Guest::new(1024, 100)]);
    host.run(HOUR);
    assert_eq!(host.guests[0].lifecycle.totals().0, Bytes::ZERO);
}

#[test]
fn swap_is_never_filled_past_its_reserve() {
    let mut host = SimulatedHost::new(4100, [Guest::new(2048, 5), Guest::new(2048, 5)]);
    host.swap = Bytes::mib(1000);
    host.run(5 * MINUTE);
    assert!((Bytes::mib(880)..=Bytes::mib(900)).contains(&host.swapped()), "{}", host.swapped());
    assert!(host.reason(0).to_string().starts_with("swap is full"));
}

#[test]
fn a_day_at_ease_writes_no_more_than_it_may() {
    let mut host = alone(Guest::new(1024, 1));
    (host.limits.daily_swap_writes, host.least_round) =
        (Amount::Size(Bytes::mib(200)), Duration::from_secs(10));
    host.run(23 * HOUR);
    assert_eq!((host.residents(), host.reason(0)), (vec![827], Reason::DailyWrites));
    host.run(3 * HOUR);
    assert_eq!(host.residents(), [627]);
}

#[test]
fn many_guests_give_what_a_short_host_needs_and_no_more() {
    let mut host =
        SimulatedHost::new(20 * 256, (0..20).map(|index| Guest::new(256, 4 * index + 4)));
    host.run(MINUTE);
    assert!((Bytes::mib(512)..Bytes::mib(570)).contains(&host.free()), "{}", host.free());
    assert!(host.guests.iter().all(|guest| guest.refaulted == Bytes::ZERO));
}

#[test]
fn what_is_cold_anyway_follows_a_shortage_at_the_same_pace() {
    let mut host = alone(Guest::new(4096, 5));
    host.guests[0].speed = Bytes::gib(1);
    host.run_until(3 * MINUTE, |host| has_given(host, 0.05));
    host.ram = Bytes::mib(4200);
    host.run_until(8, |host| has_given(host, 0.95));
}

#[test]
fn a_shortage_is_acted_on_within_a_second_whatever_the_window_and_the_tracker() {
    for (tracker, window) in
        [(TrackerKind::Mglru, 60), (TrackerKind::Mglru, 120), (TrackerKind::Sample, 60)]
    {
        let mut guest = Guest::new(1024, 10).with(|it| it.cold_after = Duration::from_secs(window));
        guest.tracker = tracker;
        let mut host = alone(guest);
        host.run(22);
        let before = host.swapped();
        host.ram = Bytes::mib(1024);
        assert!(
            host.run_until(MINUTE, |host| host.swapped() > before) <= 1.0,
            "{tracker} {window}"
        );
    }
}

#[test]
fn a_slow_or_stuck_target_does_not_hold_up_a_shortage() {
    for is_stuck in [false, true] {
        let mut host = SimulatedHost::new(16384, [Guest::new(4096, 5), Guest::new(1024, 5)]);
        host.run(MINUTE);
        host.guests[0].speed = Bytes::mib(4);
        host.guests[0].fault = is_stuck.then_some(Fault::Hang);
        let before = host.guests[1].resident;
        host.ram = Bytes::mib(5300);
        assert!(host.run_until(MINUTE, |host| host.guests[1].resident < before) <= 1.0);
        host.run_until(5, |host| !host.is_short());
    }
}

#[test]
fn when_short_the_coldest_memory_goes_first() {
    let mut host = SimulatedHost::new(16384, [Guest::new(1024, 50)]);
    host.guests[0].speed = Bytes::gib(1);
    host.run(30);
    host.guests.push(Guest::new(1024, 10));
    host.run(40);
    let before = host.residents();
    host.ram = Bytes::mib(2048);
    host.run(5);
    assert!(!host.is_short() && host.residents()[1] == before[1], "{:?}", host.residents());
}

#[test]
fn priority_and_floors_decide_who_gives() {
    let guest = |priority, floor| {
        Guest::new(1000, 10)
            .with(|it| (it.priority, it.floor) = (priority, Amount::Size(Bytes::mib(floor))))
    };
    let mut host = SimulatedHost::new(16384, [guest(2, 0), guest(1, 0), guest(0, 900)]);
    host.run(MINUTE);
    let before = host.residents();
    host.ram = Bytes::mib(3000);
    host.run(10);
    let residents = host.residents();
    assert!(residents[0] == before[0] && residents[2] < 905 && !host.is_short(), "{residents:?}");
    host.run_until(5 * MINUTE, |host| host.reason(2) == Reason::Floor);
}

#[test]
fn what_a_step_takes_beyond_a_cgroups_protection_is_read_back_and_nothing_else() {
    let mut guest = Guest::new(1000, 10);
    (guest.protected, guest.overshoot) = (Bytes::mib(950), Bytes::mib(16));
    let mut host = alone(guest);
    host.run_until(5 * MINUTE, |host| host.reason(0) == Reason::Floor);
    host.run(10);
    let prefetched = host.guests[0].prefetched;
    assert!(host.residents() == [950] && prefetched > Bytes::mib(1), "{:?}", host.residents());

    host.guests[0].protected = Bytes::MAX;
    host.run(10 * MINUTE);
    assert_eq!(host.guests[0].prefetched, prefetched);
}

#[test]
fn what_freeing_the_swap_cache_takes_beyond_a_cgroups_protection_is_read_back_too() {
    let mut guest = Guest::new(1000, 10);
    (guest.protected, guest.overshoot_at_close) = (Bytes::mib(950), Bytes::mib(16));
    let mut host = alone(guest);
    host.run_until(5 * MINUTE, |host| host.guests[0].overshoot_at_close == Bytes::ZERO);
    host.run(10);
    assert_eq!(host.residents(), [950]);
}

#[test]
fn huge_pages_are_split_only_when_short_and_only_as_many_as_needed() {
    let mut host = SimulatedHost::new(16384, [90, 20, 10].map(|hot| Guest::new(1000, hot)));
    host.guests.iter_mut().for_each(|guest| guest.huge = true);
    host.run(3 * MINUTE);
    assert_eq!((host.swapped(), host.reason(2)), (Bytes::ZERO, Reason::Stranded(Bytes::mib(900))));

    host.ram = Bytes::mib(3000);
    assert!(host.run_until(MINUTE, |host| !host.guests[2].huge) <= 1.0);
    host.run(MINUTE);
    assert!(host.guests[0].huge && host.guests[1].huge && !host.is_short());
    host.run_until(20 * MINUTE, |host| !host.guests[2].has_split);
}

#[test]
fn stalls_back_reclaim_off_as_refaults_do_and_a_pause_or_an_error_forgets_nothing() {
    let mut host = alone(Guest::new(4096, 5));
    host.run_until(3 * MINUTE, |host| has_given(host, 0.1));
    host.guests[0].faults.stalled += Duration::from_millis(100);
    host.run(1);
    let (swapped, totals) = (host.swapped(), host.guests[0].lifecycle.totals());

    host.guests[0].configure(|it| it.goal = Goal::LeaveAlone);
    host.run(10);
    host.guests[0].configure(|it| it.goal = Goal::Manage);
    host.guests[0].fault = Some(Fault::Error(Obstacle::Frozen));
    host.run(MINUTE);
    assert_eq!((host.swapped(), host.reason(0)), (swapped, Reason::Pressure));
    assert!(
        host.guests[0].lifecycle.totals() == totals && host.guests[0].lifecycle.settled().is_some()
    );
    host.run_until(5 * MINUTE, |host| has_given(host, 0.9));
}

#[test]
fn memory_that_does_not_compress_is_left_in_place() {
    let mut host = SimulatedHost::new(16384, [Guest::new(1000, 10), Guest::new(1000, 10)]);
    (host.guests[0].zram_keeps, host.guests[1].zram_keeps) = (1.0, 0.4);
    host.run(8 * MINUTE);
    assert!(host.residents()[0] > 910 && host.residents()[1] < 130, "{:?}", host.residents());
    host.run_until(4 * MINUTE, |host| host.reason(0) == Reason::Incompressible);
}

#[test]
fn swap_that_can_deadlock_is_written_only_at_ease() {
    let mut host = SimulatedHost::new(1050, [Guest::new(1000, 10)]);
    host.has_unsafe_swap = true;
    host.run(10 * MINUTE);
    assert_eq!(
        (host.hourly[0] + host.swapped(), host.reason(0)),
        (Bytes::ZERO, Reason::UnsafeSwap)
    );
    host.ram = Bytes::gib(4);
    host.run_until(4 * MINUTE, |host| has_given(host, 0.9));
}

#[test]
fn a_storm_of_refaults_shows_within_two_seconds() {
    for phase in 0..10 {
        let mut host = alone(Guest::new(1000, 10));
        host.run(6 * MINUTE + phase);
        host.guests[0].set_hot(0..CHUNKS);
        host.run_until(2, |host| host.guests[0].lifecycle.refaults_per_minute().0 > 1e5);
    }
}
