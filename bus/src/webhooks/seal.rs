//! Encrypts the definitions, for the brokers and for the file.

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce};
use ring::hkdf;
use serde::{Deserialize, Serialize};

use super::table::Changes;
use crate::model::record::{self, Version};
use crate::model::{Error, ErrorKind, Result};

const MIN_KEY_BYTES: usize = 32;

#[derive(Serialize, Deserialize)]
struct Sealed {
    v: Version,
    nonce: String,
    sealed: String,
}

/// The first seals, and all open.
pub(super) struct Keys(Vec<LessSafeKey>);

pub(super) struct Opened {
    pub changes: Changes,
    pub is_under_first_key: bool,
}

impl Keys {
    /// The keys differ from bus to bus, so that a record cannot be carried from one to another.
    pub fn new(bus: &str, keys: &[Vec<u8>]) -> Result<Self> {
        let derive = |key: &Vec<u8>| {
            if key.len() < MIN_KEY_BYTES {
                let text =
                    format!("a webhook key has {} bytes, and needs at least {MIN_KEY_BYTES}", key.len());
                return Err(Error::invalid(text));
            }
            let (secret, info) =
                (hkdf::Salt::new(hkdf::HKDF_SHA256, b"liftmq-bus webhooks").extract(key), [bus.as_bytes()]);
            Ok(LessSafeKey::new(
                secret.expand(&info, &CHACHA20_POLY1305).expect("32 bytes are few enough").into(),
            ))
        };
        keys.iter().map(derive).collect::<Result<_>>().map(Self)
    }

    pub fn seal(&self, changes: &Changes) -> Bytes {
        let (nonce, mut text) = (rand::random::<[u8; NONCE_LEN]>(), Vec::from(record::encode(changes)));
        self.0[0]
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut text)
            .expect("the text is far below the cipher's limit");
        let [nonce, sealed] = [&nonce[..], &text].map(|bytes| BASE64_STANDARD.encode(bytes));
        record::encode(&Sealed { v: Version, nonce, sealed })
    }

    pub fn open(&self, what: &str, bytes: &[u8]) -> Result<Opened> {
        let Sealed { nonce, sealed, .. } = record::decode(what, bytes)?;
        let damaged = || Error::new(ErrorKind::Decode, format!("{what} is damaged"));
        let [nonce, sealed] = [nonce, sealed].map(|text| BASE64_STANDARD.decode(text).map_err(|_| damaged()));
        let (nonce, sealed) = (<[u8; NONCE_LEN]>::try_from(nonce?).map_err(|_| damaged())?, sealed?);
        for (index, key) in self.0.iter().enumerate() {
            if let Ok(text) =
                key.open_in_place(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut sealed.clone())
            {
                // The parser's own error could quote a secret.
                let changes = serde_json::from_slice(text).map_err(|_| damaged())?;
                return Ok(Opened { changes, is_under_first_key: index == 0 });
            }
        }
        Err(Error::invalid(format!(
            "{what} holds webhooks under a key that this node lacks, or has been altered"
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_opens_only_with_its_key_and_on_its_bus() {
        let keys = |bus, keys: &[u8]| {
            Keys::new(bus, &keys.iter().map(|byte| vec![*byte; 32]).collect::<Vec<_>>()).unwrap()
        };
        let record =
            keys("bus", &[1]).seal(&Changes { deleted: [("w".to_owned(), 5)].into(), ..Changes::default() });
        let opened = keys("bus", &[2, 1]).open("it", &record).unwrap();
        assert_eq!((opened.changes.deleted["w"], opened.is_under_first_key), (5, false));
        assert!(keys("bus", &[2]).open("it", &record).is_err());
        assert!(keys("other", &[1]).open("it", &record).is_err());
        let newer = keys("bus", &[1]).open("it", br#"{"v":2}"#).err().unwrap();
        assert!(newer.to_string().contains("format version 2"), "{newer}");
    }
}
