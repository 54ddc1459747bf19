//! The programs in `bench/java`, and JVMs that run beside a measurement.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, ensure};
use kmirror_harness::{Release, Scratch, run};

use crate::workload::Shape;

/// A short pause is worth more than throughput to the client that measures delays.
const CLIENT_JVM: [&str; 3] = ["-Xmx512m", "-Xmn64m", "-XX:+UseSerialGC"];

const SOURCES: [(&str, &str); 4] = [
    ("Delay.java", include_str!("../java/Delay.java")),
    ("Drain.java", include_str!("../java/Drain.java")),
    ("JsonValues.java", include_str!("../java/JsonValues.java")),
    ("Load.java", include_str!("../java/Load.java")),
];

pub struct Clients {
    classes: Scratch,
}

impl Clients {
    pub fn compile(dir: &Path) -> Result<Self> {
        let classes = Scratch::create_in(dir);
        let mut javac = Command::new("javac");
        javac.current_dir(classes.path()).args(["-proc:none", "-cp", &Release::LATEST.classpath()]);
        for (name, text) in SOURCES {
            fs::write(classes.path().join(name), text)?;
            javac.arg(name);
        }
        run(&mut javac).success();
        Ok(Self { classes })
    }

    pub fn command(&self, class: &str, arguments: &[&dyn ToString]) -> Command {
        let classpath =
            format!("{}:{}", self.classes.path().display(), Release::LATEST.classpath());
        let mut java = Release::LATEST.java(&CLIENT_JVM, "warn");
        java.env("CLASSPATH", classpath)
            .arg(class)
            .args(arguments.iter().map(|word| word.to_string()));
        java
    }

    /// Writes the records of `shape` to its topic at `address`.
    pub fn load(&self, address: &str, shape: &Shape, acks: &str) {
        let Shape { name, partitions, records, value_bytes, codec, batch_bytes, keys, .. } = shape;
        run(&mut self.command(
            "Load",
            &[&address, name, partitions, records, value_bytes, codec, batch_bytes, &acks, keys],
        ))
        .success();
    }
}

/// A running JVM that takes and prints lines. It ends when dropped, or with the thread that made it.
pub struct Jvm {
    child: Child,
    output: BufReader<ChildStdout>,
    home: Scratch,
}

impl Jvm {
    /// It logs to a file in `home`.
    pub fn spawn(java: &Command, home: Scratch) -> Result<Self> {
        let mut child = Command::new("setpriv")
            .args(["--pdeathsig", "KILL"])
            .arg(java.get_program())
            .args(java.get_args())
            .envs(java.get_envs().filter_map(|(key, value)| Some((key, value?))))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(home.path().join("log"))?)
            .spawn()
            .context("running setpriv, which is part of util-linux")?;
        let output = BufReader::new(child.stdout.take().expect("it is piped"));
        Ok(Self { child, output, home })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.home.path().join("log")).unwrap_or_default()
    }

    pub fn tell(&mut self, line: &str) -> Result<()> {
        let told = writeln!(self.child.stdin.as_ref().expect("it is piped"), "{line}");
        told.with_context(|| format!("a Java client ended early:\n{}", self.log()))
    }

    pub fn read_line(&mut self) -> Result<String> {
        let mut line = String::new();
        ensure!(self.output.read_line(&mut line)? > 0, "a Java client failed:\n{}", self.log());
        Ok(line)
    }

    pub fn kill(&mut self) {
        // Both fail only if it is already gone.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Jvm {
    fn drop(&mut self) {
        self.kill();
    }
}
