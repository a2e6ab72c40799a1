//! `liftmq produce`.

pub mod decode;
mod input;
mod lines;
mod object;
mod restore;
mod tally;

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::PathBuf;
use std::sync::Once;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use clap::{Args, ValueEnum};
use input::Input;
use liftmq::{Compression, DefaultProducer, Delivery, ErrorKind, Message, Queue, Received, SendError};
use lines::{Framing, Line, Splitter};
use object::{MAX_FIELD_BYTES, Object};
use tally::Tally;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::connection::{self, Connection};
use crate::failure::{Failure, Result, failed, usage};
use crate::parse::{self, QueueName, Unescaped};
use crate::text::counted;
use crate::{interrupt, time};

/// As many as the producer takes for one topic.
const MAX_AWAITED: usize = 8192;
/// JSON can spell one byte with six.
const JSON_GROWTH: usize = 6;
/// The keys are written in two fields, as is the tag.
const JSON_FIELDS_ROOM: usize = 2 * MAX_FIELD_BYTES;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Mode {
    Sync,
    Async,
    Oneway,
}

#[derive(Clone, Copy, ValueEnum)]
enum Codec {
    Zlib,
    Lz4,
    Zstd,
    None,
}

#[derive(Args)]
#[command(after_help = "Blank lines are skipped, and CRLF, a byte-order mark and UTF-16 are understood. \
    Each line that fails is named on stderr, and the exit code is then 1.")]
pub struct Produce {
    /// The topic; a broker that allows it creates a missing one
    topic: String,
    /// The input [default: stdin]
    file: Option<PathBuf>,
    /// Wait for each message (sync) or for all (async). oneway is async, but a line that was written and
    /// never confirmed counts as sent
    #[arg(long, value_enum, default_value = "async")]
    mode: Mode,
    /// Tag each message
    #[arg(short, long)]
    tag: Option<String>,
    /// A key to find each message by; repeatable
    #[arg(short, long)]
    key: Vec<String>,
    /// Keep the messages in order, in the queue that this key hashes to
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    order_key: Option<String>,
    /// Have it delivered ahead of lower ones, on a topic of type priority (5.4)
    #[arg(long, value_name = "N")]
    priority: Option<u16>,
    /// Send to this lite topic, within a topic of type lite (5.5)
    #[arg(long, value_name = "NAME")]
    lite_topic: Option<String>,
    /// Set a property on each message; repeatable
    #[arg(short, long, value_name = "K=V", value_parser = parse::pair)]
    property: Vec<(String, String)>,
    /// Send to this queue
    #[arg(short, long, value_name = "BROKER/ID", value_parser = parse::queue)]
    queue: Option<QueueName>,
    /// Deliver after this long (5.x)
    #[arg(long, group = "when", value_name = "DURATION", value_parser = time::duration)]
    delay: Option<Duration>,
    /// Deliver at this time (5.x)
    #[arg(long, group = "when", value_name = "TIME", value_parser = time::time)]
    deliver_at: Option<SystemTime>,
    /// Deliver after one of the broker's delays, from 1 (1 s) to 18 (2 h)
    #[arg(long, group = "when", value_name = "LEVEL", value_parser = clap::value_parser!(u8).range(1..=18))]
    delay_level: Option<u8>,
    /// Compress every body that gets smaller [default: zlib, from 4 KiB]
    #[arg(short = 'z', long, value_enum, value_name = "CODEC")]
    compress: Option<Codec>,
    /// Read objects as `consume --json` writes them; flags override their fields
    #[arg(long)]
    json: bool,
    /// With --json: keep each message's id, queue and order, as for a backup. The topic must exist
    #[arg(long, requires = "json")]
    #[arg(conflicts_with_all = ["mode", "tag", "key", "order_key", "property", "queue", "when", "compress"])]
    #[arg(conflicts_with_all = ["priority", "lite_topic"])]
    restore: bool,
    /// End messages at these bytes instead of at line ends, such as '\0'
    #[arg(short, long, value_name = "BYTES", value_parser = parse::unescape, allow_hyphen_values = true)]
    delimiter: Option<Unescaped>,
    /// Send the whole input as one message, byte for byte
    #[arg(long, conflicts_with = "delimiter")]
    whole: bool,
    /// Take the input as bytes: keep a byte-order mark, and do not convert UTF-16
    #[arg(long)]
    raw: bool,
    /// Refuse larger bodies
    #[arg(long, value_name = "BYTES", default_value_t = 4 * 1024 * 1024)]
    max_size: usize,
    /// Limit each send, retries included
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = time::duration)]
    timeout: Duration,
}

enum Sent {
    Refused(String),
    Pending(Delivery),
    Ended(Result<liftmq::Receipt, SendError>),
}

/// Where sending stopped, before the input's end.
struct Stop {
    /// The number of the last line that was taken.
    last: u64,
    /// Later lines had been read, and so are gone from a pipe.
    has_dropped: bool,
}

impl Produce {
    pub async fn run(self, connection: &Connection) -> Result {
        let framing = self.framing()?;
        if self.restore {
            return self.restore(connection, framing).await;
        }
        Received::new(self.decorate(Message::new(&self.topic, "x"), None))
            .or_else(|flaw| usage(flaw.to_string()))?;
        let producer = self.producer(connection).await?;
        let (input, is_finite) = self.open()?;
        producer.start().await?;
        let queues = producer.queues(&self.topic).await?;
        let queue = self.queue.as_ref().map(|name| name.find(&queues)).transpose()?;

        let (interrupted, unit) =
            (interrupt::listen()?, if matches!(framing, Framing::Lines) { "line" } else { "message" });
        let (stop, lines) = (interrupted.child_token(), self.read_in_background(input, framing, unit));
        let mut tally =
            Tally { unit, needs_receipt: self.mode != Mode::Oneway, sent: 0, failed: 0, failed_in_a_row: 0 };
        let (sends, mut awaited) = mpsc::channel(MAX_AWAITED);
        let counting = async {
            while let Some((number, sent)) = awaited.recv().await {
                match sent {
                    Sent::Refused(cause) => tally.refuse(number, &cause),
                    Sent::Pending(delivery) => tally.count(number, delivery.await),
                    Sent::Ended(result) => tally.count(number, result),
                }
                if tally.failed_in_a_row == tally::PATIENCE {
                    stop.cancel();
                }
            }
        };
        let (stopped_after, ()) =
            tokio::join!(self.send_all(&producer, queue, lines, sends, &stop), counting);
        producer.shutdown().await?;

        let summary = format!("sent {} to {}", counted(tally.sent, "message"), self.topic);
        match stopped_after {
            Err(cause) => failed(format!("{cause}; {summary} before that")),
            Ok(Some(Stop { last, .. })) if !interrupted.is_cancelled() => failed(format!(
                "{summary}; gave up after {} failures, and read nothing after {unit} {last}",
                tally.failed
            )),
            Ok(Some(Stop { last, has_dropped })) if is_finite || has_dropped => {
                failed(format!("interrupted after {unit} {last}; {summary}"))
            }
            Ok(_) if tally.failed > 0 => failed(format!("{} failed; {summary}", counted(tally.failed, unit))),
            Ok(_) => {
                note!("{summary}");
                Ok(())
            }
        }
    }

    async fn send_all(
        &self,
        producer: &DefaultProducer,
        queue: Option<Queue>,
        mut input: Input,
        sends: mpsc::Sender<(u64, Sent)>,
        stop: &CancellationToken,
    ) -> Result<Option<Stop>, String> {
        let mut last = 0;
        while let Some(read) = stop.run_until_cancelled(input.lines.recv()).await {
            let Some(lines) = read else { return Ok(None) };
            for Line { number, content } in lines? {
                if stop.is_cancelled() {
                    return Ok(Some(Stop { last, has_dropped: true }));
                }
                let sent = match content.and_then(|bytes| self.message(bytes, queue.as_ref())) {
                    Err(cause) => Sent::Refused(cause),
                    Ok(message) if self.mode == Mode::Sync => Sent::Ended(producer.send(message).await),
                    // Oneway too, since only a delivery can tell which line was never written.
                    Ok(message) => match producer.send_async(message).await {
                        Ok(delivery) => Sent::Pending(delivery),
                        // The error holds the message, and thousands may wait for their turn to be counted.
                        Err(error) if error.kind() == ErrorKind::InvalidMessage => {
                            Sent::Refused(error.error().to_string())
                        }
                        Err(error) => Sent::Ended(Err(error)),
                    },
                };
                last = number;
                sends.send((number, sent)).await.expect("counting ends only after sending");
            }
        }
        Ok(Some(Stop { last, has_dropped: input.has_more().await }))
    }

    async fn producer(&self, connection: &Connection) -> Result<DefaultProducer> {
        let builder = DefaultProducer::builder("liftmq-cli")
            .client(&connection.client().await?)
            .on_event(connection::warn);
        let builder = builder.timeout(self.timeout).max_body_size(self.max_size);
        let Some(codec) = self.compress else { return Ok(builder.build()?) };
        let compression = match codec {
            Codec::Zlib => Compression::Zlib,
            Codec::Lz4 => Compression::Lz4,
            Codec::Zstd => Compression::Zstd,
            Codec::None => Compression::None,
        };
        Ok(builder.compression(compression).compression_threshold(1).build()?)
    }

    fn framing(&self) -> Result<Framing> {
        match &self.delimiter {
            None if self.whole => Ok(Framing::Whole),
            None => Ok(Framing::Lines),
            Some(Unescaped(bytes)) if bytes.is_empty() => {
                usage("--delimiter is empty; for one message, use --whole")
            }
            Some(Unescaped(bytes)) => Ok(Framing::Delimiter(bytes.clone())),
        }
    }

    fn path(&self) -> Option<&PathBuf> {
        self.file.as_ref().filter(|path| path.as_os_str() != "-")
    }

    /// The input, and whether it has an end that an interruption would fall short of.
    fn open(&self) -> Result<(Box<dyn Read + Send>, bool)> {
        let Some(path) = self.path() else {
            if io::stdin().is_terminal() {
                note!("Type messages, and end with Ctrl-D.");
            }
            return Ok((
                Box::new(io::stdin()),
                std::fs::metadata("/dev/stdin").is_ok_and(|about| about.is_file()),
            ));
        };
        let file = File::open(path)
            .map_err(|error| Failure::Failed(format!("cannot read {}: {error}", path.display())))?;
        Ok((Box::new(file), path.is_file()))
    }

    fn read_in_background(&self, input: Box<dyn Read + Send>, framing: Framing, unit: &'static str) -> Input {
        let name = self.path().map_or("stdin".into(), |path| path.display().to_string());
        let limit = if self.json {
            self.max_size.saturating_mul(JSON_GROWTH).saturating_add(JSON_FIELDS_ROOM)
        } else {
            self.max_size
        };
        // With NUL for a delimiter, short messages look like UTF-16.
        let has_nul = self.delimiter.as_ref().is_some_and(|delimiter| delimiter.0.contains(&0));
        let is_raw = self.raw || has_nul || (self.whole && !self.json);
        Input::spawn(input, move |input, sender| {
            let read = || {
                let input =
                    if is_raw { input } else { decode::as_utf8(input).map_err(|error| (1, error))? };
                let mut splitter = Splitter::new(input, framing, limit);
                while let Some(lines) =
                    splitter.next_lines().map_err(|error| (splitter.lines_read + 1, error))?
                {
                    if !lines.is_empty() && sender.blocking_send(Ok(lines)).is_err() {
                        break;
                    }
                }
                Ok(())
            };
            if let Err::<(), (u64, io::Error)>((number, error)) = read() {
                let _ = sender.blocking_send(Err(format!("cannot read {name} at {unit} {number}: {error}")));
            }
        })
    }

    fn message(&self, line: Bytes, queue: Option<&Queue>) -> Result<Message, String> {
        if !self.json {
            return Ok(self.decorate(Message::new(&self.topic, line), queue));
        }
        let object = Object::read(&line)?;
        if object.was_stored() {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| {
                note!("warning: these get new ids and queues, and lose their order; --restore keeps all")
            });
        }
        Ok(self.decorate(self.within_limit(object.message(&self.topic)?)?, queue))
    }

    fn within_limit(&self, message: Message) -> Result<Message, String> {
        match message.body().len() {
            size if size > self.max_size => {
                Err(format!("the body has {size} bytes, and the limit (--max-size) is {}", self.max_size))
            }
            _ => Ok(message),
        }
    }

    fn decorate(&self, mut message: Message, queue: Option<&Queue>) -> Message {
        message = self.tag.iter().fold(message, Message::tag);
        message = self.key.iter().fold(message, Message::key);
        message = self.order_key.iter().fold(message, Message::order_key);
        message = self.property.iter().fold(message, |message, (name, value)| message.property(name, value));
        message = self.priority.into_iter().fold(message, Message::priority);
        message = self.lite_topic.iter().fold(message, Message::lite_topic);
        message = self.delay.into_iter().fold(message, Message::deliver_after);
        message = self.deliver_at.into_iter().fold(message, Message::deliver_at);
        message = self.delay_level.into_iter().fold(message, Message::delay_level);
        queue.cloned().into_iter().fold(message, Message::queue)
    }
}
