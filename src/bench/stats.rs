//! Summaries, and Welch's test between two sets of runs.

use serde::Serialize;
use statrs::distribution::{ContinuousCDF, StudentsT};

use super::record::Better;

/// A difference is significant below this p. Intervals cover the rest.
const ALPHA: f64 = 0.05;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Summary {
    pub n: usize,
    pub min: f64,
    pub max: f64,
    pub median: f64,
    pub mean: f64,
    /// The sample standard deviation. One run has none.
    pub stddev: Option<f64>,
}

impl Summary {
    pub fn of(values: &[f64]) -> Option<Self> {
        let mut sorted = values.to_vec();
        sorted.sort_unstable_by(f64::total_cmp);
        let (min, max, n) = (*sorted.first()?, *sorted.last()?, sorted.len());
        // Summing offsets keeps equal values exactly equal, so rounding can't pose as an effect.
        let mean = min + sorted.iter().map(|value| value - min).sum::<f64>() / n as f64;
        let squares: f64 = sorted.iter().map(|value| (value - mean).powi(2)).sum();
        Some(Self {
            n,
            min,
            max,
            median: sorted[(n - 1) / 2].midpoint(sorted[n / 2]),
            mean,
            stddev: (n > 1).then(|| (squares / (n - 1) as f64).sqrt()),
        })
    }

    /// Half the width of the mean's 95% interval.
    pub fn margin(&self) -> Option<f64> {
        let variance = self.variance_of_mean()?;
        Some(critical(&student(self.n as f64 - 1.0)?) * variance.sqrt())
    }

    fn variance_of_mean(&self) -> Option<f64> {
        Some(self.stddev?.powi(2) / self.n as f64)
    }
}

fn student(freedom: f64) -> Option<StudentsT> {
    StudentsT::new(0.0, 1.0, freedom).ok()
}

fn critical(distribution: &StudentsT) -> f64 {
    distribution.inverse_cdf(1.0 - ALPHA / 2.0)
}

/// How a second set of runs differs from a first.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Change {
    pub difference: f64,
    /// There is none from a mean of zero.
    pub change_percent: Option<f64>,
    /// The 95% interval of the difference, as a percentage of the first mean.
    pub interval_percent: Option<[f64; 2]>,
    pub t: Option<f64>,
    /// There is none with a single run on either side.
    pub p_value: Option<f64>,
    pub significant: bool,
}

struct Welch {
    t: Option<f64>,
    p: f64,
    margin: f64,
}

fn welch(before: &Summary, after: &Summary) -> Option<Welch> {
    let (a, b) = (before.variance_of_mean()?, after.variance_of_mean()?);
    let (difference, total) = (after.mean - before.mean, a + b);
    if total == 0.0 {
        return Some(Welch { t: None, p: if difference == 0.0 { 1.0 } else { 0.0 }, margin: 0.0 });
    }
    let part = |variance: f64, n: usize| (variance / total).powi(2) / (n - 1) as f64;
    let distribution = student(1.0 / (part(a, before.n) + part(b, after.n)))?;
    let t = Some(difference / total.sqrt()).filter(|t| t.is_finite())?;
    let margin = critical(&distribution) * total.sqrt();
    Some(Welch { t: Some(t), p: 2.0 * distribution.sf(t.abs()), margin })
}

impl Change {
    pub fn between(before: &Summary, after: &Summary) -> Self {
        let difference = after.mean - before.mean;
        let percent = |part: f64| Some(100.0 * part / before.mean.abs()).filter(|p| p.is_finite());
        let test = welch(before, after);
        let interval = |Welch { margin, .. }: &Welch| {
            Some([percent(difference - margin)?, percent(difference + margin)?])
        };
        Self {
            difference,
            change_percent: percent(difference),
            interval_percent: test.as_ref().and_then(interval),
            t: test.as_ref().and_then(|test| test.t),
            p_value: test.as_ref().map(|test| test.p),
            significant: test.is_some_and(|test| test.p < ALPHA),
        }
    }

    /// Judges "no worse than `percent`" by the ends of the interval, never by the mean.
    pub fn within(&self, percent: f64, better: Better) -> Verdict {
        let Some([low, high]) = self.interval_percent else { return Verdict::Unresolved };
        let (least_loss, most_loss) = match better {
            Better::Higher => (-high, -low),
            Better::Lower => (low, high),
        };
        match () {
            () if most_loss <= percent => Verdict::Met,
            () if least_loss > percent => Verdict::Missed,
            () => Verdict::Unresolved,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Met,
    Missed,
    /// Noise hides the answer.
    Unresolved,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn five_runs(mean: f64, stddev: f64) -> Summary {
        Summary { n: 5, min: mean, max: mean, median: mean, mean, stddev: Some(stddev) }
    }

    fn change(before: &[f64], after: &[f64]) -> Change {
        Change::between(&Summary::of(before).unwrap(), &Summary::of(after).unwrap())
    }

    #[test]
    fn the_published_ebizzy_pair_gives_the_known_answer() {
        let (before, after) = (five_runs(3973936.6, 84264.456), five_runs(3854046.0, 71532.926));
        let change = Change::between(&before, &after);
        assert!((change.change_percent.unwrap() + 3.01692).abs() < 1e-5);
        assert!((change.t.unwrap() + 2.4254).abs() < 1e-4);
        assert!((change.p_value.unwrap() - 0.0423).abs() < 1e-4);
        assert!(change.significant);
    }

    #[test]
    fn the_other_published_pairs_are_not_significant() {
        for [a, a_stddev, b, b_stddev] in [
            [5727053.2, 176093.2, 5843311.0, 375917.03],
            [19728733.0, 198295.18, 19832017.0, 304094.05],
            [3704233.2, 130216.76, 3651596.6, 37862.163],
            [4591298.2, 211770.2, 4607795.8, 151474.85],
            [8936869.2, 52278.031, 8942268.4, 117070.6],
        ] {
            let change = Change::between(&five_runs(a, a_stddev), &five_runs(b, b_stddev));
            assert!(change.p_value.unwrap() > 0.42, "{change:?}");
        }
    }

    #[test]
    fn one_pair_of_identical_arms_in_twenty_is_called_significant() {
        let mut random = fastrand::Rng::with_seed(5);
        let mut bell = || 94.0 + (0..12).map(|_| random.f64()).sum::<f64>();
        let mut arm = || -> Vec<f64> { (0..8).map(|_| bell()).collect() };
        let changes: Vec<_> = (0..4000).map(|_| change(&arm(), &arm())).collect();
        let significant = changes.iter().filter(|change| change.significant).count();
        assert!((150..=250).contains(&significant), "{significant} of 4000");
        for change in changes {
            let [low, high] = change.interval_percent.unwrap();
            assert_eq!(change.significant, low > 0.0 || high < 0.0, "{change:?}");
        }
    }

    #[test]
    fn a_single_run_gives_a_change_and_no_verdict() {
        let change = change(&[100.0], &[150.0, 150.0]);
        assert_eq!((change.change_percent, change.p_value), (Some(50.0), None));
        assert!(!change.significant);
        assert_eq!(change.within(2.0, Better::Higher), Verdict::Unresolved);
    }

    #[test]
    fn runs_without_spread_or_with_a_zero_mean_still_compare() {
        assert_eq!(change(&[0.1; 3], &[0.1; 7]).p_value, Some(1.0));
        let from_zero = change(&[0.0; 3], &[2.0; 3]);
        assert_eq!((from_zero.change_percent, from_zero.significant), (None, true));
    }

    #[test]
    fn a_tolerance_is_judged_by_the_worse_end_of_the_interval() {
        let before = five_runs(100.0, 0.1);
        let verdict = |mean, stddev, better| {
            Change::between(&before, &five_runs(mean, stddev)).within(2.0, better)
        };
        assert_eq!(verdict(99.0, 0.1, Better::Higher), Verdict::Met);
        assert_eq!(verdict(99.0, 3.0, Better::Higher), Verdict::Unresolved);
        assert_eq!(verdict(95.0, 0.1, Better::Higher), Verdict::Missed);
        assert_eq!(verdict(95.0, 0.1, Better::Lower), Verdict::Met);
    }
}
