//! Paths, and the patterns that match them.

use super::{Error, Result};

const MAX_BYTES: usize = 1024;
const MAX_SEGMENTS: usize = 64;

/// Each variable's name and the segment that it matched.
pub(crate) type Variables = Vec<(String, String)>;

#[derive(Clone, Debug, PartialEq)]
enum Segment {
    Literal(String),
    Variable(String),
    One,
    Many,
}

#[derive(Clone, Debug)]
pub(crate) struct Pattern(Vec<Segment>);

fn invalid(what: &str, text: &str, flaw: &str) -> Error {
    let shown: String = text.chars().take(128).collect();
    Error::invalid(format!("the {what} {shown:?} is not valid: {flaw}"))
}

fn split<'a>(what: &str, text: &'a str) -> Result<Vec<&'a str>> {
    if text.len() > MAX_BYTES {
        return Err(invalid(what, text, "it has over 1,024 bytes"));
    }
    let segments: Vec<_> = text.strip_prefix('/').unwrap_or(text).split('/').collect();
    let is_bare_wildcard = what == "pattern" && matches!(segments[0], "*" | "**");
    let flaw = if segments.contains(&"") {
        "it is empty, or has an empty segment"
    } else if segments.len() > MAX_SEGMENTS {
        "it has over 64 segments"
    } else if text.contains(char::is_control) {
        "it holds a control character"
    } else if !text.starts_with('/') && !is_bare_wildcard {
        "it must start with /"
    } else {
        return Ok(segments);
    };
    Err(invalid(what, text, flaw))
}

/// A path's segments. In a path, `*` and braces are plain text.
pub(crate) fn segments(path: &str) -> Result<Vec<&str>> {
    split("path", path)
}

impl Pattern {
    pub fn parse(text: &str) -> Result<Self> {
        let is_word = |name: &&str| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || c == '_');
        let mut parsed = Vec::new();
        for part in split("pattern", text)? {
            let name = part.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')).filter(is_word);
            let segment = match (part, name) {
                ("*", _) => Segment::One,
                ("**", _) => Segment::Many,
                (_, Some(name)) => Segment::Variable(name.to_owned()),
                _ if part.contains(['*', '{', '}']) => {
                    return Err(invalid(
                        "pattern",
                        text,
                        "`*`, `**` and `{name}` each stand for a whole segment",
                    ));
                }
                _ => Segment::Literal(part.to_owned()),
            };
            if name.is_some() && parsed.contains(&segment) {
                return Err(invalid("pattern", text, "it names a variable twice"));
            }
            parsed.push(segment);
        }
        Ok(Self(parsed))
    }

    /// Each `**` takes as little as it can. Only the latest ever has to take more, so the time is at
    /// most the product of the lengths.
    pub fn capture(&self, path: &[&str]) -> Option<Variables> {
        let (mut at, mut read, mut captured) = (0, 0, Vec::new());
        let mut fallback = None;
        while at < self.0.len() || read < path.len() {
            match (self.0.get(at), path.get(read)) {
                (Some(Segment::Many), _) => {
                    at += 1;
                    fallback = Some((at, read, captured.len()));
                    continue;
                }
                (Some(Segment::One), Some(_)) => {}
                (Some(Segment::Literal(literal)), Some(part)) if literal == part => {}
                (Some(Segment::Variable(name)), Some(part)) => captured.push((name, part)),
                _ => {
                    let (after, from, kept) = fallback.filter(|(_, from, _)| *from < path.len())?;
                    (at, read, fallback) = (after, from + 1, Some((after, from + 1, kept)));
                    captured.truncate(kept);
                    continue;
                }
            }
            (at, read) = (at + 1, read + 1);
        }
        Some(captured.into_iter().map(|(name, part)| (name.clone(), part.to_string())).collect())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn capture(pattern: &str, path: &str) -> Option<String> {
        let variables = Pattern::parse(pattern).unwrap().capture(&segments(path).unwrap())?;
        Some(variables.iter().map(|(name, value)| format!("{name}={value} ")).collect())
    }

    #[test]
    fn patterns_match_whole_segments_and_capture() {
        for (pattern, path, expected) in [
            ("/vm/{id}/state", "/vm/42/state", Some("id=42 ")),
            ("/vm/{id}/state", "/vm/42/state/old", None),
            ("/vm/*", "/vm", None),
            ("/vm/**", "/vm", Some("")),
            ("**", "/a/b", Some("")),
            ("*", "/a/b", None),
            ("/**/{disk}/full", "/vm/1/full/sda/full", Some("disk=sda ")),
            ("/{a}/**/{b}", "/x/1/2/y", Some("a=x b=y ")),
            ("/vm/42", "/vm/*", None),
        ] {
            assert_eq!(capture(pattern, path).as_deref(), expected, "{pattern} on {path}");
        }
    }

    #[test]
    fn flaws_are_refused() {
        let (long, deep) = (format!("/{}", "a".repeat(1024)), "/a".repeat(65));
        for bad in ["", "/", "vm", "/vm/", "/vm//a", "/a\nb", &long, &deep] {
            assert!(segments(bad).is_err() && Pattern::parse(bad).is_err(), "{bad:?}");
        }
        for bad in ["/vm-*", "/***", "/{}", "/{a", "/{a b}", "/{a}/{a}"] {
            assert!(Pattern::parse(bad).is_err(), "{bad:?}");
        }
    }

    #[test]
    fn many_wildcards_take_no_exponential_time() {
        assert_eq!(capture(&format!("{}/b", "/**/a".repeat(31)), &"/a".repeat(64)), None);
    }

    fn matches_by_definition(pattern: &[&str], path: &[&str]) -> bool {
        match pattern {
            [] => path.is_empty(),
            ["**", rest @ ..] => (0..=path.len()).any(|taken| matches_by_definition(rest, &path[taken..])),
            [first, rest @ ..] => {
                path.first().is_some_and(|part| *first == "*" || first == part)
                    && matches_by_definition(rest, &path[1..])
            }
        }
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(9), cases: 2000, ..Config::default() })]

        #[test]
        fn matching_agrees_with_the_definition(
            pattern in prop::collection::vec(prop::sample::select(&["a", "b", "*", "**"][..]), 1..6),
            path in prop::collection::vec(prop::sample::select(&["a", "b"][..]), 1..7),
        ) {
            let parsed = Pattern::parse(&format!("/{}", pattern.join("/"))).unwrap();
            prop_assert_eq!(parsed.capture(&path).is_some(), matches_by_definition(&pattern, &path));
        }
    }
}
