//! The line to `java/Driver.java`, one JVM that hosts every stock Java client of a test run.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::Command;
use std::sync::{LazyLock, Mutex};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::process::{Process, run};
use crate::release::LIGHT_JVM;
use crate::{Release, Scratch, Settings};

const SOURCES: [(&str, &str); 6] = [
    ("Driver.java", include_str!("../java/Driver.java")),
    ("AdminSession.java", include_str!("../java/AdminSession.java")),
    ("ConsumerSession.java", include_str!("../java/ConsumerSession.java")),
    ("PartitionReader.java", include_str!("../java/PartitionReader.java")),
    ("ProducerSession.java", include_str!("../java/ProducerSession.java")),
    ("ReaderSession.java", include_str!("../java/ReaderSession.java")),
];

struct Driver {
    address: String,
    process: Process,
    _classes: Scratch,
}

static DRIVER: LazyLock<Driver> = LazyLock::new(|| {
    let classes = Scratch::create();
    for (name, text) in SOURCES {
        fs::write(classes.path().join(name), text).expect("write the driver's source");
    }
    let jars = Release::LATEST.classpath();
    run(Command::new("javac")
        .current_dir(classes.path())
        .args(LIGHT_JVM.map(|flag| format!("-J{flag}")))
        .args(["-proc:none", "-cp", &jars])
        .args(SOURCES.map(|(name, _)| name)))
    .success();

    let mut command = Release::LATEST.java(&LIGHT_JVM, "warn");
    command.env("CLASSPATH", format!("{jars}:{}", classes.path().display())).arg("Driver");
    let mut process = Process::spawn(&mut command, classes.path().join("driver.log"));
    Driver { address: process.wait_for_line("driver at "), process, _classes: classes }
});

/// What the stock Java clients have logged.
pub fn clients_log() -> String {
    DRIVER.process.log()
}

/// One Java client. Dropping the session closes the client.
pub(crate) struct Session(Mutex<BufReader<TcpStream>>);

impl Session {
    /// Makes a client of `kind`, `admin`, `consumer`, `reader` or `producer`.
    pub(crate) fn open(kind: &str, address: &str, settings: Settings) -> Self {
        Self::try_open(kind, address, settings).expect("the Java client starts")
    }

    /// Like [`Self::open`], but returns the exception as text.
    pub(crate) fn try_open(kind: &str, address: &str, settings: Settings) -> Result<Self, String> {
        let stream = TcpStream::connect(&DRIVER.address).expect("connect to the Java driver");
        stream.set_nodelay(true).expect("set TCP_NODELAY");
        let session = Self(Mutex::new(BufReader::new(stream)));
        let config = to_object(&[&[("bootstrap.servers", address)], settings].concat());
        session.try_call(kind, config).map(|()| session)
    }

    /// Runs a command. An error is the text of the Java exception and of its causes.
    pub(crate) fn try_call<T: DeserializeOwned>(
        &self,
        command: &str,
        arguments: Value,
    ) -> Result<T, String> {
        let request = format!("{}\n", json!({ "command": command, "arguments": arguments }));
        let mut reply = String::new();
        let mut stream = self.0.lock().expect("no call panicked");
        stream.get_mut().write_all(request.as_bytes()).expect("write to the Java driver");
        stream.read_line(&mut reply).expect("read from the Java driver");
        serde_json::from_str(&reply).unwrap_or_else(|error| {
            DRIVER.process.print_log_tail();
            panic!("the Java driver answered {command} with {reply:?}: {error}")
        })
    }

    #[track_caller]
    pub(crate) fn call<T: DeserializeOwned>(&self, command: &str, arguments: Value) -> T {
        match self.try_call(command, arguments) {
            Ok(result) => result,
            Err(error) => {
                DRIVER.process.print_log_tail();
                panic!("the Java client failed at {command}: {error}")
            }
        }
    }
}

/// Of two equal keys, the later one counts.
pub(crate) fn to_object(settings: Settings) -> Value {
    settings
        .iter()
        .map(|&(key, value)| (key.to_owned(), value.into()))
        .collect::<Map<_, _>>()
        .into()
}
