//! `kmirror dump-log`.

use std::io::{self, BufWriter, Write};

use anyhow::ensure;
use kmirror_engine::dump::{self, Detail, Item};

use crate::arguments::DumpLog;
use crate::{output, wording};

pub fn dump_log(arguments: &DumpLog) -> anyhow::Result<()> {
    let detail = match (arguments.mirror_state_decoder, arguments.print_data_log) {
        (true, _) => Detail::MirrorState,
        (false, true) => Detail::Records,
        (false, false) => Detail::Batches,
    };
    let mut out = BufWriter::new(io::stdout().lock());
    let mut damaged_count = 0;
    let printed = arguments.files.iter().try_for_each(|path| {
        let mut damaged = false;
        let printed = dump::dump(path, detail, |item| {
            damaged |= matches!(item, Item::Damage(_));
            if arguments.json {
                writeln!(out, "{}", output::printable_json(&serde_json::to_string(&item)?))?;
            }
            match item {
                Item::Damage(damage) => {
                    // On a terminal the complaint then stands below the batch that it is about.
                    out.flush()?;
                    output::complain(&format!("{}: {damage}", path.display()));
                    Ok(())
                }
                _ if arguments.json => Ok(()),
                _ => writeln!(out, "{}", output::printable(&item.to_string())),
            }
        });
        damaged_count += usize::from(damaged);
        printed
    });
    let printed = printed.and_then(|()| out.flush());
    let files = wording::count(arguments.files.len(), "file");
    ensure!(damaged_count == 0, "{damaged_count} of {files} damaged or unreadable");
    Ok(printed?)
}
