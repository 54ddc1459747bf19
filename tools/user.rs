//! `kmirror user`. It works on the data directory, so the first user needs no login.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::Path;

use anyhow::{Context, bail};
use kmirror_engine::{NodeConfig, Secret, Users};

use crate::arguments::{Home, User};
use crate::{output, run};

/// More than any password, and less than a wrong file.
const INPUT_MAX: u64 = 4096;

pub fn user(command: User) -> anyhow::Result<()> {
    let lines = match command {
        User::Add { name, password_file, home } => {
            let is_new = users(home)?.add(&name, &password(password_file.as_deref())?)?;
            vec![format!("{} {name}.", if is_new { "Added" } else { "Changed the password of" })]
        }
        User::Remove { name, home } => {
            users(home)?.remove(&name)?;
            vec![format!(
                "Removed {name}. Connections that are logged in stay, and so do the user's ACLs."
            )]
        }
        User::List { home, json: true } => return Ok(output::json(&users(home)?.list()?)?),
        User::List { home, json: false } => users(home)?.list()?,
    };
    Ok(output::lines(lines)?)
}

fn users(home: Home) -> anyhow::Result<Users> {
    Ok(Users::of(&NodeConfig::new(&run::node_properties(home, Vec::new())?)?))
}

fn password(file: Option<&Path>) -> anyhow::Result<Secret> {
    let input: Box<dyn Read> = match file {
        Some(path) => {
            Box::new(File::open(path).with_context(|| format!("cannot read {}", path.display()))?)
        }
        None if io::stdin().is_terminal() => {
            bail!("a terminal would show the password; pipe it in, or use --password-file")
        }
        None => Box::new(io::stdin()),
    };
    let text = io::read_to_string(input.take(INPUT_MAX)).context("cannot read the password")?;
    Ok(text.trim_end_matches(['\r', '\n']).into())
}
