//! `kmirror ready`: could I fail over now?

use std::time::{Duration, SystemTime};

use anyhow::ensure;
use kmirror_engine::Wait;
use kmirror_engine::admin::{DescribeNode, SummarizeMirrors};
use kmirror_engine::check::Verdict;
use kmirror_engine::readiness::{Finding, assess};

use crate::arguments::Ready;
use crate::{check, output, remote, wording};

pub fn ready(Ready { max_rpo_ms, strict, target }: Ready) -> anyhow::Result<()> {
    let client = remote::connect(&target).wait()?;
    let node = remote::ask_briefly(&client, &DescribeNode {})?;
    let mirrors = remote::ask_briefly(&client, &SummarizeMirrors {})?;
    let findings = assess(&node, &mirrors, Duration::from_millis(max_rpo_ms), SystemTime::now());
    let limit = if strict { Verdict::Warning } else { Verdict::Failed };
    let obstacles = findings.iter().filter(|finding| finding.verdict >= limit).count();
    let printed = match target.json {
        true => output::json(&serde_json::json!({ "ready": obstacles == 0, "findings": findings })),
        false => output::lines(
            table(&findings)
                .into_iter()
                .chain((obstacles == 0).then(|| "Ready to fail over.".into())),
        ),
    };
    // This goes first, since a closed pipe counts as success.
    ensure!(obstacles == 0, "not ready to fail over: {}", wording::count(obstacles, "obstacle"));
    Ok(printed?)
}

fn table(findings: &[Finding]) -> Vec<String> {
    let cells = |Finding { verdict, mirror, subject, detail }: &Finding| {
        let mirror = output::cell(mirror.as_ref());
        [check::word(*verdict).into(), mirror, subject.to_string(), detail.clone()]
    };
    output::table(["RESULT", "MIRROR", "CHECK", "DETAIL"], findings.iter().map(cells))
}
