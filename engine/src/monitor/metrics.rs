//! Prometheus's text format. An age or a lag that is unknown is `+Inf`, so that it trips any threshold.

use crate::protocol::admin::{MirrorSummary, NodeReport, Totals};
use crate::state::PartitionState::{self, *};

const STATES: [PartitionState; 7] =
    [Unknown, Preparing, Mirroring, Paused, Stopping, Stopped, Failed];

#[derive(Default)]
struct Text {
    text: String,
    /// The metric whose series come next.
    name: &'static str,
}

impl Text {
    fn metric(&mut self, name: &'static str, help: &str) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        self.text += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
        self.name = name;
    }

    fn series(&mut self, labels: &[(&str, &str)], value: f64) {
        let label = |(name, value): &(&str, &str)| {
            let value = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            format!("{name}=\"{value}\"")
        };
        let labels = match labels {
            [] => String::new(),
            _ => format!("{{{}}}", labels.iter().map(label).collect::<Vec<_>>().join(",")),
        };
        let value = if value == f64::INFINITY { "+Inf".into() } else { value.to_string() };
        self.text += &format!("{}{labels} {value}\n", self.name);
    }

    fn each(&mut self, mirrors: &[&MirrorSummary], value: impl Fn(&MirrorSummary) -> f64) {
        mirrors.iter().for_each(|it| self.series(&[("mirror", &it.mirror)], value(it)));
    }

    fn each_topic(&mut self, mirrors: &[&MirrorSummary], value: fn(&Totals) -> f64) {
        for MirrorSummary { mirror, topics, .. } in mirrors {
            for (topic, totals) in topics.iter().filter(|(_, totals)| !totals.is_failed_over()) {
                self.series(&[("mirror", mirror), ("topic", topic)], value(totals));
            }
        }
    }
}

fn seconds(ms: Option<u64>) -> f64 {
    ms.map_or(f64::INFINITY, |ms| ms as f64 / 1000.0)
}

fn lag(totals: &Totals) -> f64 {
    totals.lag.map_or(f64::INFINITY, |lag| lag as f64)
}

pub(super) fn render(node: &NodeReport, mirrors: &[MirrorSummary]) -> String {
    let (mut out, mut mirrors) = (Text::default(), Vec::from_iter(mirrors));
    counts(&mut out, &mirrors);
    // What is failed over has no age.
    mirrors.retain(|summary| !summary.totals.is_failed_over());
    ages(&mut out, &mirrors);
    own(&mut out, node);
    out.text
}

fn counts(out: &mut Text, mirrors: &[&MirrorSummary]) {
    out.metric("kmirror_partitions", "Partitions in each state.");
    for MirrorSummary { mirror, totals, .. } in mirrors {
        for state in STATES {
            let labels = [("mirror", &**mirror), ("state", &state.to_string())];
            out.series(&labels, totals.count(state) as f64);
        }
    }
    out.metric("kmirror_partitions_with_errors", "Partitions that show an error.");
    out.each(mirrors, |it| it.totals.with_errors as f64);
    out.metric("kmirror_partitions_damaged", "Partitions whose copy is known to be wrong.");
    out.each(mirrors, |it| it.totals.damaged as f64);
    out.metric("kmirror_topics", "Topics that belong to the mirror.");
    out.each(mirrors, |it| it.topic_count as f64);
    out.metric("kmirror_topics_skipped", "Topics that match and are not mirrored.");
    out.each(mirrors, |it| it.skipped_topics as f64);
    out.metric(
        "kmirror_lost_offsets_total",
        "Offsets that the source deleted before they were copied.",
    );
    out.each(mirrors, |it| it.totals.lost_offsets as f64);
}

fn ages(out: &mut Text, mirrors: &[&MirrorSummary]) {
    out.metric("kmirror_rpo_seconds", "How old the copy may be; +Inf if unknown.");
    out.each(mirrors, |it| seconds(it.totals.recovery_point_age_ms));
    out.metric("kmirror_lag_offsets", "Offsets that the copy lacks; +Inf if unknown.");
    out.each(mirrors, |it| lag(&it.totals));
    out.metric(
        "kmirror_contact_age_seconds",
        "The longest silence of the source about a partition.",
    );
    out.each(mirrors, |it| seconds(it.totals.last_contact_age_ms));
    out.metric("kmirror_sync_age_seconds", "How old the synced metadata is; +Inf if unknown.");
    for MirrorSummary { mirror, sync, .. } in mirrors {
        let tasks = [
            ("topics", sync.topics_sync_age_ms),
            ("configs", sync.config_sync_age_ms),
            ("offsets", sync.offset_sync_age_ms),
            ("acls", sync.acl_sync_age_ms),
        ];
        for (task, ms) in tasks {
            out.series(&[("mirror", mirror), ("task", task)], seconds(ms));
        }
    }
    out.metric("kmirror_topic_rpo_seconds", "How old a topic's copy may be, for up to 500 topics.");
    out.each_topic(mirrors, |totals| seconds(totals.recovery_point_age_ms));
    out.metric(
        "kmirror_topic_lag_offsets",
        "Offsets that a topic's copy lacks, for up to 500 topics.",
    );
    out.each_topic(mirrors, lag);
}

fn own(out: &mut Text, node: &NodeReport) {
    out.metric("kmirror_bytes_total", "The size of the batches that this node has copied.");
    node.traffic.iter().for_each(|it| out.series(&[("mirror", &it.mirror)], it.bytes as f64));
    out.metric(
        "kmirror_throttled_seconds_total",
        "For how long this node's fetches were held back.",
    );
    for it in &node.traffic {
        let sides =
            [("source", it.source_throttled_ms), ("destination", it.destination_throttled_ms)];
        for (side, ms) in sides {
            out.series(&[("mirror", &it.mirror), ("side", side)], seconds(Some(ms)));
        }
    }
    out.metric("kmirror_disk_free_bytes", "Free space for the data directory; NaN if unknown.");
    out.series(&[], node.disk.map_or(f64::NAN, |disk| disk.free_bytes as f64));
    out.metric("kmirror_disk_size_bytes", "The size of its file system; NaN if unknown.");
    out.series(&[], node.disk.map_or(f64::NAN, |disk| disk.total_bytes as f64));
    out.metric(
        "kmirror_certificate_expiry_timestamp_seconds",
        "When a certificate in use expires.",
    );
    node.certificates
        .iter()
        .for_each(|it| out.series(&[("owner", &it.owner)], it.expires_at as f64));
    out.metric("kmirror_build_info", "The version, as a label.");
    out.series(&[("version", env!("CARGO_PKG_VERSION"))], 1.0);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_are_escaped_and_what_is_unknown_is_no_number() {
        let mirrors = [MirrorSummary { mirror: "a\"} 0\n\\".into(), ..MirrorSummary::default() }];
        let text = render(&NodeReport::default(), &mirrors);
        let expected = [
            r#"kmirror_rpo_seconds{mirror="a\"} 0\n\\"} +Inf"#,
            r#"kmirror_lag_offsets{mirror="a\"} 0\n\\"} +Inf"#,
            r#"kmirror_sync_age_seconds{mirror="a\"} 0\n\\",task="acls"} +Inf"#,
            "kmirror_disk_free_bytes NaN",
        ];
        for line in expected {
            assert!(text.lines().any(|found| found == line), "{line} in {text}");
        }
    }
}
