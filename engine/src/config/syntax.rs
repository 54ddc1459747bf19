//! The syntax of `.properties` files, as `java.util.Properties` reads it.
//!
//! The `java-properties` crate takes some bytes for other characters and refuses surrogate pairs,
//! either of which would change a password.

const BLANKS: [char; 3] = [' ', '\t', '\x0c'];

/// The keys and values in `text`. An error never quotes it.
pub(super) fn entries(text: &str) -> Result<Vec<(String, String)>, String> {
    let text = text.replace("\r\n", "\n");
    let mut lines = text.split(['\n', '\r']).map(|line| line.trim_start_matches(BLANKS)).zip(1..);
    let mut entries = Vec::new();
    while let Some((first, number)) = lines.next() {
        if first.is_empty() || first.starts_with(['#', '!']) {
            continue;
        }
        let mut line = first.to_owned();
        while (line.len() - line.trim_end_matches('\\').len()) % 2 == 1 {
            line.pop();
            line.extend(lines.next().map(|(next, _)| next));
        }
        let (key, value) = split(&line);
        let entry = unescape(key).zip(unescape(value));
        entries.push(entry.ok_or_else(|| format!("line {number} has a malformed \\u escape"))?);
    }
    Ok(entries)
}

fn split(line: &str) -> (&str, &str) {
    let mut escaped = false;
    let end = line.find(|one| {
        let ends = !escaped && (one == '=' || one == ':' || BLANKS.contains(&one));
        escaped = !escaped && one == '\\';
        ends
    });
    let (key, rest) = line.split_at(end.unwrap_or(line.len()));
    let rest = rest.trim_start_matches(BLANKS);
    (key, rest.strip_prefix(['=', ':']).unwrap_or(rest).trim_start_matches(BLANKS))
}

fn unescape(text: &str) -> Option<String> {
    let (mut rest, mut units) = (text.chars(), Vec::new());
    while let Some(first) = rest.next() {
        let found = match first {
            '\\' => match rest.next()? {
                'u' => {
                    let digit = |unit, _| Some(unit * 16 + rest.next()?.to_digit(16)? as u16);
                    units.push((0..4).try_fold(0, digit)?);
                    continue;
                }
                't' => '\t',
                'n' => '\n',
                'r' => '\r',
                'f' => '\x0c',
                other => other,
            },
            other => other,
        };
        units.extend_from_slice(found.encode_utf16(&mut [0; 2]));
    }
    String::from_utf16(&units).ok()
}
