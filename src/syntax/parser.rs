//! The nom parser. Parentheses are counted on a stack of our own, so depth costs no call stack.

use std::ops::Range;

use nom::bytes::complete::{tag, take_while};
use nom::character::complete::satisfy;
use nom::combinator::opt;
use nom::multi::many0;
use nom::sequence::{preceded, terminated};
use nom::{IResult, Parser};

use super::{Expression, Term, hint};
use crate::error::{Error, Result};
use crate::types::{Label, limits};

pub(super) fn is_label(c: char) -> bool {
    let pasted = matches!(c, '\u{2000}'..='\u{206F}' | '→' | '−' | '\u{FEFF}');
    c.is_ascii_alphabetic() || (c >= 'À' && !c.is_whitespace() && !pasted)
}

fn space(text: &str) -> IResult<&str, &str> {
    take_while(char::is_whitespace).parse(text)
}

fn token<'a>(word: &'static str) -> impl Parser<&'a str, Output = &'a str, Error = nom::error::Error<&'a str>> {
    terminated(tag(word), space)
}

fn labels(text: &str) -> IResult<&str, Vec<Label>> {
    many0(terminated(satisfy(is_label), space).map(Label::Char)).parse(text)
}

fn term(text: &str) -> IResult<&str, Term> {
    let (rest, (mut labels, after)) = (labels, opt(preceded(token("..."), labels))).parse(text)?;
    let ellipsis = after.is_some().then_some(labels.len());
    labels.extend(after.into_iter().flatten());
    Ok((rest, Term { labels, ellipsis }))
}

/// The text, and the part of it that is not read yet.
struct Cursor<'a> {
    text: &'a str,
    rest: &'a str,
}

impl<'a> Cursor<'a> {
    fn take<P: Parser<&'a str>>(&mut self, mut parser: P) -> Option<P::Output> {
        let (rest, value) = parser.parse(self.rest).ok()?;
        self.rest = rest;
        Some(value)
    }

    /// An error at the first character of `from`, which is a suffix of the text.
    fn fault(&self, from: &str, reason: String) -> Error {
        let start = self.text[..self.text.len() - from.len()].chars().count();
        Error::Expression { expression: self.text.to_owned(), span: start..start + 1, reason }
    }
}

/// Parses all of `text`.
pub(crate) fn parse(text: &str) -> Result<Expression> {
    if text.len() > limits::EXPRESSION_BYTES {
        let reason = format!("it has {} bytes, and the limit is {}", text.len(), limits::EXPRESSION_BYTES);
        return Err(Error::Expression { expression: text.chars().take(40).collect(), span: 0..1, reason });
    }
    let mut cursor = Cursor { text, rest: text };
    cursor.take(space);
    let (mut inputs, mut groups) = (Vec::new(), Vec::<Range<usize>>::new());
    // For each open parenthesis: the text from it on, and the first operand inside.
    let mut open: Vec<(&str, usize)> = Vec::new();
    loop {
        while let (from, Some(_)) = (cursor.rest, cursor.take(token("("))) {
            if open.len() == limits::NESTING {
                return Err(cursor.fault(from, format!("parentheses nest deeper than {}", limits::NESTING)));
            }
            open.push((from, inputs.len()));
        }
        if inputs.len() == limits::OPERANDS {
            return Err(cursor.fault(cursor.rest, format!("there are more than {} operands", limits::OPERANDS)));
        }
        inputs.extend(cursor.take(term));
        while let Some(&(_, first)) = open.last()
            && cursor.take(token(")")).is_some()
        {
            open.pop();
            let group = first..inputs.len();
            if group.len() > 1 && groups.last() != Some(&group) {
                groups.push(group);
            }
        }
        if cursor.take(token(",")).is_none() {
            break;
        }
    }
    let arrow = cursor.take(token("->"));
    let output_text = cursor.rest;
    let output = arrow.and_then(|_| cursor.take(term));
    if let Some(&(from, _)) = open.last().filter(|_| arrow.is_some() || cursor.rest.is_empty()) {
        return Err(cursor.fault(from, "this parenthesis is never closed".into()));
    }
    if let Some(found) = cursor.rest.chars().next() {
        return Err(cursor.fault(cursor.rest, hint::unexpected(found, arrow.is_some(), cursor.rest)));
    }
    let expression = Expression { inputs, output, groups };
    match expression.output_fault() {
        None => Ok(expression),
        Some((index, reason)) => {
            let at = output_text.char_indices().filter(|&(_, c)| is_label(c)).nth(index).map_or(0, |(at, _)| at);
            Err(cursor.fault(&output_text[at..], reason))
        }
    }
}
