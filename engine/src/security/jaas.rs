//! `sasl.jaas.config`: `LoginModule required key="value" ...;`. No error quotes any of it.

use std::collections::HashMap;
use std::iter::Peekable;
use std::str::Chars;

use super::Secret;

const FORM: &str = "write LOGIN_MODULE required KEY=\"VALUE\" ... and end with a semicolon";
const FLAGS: [&str; 4] = ["required", "requisite", "sufficient", "optional"];

enum Token {
    Text(String),
    Equals,
    End,
}

/// The options of the one login module in `text`. The module's name does not matter here.
pub fn options(text: &Secret) -> Result<HashMap<String, Secret>, String> {
    let tokens = tokens(text.expose())?;
    let [Token::Text(_), Token::Text(flag), options @ .., Token::End] = &tokens[..] else {
        return Err(FORM.into());
    };
    if !FLAGS.iter().any(|known| known.eq_ignore_ascii_case(flag)) {
        return Err(FORM.into());
    }
    let option = |option: &[Token]| match option {
        [Token::Text(key), Token::Equals, Token::Text(value)] => Ok((key.clone(), value.into())),
        _ => Err(FORM.into()),
    };
    options.chunks(3).map(option).collect()
}

/// Splits as Java's `StreamTokenizer` does for Kafka's `JaasConfig`.
fn tokens(text: &str) -> Result<Vec<Token>, String> {
    let (mut rest, mut tokens) = (text.chars().peekable(), Vec::new());
    while let Some(first) = rest.next() {
        match first {
            '=' => tokens.push(Token::Equals),
            ';' => tokens.push(Token::End),
            '"' | '\'' => {
                tokens.push(Token::Text(quoted(&mut rest, first).ok_or("a quote is not closed")?))
            }
            '/' if rest.next_if_eq(&'*').is_some() => {
                while rest.next().is_some_and(|one| one != '*' || rest.next_if_eq(&'/').is_none()) {
                }
            }
            '/' if rest.peek() == Some(&'/') => _ = rest.find(|&one| one == '\n'),
            _ if first.is_whitespace() => {}
            _ => {
                let more = || rest.next_if(|&one| !one.is_whitespace() && !"=;\"'".contains(one));
                tokens.push(Token::Text(
                    [first].into_iter().chain(std::iter::from_fn(more)).collect(),
                ));
            }
        }
    }
    Ok(tokens)
}

fn quoted(rest: &mut Peekable<Chars>, quote: char) -> Option<String> {
    let mut text = String::new();
    loop {
        text.push(match rest.next()? {
            found if found == quote => return Some(text),
            '\\' => match rest.next()? {
                'a' => '\x07',
                'b' => '\x08',
                'f' => '\x0c',
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                'v' => '\x0b',
                first @ '0'..='7' => {
                    let more = std::iter::from_fn(|| rest.next_if(|one| one.is_digit(8)));
                    let digits: String = [first]
                        .into_iter()
                        .chain(more.take(if first <= '3' { 2 } else { 1 }))
                        .collect();
                    u8::from_str_radix(&digits, 8).ok()?.into()
                }
                other => other,
            },
            other => other,
        });
    }
}
