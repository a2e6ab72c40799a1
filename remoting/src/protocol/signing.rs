//! Request signatures, which ACL 1.0 and 2.0 compute alike.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use hmac::{Hmac, Mac};

use super::Fields;

pub const ACCESS_KEY: &str = "AccessKey";
pub const SECURITY_TOKEN: &str = "SecurityToken";
pub const SIGNATURE: &str = "Signature";
/// The field in which ACL 1.0 takes the secret of an account that is being set up.
pub const NEW_SECRET: &str = "secretKey";

pub(super) fn is_secret(field: &str) -> bool {
    matches!(field, SECURITY_TOKEN | SIGNATURE | NEW_SECRET)
}

/// Adds the credentials and the signature. No field may change afterwards.
pub fn sign(fields: &mut Fields, body: &[Bytes], access_key: &str, secret: &str, token: Option<&str>) {
    fields.set(ACCESS_KEY, access_key);
    fields.set(SECURITY_TOKEN, token.unwrap_or_default());
    fields.set(SIGNATURE, &signature(fields, body, secret));
}

/// HMAC-SHA1 over the values of all other fields, in the order of their keys, and then the body.
pub fn signature(fields: &Fields, body: &[Bytes], secret: &str) -> String {
    let mut signed: Vec<_> = fields.iter().filter(|(key, _)| *key != SIGNATURE).collect();
    signed.sort_unstable();
    let mut mac = Hmac::<sha1::Sha1>::new_from_slice(secret.as_bytes()).expect("HMAC takes any key length");
    signed.iter().for_each(|(_, value)| mac.update(value.as_bytes()));
    body.iter().for_each(|segment| mac.update(segment));
    STANDARD.encode(mac.finalize().into_bytes())
}

/// The `authorization` of a gRPC call, which signs only the call's date.
pub fn authorization(access_key: &str, secret: &str, date_time: &str) -> String {
    let mut mac = Hmac::<sha1::Sha1>::new_from_slice(secret.as_bytes()).expect("HMAC takes any key length");
    mac.update(date_time.as_bytes());
    let signature = mac.finalize().into_bytes();
    format!("MQv2-HMAC-SHA1 Credential={access_key}, SignedHeaders=x-mq-date-time, Signature={signature:X}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signs_sorted_values_then_the_body() {
        // RFC 2202, case 2: "what do ya want for nothing?" under the key "Jefe".
        let mut fields: Fields = [("b", "want "), ("a", "do ya ")].into_iter().collect();
        sign(&mut fields, &["for ".into(), "nothing?".into()], "what ", "Jefe", None);
        assert_eq!(fields.get(SIGNATURE), Some("7/zfauXrL6LSdBbV8YTfnCWafHk="));
        assert!(!format!("{fields:?}").contains("7/zf"));
    }
}
