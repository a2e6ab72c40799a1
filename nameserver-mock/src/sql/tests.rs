use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{MAX_DEPTH, MAX_LENGTH, parse};

/// `n` is 5, `region` is `eu`, and `missing` is absent.
const PROPERTIES: &[u8] = b"n\x015\x02region\x01eu\x02quote\x01it's\x02";

fn matches(expression: &str) -> bool {
    parse(expression).unwrap_or_else(|error| panic!("{expression}: {error}")).matches(PROPERTIES)
}

#[test]
fn reads_comments_quotes_and_every_form_of_number() {
    for expression in ["/* a */ n -- b\n = 5", "quote = 'it''s'", "n = 5L", "n = 5.", "n = .5E1", "n = 50e-1"]
    {
        assert!(matches(expression), "{expression}");
    }
}

#[test]
fn errors_name_their_cause() {
    for (expression, cause) in [
        ("", "expected a value"),
        ("n != 5", "unexpected character '!'"),
        ("region = 'eu", "no closing quote"),
        ("(n = 5", "expected )"),
        ("n = 99999999999999999999", "out of range"),
        ("n = NULL", "use IS NULL"),
        ("n BETWEEN 9 AND 1", "below the lower"),
        ("n IN (5)", "expected a string"),
    ] {
        let error = parse(expression).unwrap_err();
        assert!(error.contains(cause), "{expression}: {error}");
    }
}

#[test]
fn nesting_and_length_are_limited_but_lists_are_not_nesting() {
    let bracketed = |depth| format!("{}n = 5{}", "(".repeat(depth), ")".repeat(depth));
    assert!(matches(&bracketed(MAX_DEPTH)));
    assert!(matches(&format!("{}n = 5", "n = 0 OR ".repeat(5000))));

    let chained = format!("n{}", " = n".repeat(10_000));
    for deep in [bracketed(MAX_DEPTH + 1), "NOT ".repeat(10_000), "+".repeat(10_000), chained] {
        assert!(parse(&deep).unwrap_err().contains("limit of 64"));
    }
    assert!(parse(&" ".repeat(MAX_LENGTH + 1)).unwrap_err().contains("limit of 65536 bytes"));
}

/// A condition, with its truth worked out independently: 0 is false, 1 unknown and 2 true.
fn condition() -> impl Strategy<Value = (String, u8)> {
    let known = |text: String, truth: bool| (text, 2 * u8::from(truth));
    let leaf = prop_oneof![
        (-9..9).prop_map(move |bound| known(format!("n > {bound}"), 5 > bound)),
        (0..9, 0..9).prop_map(move |(low, span)| {
            known(format!("n BETWEEN {low} AND {}", low + span), (low..=low + span).contains(&5))
        }),
        "eu|us".prop_map(move |region| known(format!("region IN ('x', '{region}')"), region == "eu")),
        Just(known("missing IS NULL".into(), true)),
        Just(("missing <> 1".to_owned(), 1)),
    ];
    leaf.prop_recursive(6, 40, 2, |inner| {
        prop_oneof![
            inner.clone().prop_map(|(a, x)| (format!("NOT ({a})"), 2 - x)),
            (inner.clone(), inner.clone()).prop_map(|((a, x), (b, y))| (format!("{a} AND {b}"), x.min(y))),
            (inner.clone(), inner).prop_map(|((a, x), (b, y))| (format!("({a} OR {b})"), x.max(y))),
        ]
    })
}

fn token_soup() -> impl Strategy<Value = String> {
    "((NOT|AND|OR|IS|NULL|IN|BETWEEN|CONTAINS|TRUE|n|region|[0-9.eEL]{1,3}|[-+=<>(),'/*é]) ?){0,16}"
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(92),
        failure_persistence: None,
        ..ProptestConfig::with_cases(1000)
    })]

    #[test]
    fn conditions_follow_three_valued_logic((text, truth) in condition()) {
        prop_assert_eq!(matches(&text), truth == 2);
        prop_assert_eq!(matches(&format!("NOT ({text})")), truth == 0);
    }

    #[test]
    fn any_text_is_refused_with_a_reason_or_evaluated_whatever_its_case(text in prop_oneof![token_soup(), ".{0,30}"]) {
        let lowered = text.replace("NOT", "not").replace("AND", "and");
        match parse(&text) {
            Ok(expr) => prop_assert_eq!(expr.matches(PROPERTIES), matches(&lowered)),
            Err(reason) => prop_assert!(!reason.is_empty() && parse(&lowered).is_err()),
        }
    }
}
