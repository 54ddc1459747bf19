//! The results, as Markdown tables, as JSON and as a chart.

mod chart;
mod machine;
mod stats;
mod table;

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kmirror_harness::{Release, Tool};
use serde::Serialize;

use self::machine::Machine;
pub use self::table::{Table, Target};
use crate::options::Common;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    machine: Machine,
    kafka: &'static str,
    mirror_maker: &'static str,
    runs: u32,
    scale: f64,
    node_settings: Vec<(String, String)>,
    tables: Vec<Table>,
    #[serde(skip)]
    json: Option<PathBuf>,
    #[serde(skip)]
    svg: Option<PathBuf>,
}

impl Report {
    /// Writes the files at once, so that a bad path shows before anything is measured.
    pub fn new(dir: &Path, options: &Common) -> Result<Self> {
        let report = Self {
            machine: Machine::describe(dir)?,
            kafka: Release::LATEST.version(),
            mirror_maker: Tool::MIRROR_MAKER_VERSION,
            runs: options.runs,
            scale: options.scale,
            node_settings: options.set.clone(),
            tables: Vec::new(),
            json: options.json.clone(),
            svg: options.svg.clone(),
        };
        report.save()?;
        Ok(report)
    }

    pub fn add(&mut self, table: Table) -> Result<()> {
        if self.tables.is_empty() {
            writeln!(io::stdout(), "{}", self.conditions().join(" "))?;
        }
        writeln!(io::stdout(), "\n{table}")?;
        self.tables.push(table);
        self.save()
    }

    fn conditions(&self) -> [String; 2] {
        let Self { machine, kafka, mirror_maker, runs, scale, .. } = self;
        let scale = if *scale == 1.0 { String::new() } else { format!(" at {scale} of full size") };
        let versions = format!("Kafka {kafka}, MirrorMaker 2 of {mirror_maker}");
        [format!("{machine}."), format!("{versions}. Median and range of {runs} run(s){scale}.")]
    }

    fn save(&self) -> Result<()> {
        let json = serde_json::to_string_pretty(self)? + "\n";
        let svg = chart::draw(&self.tables, &self.conditions());
        for (path, text) in [(&self.json, json), (&self.svg, svg)] {
            if let Some(path) = path {
                fs::write(path, text).with_context(|| format!("writing {}", path.display()))?;
            }
        }
        Ok(())
    }
}
