//! What every measurement needs: the options, the contenders' turns and the report.

use std::cell::RefCell;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::figure::Reading;
use crate::java::Clients;
use crate::options::Common;
use crate::peers::{Mirror, PeerKind};
use crate::report::{Report, Table};

/// A name, and how to make one run.
pub type Contender<'a> = (String, Box<dyn Fn() -> Result<Reading> + 'a>);

pub fn contender<'a>(name: impl ToString, run: impl Fn() -> Result<Reading> + 'a) -> Contender<'a> {
    (name.to_string(), Box::new(run))
}

pub struct Bench {
    pub options: Common,
    pub dir: PathBuf,
    /// kmirror on each back end that was asked for.
    pub mirrors: Vec<Mirror>,
    pub clients: Clients,
    report: RefCell<Report>,
}

impl Bench {
    pub fn new(options: Common) -> Result<Self> {
        let dir = prepare(&options.dir)?;
        let wanted =
            [PeerKind::Kmirror, PeerKind::Joined].iter().any(|it| options.peers.contains(it));
        let mirrors = if wanted { Mirror::all(&options, &dir)? } else { Vec::new() };
        let report = Report::new(&dir, &options)?;
        Ok(Self { clients: Clients::compile(&dir)?, report: report.into(), mirrors, dir, options })
    }

    pub fn scaled(&self, time: Duration) -> Duration {
        time.mul_f64(self.options.scale)
    }

    /// Like [`Self::rounds`], after rounds that do not count. A broker in service compiled its code
    /// long ago, so compiling is not held against it.
    pub fn warm_rounds(&self, title: String, contenders: &[Contender]) -> Result<Table> {
        take_turns(format!("warm-up for {title}"), contenders, self.options.warm_ups)?;
        self.rounds(title, contenders)
    }

    pub fn rounds(&self, title: String, contenders: &[Contender]) -> Result<Table> {
        take_turns(title, contenders, self.options.runs)
    }

    /// Prints `table` and rewrites the files, so that a later failure loses nothing.
    pub fn publish(&self, table: Table) -> Result<()> {
        self.report.borrow_mut().add(table)
    }
}

/// Makes a directory if need be, and returns its canonical path.
pub fn prepare(dir: &Path) -> Result<PathBuf> {
    (fs::create_dir_all(dir).and_then(|()| dir.canonicalize()))
        .with_context(|| format!("using the directory {}", dir.display()))
}

/// Lets the contenders take turns, so that a slow spell of the machine falls on all of them.
fn take_turns(title: String, contenders: &[Contender], rounds: u32) -> Result<Table> {
    ensure!(!contenders.is_empty(), "--peers leaves nobody for: {title}");
    let mut rows: Vec<_> = contenders.iter().map(|(name, _)| (name.clone(), Vec::new())).collect();
    for round in 1..=rounds {
        eprintln!("{title}: round {round} of {rounds}");
        for ((name, run), (_, readings)) in contenders.iter().zip(&mut rows) {
            let reading = run().with_context(|| format!("measuring {name}"))?;
            let parts = (reading.iter())
                .map(|(figure, value)| format!("{} {value:.*}", figure.heading, figure.decimals));
            eprintln!("  {name}: {}", parts.collect::<Vec<_>>().join(", "));
            readings.push(reading);
        }
    }
    Ok(Table::new(title, rows))
}
