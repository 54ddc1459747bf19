//! A certificate authority in a directory, worked with OpenSSL and keytool as an operator would.

use std::fs;
use std::process::Command;

use crate::{Scratch, run};

const NEW_KEY: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";

/// Its own certificate is `ca.crt`.
pub struct Authority(Scratch);

impl Authority {
    /// Makes a new one.
    pub fn create() -> Self {
        let authority = Self(Scratch::create());
        authority
            .run(&format!("openssl req -x509 {NEW_KEY} -keyout ca.key -out ca.crt -subj /CN=ca"));
        authority
    }

    /// The path of one of its files.
    pub fn path(&self, file: &str) -> String {
        self.0.path().join(file).display().to_string()
    }

    /// The text of one of its files.
    pub fn text(&self, file: &str) -> String {
        fs::read_to_string(self.path(file)).expect("read a PEM file")
    }

    /// Runs a command, whose words have no spaces, among its files.
    pub fn run(&self, line: &str) {
        run(&mut self.command(line)).success();
    }

    fn command(&self, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let mut command = Command::new(words.next().expect("a program"));
        command.args(words).current_dir(self.0.path());
        command
    }

    /// Writes `NAME.key`, `NAME.crt`, and `NAME.pem` with both. It is for `CN=NAME` and has one
    /// `extension` in OpenSSL's syntax. With 0 `days` it lasts a second.
    pub fn issue(&self, name: &str, extension: &str, days: i32) {
        self.issue_with(name, &format!("/CN={name}"), extension, days);
    }

    /// As [`Self::issue`], for a server on loopback or a client. `subject` is in OpenSSL's syntax.
    pub fn issue_to(&self, name: &str, subject: &str) {
        self.issue_with(name, subject, "subjectAltName=IP:127.0.0.1", 30);
    }

    fn issue_with(&self, name: &str, subject: &str, extension: &str, days: i32) {
        let line = format!("openssl req -utf8 {NEW_KEY} -keyout {name}.key -out {name}.csr");
        run(self.command(&line).args(["-subj", subject])).success();
        self.sign(name, extension, days);
        let both = self.text(&format!("{name}.key")) + &self.text(&format!("{name}.crt"));
        fs::write(self.path(&format!("{name}.pem")), both).expect("write a PEM file");
    }

    /// Makes `NAME.crt` from `NAME.csr`.
    pub fn sign(&self, name: &str, extension: &str, days: i32) {
        fs::write(self.path(&format!("{name}.ext")), extension).expect("write an extension");
        self.run(&format!("openssl x509 -req -in {name}.csr -CA ca.crt -CAkey ca.key -CAcreateserial -days {days} -extfile {name}.ext -out {name}.crt"));
    }
}
