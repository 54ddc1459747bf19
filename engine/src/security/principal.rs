//! The user behind a client's certificate, as Kafka spells it.

use std::str::FromStr;
use std::sync::LazyLock;

use regex::Regex;
use x509_parser::asn1_rs::{Tag, ToDer};
use x509_parser::x509::AttributeTypeAndValue;

/// The attributes that RFC 2253 has a word for.
const KEYWORDS: [(&str, &str); 9] = [
    ("2.5.4.3", "CN"),
    ("2.5.4.6", "C"),
    ("2.5.4.7", "L"),
    ("2.5.4.8", "ST"),
    ("2.5.4.9", "STREET"),
    ("2.5.4.10", "O"),
    ("2.5.4.11", "OU"),
    ("0.9.2342.19200300.100.1.1", "UID"),
    ("0.9.2342.19200300.100.1.25", "DC"),
];

static RULE: LazyLock<Regex> = LazyLock::new(|| {
    let rule = r"^\s*(?:DEFAULT|RULE:((?:\\.|[^\\/])*)/((?:\\.|[^\\/])*)/([LU]?))\s*(?:,|$)";
    Regex::new(rule).expect("it is a valid pattern")
});
static REPLACEMENT: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\\(.)|\$(\d)").expect("it is a valid pattern"));

/// `ssl.principal.mapping.rules`. Without any, the user is the certificate's whole subject.
#[derive(Clone, Debug, Default)]
pub struct MappingRules(Vec<Rule>);

#[derive(Clone, Debug)]
struct Rule {
    pattern: Regex,
    replacement: String,
    case: fn(&str) -> String,
}

impl FromStr for MappingRules {
    type Err = String;

    fn from_str(mut text: &str) -> Result<Self, String> {
        let mut rules = Vec::new();
        while !text.is_empty() {
            let found = RULE.captures(text).ok_or_else(|| {
                format!("{text:?} is neither DEFAULT nor RULE:PATTERN/REPLACEMENT/[L|U]")
            })?;
            let part = |index, default| found.get(index).map_or(default, |part| part.as_str());
            let pattern = Regex::new(part(1, "(?s).*"))
                .and_then(|bare| Regex::new(&format!("^(?:{bare})$")))
                .map_err(|_| format!("{:?} is not a regular expression", part(1, "")))?;
            let case: fn(&str) -> String = match part(3, "") {
                "L" => str::to_lowercase,
                "U" => str::to_uppercase,
                _ => str::to_owned,
            };
            rules.push(Rule { pattern, replacement: part(2, "$0").into(), case });
            text = &text[found[0].len()..];
        }
        Ok(Self(rules))
    }
}

impl MappingRules {
    /// The user's name, from a certificate that has been verified.
    pub fn user_of(&self, der: &[u8]) -> Result<String, String> {
        let subject = subject(der).ok_or("its certificate has no subject that can be read")?;
        self.apply(&subject)
            .ok_or_else(|| format!("none of ssl.principal.mapping.rules fits {subject:?}"))
    }

    fn apply(&self, subject: &str) -> Option<String> {
        if self.0.is_empty() {
            return Some(subject.into());
        }
        self.0.iter().find_map(|rule| {
            let groups = rule.pattern.captures(subject)?;
            let name = REPLACEMENT.replace_all(&rule.replacement, |token: &regex::Captures<'_>| {
                let group = || groups.get(token.get(2)?.as_str().parse().ok()?);
                token.get(1).or_else(group).map_or("", |text| text.as_str()).to_owned()
            });
            Some((rule.case)(&name))
        })
    }
}

/// As Java's `X500Principal.getName`: RFC 2253, with the last attribute first.
fn subject(der: &[u8]) -> Option<String> {
    let (_, certificate) = x509_parser::parse_x509_certificate(der).ok()?;
    let parts = certificate
        .subject()
        .iter()
        .map(|part| Some(part.iter().map(attribute).collect::<Option<Vec<_>>>()?.join("+")));
    let mut parts = parts.collect::<Option<Vec<_>>>().filter(|parts| !parts.is_empty())?;
    parts.reverse();
    Some(parts.join(","))
}

fn attribute(attribute: &AttributeTypeAndValue<'_>) -> Option<String> {
    let (id, value) = (attribute.attr_type().to_id_string(), attribute.attr_value());
    let keyword = KEYWORDS.iter().find(|(known, _)| *known == id).map(|&(_, keyword)| keyword);
    let text = match value.tag() {
        Tag::Utf8String => std::str::from_utf8(value.data).ok().map(str::to_owned),
        Tag::PrintableString | Tag::Ia5String | Tag::T61String => {
            Some(value.data.iter().copied().map(char::from).collect())
        }
        Tag::BmpString => {
            let units = value.data.as_chunks().0.iter().copied().map(u16::from_be_bytes);
            char::decode_utf16(units).collect::<Result<_, _>>().ok()
        }
        _ => None,
    };
    if let Some((keyword, text)) = keyword.zip(text) {
        return Some(format!("{keyword}={}", escape(&text)));
    }
    let hex: String = value.to_der_vec().ok()?.iter().map(|byte| format!("{byte:02x}")).collect();
    Some(format!("{}=#{hex}", keyword.unwrap_or(&id)))
}

fn escape(text: &str) -> String {
    const BLANKS: [char; 2] = [' ', '\r'];
    let inner =
        text.len() - text.trim_start_matches(BLANKS).len()..text.trim_end_matches(BLANKS).len();
    let escaped = text.char_indices().map(|(at, letter)| match letter {
        '\0' => r"\00".into(),
        _ if ",=+<>#;\"\\".contains(letter) || !inner.contains(&at) => format!("\\{letter}"),
        _ => letter.to_string(),
    });
    escaped.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_rule_that_fits_the_whole_subject_names_the_user() {
        let text = r"RULE:^CN=(.*?),OU=Services$/$1_svc/L, RULE:CN=(\w+),O=a\/b/$1\/x/";
        let rules: MappingRules = text.parse().unwrap();
        assert_eq!(rules.apply("CN=Shop,OU=Services").unwrap(), "shop_svc");
        assert_eq!(rules.apply("CN=Ann,O=a/b").unwrap(), "Ann/x");
        assert_eq!(rules.apply("CN=Ann,O=a/b,C=DE"), None);
        let rules: MappingRules = format!("{text},DEFAULT").parse().unwrap();
        assert_eq!(rules.apply("CN=Ann,C=DE").unwrap(), "CN=Ann,C=DE");
        assert!("RULE:x".parse::<MappingRules>().is_err());
    }
}
