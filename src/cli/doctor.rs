//! `overbook doctor`

use std::process::ExitCode;

use anyhow::Result;
use serde_json::json;

use super::output;
use super::table::{Align, Table};
use crate::doctor::{self, Status};

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let checks = doctor::examine();
    let problems = checks.iter().filter(|check| check.status == Status::Problem).count();
    if args.json {
        output::json(&json!({"ready": problems == 0, "checks": checks}))?;
        return Ok(ExitCode::SUCCESS);
    }
    let mut table =
        Table::new(&[("STATUS", Align::Left), ("CHECK", Align::Left), ("", Align::Left)]);
    for check in checks {
        let status = match check.status {
            Status::Ok => "ok",
            Status::Warning => "warning",
            Status::Problem => "PROBLEM",
        };
        table.row([status.into(), check.name, check.detail]);
        for line in check.fix {
            table.row([String::new(), String::new(), format!("  {line}")]);
        }
    }
    output::line(table)?;
    output::line(match problems {
        0 => "\nThis host is ready.",
        _ => "\nThis host is not ready: fix each PROBLEM above.",
    })?;
    Ok(ExitCode::SUCCESS)
}
