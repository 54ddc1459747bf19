//! `kmirror check`: tries a mirror's settings against its source, and a node's against the cluster that it joins.

use anyhow::ensure;
use kmirror_engine::check::{self, Step, Verdict};
use kmirror_engine::{Properties, Wait};

use crate::arguments::Check;
use crate::output;

pub fn check(arguments: &Check) -> anyhow::Result<()> {
    let mut steps = Vec::new();
    if let Some(path) = &arguments.mirror_config {
        steps.extend(check::check(&Properties::load(path)?, arguments.topic.as_ref()).wait()?);
    }
    if let Some(path) = &arguments.config {
        steps.extend(check::check_joining(&Properties::load(path)?).wait()?);
    }
    if arguments.json {
        output::json(&steps)?;
    } else {
        output::lines(steps.iter().map(line))?;
    }
    let works = steps.iter().all(|step| step.verdict != Verdict::Failed);
    ensure!(works, "a mirror with these settings would not work");
    Ok(())
}

pub fn word(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Ok => "ok",
        Verdict::Warning => "WARNING",
        Verdict::Failed => "FAILED",
    }
}

fn line(step: &Step) -> String {
    format!("{:8}{:11}{}", word(step.verdict), step.subject, step.detail)
}
