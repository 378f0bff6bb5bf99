//! A tensor as text, laid out and shortened as NumPy prints it.

use std::fmt::{Display, LowerExp};

use einfold::{DType, Element, Tensor};
use half::{bf16, f16};
use num_complex::Complex;

use crate::failure::Outcome;

/// A tensor with more elements shows only the ends of its long axes.
const MOST_ELEMENTS: usize = 1000;
/// The entries at each end of a shortened axis.
const EDGE: usize = 3;
/// Many short axes escape that shortening, so past this many elements only the last axes are shown in full.
const MOST_SHOWN: usize = 10_000;
const LINE_WIDTH: usize = 75;

/// What is shown of a tensor, or of a part of it.
enum Node {
    Element(String),
    Axis(Vec<Node>),
    Gap,
}

/// The elements of `tensor` in nested brackets. Only those that are shown leave its device.
pub fn tensor(tensor: &Tensor) -> Outcome<String> {
    if tensor.desc().is_empty() {
        return Ok("[]".to_owned());
    }
    let root = pick(tensor, tensor.desc().len() > MOST_ELEMENTS)?;
    let mut text = String::new();
    lay_out(&root, tensor.shape().len(), 0, width(&root), &mut text);
    Ok(text)
}

fn pick(tensor: &Tensor, shorten: bool) -> Outcome<Node> {
    let Some(&extent) = tensor.shape().first() else { return element(tensor).map(Node::Element) };
    let part = |index| pick(&tensor.select(0, index)?, shorten);
    let shown: usize = tensor.shape().iter().map(|&extent| extent.min(2 * EDGE)).product();
    let parts: Outcome<Vec<Node>> = if shown > MOST_SHOWN && extent > 1 {
        [part(0), Ok(Node::Gap)].into_iter().collect()
    } else if shorten && extent > 2 * EDGE {
        (0..EDGE).map(part).chain([Ok(Node::Gap)]).chain((extent - EDGE..extent).map(part)).collect()
    } else {
        (0..extent).map(part).collect()
    };
    parts.map(Node::Axis)
}

fn element(scalar: &Tensor) -> Outcome<String> {
    fn with<T: Element>(scalar: &Tensor, text: impl Fn(T) -> String) -> Outcome<String> {
        Ok(scalar.to_vec::<T>()?.into_iter().map(text).collect())
    }
    match scalar.dtype() {
        DType::Bool => with(scalar, |x: bool| if x { "True" } else { "False" }.to_owned()),
        DType::I8 => with(scalar, |x: i8| x.to_string()),
        DType::I16 => with(scalar, |x: i16| x.to_string()),
        DType::I32 => with(scalar, |x: i32| x.to_string()),
        DType::I64 => with(scalar, |x: i64| x.to_string()),
        DType::U8 => with(scalar, |x: u8| x.to_string()),
        DType::U16 => with(scalar, |x: u16| x.to_string()),
        DType::U32 => with(scalar, |x: u32| x.to_string()),
        DType::U64 => with(scalar, |x: u64| x.to_string()),
        DType::F16 => with(scalar, |x: f16| real(x.to_f32(), 5)),
        DType::BF16 => with(scalar, |x: bf16| real(x.to_f32(), 4)),
        DType::F32 => with(scalar, |x: f32| real(x, 9)),
        DType::F64 => with(scalar, |x: f64| real(x, 9)),
        DType::C64 => with(scalar, complex::<f32>),
        _ => with(scalar, complex::<f64>),
    }
}

/// The shortest text that reads back as `value`, rounded to at most `digits` digits.
fn real<T: Copy + Display + LowerExp + Into<f64>>(value: T, digits: usize) -> String {
    let shortest: f64 = format!("{value:e}").parse().unwrap_or(f64::NAN);
    let rounded: f64 = format!("{shortest:.0$e}", digits - 1).parse().unwrap_or(shortest);
    match rounded.abs() {
        size if size.is_nan() => "nan".to_owned(),
        size if size != 0.0 && !(1e-4..1e8).contains(&size) => format!("{rounded:e}"),
        size if size.fract() == 0.0 => format!("{rounded}."),
        _ => rounded.to_string(),
    }
}

fn complex<T: Copy + Display + LowerExp + Into<f64>>(value: Complex<T>) -> String {
    let imaginary = real(value.im, 9);
    format!("{}{}{imaginary}j", real(value.re, 9), if imaginary.starts_with('-') { "" } else { "+" })
}

fn width(node: &Node) -> usize {
    match node {
        Node::Element(text) => text.len(),
        Node::Axis(parts) => parts.iter().map(width).max().unwrap_or(0),
        Node::Gap => 0,
    }
}

/// Appends `node`, which has `rank` axes and stands inside `depth` brackets.
fn lay_out(node: &Node, rank: usize, depth: usize, width: usize, text: &mut String) {
    match node {
        Node::Element(element) => text.push_str(&format!("{element:>width$}")),
        Node::Gap => text.push_str("..."),
        Node::Axis(parts) => {
            text.push('[');
            let per_line = if rank == 1 { (LINE_WIDTH.saturating_sub(depth + 1) / (width + 1)).max(1) } else { 1 };
            for (index, part) in parts.iter().enumerate() {
                if index % per_line != 0 {
                    text.push(' ');
                } else if index > 0 {
                    text.push_str(&"\n".repeat((rank - 1).clamp(1, 3)));
                    text.push_str(&" ".repeat(depth + 1));
                }
                lay_out(part, rank - 1, depth + 1, width, text);
            }
            text.push(']');
        }
    }
}
