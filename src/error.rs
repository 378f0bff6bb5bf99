//! Every way in which a call can fail.

use std::ops::Range;
use std::path::PathBuf;

use crate::types::{DType, Label, Reduce};

/// The result of a fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Each variant carries the facts that its message names. Operands count from 0.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message explains its fields")]
pub enum Error {
    /// The expression is malformed. `span` counts characters from 0.
    #[error("bad expression at position {}: {reason}\n{}", span.start, underline(expression, span))]
    #[non_exhaustive]
    Expression { expression: String, span: Range<usize>, reason: String },

    /// A formula is malformed, or does not suit its operands. `line` counts from 1, `text` is that line, and `span`
    /// counts its characters from 0.
    #[error("bad formula at line {line}, column {}: {reason}\n{}", span.start + 1, underline(text, span))]
    #[non_exhaustive]
    Formula { line: usize, text: String, span: Range<usize>, reason: String },

    /// A formula gathered or scattered at a position that its tensor lacks. `subscript` is the text that gave it.
    #[error("`{subscript}` gives position {position}, but axis {axis} of {tensor} has extent {extent}")]
    #[non_exhaustive]
    Position { subscript: String, position: i128, tensor: String, axis: usize, extent: usize },

    /// A shape, a stride, an axis, a list of labels or an option makes no sense.
    #[error("bad descriptor: {reason}")]
    #[non_exhaustive]
    Descriptor { reason: String },

    /// A term names more or fewer axes than its operand has.
    #[error("operand {operand} has {rank} axes, but its term names {labels}")]
    #[non_exhaustive]
    Rank { operand: usize, rank: usize, labels: usize },

    /// One label has two extents.
    #[error(
        "label {label} has extent {} in operand {} but {} in operand {}",
        extents[0], operands[0], extents[1], operands[1]
    )]
    #[non_exhaustive]
    Extent { label: Label, operands: [usize; 2], extents: [usize; 2] },

    /// Two block-sparse operands cut one label into different sections.
    #[error("label {label} has other sections in operand {} than in operand {}: {difference}", operands[0], operands[1])]
    #[non_exhaustive]
    Sections { label: Label, operands: [usize; 2], difference: String },
    /// The number of operands is wrong.
    #[error("expected {expected} operands, got {actual}")]
    #[non_exhaustive]
    InputCount { expected: usize, actual: usize },

    /// The number of scalars is wrong.
    #[error("expected {expected} scalars, got {actual}")]
    #[non_exhaustive]
    ScalarCount { expected: usize, actual: usize },

    /// A tensor has no axis with this number.
    #[error("there is no axis {axis} in a tensor with {rank} axes")]
    #[non_exhaustive]
    Axis { axis: usize, rank: usize },

    /// Top-k asks for more elements than there are.
    #[error("the top {k} were asked for, of {extent} elements")]
    #[non_exhaustive]
    TopK { k: usize, extent: usize },

    /// A reduction has no value or no index for no elements.
    #[error("{reduce:?} needs at least one element, but an axis that it reduces has extent 0")]
    #[non_exhaustive]
    EmptyReduction { reduce: Reduce },

    /// Indices were asked of a reduction whose value is not one of its elements.
    #[error("{reduce:?} has no indices; Min, Max, MaxAbs and TopK do")]
    #[non_exhaustive]
    NoIndices { reduce: Reduce },

    /// A mirrored tensor has no current copy.
    #[error("the mirrored tensor is read, but was never written")]
    NeverWritten,

    /// An operand differs from the descriptor that the plan was made for.
    #[error("operand {operand} is {actual}, but the plan was made for {expected}")]
    #[non_exhaustive]
    OperandMismatch { operand: usize, expected: String, actual: String },

    /// The output differs from the plan's descriptor, or from the shape of the result.
    #[error("the output is {actual}, but must be {expected}")]
    #[non_exhaustive]
    OutputMismatch { expected: String, actual: String },

    /// A tensor is on another device than the plan or the other operands.
    #[error("a tensor is on {actual}, but the work is on {expected}; move it with `to`")]
    #[non_exhaustive]
    DeviceMismatch { expected: String, actual: String },

    /// The device or the operation cannot use this dtype.
    #[error("{dtype} is not supported here: {reason}")]
    #[non_exhaustive]
    UnsupportedDType { dtype: DType, reason: String },

    /// A tensor's elements were asked for as another type.
    #[error("the tensor holds {actual}, not {requested}")]
    #[non_exhaustive]
    DTypeMismatch { requested: DType, actual: DType },

    /// A tensor would have more bytes than an address can count.
    #[error("a tensor of shape {shape:?} and dtype {dtype} is too large to address")]
    #[non_exhaustive]
    SizeOverflow { shape: Vec<usize>, dtype: DType },

    /// The strides and the offset reach outside the buffer.
    #[error("the layout reaches elements {first} to {last}, but the buffer holds {capacity}")]
    #[non_exhaustive]
    BufferTooSmall { first: i128, last: i128, capacity: usize },

    /// The output's storage belongs to another tensor too.
    #[error("the output shares its storage with another tensor; drop the other, or write to a copy")]
    OutputShared,

    /// Two elements of the output have one address.
    #[error("the output overlaps itself: shape {shape:?} with strides {strides:?}")]
    #[non_exhaustive]
    OutputOverlapsItself { shape: Vec<usize>, strides: Vec<isize> },

    /// The output and an operand use the same storage.
    #[error("the output overlaps operand {operand}")]
    #[non_exhaustive]
    OutputOverlapsInput { operand: usize },

    /// A contraction path does not fit the network.
    #[error("bad contraction path: {reason}")]
    #[non_exhaustive]
    Path { reason: String },

    /// No plan fits the memory limit. With a limit of `needed` one does, unless that is `usize::MAX`.
    #[error("the memory limit is {limit} bytes, but the smallest plan that was found needs {}", bytes(*needed))]
    #[non_exhaustive]
    MemoryLimit { limit: usize, needed: usize },

    /// A checkpoint file is damaged, or belongs to another run.
    #[error("cannot resume from {}: {reason}", file.display())]
    #[non_exhaustive]
    Checkpoint { file: PathBuf, reason: String },

    /// A file could not be read or written.
    #[error("{}: {reason}", file.display())]
    #[non_exhaustive]
    Io { file: PathBuf, reason: String },

    /// The progress callback stopped the run.
    #[error("the run was cancelled")]
    Cancelled,

    /// The backend is not compiled in, or its driver, libraries or hardware are missing.
    #[error("the {backend} backend is unavailable: {reason}. {remedy}")]
    #[non_exhaustive]
    BackendUnavailable { backend: &'static str, reason: String, remedy: String },

    /// The device cannot supply the memory.
    #[error("out of memory on {device}: {requested} bytes were asked for, of {total} in all")]
    #[non_exhaustive]
    OutOfMemory { device: String, requested: usize, total: usize },

    /// A generated kernel did not compile.
    #[error("kernel {kernel} failed to compile:\n{log}")]
    #[non_exhaustive]
    Compilation { kernel: String, log: String },

    /// The driver refused or failed a launch or a copy.
    #[error("{device} failed to run its work: {log}")]
    #[non_exhaustive]
    Launch { device: String, log: String },

    /// A tensor file is damaged, is of another kind, or cannot hold or give what was asked of it.
    #[error("{}: {reason}", file.display())]
    #[non_exhaustive]
    File { file: PathBuf, reason: String },

    /// A profile or a file of timings is damaged, or is of another version or another device.
    #[error("cannot use {}: {reason}", file.display())]
    #[non_exhaustive]
    Profile { file: PathBuf, reason: String },
}

impl Error {
    /// Whether the caller's input is at fault, and not the machine.
    pub fn is_bad_input(&self) -> bool {
        !matches!(
            self,
            Error::BackendUnavailable { .. }
                | Error::OutOfMemory { .. }
                | Error::Io { .. }
                | Error::Cancelled
                | Error::Compilation { .. }
                | Error::Launch { .. }
        )
    }

    pub(crate) fn descriptor(reason: impl Into<String>) -> Error {
        Error::Descriptor { reason: reason.into() }
    }
}

fn bytes(count: usize) -> String {
    if count == usize::MAX { "more than any machine has, even in 2^63 slices".into() } else { count.to_string() }
}

/// The part of `expression` around `span` on one line, and carets under the span.
fn underline(expression: &str, span: &Range<usize>) -> String {
    const CONTEXT: usize = 40;
    let first = span.start.saturating_sub(CONTEXT);
    let (mut text, mut carets) = (String::from("    "), String::from("    "));
    for (at, c) in expression.chars().chain([' ']).enumerate().skip(first).take(2 * CONTEXT) {
        text.push(if c.is_control() || c.is_whitespace() { ' ' } else { c });
        // Terminals give East Asian characters two columns.
        let wide = matches!(c, '\u{2E80}'..='\u{D7A3}' | '\u{F900}'..='\u{FAFF}' | '\u{FF00}'..='\u{FF60}');
        let mark = if at == span.start || span.contains(&at) { '^' } else { ' ' };
        carets.extend(std::iter::repeat_n(mark, 1 + usize::from(wide)));
    }
    format!("{}\n{}", text.trim_end(), carets.trim_end())
}
