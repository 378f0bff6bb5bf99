//! The tree itself: plain data that the printers read and that keys the kernel caches.

use smallvec::SmallVec;

use crate::types::DType;

/// The type of a machine number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Ty {
    Bool,
    I32,
    U32,
    I64,
    U64,
    F32,
    F64,
}

impl Ty {
    /// What memory of this dtype is made of. Elements smaller than a word are packed, the first in the low bits.
    pub fn lane(dtype: DType) -> Ty {
        match dtype.real() {
            DType::F32 => Ty::F32,
            DType::F64 => Ty::F64,
            DType::I64 | DType::U64 => Ty::U64,
            _ => Ty::U32,
        }
    }

    pub fn size(self) -> usize {
        if matches!(self, Ty::I64 | Ty::U64 | Ty::F64) { 8 } else { 4 }
    }

    pub fn is_float(self) -> bool {
        matches!(self, Ty::F32 | Ty::F64)
    }

    /// The unsigned integer of the same size.
    pub fn unsigned(self) -> Ty {
        if self.size() == 8 { Ty::U64 } else { Ty::U32 }
    }

    /// The signed integer of the same size.
    pub fn signed(self) -> Ty {
        if self.size() == 8 { Ty::I64 } else { Ty::I32 }
    }
}

/// An index into [`Kernel::nodes`].
pub(crate) type Id = usize;

/// A function of its operands alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Op {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    /// The high half of the product of two unsigned numbers.
    MultiplyHigh,
    MultiplyAdd,
    /// The first operand, which no compiler may take apart to regroup a sum. The second is a 1 that the launch passes.
    Opaque,
    Negate,
    And,
    Or,
    Xor,
    Not,
    ShiftLeft,
    ShiftRight,
    /// Comparisons are not reliable on NaN.
    Less,
    LessOrEqual,
    Equal,
    NotEqual,
    /// Unspecified if either operand is NaN.
    Min,
    Max,
    IsNan,
    /// The condition, then the value if it holds, then the other.
    Select,
    /// To the node's type, by value; integers wrap.
    Cast,
    /// To the node's type, which has the same size, by bits.
    Bitcast,
    /// The entry of the launch's table at this index.
    Entry,
    /// The f16 in the low 16 bits of a word, as f32.
    UnpackF16,
    /// The e4m3 in the byte of a word that the second operand numbers, as f32.
    UnpackE4m3,
    /// The low byte of a word, as f32. It is signed if the second operand is 0x80, and unsigned if that is 0.
    UnpackByte,
    /// Two f32, rounded to the nearest f16, in one word.
    PackF16,
    /// Two f32, rounded to the nearest bf16, in one word.
    PackBf16,
    Abs,
    Sqrt,
    Exp,
    Log,
    Sin,
    Cos,
    Tanh,
    Erf,
    Atan2,
    /// Of f32, on CUDA alone. Subnormal divisors, reciprocals and powers count as 0.
    #[cfg(feature = "cuda")]
    QuickDivide,
    #[cfg(feature = "cuda")]
    QuickExp,
}

/// A buffer or a workgroup array, by its index in the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Space {
    Global(usize),
    Workgroup(usize),
}

/// Consecutive elements in memory. Their bytes are a power of two up to 16, and their address is a multiple of that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Transfer {
    pub space: Space,
    /// The first element lies `index + offset` from the origin. Both are multiples of the number of elements.
    pub index: Id,
    pub offset: i64,
    pub bytes: usize,
}

/// A value that never changes once it is computed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Node {
    /// An integer extended to 64 bits by its type's sign, or the bits of a float as f64.
    Constant(u64),
    Parameter(usize),
    Thread,
    Block,
    /// The counter of the loop that names this node.
    Counter,
    /// What a variable holds at this point.
    Read(usize),
    Apply(Op, SmallVec<[Id; 3]>),
    /// A vector of lanes; fewer than four bytes are extended with zeros. Where the guard is false it is all zeros,
    /// and memory is not touched.
    Load(Transfer, Option<Id>),
    /// One lane of a load.
    Lane(Id, usize),
    /// The value in the thread of the subgroup whose number differs by this mask.
    ShuffleXor(Id, usize),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Statement {
    /// Computes a node. Constants, parameters and the thread's coordinates need none.
    Let(Id),
    /// Makes a variable with its first value.
    Declare(usize, Id),
    Assign(usize, Id),
    /// Stores lanes. With fewer than four bytes, the lane's higher bits are zero.
    Store(Transfer, SmallVec<[Id; 4]>),
    /// Adds 1 to a word of workgroup memory, atomically.
    Count(Transfer),
    If {
        condition: Id,
        then: Vec<Statement>,
        otherwise: Vec<Statement>,
    },
    /// `for (counter = start; counter < end; counter += step)`. `unroll` is a hint.
    Loop {
        counter: Id,
        start: Id,
        end: Id,
        step: Id,
        unroll: usize,
        body: Vec<Statement>,
    },
    /// Waits for the block's threads, and orders their accesses to workgroup memory.
    Barrier,
    Matrix(MatrixOp),
}

/// Where a cooperative matrix lies in workgroup memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Submatrix {
    pub space: Space,
    /// Of the first element.
    pub index: Id,
    /// The elements from one row to the next, or else from one column to the next.
    pub pitch: usize,
    pub row_major: bool,
}

/// What the threads of a subgroup do together to numbered matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum MatrixOp {
    /// Makes a sum of f32.
    Zero {
        matrix: usize,
        side: usize,
    },
    /// Makes a left or a right factor of f16. The kernel loads nothing else from that array.
    Load {
        matrix: usize,
        side: usize,
        right: bool,
        from: Submatrix,
    },
    AddProduct {
        sum: usize,
        left: usize,
        right: usize,
    },
    Store {
        matrix: usize,
        to: Submatrix,
    },
}

impl MatrixOp {
    pub fn submatrix(&self) -> Option<&Submatrix> {
        match self {
            MatrixOp::Load { from: place, .. } | MatrixOp::Store { to: place, .. } => Some(place),
            MatrixOp::Zero { .. } | MatrixOp::AddProduct { .. } => None,
        }
    }
}

/// A tensor in device memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Buffer {
    pub dtype: DType,
    pub written: bool,
}

/// An array in workgroup memory. It starts on a 16-byte boundary, with unspecified contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Array {
    pub dtype: DType,
    pub elements: usize,
}

impl Array {
    /// Its size where narrow elements are packed, with padding.
    pub fn bytes(&self) -> usize {
        (self.elements.max(1) * self.dtype.size()).next_multiple_of(16)
    }
}

/// All that a compiler needs, and nothing that only a launch does.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Kernel {
    /// An identifier: the name of the entry point.
    pub name: &'static str,
    pub threads: usize,
    /// How many blocks should fit on a multiprocessor together: a hint that caps registers. Without it the compiler
    /// aims at many.
    pub resident_blocks: Option<usize>,
    /// `I32` or `I64`.
    pub index: Ty,
    pub buffers: Vec<Buffer>,
    pub arrays: Vec<Array>,
    pub parameters: Vec<Ty>,
    /// The number of indices in the table that a launch passes after the parameters; a multiple of 4.
    pub table: usize,
    pub nodes: Vec<(Ty, Node)>,
    pub body: Vec<Statement>,
}

impl Kernel {
    pub fn dtype(&self, space: Space) -> DType {
        match space {
            Space::Global(buffer) => self.buffers[buffer].dtype,
            Space::Workgroup(array) => self.arrays[array].dtype,
        }
    }

    /// The number of lanes that a transfer moves.
    pub fn lanes(&self, transfer: &Transfer) -> usize {
        transfer.bytes.div_ceil(Ty::lane(self.dtype(transfer.space)).size())
    }
}

impl Node {
    pub fn operands(&self) -> SmallVec<[Id; 3]> {
        match self {
            Node::Apply(_, operands) => operands.clone(),
            Node::Load(transfer, guard) => [transfer.index].into_iter().chain(*guard).collect(),
            Node::Lane(operand, _) | Node::ShuffleXor(operand, _) => smallvec::smallvec![*operand],
            _ => SmallVec::new(),
        }
    }
}

impl Statement {
    /// The nodes that the statement itself reads, apart from those of the statements inside it.
    pub fn operands(&self) -> SmallVec<[Id; 5]> {
        match self {
            Statement::Let(_) | Statement::Barrier => SmallVec::new(),
            Statement::Declare(_, id) | Statement::Assign(_, id) | Statement::If { condition: id, .. } => {
                smallvec::smallvec![*id]
            }
            Statement::Store(transfer, lanes) => lanes.iter().copied().chain([transfer.index]).collect(),
            Statement::Count(transfer) => smallvec::smallvec![transfer.index],
            Statement::Loop { start, end, step, .. } => smallvec::smallvec![*start, *end, *step],
            Statement::Matrix(op) => op.submatrix().map(|place| place.index).into_iter().collect(),
        }
    }

    /// Calls `visit` on each of `body` and on all inside them, in the order of the text.
    pub fn walk<'a>(body: &'a [Statement], visit: &mut impl FnMut(&'a Statement)) {
        for statement in body {
            visit(statement);
            match statement {
                Statement::If { then, otherwise, .. } => {
                    Statement::walk(then, visit);
                    Statement::walk(otherwise, visit);
                }
                Statement::Loop { body, .. } => Statement::walk(body, visit),
                _ => {}
            }
        }
    }
}
