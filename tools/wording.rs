//! Amounts and lists in words, kept short however many partitions there are.

use std::collections::BTreeMap;

/// A line names this many of the topics or partitions that it is about.
const NAMED_MAX: usize = 3;
/// A list shows this many of its items.
const LISTED_MAX: usize = 10;

/// "1 topic", "2 topics".
pub fn count(number: impl ToString, noun: &str) -> String {
    let number = number.to_string();
    format!("{number} {noun}{}", if number == "1" { "" } else { "s" })
}

/// Rounded up, so that nothing looks younger than it is.
pub fn seconds(ms: u64) -> String {
    format!("{:.1} s", ms.div_ceil(100) as f64 / 10.0)
}

/// `text` as it has to be typed in a shell.
pub fn shell_word(text: &str) -> String {
    match text.chars().all(|letter| letter.is_alphanumeric() || "/._-".contains(letter)) {
        true => text.into(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}

/// "a, b, c and 7 more".
pub fn names(names: &[String]) -> String {
    match names.split_at(names.len().min(NAMED_MAX)) {
        (all, []) => all.join(", "),
        (named, rest) => format!("{} and {} more", named.join(", "), rest.len()),
    }
}

/// The first few `items`, and a line that stands for the rest.
pub fn first_few<T>(items: &[T]) -> (&[T], Option<String>) {
    let (shown, rest) = items.split_at(items.len().min(LISTED_MAX));
    (shown, (!rest.is_empty()).then(|| format!("  and {} more; --json has them all", rest.len())))
}

/// An indented line for each of the first few `items`.
pub fn list<T>(items: &[T], line: impl Fn(&T) -> String) -> Vec<String> {
    let (shown, rest) = first_few(items);
    shown.iter().map(|item| format!("  {}", line(item))).chain(rest).collect()
}

/// Takes a kind, a text and what it is about. Lists each text once, with the names that have it.
pub fn remarks<'a>(all: impl Iterator<Item = (&'a str, String, Option<String>)>) -> Vec<String> {
    let mut kinds: BTreeMap<_, BTreeMap<_, Vec<_>>> = BTreeMap::new();
    for (kind, text, name) in all {
        kinds.entry(kind).or_default().entry(text).or_default().extend(name);
    }
    let lines = kinds.into_iter().flat_map(|(kind, texts)| {
        let mut texts = Vec::from_iter(texts);
        // What concerns the whole mirror comes first, and then what concerns most partitions.
        texts.sort_by_key(|(_, names)| (!names.is_empty(), std::cmp::Reverse(names.len())));
        list(&texts, |(text, about)| match about.is_empty() {
            true => format!("{kind}: {text}"),
            false => format!("{kind} ({}): {text}", names(about)),
        })
    });
    lines.collect()
}
