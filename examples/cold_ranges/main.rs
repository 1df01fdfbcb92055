//! A tiny VMM that finds the cold pages of its running KVM guest with `overbook::aging`.
//!
//!     cargo run --example cold_ranges

#![allow(clippy::print_stdout)]

#[cfg(target_arch = "x86_64")]
mod vmm;

#[cfg(target_arch = "x86_64")]
fn main() -> anyhow::Result<()> {
    let scores = vmm::run()?;
    println!("hot set        truly cold  called cold  called rightly  found");
    for score in scores {
        println!(
            "{:14} {:10} {:12} {:14.1}% {:5.1}%",
            score.hot_set,
            score.truly_cold,
            score.called_cold,
            100.0 * score.called_rightly as f64 / score.called_cold as f64,
            100.0 * score.called_rightly as f64 / score.truly_cold as f64,
        );
    }
    Ok(())
}

#[cfg(not(target_arch = "x86_64"))]
fn main() -> anyhow::Result<()> {
    anyhow::bail!("this example's guest runs only on x86-64")
}
