//! A node's log on standard error. Each event is one line, whatever names and messages it quotes.

use std::fmt::{self, Write};

use serde::Serialize;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

use crate::arguments::{LogFormat, LogLevel};
use crate::output::{printable, printable_json};

pub fn init(format: LogFormat, level: LogLevel) {
    let level = match level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_max_level(level)
        .log_internal_errors(false)
        .event_format(Lines { format, to_journal: crate::systemd::logs_to_journal() })
        .init();
}

struct Lines {
    format: LogFormat,
    to_journal: bool,
}

#[derive(Serialize)]
struct Line<'a> {
    time: String,
    level: &'a str,
    message: &'a str,
}

impl Lines {
    fn line(&self, level: Level, message: &str) -> String {
        let time = format!("{:.6}", jiff::Timestamp::now());
        let line = match self.format {
            LogFormat::Json => {
                let json = serde_json::to_string(&Line { time, level: level.as_str(), message });
                printable_json(&json.expect("a line is plain data")).into()
            }
            // The journal has the time and the level.
            LogFormat::Text if self.to_journal => printable(message).into(),
            LogFormat::Text => format!("{time} {level:>5} {}", printable(message)),
        };
        let priority = match level {
            _ if !self.to_journal => "",
            Level::ERROR => "<3>",
            Level::WARN => "<4>",
            Level::INFO => "<6>",
            _ => "<7>",
        };
        format!("{priority}{line}")
    }
}

impl<S, N> FormatEvent<S, N> for Lines
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        _: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut message = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(message, "{value:?}"),
                name => write!(message, " {name}={value:?}"),
            };
        });
        writeln!(writer, "{}", self.line(*event.metadata().level(), &message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_message_starts_a_line_or_reaches_the_terminal() {
        let forged = "group a\n<3>disk \"lost\"\r\x1b[2J\u{9b}\x7f";
        for (format, to_journal) in [LogFormat::Text, LogFormat::Json]
            .into_iter()
            .flat_map(|format| [(format, false), (format, true)])
        {
            let line = Lines { format, to_journal }.line(Level::WARN, forged);
            assert!(!line.contains(char::is_control), "{line:?}");
            assert_eq!(line.starts_with("<4>"), to_journal);
            if format == LogFormat::Json {
                let json: serde_json::Value =
                    serde_json::from_str(line.trim_start_matches("<4>")).unwrap();
                assert_eq!((&json["level"], &json["message"]), (&"WARN".into(), &forged.into()));
            }
        }
    }
}
