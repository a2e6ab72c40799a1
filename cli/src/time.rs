//! Times and durations, as people write them.

use std::time::{Duration, SystemTime};

use jiff::civil::DateTime;
use jiff::fmt::rfc2822;
use jiff::tz::TimeZone;
use jiff::{Span, SpanRelativeTo, Timestamp, Zoned};

const LONGEST: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
const TIME_FORMS: &str = "write a time as 2026-01-31T09:30:00Z, '2026-01-31 09:30' (local), '10m ago', \
                          or seconds or milliseconds since 1970";

/// `500ms`, `1h30m`, `2 days`, `PT5S`, or a number of seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let text = text.trim().to_lowercase();
    let parsed = match text.parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => (text.parse::<Span>().ok())
            .and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?.try_into().ok()),
    };
    parsed
        .filter(|duration| *duration <= LONGEST)
        .ok_or_else(|| "write a duration of up to 100 years as 500ms, 30s, 1h30m or 2d".into())
}

pub fn time(text: &str) -> Result<SystemTime, String> {
    time_at(text, &Zoned::now()).map(Into::into)
}

fn time_at(text: &str, now: &Zoned) -> Result<Timestamp, String> {
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
    let lower = text.to_lowercase();
    let midnight = |day: Option<Zoned>| Some(day?.start_of_day().ok()?.timestamp());
    let found = match lower.as_str() {
        "now" => Some(now.timestamp()),
        "today" => midnight(Some(now.clone())),
        "yesterday" => midnight(now.yesterday().ok()),
        _ if text.bytes().all(|byte| byte.is_ascii_digit()) => match text.len() {
            9 | 10 => text.parse().ok().and_then(|seconds| Timestamp::from_second(seconds).ok()),
            12 | 13 => text.parse().ok().and_then(|millis| Timestamp::from_millisecond(millis).ok()),
            8 => return local(&text, now.time_zone()),
            // The form of Java's `consumeTimestamp`.
            14 => return local(&format!("{}T{}", &text[..8], &text[8..]), now.time_zone()),
            _ => None,
        },
        _ => match lower.strip_suffix("ago").or(lower.strip_prefix('-')) {
            Some(span) => duration(span).ok().and_then(|span| now.timestamp().checked_sub(span).ok()),
            None => return on_calendar(&text, now.time_zone()),
        },
    };
    found.ok_or_else(|| TIME_FORMS.into())
}

fn on_calendar(text: &str, zone: &TimeZone) -> Result<Timestamp, String> {
    if let Ok(time) = rfc2822::parse(text) {
        return Ok(time.timestamp());
    }
    let (date, clock) = text.split_once([' ', 'T', 't', '#']).unwrap_or((text, ""));
    let parts: Vec<_> = date.split(['-', '/', '.']).collect();
    let date = match parts[..] {
        [year, month, day] if year.len() == 4 => format!("{year}-{month:0>2}-{day:0>2}"),
        [_, _, _] => {
            return Err("day and month could be either way round; write the year first, as 2026-01-31".into());
        }
        _ => date.to_owned(),
    };
    let mut clock = clock.to_uppercase().replace(' ', "").replace("UTC+", "+").replace("UTC-", "-");
    if let Some(bare) = clock.strip_suffix("UTC").or(clock.strip_suffix("GMT")) {
        clock = format!("{bare}Z");
    }
    if clock.find(':') == Some(1) {
        clock.insert(0, '0');
    }
    // `mqadmin` puts a colon before the milliseconds.
    if clock.len() == 12 && clock.rfind(':') == Some(8) && !clock.contains(['+', '-']) {
        clock.replace_range(8..9, ".");
    }
    let text = if clock.is_empty() { date } else { format!("{date}T{clock}") };
    match text.parse() {
        Ok(time) => Ok(time),
        // A zone that cannot be read must not be taken for local time.
        Err(_) if clock.contains(['[', '+', '-']) => Err(TIME_FORMS.into()),
        Err(_) => local(&text, zone),
    }
}

fn local(text: &str, zone: &TimeZone) -> Result<Timestamp, String> {
    let time: DateTime = text.parse().map_err(|_| TIME_FORMS)?;
    let unambiguous = zone.to_ambiguous_timestamp(time).unambiguous();
    unambiguous.map_err(|_| "the clocks change at that local time; add its offset, such as +01:00".into())
}

/// RFC 3339 in UTC, to the millisecond.
pub fn show(time: SystemTime) -> String {
    format!("{:.3}", Timestamp::try_from(time).unwrap_or(Timestamp::MAX))
}

/// In its largest unit, such as `3 minutes`.
pub fn roughly(duration: Duration) -> String {
    indicatif::HumanDuration(duration).to_string()
}

/// Where in a topic to start.
#[derive(Clone, Copy, Debug)]
pub enum Position {
    First,
    Last,
    Time(SystemTime),
}

pub fn position(text: &str) -> Result<Position, String> {
    match text.trim().to_lowercase().as_str() {
        "first" | "start" | "beginning" | "earliest" => Ok(Position::First),
        "last" | "end" | "latest" => Ok(Position::Last),
        _ => {
            time(text).map(Position::Time).map_err(|flaw| format!("it is not first, last or a time: {flaw}"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<String, String> {
        let berlin = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let now = "2026-01-31T08:40:00Z".parse::<Timestamp>().unwrap().to_zoned(berlin);
        time_at(text, &now).map(|time| time.to_string())
    }

    #[test]
    fn every_spelling_of_a_time_gives_the_same_instant() {
        for text in [
            "2026-01-31T08:30:00Z",
            " 2026-01-31t08:30:00.000z ",
            "2026-01-31 08:30 UTC",
            "2026-01-31 16:30:00 +0800",
            "2026-01-31T03:30-05:00",
            "2026-01-31 09:30",
            "2026/1/31 9:30",
            "2026.01.31\u{a0}09:30:00,000",
            "2026-01-31#09:30:00:000",
            "20260131093000",
            "20260131T083000Z",
            "Sat, 31 Jan 2026 08:30:00 GMT",
            "1769848200",
            "1769848200000",
            "10m ago",
            "10 minutes ago",
            "-600s",
        ] {
            assert_eq!(read(text).as_deref(), Ok("2026-01-31T08:30:00Z"), "{text}");
        }
        for text in ["today", "2026-01-31", "20260131"] {
            assert_eq!(read(text).as_deref(), Ok("2026-01-30T23:00:00Z"), "{text}");
        }
    }

    #[test]
    fn a_time_that_could_mean_two_things_is_refused() {
        assert!(read("01/02/2026").unwrap_err().contains("year first"));
        assert!(read("2026-10-25 02:30").unwrap_err().contains("clocks change"));
        for text in
            ["", "17", "10m", "2026-02-30", "2026-01-31 09:30 CST", "2026-01-31T09:30[Asia/Tokyo]", "é"]
        {
            assert!(read(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations_take_units_or_seconds() {
        for text in ["90", "90s", "1m30s", "1.5m", "1 min 30 sec", "90000ms", "PT1M30S", "90S"] {
            assert_eq!(duration(text), Ok(Duration::from_secs(90)), "{text}");
        }
        assert_eq!(duration("2d"), Ok(Duration::from_secs(2 * 24 * 3600)));
        for text in ["", "-1s", "soon", "NaN", "1e30", "1 month"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }
}
