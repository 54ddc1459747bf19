//! MIT's Kerberos KDC on loopback, for the realm `KMIRROR.TEST`.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use crate::process::Process;
use crate::{Port, Scratch, run};

/// A running KDC.
pub struct Kdc {
    process: Option<Process>,
    port: Port,
    scratch: Scratch,
}

impl Kdc {
    /// Starts one that knows `principals`, whose keys are all in [`Kdc::keytab`].
    pub fn start(principals: &[&str]) -> Self {
        let mut kdc = Self { process: None, port: Port::reserve(), scratch: Scratch::create() };
        let (address, home) = (kdc.port.address(), kdc.scratch.path().display());
        let config = format!(
            "[libdefaults]\ndefault_realm = KMIRROR.TEST\nudp_preference_limit = 1\nrdns = false\n\
             dns_canonicalize_hostname = false\ndns_lookup_kdc = false\ndns_lookup_realm = false\n\
             [realms]\nKMIRROR.TEST = {{\nkdc = {address}\nkdc_listen = {address}\nkdc_tcp_listen = {address}\n\
             database_name = {home}/principals\nkey_stash_file = {home}/stash\n}}\n\
             [logging]\nkdc = STDERR\n"
        );
        fs::write(kdc.config(), config).expect("write krb5.conf");
        run(kdc.command("kdb5_util").args(["create", "-s", "-P", "master"])).success();
        for principal in principals {
            let keytab = kdc.keytab();
            for query in ["addprinc -randkey".into(), format!("ktadd -k {}", keytab.display())] {
                run(kdc.command("kadmin.local").args(["-q", &format!("{query} {principal}")]))
                    .success();
            }
        }
        let log = kdc.scratch.path().join("kdc.log");
        let process = Process::spawn(kdc.command("krb5kdc").arg("-n"), log);
        kdc.process.insert(process).wait_for_line("commencing operation");
        kdc
    }

    /// Its `krb5.conf`.
    pub fn config(&self) -> PathBuf {
        self.scratch.path().join("krb5.conf")
    }

    /// The keytab of its principals.
    pub fn keytab(&self) -> PathBuf {
        self.scratch.path().join("all.keytab")
    }

    /// Runs `kinit` for `principal`, and returns the cache that has its ticket.
    pub fn ticket_cache(&self, principal: &str) -> PathBuf {
        let cache = self.scratch.path().join("tickets");
        run(self
            .command("kinit")
            .arg("-kt")
            .arg(self.keytab())
            .arg("-c")
            .arg(&cache)
            .arg(principal))
        .success();
        cache
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env("PATH", env::var("PATH").unwrap_or_default() + ":/usr/sbin");
        command.env("KRB5_CONFIG", self.config()).env("KRB5_KDC_PROFILE", self.config());
        command
    }
}
