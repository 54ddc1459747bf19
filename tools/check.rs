//! `kmirror check`: tries a mirror's settings against its source.

use anyhow::ensure;
use kmirror_engine::Properties;
use kmirror_engine::check::{Step, Verdict};

use crate::arguments::Check;
use crate::output;

pub fn check(arguments: &Check) -> anyhow::Result<()> {
    let settings = Properties::load(&arguments.mirror_config)?;
    let steps = kmirror_engine::check::check(&settings, arguments.topic.as_ref());
    let steps = crate::block_on(async { Ok(steps.await?) })?;
    if arguments.json {
        output::json(&steps)?;
    } else {
        output::lines(steps.iter().map(line))?;
    }
    let works = steps.iter().all(|step| step.verdict != Verdict::Failed);
    ensure!(works, "a mirror with these settings would not work");
    Ok(())
}

fn line(step: &Step) -> String {
    let verdict = match step.verdict {
        Verdict::Ok => "ok",
        Verdict::Warning => "WARNING",
        Verdict::Failed => "FAILED",
    };
    format!("{verdict:8}{:11}{}", step.subject, step.detail)
}
