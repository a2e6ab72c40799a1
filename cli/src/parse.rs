//! Values of flags.

use liftmq::Queue;

/// `NAME=VALUE`.
pub fn pair(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((name, value)) if !name.is_empty() && !value.is_empty() => Ok((name.into(), value.into())),
        _ => Err("it needs text on both sides of an =".into()),
    }
}

/// Bytes written with `\n`, `\r`, `\t`, `\0`, `\xHH` and `\\`.
#[derive(Clone, Debug, PartialEq)]
pub struct Unescaped(pub Vec<u8>);

pub fn unescape(text: &str) -> Result<Unescaped, String> {
    let (mut bytes, mut rest) = (Vec::new(), text.bytes());
    while let Some(byte) = rest.next() {
        bytes.push(match (byte == b'\\').then(|| rest.next()) {
            None => byte,
            Some(Some(b'n')) => b'\n',
            Some(Some(b'r')) => b'\r',
            Some(Some(b't')) => b'\t',
            Some(Some(b'0')) => 0,
            Some(Some(b'\\')) => b'\\',
            Some(Some(b'x')) => {
                let mut digit = || char::from(rest.next()?).to_digit(16);
                let (high, low) = digit().zip(digit()).ok_or(r"\x needs two hexadecimal digits")?;
                (high * 16 + low) as u8
            }
            Some(_) => return Err(r"the escapes are \n, \r, \t, \0, \xHH and \\".into()),
        });
    }
    Ok(Unescaped(bytes))
}

/// `BROKER/ID`, or an `ID` alone.
#[derive(Clone, Debug)]
pub struct QueueName {
    broker: Option<String>,
    id: u32,
}

pub fn queue(text: &str) -> Result<QueueName, String> {
    let (broker, id) = text.rsplit_once(['/', ':']).map_or((None, text), |(broker, id)| (Some(broker), id));
    let id = id.parse().map_err(|_| "a queue is BROKER/ID, such as broker-a/0")?;
    Ok(QueueName { broker: broker.map(Into::into), id })
}

impl QueueName {
    /// The one queue of `queues` that this names.
    pub fn find<'a>(&self, queues: impl IntoIterator<Item = &'a Queue>) -> crate::failure::Result<Queue> {
        let queues: Vec<_> = queues.into_iter().collect();
        let is_named = |queue: &&Queue| {
            queue.id() == self.id && self.broker.as_ref().is_none_or(|name| name == queue.broker())
        };
        let named: Vec<_> = queues.iter().copied().filter(is_named).collect();
        let list = |queues: &[&Queue]| {
            let shown: Vec<_> = queues.iter().take(16).map(|queue| short_name(queue)).collect();
            shown.join(", ") + if queues.len() > shown.len() { ", ..." } else { "" }
        };
        match named[..] {
            [queue] => Ok(queue.clone()),
            [] => {
                let broker = self.broker.as_ref().map(|name| format!("{name}/")).unwrap_or_default();
                crate::failure::failed(format!(
                    "the topic has no queue {broker}{}; it has {}",
                    self.id,
                    list(&queues)
                ))
            }
            _ => crate::failure::usage(format!(
                "several brokers have queue {}; choose one of {}",
                self.id,
                list(&named)
            )),
        }
    }
}

/// A queue as `--queue` takes it.
pub fn short_name(queue: &Queue) -> String {
    format!("{}/{}", queue.broker(), queue.id())
}

#[test]
fn escapes_give_bytes_and_unknown_ones_are_refused() {
    assert_eq!(unescape(r"é\n\0\x1e\\"), Ok(Unescaped(b"\xc3\xa9\n\0\x1e\\".to_vec())));
    for bad in [r"\", r"\q", r"\x1", r"\xzz"] {
        assert!(unescape(bad).is_err(), "{bad}");
    }
}
