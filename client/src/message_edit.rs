//! Bodies made from typed values, and changes to a message in place.

use bytes::Bytes;
use serde::Serialize;

use crate::Message;

impl Message {
    /// A message whose body is `value` in JSON. If that cannot be written, the send fails.
    ///
    /// ```
    /// #[derive(serde::Serialize)]
    /// struct Paid {
    ///     cents: u64,
    /// }
    ///
    /// let message = liftmq::Message::json("orders", &Paid { cents: 350 });
    /// assert_eq!(message.body(), br#"{"cents":350}"#);
    /// ```
    pub fn json(topic: impl AsRef<str>, value: &(impl Serialize + ?Sized)) -> Self {
        match serde_json::to_vec(value) {
            Ok(body) => Self::new(topic, body),
            Err(error) => Self::new(topic, "").flawed(format!("the body cannot be written as JSON: {error}")),
        }
    }

    /// Replaces the body, as a [`Hook`](crate::Hook) might.
    pub fn set_body(&mut self, body: impl Into<Bytes>) {
        self.body = body.into();
    }

    /// [`property`](Self::property), in place.
    pub fn set_property(&mut self, name: impl AsRef<str>, value: impl AsRef<str>) {
        *self = std::mem::replace(self, Self::new("", "")).property(name, value);
    }
}
