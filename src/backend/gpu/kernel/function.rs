//! A step's prologues and its epilogue as functions of single elements, for kernels that are not trees themselves.

use super::{Builder, Kernel, Node, Op, Statement, Ty, Value};
use crate::backend::gpu::Parameter;
use crate::program::{Input, Pointwise, Step};
use crate::types::DType;

/// A function of some elements and of the run's scalars. Its value is an element of the compute dtype.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Function {
    /// The tree's first parameters are the parts of the elements, with f16 and bf16 as f32, and the others are
    /// `scalars`. It assigns the parts of the value to its first variables.
    pub tree: Kernel,
    /// The type of each part of the value.
    pub results: Vec<Ty>,
    pub scalars: Vec<Parameter>,
}

impl Function {
    /// The prologue of `input`, as a function of its element.
    pub fn prologue(input: &Input, compute: DType) -> Function {
        Function::new("prologue", [input.access.dtype], |b, elements| b.prologue(input, compute, elements[0]))
    }

    /// The epilogue of `step`, as a function of the reduced value and then of an element of each of its inputs.
    pub fn epilogue(step: &Step) -> Function {
        let dtypes = [step.compute].into_iter().chain(step.epilogue.inputs.iter().map(|input| input.access.dtype));
        Function::new("epilogue", dtypes, |b, elements| b.epilogue(step, elements[0], elements[1..].iter().copied()))
    }

    /// `expression` of so many f32, for a value that stands beside 16-bit ones. Its quotients and powers are those of the
    /// hardware's approximations, which lose a few of f32's last bits.
    pub fn of_singles(expression: &Pointwise, operands: usize) -> Function {
        let dtypes = std::iter::repeat_n(DType::F32, operands);
        let mut function =
            Function::new("term", dtypes, |b, elements| b.evaluate(expression, elements, DType::F32, None));
        for (ty, node) in &mut function.tree.nodes {
            match (*ty, node) {
                (Ty::F32, Node::Apply(op @ Op::Divide, _)) => *op = Op::QuickDivide,
                (Ty::F32, Node::Apply(op @ Op::Exp, _)) => *op = Op::QuickExp,
                _ => {}
            }
        }
        function
    }

    fn new(
        name: &'static str,
        dtypes: impl IntoIterator<Item = DType>,
        body: impl for<'b> FnOnce(&'b Builder, &[Value<'b>]) -> Value<'b>,
    ) -> Function {
        let b = Builder::new(name, 1, false);
        let variables = [b.fresh(), b.fresh()];
        let element = |dtype: DType| b.value(dtype, 0).map(|part| b.parameter(part.ty, Parameter::Bits(0)));
        let elements: Vec<Value<'_>> = dtypes.into_iter().map(element).collect();
        let parts = elements.iter().flat_map(|element| element.parts()).count();
        let mut results = Vec::new();
        for (variable, part) in variables.into_iter().zip(body(&b, &elements).parts()) {
            b.push(Statement::Assign(variable, part.id));
            results.push(part.ty);
        }
        let mut launch = b.finish(1);
        Function { tree: launch.kernel, results, scalars: launch.parameters.split_off(parts) }
    }

    /// The types of `scalars`.
    pub fn scalar_types(&self) -> &[Ty] {
        &self.tree.parameters[self.tree.parameters.len() - self.scalars.len()..]
    }

    /// Roughly the machine instructions in one inlined copy of the function.
    pub fn instructions(&self) -> usize {
        let each = |(ty, node): &(Ty, Node)| {
            let Node::Apply(op, _) = node else { return 0 };
            // These are the orders of magnitude of NVRTC's code for f32 and for f64, with the slow paths.
            let [single, double] = match op {
                Op::Divide | Op::Sqrt | Op::Exp => [12, 30],
                Op::Log | Op::Tanh | Op::Erf => [25, 70],
                Op::Sin | Op::Cos | Op::Atan2 => [90, 120],
                _ => [1, 2],
            };
            if *ty == Ty::F64 { double } else { single }
        };
        self.tree.nodes.iter().map(each).sum()
    }
}
