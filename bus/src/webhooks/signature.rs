//! Signs requests and checks their signatures.
//!
//! Both schemes take the HMAC-SHA256 of `ID.TIMESTAMP.BODY`. Standard Webhooks decodes the key from the
//! secret, and the older scheme uses the secret's text.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::hmac;

use crate::model::{Error, Result, clock};

const SECRET_PREFIX: &str = "whsec_";
const SIGNATURE_PREFIX: &str = "v1,";
const MAX_SIGNATURE_AGE: Duration = Duration::from_secs(300);
/// Each costs a pass over the body, and a stranger chooses how many a request has.
const MAX_SIGNATURES: usize = 8;

/// A new secret for [`standard_secret`](super::NewWebhook::standard_secret): `whsec_`, and 32 random
/// bytes in base64.
pub fn generate_secret() -> String {
    format!("{SECRET_PREFIX}{}", BASE64_STANDARD.encode(rand::random::<[u8; 32]>()))
}

pub(super) fn standard_key(secret: &str) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(secret.strip_prefix(SECRET_PREFIX)?).ok()
}

/// An error does not quote the secret.
pub(super) fn check_standard(secret: &str) -> Result<()> {
    let flaw = match standard_key(secret) {
        Some(key) if (24..=64).contains(&key.len()) => return Ok(()),
        Some(_) => "its key must have 24 to 64 bytes",
        None if secret.contains(char::is_whitespace) => "it holds a space or a line break",
        None if secret.starts_with(SECRET_PREFIX) => "what follows `whsec_` is not base64 with padding",
        None => "it must start with `whsec_`",
    };
    Err(Error::invalid(format!(
        "the standard webhook's secret is not valid: {flaw}; `generate_secret` makes one"
    )))
}

fn signed_text(id: &str, timestamp: &str, body: &[u8]) -> Vec<u8> {
    [id.as_bytes(), b".", timestamp.as_bytes(), b".", body].concat()
}

/// The header's value: a signature for each key.
pub(super) fn sign(keys: &[Vec<u8>], id: &str, timestamp: &str, body: &[u8]) -> String {
    let text = signed_text(id, timestamp, body);
    let tags = keys.iter().map(|key| hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), &text));
    Vec::from_iter(tags.map(|tag| format!("{SIGNATURE_PREFIX}{}", BASE64_STANDARD.encode(tag)))).join(" ")
}

/// For a receiver: whether a request was signed with `secret`, in either scheme, within 5 minutes of now.
///
/// `id`, `timestamp` and `signature` are its headers `webhook-id`, `webhook-timestamp` and
/// `webhook-signature`. Any one of the header's first 8 signatures is enough.
pub fn verify(secret: &str, id: &str, timestamp: &str, signature: &str, body: &[u8]) -> bool {
    let is_recent = |seconds: u64| seconds.abs_diff(clock::now() / 1000) <= MAX_SIGNATURE_AGE.as_secs();
    let standard = standard_key(secret).filter(|key| !key.is_empty());
    let keys = standard.as_deref().into_iter().chain([secret.as_bytes()]);
    let keys = Vec::from_iter(keys.map(|key| hmac::Key::new(hmac::HMAC_SHA256, key)));
    let (text, signatures) = (signed_text(id, timestamp, body), signature.split(' ').take(MAX_SIGNATURES));
    let mut tags =
        signatures.filter_map(|it| BASE64_STANDARD.decode(it.strip_prefix(SIGNATURE_PREFIX)?).ok());
    timestamp.parse().is_ok_and(is_recent)
        && tags.any(|tag| keys.iter().any(|key| hmac::verify(key, &text, &tag).is_ok()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_is_the_hmac_that_openssl_gives() {
        // printf 'd1.1700000000.{}' | openssl dgst -sha256 -hmac secret -binary | base64
        assert_eq!(
            sign(&["secret".into()], "d1", "1700000000", b"{}"),
            "v1,G77iR07mhxRhj4uXzCbRdU/9tFV0ULbzSFKOaC7ieFc="
        );
    }

    #[test]
    fn a_changed_or_old_request_is_not_verified() {
        let (now, old, secret) = ((clock::now() / 1000).to_string(), "1700000000", &generate_secret());
        for key in [standard_key(secret).unwrap(), secret.clone().into_bytes()] {
            let keys = ["another".into(), key];
            let signature = sign(&keys, "d1", &now, b"{}");
            assert!(verify(secret, "d1", &now, &signature, b"{}"));
            assert!(!verify(&generate_secret(), "d1", &now, &signature, b"{}"));
            assert!(!verify(secret, "d2", &now, &signature, b"{}"));
            assert!(!verify(secret, "d1", &now, &signature, b"[]"));
            assert!(!verify(secret, "d1", old, &sign(&keys, "d1", old, b"{}"), b"{}"));
        }
    }

    #[test]
    fn a_bad_secret_is_refused_with_its_flaw() {
        let good = generate_secret();
        assert!(check_standard(&good).is_ok() && good != generate_secret());
        for (secret, flaw) in [
            (&good[SECRET_PREFIX.len()..], "must start with"),
            (&format!("{good}\r\n"), "line break"),
            (good.trim_end_matches('='), "not base64"),
            ("whsec_c2hvcnQ=", "24 to 64"),
        ] {
            let error = check_standard(secret).unwrap_err().to_string();
            assert!(error.contains(flaw) && !error.contains(secret), "{error}");
        }
    }
}
