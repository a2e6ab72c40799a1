use std::cmp::Ordering;

use super::lexer::{self, Token};
use super::{Expr, MAX_DEPTH, MAX_LENGTH};

type Parsed<T = Expr> = Result<T, String>;

/// The error says what is wrong with the expression.
pub(crate) fn parse(mut expression: &str) -> Parsed {
    if expression.len() > MAX_LENGTH {
        return Err(format!("the expression exceeds the limit of {MAX_LENGTH} bytes"));
    }
    let token = lexer::next(&mut expression)?;
    let root = Parser { rest: expression, token, depth: 0 }.or()?;
    condition(root.expr)
}

/// An expression, with the height of its tree.
struct Node {
    expr: Expr,
    height: usize,
}

impl Node {
    /// `expr` as the parent of nodes that are up to `below` high.
    fn over(below: usize, expr: Expr) -> Parsed<Self> {
        if below >= MAX_DEPTH { Err(too_deep()) } else { Ok(Self { expr, height: below + 1 }) }
    }
}

fn too_deep() -> String {
    format!("the expression nests deeper than the limit of {MAX_DEPTH}")
}

struct Parser<'a> {
    rest: &'a str,
    token: Token<'a>,
    /// Open brackets and prefix operators.
    depth: usize,
}

impl<'a> Parser<'a> {
    fn advance(&mut self) -> Parsed<Token<'a>> {
        let next = lexer::next(&mut self.rest)?;
        Ok(std::mem::replace(&mut self.token, next))
    }

    fn eat(&mut self, word: &str) -> Parsed<bool> {
        let found = matches!(self.token, Token::Keyword(next) | Token::Symbol(next) if next == word);
        if found {
            self.advance()?;
        }
        Ok(found)
    }

    fn expect(&mut self, word: &str) -> Parsed<()> {
        if self.eat(word)? { Ok(()) } else { Err(format!("expected {word}, found {:?}", self.token)) }
    }

    fn text(&mut self) -> Parsed<String> {
        match self.advance()? {
            Token::Text(text) => Ok(text),
            other => Err(format!("expected a string, found {other:?}")),
        }
    }

    fn or(&mut self) -> Parsed<Node> {
        self.list("OR", Expr::Or, |parser| parser.list("AND", Expr::And, Self::equality))
    }

    /// Kept flat, so that a long list does not count as nesting.
    fn list(
        &mut self,
        word: &str,
        join: fn(Vec<Expr>) -> Expr,
        item: fn(&mut Self) -> Parsed<Node>,
    ) -> Parsed<Node> {
        let first = item(self)?;
        if !self.eat(word)? {
            return Ok(first);
        }
        let (mut height, mut items) = (first.height, vec![condition(first.expr)?]);
        loop {
            let next = item(self)?;
            height = height.max(next.height);
            items.push(condition(next.expr)?);
            if !self.eat(word)? {
                return Node::over(height, join(items));
            }
        }
    }

    fn equality(&mut self) -> Parsed<Node> {
        let mut left = self.comparison()?;
        loop {
            let (negated, right) = if self.eat("IS")? {
                let negated = self.eat("NOT")?;
                self.expect("NULL")?;
                (negated, Node::over(0, Expr::Null)?)
            } else if let Token::Symbol(symbol @ ("=" | "<>")) = self.token {
                self.advance()?;
                let right = self.comparison()?;
                check_equatable(&left.expr, &right.expr)?;
                (symbol == "<>", right)
            } else {
                return Ok(left);
            };
            let equal = Expr::Equal(Box::new([left.expr, right.expr]));
            left = Node::over(left.height.max(right.height), negate_if(negated, equal))?;
        }
    }

    fn comparison(&mut self) -> Parsed<Node> {
        let mut left = self.unary()?;
        loop {
            let is_test = |token: &Token<'_>| {
                matches!(token, Token::Keyword("BETWEEN" | "IN" | "CONTAINS" | "STARTSWITH" | "ENDSWITH"))
            };
            let negated = self.token == Token::Keyword("NOT") && is_test(&lexer::next(&mut { self.rest })?);
            if negated {
                self.advance()?;
            }
            left = match self.token {
                Token::Symbol("<") => self.order(left, Ordering::is_lt),
                Token::Symbol("<=") => self.order(left, Ordering::is_le),
                Token::Symbol(">") => self.order(left, Ordering::is_gt),
                Token::Symbol(">=") => self.order(left, Ordering::is_ge),
                Token::Keyword("BETWEEN") => self.between(left, negated),
                Token::Keyword("IN") => self.one_of(left, negated),
                Token::Keyword("CONTAINS") => self.substring(left, negated, |text, part| text.contains(part)),
                Token::Keyword("STARTSWITH") => {
                    self.substring(left, negated, |text, part| text.starts_with(part))
                }
                Token::Keyword("ENDSWITH") => {
                    self.substring(left, negated, |text, part| text.ends_with(part))
                }
                _ => return Ok(left),
            }?;
        }
    }

    fn order(&mut self, left: Node, holds: fn(Ordering) -> bool) -> Parsed<Node> {
        self.advance()?;
        let right = self.unary()?;
        let operands = [numeric(left.expr)?, numeric(right.expr)?];
        Node::over(left.height.max(right.height), Expr::Order(Box::new(operands), holds))
    }

    fn between(&mut self, subject: Node, negated: bool) -> Parsed<Node> {
        self.advance()?;
        let low = self.unary()?;
        self.expect("AND")?;
        let high = self.unary()?;
        let constant = |bound: &Node| match bound.expr {
            Expr::Integer(value) => Some(value as f64),
            Expr::Float(value) => Some(value),
            _ => None,
        };
        if constant(&low).zip(constant(&high)).is_some_and(|(low, high)| high < low) {
            return Err("the upper bound of BETWEEN is below the lower".into());
        }
        let height = subject.height.max(low.height).max(high.height);
        let operands = [numeric(subject.expr)?, numeric(low.expr)?, numeric(high.expr)?];
        Node::over(height, negate_if(negated, Expr::Between(Box::new(operands))))
    }

    fn one_of(&mut self, subject: Node, negated: bool) -> Parsed<Node> {
        let Expr::Property(property) = subject.expr else {
            return Err("IN needs a property on its left".into());
        };
        self.advance()?;
        self.expect("(")?;
        let mut options = vec![self.text()?];
        while self.eat(",")? {
            options.push(self.text()?);
        }
        self.expect(")")?;
        Node::over(subject.height, negate_if(negated, Expr::In { property, options }))
    }

    fn substring(&mut self, subject: Node, negated: bool, test: fn(&str, &str) -> bool) -> Parsed<Node> {
        self.advance()?;
        let part = self.text()?;
        Node::over(subject.height, Expr::Substring { subject: Box::new(subject.expr), test, part, negated })
    }

    fn unary(&mut self) -> Parsed<Node> {
        let leaf = match self.advance()? {
            Token::Symbol("+") => return self.nested(Self::unary),
            Token::Symbol("-") => {
                let inner = self.nested(Self::unary)?;
                return Node::over(inner.height, Expr::Negate(Box::new(inner.expr)));
            }
            Token::Keyword("NOT") => {
                let inner = self.nested(Self::unary)?;
                return Node::over(inner.height, negate_if(true, condition(inner.expr)?));
            }
            Token::Symbol("(") => {
                let inner = self.nested(Self::or)?;
                return self.expect(")").map(|()| inner);
            }
            Token::Keyword("NULL") => Expr::Null,
            Token::Keyword("TRUE") => Expr::Bool(true),
            Token::Keyword("FALSE") => Expr::Bool(false),
            Token::Integer(value) => Expr::Integer(value),
            Token::Float(value) => Expr::Float(value),
            Token::Text(text) => Expr::Text(text),
            Token::Name(name) => Expr::Property(name.into()),
            other => return Err(format!("expected a value, found {other:?}")),
        };
        Node::over(0, leaf)
    }

    fn nested(&mut self, inner: fn(&mut Self) -> Parsed<Node>) -> Parsed<Node> {
        if self.depth == MAX_DEPTH {
            return Err(too_deep());
        }
        self.depth += 1;
        let node = inner(self);
        self.depth -= 1;
        node
    }
}

fn negate_if(negated: bool, expr: Expr) -> Expr {
    if negated { Expr::Not(Box::new(expr)) } else { expr }
}

fn condition(expr: Expr) -> Parsed {
    match expr {
        Expr::Integer(_) | Expr::Float(_) | Expr::Text(_) | Expr::Negate(_) => {
            Err("a number or a string stands where a condition should".into())
        }
        _ => Ok(expr),
    }
}

fn numeric(expr: Expr) -> Parsed {
    match expr {
        Expr::Integer(_) | Expr::Float(_) | Expr::Property(_) | Expr::Negate(_) => Ok(expr),
        _ => Err("only numbers and properties can be compared by size".into()),
    }
}

fn check_equatable(left: &Expr, right: &Expr) -> Parsed<()> {
    match (left, right) {
        (Expr::Null, _) | (_, Expr::Null) => Err("NULL cannot be compared: use IS NULL".into()),
        (Expr::Bool(_), Expr::Integer(_) | Expr::Float(_) | Expr::Text(_)) => {
            Err("TRUE and FALSE cannot be compared with other constants".into())
        }
        _ => Ok(()),
    }
}
