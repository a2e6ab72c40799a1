//! A message as applications make them. The peers' drivers build the same one.

use std::fmt::Write;

use liftmq::Message;
use liftmq_remoting::protocol::properties::{self, key};
use smol_str::format_smolstr;

const TAG: &str = "paid";
/// A key is this and more, so that all have one length.
const FIRST_KEY: u64 = 1_000_000_000;
const PROPERTIES: [(&str, &str); 3] = [
    ("traceparent", "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"),
    ("tenant", "acme-retail"),
    ("content-type", "application/json"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Shape {
    /// Only a body.
    Bare,
    /// A tag, a unique key and three properties too.
    App,
}

impl Shape {
    /// `number` makes the key unique.
    #[inline]
    pub fn dress(self, message: Message, number: u64) -> Message {
        if self == Self::Bare {
            return message;
        }
        // An application has such values only at run time, so the compiler must not check them ahead.
        let (tag, [trace, tenant, format]) = std::hint::black_box((TAG, PROPERTIES));
        message
            .tag(tag)
            .key(format_smolstr!("order-{}", FIRST_KEY + number))
            .property(trace.0, trace.1)
            .property(tenant.0, tenant.1)
            .property(format.0, format.1)
    }

    /// The same in wire form.
    pub fn properties(self, number: u64) -> String {
        let mut encoded = String::new();
        if self == Self::App {
            let order = format!("order-{}", FIRST_KEY + number);
            for (name, value) in [(key::TAG, TAG), (key::KEYS, &order)].into_iter().chain(PROPERTIES) {
                properties::push(&mut encoded, name, value);
            }
        }
        encoded
    }
}

/// An order's lines in JSON, padded to `size` bytes. It is the same in every run.
pub fn json(size: usize) -> String {
    const END: &str = "]}";
    let (mut text, mut line) =
        (String::from(r#"{"customer":"c-48213","currency":"EUR","lines":[{}"#), String::new());
    for number in 1_u64.. {
        let mixed = number.wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let (sku, quantity, cents) = (mixed >> 32, 1 + mixed % 9, (mixed >> 8) % 50_000);
        let name =
            ["kettle", "desk lamp", "notebook", "headphones", "rain jacket"][(mixed >> 24) as usize % 5];
        line.clear();
        let _ =
            write!(line, r#",{{"sku":"{sku:08X}","name":"{name}","quantity":{quantity},"cents":{cents}}}"#);
        if text.len() + line.len() + END.len() > size {
            break;
        }
        text += &line;
    }
    format!("{:size$}", text + END)
}
