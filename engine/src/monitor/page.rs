//! The status page. It has no script, and `html!` escapes every value that goes into it.

use std::time::{Duration, Instant, SystemTime};

use maud::{DOCTYPE, Html, html};

use super::history::{self, History, Point};
use super::sampler::Sample;
use crate::check::Verdict;
use crate::clock;
use crate::protocol::admin::MirrorSummary;
use crate::readiness::{Finding, span};
use crate::security::certificate::date;

const REFRESH_SECONDS: u32 = 5;
const TOPICS_MAX: usize = 15;
/// A chart covers the first of these that has room for all its points.
const WINDOW_MINUTES: [u64; 4] = [1, 5, 15, 60];
/// With these, a mirror that keeps up has low bars.
const RPO_SCALE_MS_MIN: u64 = 10_000;
const LAG_SCALE_MIN: u64 = 1000;

pub(super) fn status(sample: &Sample, findings: &[Finding], history: &History) -> String {
    let (bad, good) = findings.split_at(findings.partition_point(|it| it.verdict != Verdict::Ok));
    let verdict = bad.first().map_or(Verdict::Ok, |worst| worst.verdict);
    let headline = match verdict {
        Verdict::Ok => "Ready to fail over",
        Verdict::Warning => "Ready to fail over, with warnings",
        Verdict::Failed => "Not ready to fail over",
    };
    let kind = if sample.node.joined { "joined" } else { "standalone" };
    let body = html! {
        @if !bad.is_empty() { (checks("Needs attention", bad)) }
        @for summary in &sample.mirrors { (mirror(summary, history, sample.at)) }
        @if !good.is_empty() { (checks("In order", good)) }
    };
    frame(verdict, headline, &format!("{kind} node {}", sample.node.node_id), &body)
}

/// The page for when there is no sample.
pub(super) fn unknown(why: &str) -> String {
    frame(Verdict::Failed, "Status unknown", why, &html! {})
}

fn frame(verdict: Verdict, headline: &str, about: &str, body: &Html) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="refresh" content=(REFRESH_SECONDS);
                title { (headline) " · kmirror" }
                link rel="stylesheet" href="style.css";
            }
            body {
                header class=(name(verdict)) {
                    h1 { (headline) }
                    p { "kmirror " (env!("CARGO_PKG_VERSION")) " · " (about) }
                }
                main { (body) }
                footer {
                    "As of " (date(clock::to_ms(SystemTime::now()) / 1000))
                    " · reloads every " (REFRESH_SECONDS) " s · " a href="metrics" { "metrics" }
                }
            }
        }
    };
    page.into_string()
}

fn name(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Ok => "ok",
        Verdict::Warning => "warning",
        Verdict::Failed => "failed",
    }
}

fn checks(title: &str, findings: &[Finding]) -> Html {
    html! {
        section {
            h2 { (title) }
            ul.checks {
                @for Finding { verdict, mirror, subject, detail } in findings {
                    li {
                        span class={ "badge " (name(*verdict)) } { (name(*verdict)) }
                        span { b { (subject) } @if let Some(mirror) = mirror { " " small.tag { (mirror) } } }
                        span { (prose(detail)) }
                    }
                }
            }
        }
    }
}

/// Messages have commands between backticks.
fn prose(text: &str) -> Html {
    let is_paired = text.matches('`').count().is_multiple_of(2);
    html! {
        @for (index, part) in text.split(|letter| is_paired && letter == '`').enumerate() {
            @if index % 2 == 1 { code { (part) } } @else { (part) }
        }
    }
}

fn mirror(summary: &MirrorSummary, history: &History, now: Instant) -> Html {
    let (totals, latest) = (&summary.totals, Point::of(summary, now));
    let earlier = history.of(&summary.mirror).filter(|point| point.at < now);
    let points: Vec<_> = earlier.chain([latest]).collect();
    html! {
        section {
            h2 { "Mirror " (summary.mirror) }
            @if !totals.is_failed_over() {
                dl.figures {
                    div { dt { "Recovery point" } dd { (figure(latest.rpo_ms, span)) } }
                    div { dt { "Lag, in offsets" } dd { (figure(latest.lag, grouped)) } }
                    div { dt { "Group offsets" } dd { (figure(summary.sync.offset_sync_age_ms, span)) } }
                    div { dt { "Last contact" } dd { (figure(totals.last_contact_age_ms, span)) } }
                }
                div.charts {
                    (chart("Recovery point", &points, now, |point| point.rpo_ms, span, RPO_SCALE_MS_MIN))
                    (chart("Lag", &points, now, |point| point.lag, grouped, LAG_SCALE_MIN))
                }
            }
            @if summary.topic_count > 0 { (topics(summary)) }
        }
    }
}

fn topics(summary: &MirrorSummary) -> Html {
    let rest = summary.topic_count.saturating_sub(TOPICS_MAX);
    html! {
        table {
            thead { tr {
                th { "Topic" } th { "State" }
                th.number { "Partitions" } th.number { "Lag" } th.number { "Recovery point" }
            } }
            tbody {
                @for (topic, totals) in summary.topics.iter().take(TOPICS_MAX) {
                    tr {
                        td { (topic) } td { (totals.state_names()) } td.number { (totals.partitions()) }
                        @if totals.is_failed_over() {
                            td.number colspan="2" { "takes writes" }
                        } @else {
                            td.number { (figure(totals.lag.map(i64::unsigned_abs), grouped)) }
                            td.number { (figure(totals.recovery_point_age_ms, span)) }
                        }
                    }
                }
            }
        }
        @if rest > 0 { p { small { "And " (rest) " more. Those that do not keep up come first." } } }
    }
}

fn figure(value: Option<u64>, show: fn(u64) -> String) -> Html {
    html! { @if let Some(value) = value { (show(value)) } @else { em { "unknown" } } }
}

/// 1,234,567.
fn grouped(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// Each point is a bar that reaches back to the one before. What no bar covers is marked as unknown.
fn chart(
    title: &str,
    points: &[Point],
    now: Instant,
    value: fn(&Point) -> Option<u64>,
    show: fn(u64) -> String,
    scale_min: u64,
) -> Html {
    let age = |point: &Point| now.saturating_duration_since(point.at);
    let oldest = points.first().map(age).unwrap_or_default();
    let fits = |&minutes: &u64| oldest <= Duration::from_secs(60 * minutes);
    let minutes = WINDOW_MINUTES.into_iter().find(fits).unwrap_or(60);
    let x = |age: Duration| 1000.0 * (1.0 - age.as_secs_f64() / (60 * minutes) as f64);
    let peak = points.iter().filter_map(value).max();
    let (mut bars, mut gaps) = (String::new(), String::new());
    let mut before = oldest + history::INTERVAL / 2;
    for point in points {
        let reach = before.min(age(point) + 2 * history::INTERVAL);
        let (start, end) = (x(std::mem::replace(&mut before, age(point))), x(age(point)));
        let known_from = value(point).map_or(end, |_| x(reach));
        if known_from > start {
            gaps += &format!("M{start:.1} 0H{known_from:.1}V100H{start:.1}z");
        }
        if let Some(value) = value(point) {
            // Zero is a thin line, so that it differs from nothing.
            let top = 98.0 - 92.0 * value as f64 / peak.unwrap_or(0).max(scale_min) as f64;
            bars += &format!("M{known_from:.1} {top:.1}H{end:.1}V100H{known_from:.1}z");
        }
    }
    html! {
        figure {
            figcaption { b { (title) } small { "peak " (figure(peak, show)) } }
            svg viewBox="0 0 1000 100" preserveAspectRatio="none" role="img" aria-label={ (title) " over time" } {
                path.gaps d=(gaps) {}
                path.bars d=(bars) {}
            }
            div.axis {
                small { (minutes) " min ago" }
                @if !gaps.is_empty() { small.legend { "unknown" } }
                small { "now" }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chart_marks_unknown_values_and_times_without_a_sample() {
        let start = Instant::now();
        let point =
            |(second, lag)| Point { at: start + Duration::from_secs(second), lag, rpo_ms: None };
        let points = [(0, Some(0)), (6, Some(1_002_003)), (12, None), (60, Some(0))].map(point);
        let svg = chart("Lag", &points, points[3].at, |point| point.lag, grouped, 1).into_string();
        let gaps = r#"d="M100.0 0H200.0V100H100.0zM200.0 0H666.7V100H200.0z""#;
        for part in [gaps, "M0.0 6.0H100.0V100", "M666.7 98.0H1000.0V100", "peak 1,002,003"] {
            assert!(svg.contains(part), "{part} in {svg}");
        }
    }
}
