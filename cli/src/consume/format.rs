//! How a message is printed.

use std::io::{IsTerminal, Write};

use clap::Args;
use liftmq::Received;

use crate::json::Context;
use crate::parse::{self, Unescaped};
use crate::table::Style;
use crate::{json, text, time};

type Render = fn(&Received) -> String;

const FIELDS: [(&str, Render); 14] = [
    ("topic", |message| message.topic().into()),
    ("broker", |message| message.queue().broker().into()),
    ("queue", |message| message.queue().id().to_string()),
    ("offset", |message| message.offset().to_string()),
    ("id", |message| message.id().into()),
    ("offset_id", |message| message.offset_id().into()),
    ("tag", |message| message.tag().unwrap_or_default().into()),
    ("keys", |message| message.keys().collect::<Vec<_>>().join(" ")),
    ("order_key", |message| message.order_key().unwrap_or_default().into()),
    ("properties", |message| {
        message.properties().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(",")
    }),
    ("reconsume_times", |message| message.reconsume_times().to_string()),
    ("born_at", |message| time::show(message.born_at())),
    ("stored_at", |message| time::show(message.stored_at())),
    ("size", |message| message.body().len().to_string()),
];

#[derive(Clone)]
enum Piece {
    Text(Vec<u8>),
    Body,
    Field(Render),
    Property(String),
}

#[derive(Clone)]
pub struct Template(Vec<Piece>);

fn template(mut rest: &str) -> Result<Template, String> {
    let mut pieces = Vec::new();
    while let Some(at) = rest.find(['{', '}']) {
        pieces.push(Piece::Text(parse::unescape(&rest[..at])?.0));
        let (brace, after) = rest[at..].split_at(1);
        if let Some(after) = after.strip_prefix(brace) {
            pieces.push(Piece::Text(brace.into()));
            rest = after;
            continue;
        }
        let (name, after) = (after.split_once('}').filter(|_| brace == "{"))
            .ok_or("a brace has no partner; write {{ or }} for the brace itself")?;
        pieces.push(
            match (FIELDS.iter().find(|(field, _)| *field == name), name.strip_prefix("property.")) {
                _ if name == "body" => Piece::Body,
                (Some((_, render)), _) => Piece::Field(*render),
                (_, Some(property)) => Piece::Property(property.into()),
                _ => {
                    let names = FIELDS.map(|(name, _)| name).join(", ");
                    return Err(format!("{{{name}}} is none of body, {names} and property.NAME"));
                }
            },
        );
        rest = after;
    }
    if pieces.is_empty() {
        return Err("it has no field, such as {body}".into());
    }
    pieces.push(Piece::Text(parse::unescape(rest)?.0));
    Ok(Template(pieces))
}

#[derive(Args)]
pub struct Format {
    /// Print one JSON object a line, with every field
    #[arg(long)]
    json: bool,
    /// Print this for each message, such as '{offset} {tag} {body}'. Also: topic, broker, queue, id, offset_id,
    /// keys, order_key, properties, property.NAME, reconsume_times, born_at, stored_at, size
    #[arg(short, long, value_name = "TEMPLATE", value_parser = template, conflicts_with = "json")]
    format: Option<Template>,
    /// Put these bytes after each message
    #[arg(short, long, value_name = "BYTES", default_value = r"\n", value_parser = parse::unescape)]
    #[arg(allow_hyphen_values = true)]
    delimiter: Unescaped,
    /// Do not escape control characters on a terminal
    #[arg(long)]
    raw: bool,
}

impl From<Style> for Format {
    fn from(Style { json }: Style) -> Self {
        Self { json, format: None, delimiter: Unescaped(b"\n".into()), raw: false }
    }
}

impl Format {
    pub fn style(&self) -> Style {
        Style { json: self.json }
    }

    /// Whether no flag has chosen a format, so that a command may show a table instead.
    pub fn is_default(&self) -> bool {
        !self.json && self.format.is_none()
    }

    /// A function that appends a message, as stdout should get it.
    pub fn printer(&self) -> impl Fn(&mut Vec<u8>, &Received, Context<'_>) {
        let escapes = !self.raw && std::io::stdout().is_terminal();
        let pieces = self.format.as_ref().map_or(&[Piece::Body][..], |template| &template.0);
        move |out, message, context| {
            let value = |out: &mut Vec<u8>, bytes: &[u8]| match escapes {
                true => drop(out.write_all(text::escape(bytes).as_bytes())),
                false => out.extend_from_slice(bytes),
            };
            if self.json {
                json::append_message(out, message, context);
            } else {
                for piece in pieces {
                    match piece {
                        Piece::Text(bytes) => out.extend_from_slice(bytes),
                        Piece::Body => value(out, message.body()),
                        Piece::Field(render) => value(out, render(message).as_bytes()),
                        Piece::Property(name) => {
                            value(out, message.property(name).unwrap_or_default().as_bytes())
                        }
                    }
                }
            }
            out.extend_from_slice(&self.delimiter.0);
        }
    }
}
