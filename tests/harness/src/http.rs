//! A node's `metrics.listen`, as Prometheus and a browser see it.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use crate::{Node, NodeBuilder, Scratch, patience, run_briefly};

/// Without these, Chromium calls home.
const BROWSER_FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run \
    --disable-background-networking --disable-component-update --disable-sync --enable-logging=stderr";

/// A response.
#[derive(Debug)]
pub struct HttpAnswer {
    /// The status code.
    pub status: u16,
    /// The status line and the headers.
    pub head: String,
    /// The rest.
    pub body: String,
}

/// Sends `request` as it is, and reads until the server hangs up.
pub fn http(address: &str, request: &str) -> HttpAnswer {
    let mut stream = TcpStream::connect(address).expect("connect to the HTTP server");
    stream.set_read_timeout(Some(patience())).expect("set a timeout");
    stream.write_all(request.as_bytes()).expect("send a request");
    let mut bytes = Vec::new();
    // A server that has not read all of the request resets the connection after its answer.
    let end = stream.read_to_end(&mut bytes);
    let text = String::from_utf8(bytes).expect("the answer is UTF-8");
    let (head, body) = text.split_once("\r\n\r\n").unwrap_or_else(|| panic!("{text:?}, {end:?}"));
    let status = head.split(' ').nth(1).and_then(|code| code.parse().ok()).expect("a status");
    HttpAnswer { status, head: head.into(), body: body.into() }
}

impl NodeBuilder {
    /// Has it serve HTTP on a port of its choice.
    pub fn monitored(self) -> Self {
        self.set("metrics.listen", "127.0.0.1:0")
    }
}

impl Node {
    /// Where a [`NodeBuilder::monitored`] node has served HTTP since its last start.
    pub fn http_address(&self) -> String {
        let log = self.log();
        let rest = log.split_once("status at http://").expect("the node serves HTTP").1;
        rest.chars().take_while(|&letter| letter != '/').collect()
    }

    /// Gets one of its paths.
    pub fn get(&self, path: &str) -> HttpAnswer {
        let address = self.http_address();
        http(&address, &format!("GET {path} HTTP/1.1\r\nHost: {address}\r\n\r\n"))
    }

    /// Its series, each spelled with its labels.
    #[track_caller]
    pub fn metrics(&self) -> BTreeMap<String, f64> {
        let answer = self.get("/metrics");
        assert_eq!(answer.status, 200, "{answer:?}");
        let mut all = BTreeMap::new();
        for line in answer.body.lines().filter(|line| !line.starts_with('#')) {
            let (series, value) = line.rsplit_once(' ').expect("a series has a value");
            let before = all.insert(series.to_owned(), value.parse().expect("a number"));
            assert_eq!(before, None, "{series} is there twice");
        }
        all
    }

    /// The value of a series that must be there.
    #[track_caller]
    pub fn metric(&self, series: &str) -> f64 {
        let all = self.metrics();
        *all.get(series).unwrap_or_else(|| panic!("no {series} in {all:#?}"))
    }

    /// Has Chromium load the status page and save a `screenshot`, and returns the document that it has
    /// built. Nothing may be said on the console, as it is of whatever the page's policy blocks.
    pub fn browse(&self, screenshot: &Path) -> String {
        let (profile, light) = (Scratch::create(), "chromium-headless-shell");
        let has_light = Command::new(light).arg("--version").output().is_ok();
        let mut command = Command::new(if has_light { light } else { "chromium" });
        command.args(BROWSER_FLAGS.split_whitespace());
        // It refuses to start as root with its sandbox.
        command.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        command.arg(format!("--user-data-dir={}", profile.path().display()));
        command.arg(format!("--screenshot={}", screenshot.display()));
        command.args(["--window-size=1200,1100", "--dump-dom"]);
        let outcome = run_briefly(command.arg(format!("http://{}/", self.http_address())));
        assert!(!outcome.stderr.contains(":CONSOLE"), "{}", outcome.stderr);
        outcome.success()
    }
}
