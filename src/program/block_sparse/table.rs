//! A table of problems: the work of one launch, whatever the number of blocks.

use std::ops::Range;

use crate::program::{Place, Temporary};
use crate::types::DType;

/// The axes of a problem's result. Lowering merges a block's axes, and makes a problem for each index of any others.
pub(crate) const RANK: usize = 4;

/// Where a factor's elements lie in its buffer. All numbers count elements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Walk {
    pub offset: usize,
    /// Along the problem's axes.
    pub strides: [usize; RANK],
    /// From one term to the next.
    pub step: usize,
}

/// Some terms of every sum of a problem.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Segment {
    pub factors: [Walk; 2],
    /// At least 1.
    pub terms: usize,
}

impl Segment {
    /// So many terms from `first` on.
    pub fn part(mut self, first: usize, terms: usize) -> Segment {
        self.factors.iter_mut().for_each(|walk| walk.offset += first * walk.step);
        Segment { terms, ..self }
    }
}

/// `output[i] = Σ x[i, term] · y[i, term]`, over the terms of each segment in turn. With none it is zero.
#[derive(Clone, Debug, Default)]
pub(crate) struct Problem {
    /// The output's fastest axis comes first. None is 0.
    pub extents: [usize; RANK],
    pub offset: usize,
    pub strides: [usize; RANK],
    /// No other problem has them.
    pub segments: Range<usize>,
    /// Neighbours in the table that have the same family read the same elements, and so should run together.
    pub family: usize,
}

impl Problem {
    pub fn outputs(&self) -> usize {
        self.extents.iter().product()
    }
}

/// The kernel that a table is laid out for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    /// Short sums, which run at the speed of memory along the output's fastest axis.
    Sums,
    /// Long sums, which run along their terms.
    Dots,
    /// Matrix products. The axes are the columns, the rows and the batch. The first factor has the rows and the second the
    /// columns, which are adjacent in the output. They overwrite it.
    Products,
}

/// Problems whose outputs do not overlap.
#[derive(Clone, Debug)]
pub(crate) struct ProblemTable {
    pub kind: Kind,
    pub x: Place,
    /// Without it, the terms are the elements of `x` as they are.
    pub y: Option<Place>,
    pub output: Place,
    /// Whether the sums are added to the output.
    pub accumulates: bool,
    pub problems: Vec<Problem>,
    pub segments: Vec<Segment>,
}

impl ProblemTable {
    pub fn new(kind: Kind, x: Place, y: Option<Place>, output: Place) -> ProblemTable {
        ProblemTable { kind, x, y, output, accumulates: false, problems: Vec::new(), segments: Vec::new() }
    }

    pub fn segments_of(&self, problem: &Problem) -> &[Segment] {
        &self.segments[problem.segments.clone()]
    }

    /// The terms of each of the problem's sums.
    pub fn terms(&self, problem: &Problem) -> usize {
        self.segments_of(problem).iter().fold(0, |sum, segment| sum.saturating_add(segment.terms))
    }

    /// The multiply-adds, where writing a zero counts as one.
    pub fn work(&self) -> f64 {
        self.problems.iter().map(|problem| problem.outputs() as f64 * self.terms(problem).max(1) as f64).sum()
    }

    /// The runs of problems that are one family.
    pub fn families(&self) -> impl Iterator<Item = Range<usize>> {
        let runs = self.problems.chunk_by(|first, second| first.family == second.family);
        runs.scan(0, |end, run| Some(std::mem::replace(end, *end + run.len())..*end))
    }

    /// The bytes that the table points to.
    pub fn footprint(&self) -> usize {
        size_of_val(&self.problems[..]) + size_of_val(&self.segments[..])
    }
}

/// Tables to run in order. All their tensors have one dtype, which is f32, f64, c64 or c128.
#[derive(Clone, Debug)]
pub(crate) struct TableProgram {
    pub dtype: DType,
    /// None is empty.
    pub tables: Vec<ProblemTable>,
    /// The elements of each argument. The last is the result.
    #[cfg_attr(not(any(feature = "cuda", feature = "wgpu")), expect(dead_code, reason = "only a GPU asks"))]
    pub arguments: Vec<usize>,
    pub temporaries: Vec<Temporary>,
    /// The bytes of each buffer that a run leases for its temporaries.
    pub arenas: Vec<usize>,
}

impl TableProgram {
    /// The bytes of the largest tensor.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub fn largest(&self) -> usize {
        let arguments = self.arguments.iter().map(|elements| elements * self.dtype.size());
        arguments.chain(self.temporaries.iter().map(|temporary| temporary.bytes)).max().unwrap_or(0)
    }
}
