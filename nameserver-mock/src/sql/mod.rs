//! RocketMQ's SQL92 filters, with the quirks of Apache's implementation.
//!
//! Among them: `NOT` binds tighter than a comparison, text after a whole expression is ignored, and
//! a property that cannot be read as the number it is compared with fails the whole filter.

mod eval;
mod lexer;
mod parser;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;

pub(crate) use parser::parse;

const MAX_LENGTH: usize = 64 * 1024;
/// Bounds the recursion of parsing, evaluating and dropping.
const MAX_DEPTH: usize = 64;

#[derive(Debug)]
pub(crate) enum Expr {
    Null,
    Bool(bool),
    Integer(i64),
    Float(f64),
    Text(String),
    Property(String),
    Negate(Box<Expr>),
    Not(Box<Expr>),
    And(Vec<Expr>),
    Or(Vec<Expr>),
    Equal(Box<[Expr; 2]>),
    Order(Box<[Expr; 2]>, fn(Ordering) -> bool),
    /// The subject, then its bounds.
    Between(Box<[Expr; 3]>),
    In {
        property: String,
        options: Vec<String>,
    },
    /// Unlike other tests, false rather than unknown for a missing property, even when negated.
    Substring {
        subject: Box<Expr>,
        test: fn(&str, &str) -> bool,
        part: String,
        negated: bool,
    },
}
