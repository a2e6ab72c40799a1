#[derive(Clone, Debug, PartialEq)]
pub(super) enum Token<'a> {
    /// In upper case.
    Keyword(&'static str),
    Symbol(&'static str),
    Name(&'a str),
    Text(String),
    Integer(i64),
    Float(f64),
    End,
}

const KEYWORDS: [&str; 12] = [
    "NOT",
    "AND",
    "OR",
    "BETWEEN",
    "IN",
    "TRUE",
    "FALSE",
    "NULL",
    "IS",
    "CONTAINS",
    "STARTSWITH",
    "ENDSWITH",
];
const SYMBOLS: [&str; 11] = ["<>", "<=", ">=", "<", ">", "=", "(", ")", ",", "+", "-"];

/// Takes the first token off `input`.
pub(super) fn next<'a>(input: &mut &'a str) -> Result<Token<'a>, String> {
    let rest = skip_blanks(input);
    let (token, len) = match rest.as_bytes() {
        [] => (Token::End, 0),
        [b'\'', ..] => text(rest)?,
        [b'0'..=b'9', ..] | [b'.', b'0'..=b'9', ..] => number(rest)?,
        [first, ..] if is_name_byte(first) => {
            let name = &rest[..rest.bytes().take_while(is_name_byte).count()];
            let keyword = KEYWORDS.into_iter().find(|keyword| keyword.eq_ignore_ascii_case(name));
            (keyword.map_or(Token::Name(name), Token::Keyword), name.len())
        }
        _ => match SYMBOLS.into_iter().find(|symbol| rest.starts_with(symbol)) {
            Some(symbol) => (Token::Symbol(symbol), symbol.len()),
            None => {
                return Err(format!("unexpected character {:?}", rest.chars().next().unwrap_or_default()));
            }
        },
    };
    *input = &rest[len..];
    Ok(token)
}

fn is_name_byte(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$')
}

fn skip_blanks(mut rest: &str) -> &str {
    loop {
        rest = rest.trim_ascii_start();
        let line_comment = || rest.strip_prefix("--")?.split_once(['\n', '\r']);
        let block_comment = || rest.strip_prefix("/*")?.split_once("*/");
        match line_comment().or_else(block_comment) {
            Some((_, after)) => rest = after,
            None => return rest,
        }
    }
}

fn text(input: &str) -> Result<(Token<'_>, usize), String> {
    let mut end = 1;
    loop {
        end += input[end..].find('\'').ok_or("a string has no closing quote")? + 1;
        if !input[end..].starts_with('\'') {
            return Ok((Token::Text(input[1..end - 1].replace("''", "'")), end));
        }
        end += 1;
    }
}

fn number(input: &str) -> Result<(Token<'_>, usize), String> {
    let bytes = input.as_bytes();
    let digits_end =
        |from: usize| from + bytes[from..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    let whole = digits_end(0);
    let mut end = if bytes.get(whole) == Some(&b'.') { digits_end(whole + 1) } else { whole };
    end = match bytes[end..] {
        [b'e' | b'E', b'0'..=b'9', ..] => digits_end(end + 1),
        [b'e' | b'E', b'+' | b'-', b'0'..=b'9', ..] => digits_end(end + 2),
        _ => end,
    };
    let out_of_range = || format!("the number {} is out of range", &input[..end]);
    if end > whole {
        let value = input[..end].parse().ok().filter(|value: &f64| value.is_finite());
        Ok((Token::Float(value.ok_or_else(out_of_range)?), end))
    } else if bytes[0] == b'0' {
        Ok((Token::Integer(0), 1))
    } else {
        let suffix = usize::from(matches!(bytes.get(end), Some(b'l' | b'L')));
        Ok((Token::Integer(input[..end].parse().map_err(|_| out_of_range())?), end + suffix))
    }
}
