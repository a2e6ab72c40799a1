use std::cmp::Ordering;

use liftmq_remoting::protocol::properties;

use super::Expr;

#[derive(Clone, Copy, PartialEq)]
enum Value<'a> {
    Null,
    Bool(bool),
    Integer(i64),
    Float(f64),
    Text(&'a str),
}

/// Where Java throws: the message then does not match, whatever the rest of the filter says.
struct NotANumber;

/// SQL's three-valued logic, with `None` for unknown.
type Truth = Result<Option<bool>, NotANumber>;

impl Expr {
    /// Whether a message with these encoded properties passes.
    pub fn matches(&self, properties: &[u8]) -> bool {
        matches!(self.truth(properties), Ok(Some(true)))
    }

    fn value<'a>(&'a self, properties: &'a [u8]) -> Result<Value<'a>, NotANumber> {
        Ok(match self {
            Self::Null => Value::Null,
            Self::Bool(value) => Value::Bool(*value),
            Self::Integer(value) => Value::Integer(*value),
            Self::Float(value) => Value::Float(*value),
            Self::Text(text) => Value::Text(text),
            Self::Property(name) => properties::get(properties, name).map_or(Value::Null, Value::Text),
            Self::Negate(inner) => match inner.value(properties)? {
                Value::Integer(value) => Value::Integer(value.wrapping_neg()),
                Value::Float(value) => Value::Float(-value),
                _ => Value::Null,
            },
            _ => self.truth(properties)?.map_or(Value::Null, Value::Bool),
        })
    }

    fn truth(&self, properties: &[u8]) -> Truth {
        let in_order = |left: &Self, right: &Self, holds: fn(Ordering) -> bool| {
            Ok(match (left.value(properties)?, right.value(properties)?) {
                (Value::Null, _) | (_, Value::Null) => None,
                (Value::Text(left), right @ Value::Text(_)) => {
                    Some(holds(compare(Value::Float(float(left)?), right)?))
                }
                (left, right) => Some(holds(compare(left, right)?)),
            })
        };
        Ok(match self {
            Self::Not(inner) => inner.truth(properties)?.map(|truth| !truth),
            Self::And(items) => decide(false, items.iter().map(|item| item.truth(properties)))?,
            Self::Or(items) => decide(true, items.iter().map(|item| item.truth(properties)))?,
            Self::Order(operands, holds) => in_order(&operands[0], &operands[1], *holds)?,
            Self::Between(operands) => {
                let [subject, low, high] = &**operands;
                let tests = [(low, Ordering::is_ge as fn(Ordering) -> bool), (high, Ordering::is_le)];
                decide(false, tests.into_iter().map(|(bound, holds)| in_order(subject, bound, holds)))?
            }
            Self::Equal(operands) => match (operands[0].value(properties)?, operands[1].value(properties)?) {
                (left, right) if left == right => Some(true),
                (Value::Null, _) => None,
                (left, right) => Some(compare(left, right)?.is_eq()),
            },
            Self::In { property, options } => properties::get(properties, property)
                .map(|value| options.iter().any(|option| option == value)),
            Self::Substring { subject, test, part, negated } => Some(match subject.value(properties)? {
                Value::Text(text) => !part.is_empty() && test(text, part) != *negated,
                _ => false,
            }),
            Self::Null => None,
            Self::Bool(value) => Some(*value),
            // A property is text, and so never true by itself.
            Self::Property(name) => properties::get(properties, name).map(|_| false),
            Self::Integer(_) | Self::Float(_) | Self::Text(_) | Self::Negate(_) => Some(false),
        })
    }
}

/// `AND` or `OR`, which stop at the first `decisive` operand.
fn decide(decisive: bool, operands: impl Iterator<Item = Truth>) -> Truth {
    let mut otherwise = Some(!decisive);
    for operand in operands {
        match operand? {
            Some(truth) if truth == decisive => return Ok(Some(decisive)),
            Some(_) => {}
            None => otherwise = None,
        }
    }
    Ok(otherwise)
}

/// Text takes the type of the other side. Values that cannot be compared count as less.
fn compare(left: Value<'_>, right: Value<'_>) -> Result<Ordering, NotANumber> {
    use Value::*;
    Ok(match (left, right) {
        (Text(left), Text(right)) => left.cmp(right),
        (Bool(left), Bool(right)) => left.cmp(&right),
        (Integer(left), Integer(right)) => left.cmp(&right),
        (Float(left), Float(right)) => left.total_cmp(&right),
        (Integer(left), Float(right)) => (left as f64).total_cmp(&right),
        (Float(left), Integer(right)) => left.total_cmp(&(right as f64)),
        (Text(left), Bool(right)) => left.eq_ignore_ascii_case("true").cmp(&right),
        (Text(left), Float(right)) => float(left)?.total_cmp(&right),
        // Java reads the text as an `int` whenever the constant fits one.
        (Text(left), Integer(right)) if i32::try_from(right).is_ok() => {
            i64::from(left.parse::<i32>().map_err(|_| NotANumber)?).cmp(&right)
        }
        (Text(left), Integer(right)) => left.parse::<i64>().map_err(|_| NotANumber)?.cmp(&right),
        (Bool(_), Text(_)) => return Err(NotANumber),
        (Integer(_) | Float(_), Text(_)) => compare(right, left)?.reverse(),
        _ => Ordering::Less,
    })
}

fn float(text: &str) -> Result<f64, NotANumber> {
    text.trim().parse().map_err(|_| NotANumber)
}
