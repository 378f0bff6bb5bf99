//! Runs routes on a card, and holds their results against a product evaluated on the host.

use std::sync::Arc;

use fastrand::Rng;
use rayon::prelude::*;

use super::card;
use crate::backend::cuda::command::prepare;
use crate::backend::cuda::operation::Operation;
use crate::backend::cuda::queue::{DeviceBuffer, Queue};
use crate::backend::cuda::route::{Model, Route};
use crate::program::{Access, Arg, Input, Op, Place, Pointwise, Positions, Step};
use crate::types::DType::{self, *};
use crate::types::{Binary, Scalar, Unary};

pub(crate) type Complex = num_complex::Complex<f64>;

/// The scalars of every run.
const SCALARS: [i32; 2] = [2, -3];

/// The argument that is the result.
const RESULT: usize = 2;

fn encode(value: Complex, dtype: DType) -> Vec<u8> {
    let part = |part: f64| match dtype.real() {
        _ if dtype.is_fp8() => vec![crate::types::Fp8::of(dtype).unwrap().encode(part)],
        F16 => half::f16::from_f64(part).to_le_bytes().to_vec(),
        BF16 => half::bf16::from_f64(part).to_le_bytes().to_vec(),
        F32 => (part as f32).to_le_bytes().to_vec(),
        F64 => part.to_le_bytes().to_vec(),
        _ => (part as i64).to_le_bytes().to_vec(),
    };
    // Adding zero drops the sign of a zero.
    [part(value.re + 0.0), part(value.im + 0.0)].concat()[..dtype.size()].to_vec()
}

/// Small whole numbers around a tensor's origin. Every family sums them exactly.
#[derive(Clone)]
pub(super) struct Data {
    dtype: DType,
    values: Vec<Complex>,
    origin: usize,
}

impl Data {
    pub fn new(step: &Step, access: &Access, rng: &mut Rng) -> Data {
        let (dtype, (before, after)) = (access.dtype, step.reach(access));
        let own = step.lookups.iter().filter(|lookup| step.inputs[lookup.tensor].access.place == access.place);
        let after = after + own.map(|lookup| (lookup.extent - 1) * lookup.stride as usize).sum::<usize>();
        let origin = before.next_multiple_of(16) + usize::from(!access.aligned);
        let range = if dtype.real().is_float() || dtype.is_signed_integer() { -2..=2 } else { 0..=1 };
        let mut part = |wanted: bool| if wanted { f64::from(rng.i8(range.clone())) } else { 0.0 };
        let values = (0..origin + after + 9).map(|_| Complex::new(part(true), part(dtype.is_complex()))).collect();
        Data { dtype, values, origin }
    }

    /// Gives floating-point numbers fractions, so that their sums round differently in almost any other order.
    pub fn with_fractions(mut self, rng: &mut Rng) -> Data {
        if self.dtype.real().is_float() {
            self.values.iter_mut().for_each(|value| *value *= rng.f64());
        }
        self
    }

    /// The same numbers, so many elements further into their buffer.
    pub fn shifted(mut self, elements: usize) -> Data {
        self.values.splice(..0, vec![0.0.into(); elements]);
        Data { origin: self.origin + elements, ..self }
    }

    pub fn set_first(&mut self, value: f64) {
        self.values[self.origin] = value.into();
    }

    fn index(&self, access: &Access, at: &[usize]) -> usize {
        self.origin.wrapping_add_signed(at.iter().zip(&access.strides).map(|(&x, stride)| x as isize * stride).sum())
    }

    fn bytes(&self) -> Vec<u8> {
        self.values.iter().flat_map(|&value| encode(value, self.dtype)).collect()
    }
}

/// The value of an expression that keeps whole numbers whole, and compares only real ones.
fn apply(expression: &Pointwise, operands: &[Complex]) -> Complex {
    let get = |results: &[Complex], arg: Arg| match arg {
        Arg::Operand(index) => operands[usize::from(index)],
        Arg::Scalar(index) => f64::from(SCALARS[usize::from(index)]).into(),
        Arg::Result(index) => results[usize::from(index)],
    };
    let mut results = Vec::new();
    for &op in expression.ops() {
        let x: Vec<Complex> = op.args().map(|arg| get(&results, arg)).collect();
        results.push(match op {
            Op::Unary(Unary::Negate, _) => -x[0],
            Op::Unary(Unary::Abs, _) => x[0].re.abs().into(),
            Op::Unary(Unary::Relu, _) => x[0].re.max(0.0).into(),
            Op::Binary(Binary::Add, ..) => x[0] + x[1],
            Op::Binary(Binary::Subtract, ..) => x[0] - x[1],
            Op::Binary(Binary::Multiply, ..) => x[0] * x[1],
            Op::Binary(Binary::Min, ..) => x[0].re.min(x[1].re).into(),
            Op::Binary(Binary::Max, ..) => x[0].re.max(x[1].re).into(),
            _ => panic!("{op:?} is not exact"),
        });
    }
    get(&results, expression.result())
}

/// The whole buffer of the result after `step`.
fn evaluate(step: &Step, data: &[Data]) -> Data {
    let after_prologue = |input: &Input| {
        let Place::Argument(index) = input.access.place else { unreachable!() };
        let each = |&value: &Complex| apply(&input.prologue, &[if input.conjugate { value.conj() } else { value }]);
        (Data { values: data[index].values.iter().map(each).collect(), ..data[index] }, input.access.clone())
    };
    let loads: Vec<(Data, Access)> = step.loads().map(after_prologue).collect();
    let load = |(data, access): &(Data, Access), at: &[usize]| data.values[data.index(access, at)];
    let factor = |input: usize, at: &[usize]| {
        let (data, access) = &loads[input];
        let index = step.lookups_of(input).try_fold(data.index(access, at), |index, lookup| {
            let positions @ (own, access) = &loads[lookup.positions];
            let position = match lookup.kind {
                Positions::Affine(first) => own.index(access, at).wrapping_sub(own.origin) as isize + first as isize,
                _ => load(positions, at).re as isize,
            };
            ((position as usize) < lookup.extent).then(|| index + (position * lookup.stride) as usize)
        });
        index.map_or(0.0.into(), |index| data.values[index])
    };
    let (mut result, mut at) = (data[RESULT].clone(), vec![0; step.extents.len()]);
    for _ in 0..step.outputs() {
        let index = result.index(&step.output, &at);
        let mut operands: Vec<Complex> =
            [0.0.into()].into_iter().chain(loads[step.inputs.len()..].iter().map(|x| load(x, &at))).collect();
        for _ in 0..step.terms() {
            let scale = if step.lookups.is_empty() && step.inputs.len() == 3 { factor(2, &at) } else { 1.0.into() };
            operands[0] += factor(0, &at) * if step.inputs.len() == 1 { scale } else { factor(1, &at) * scale };
            for (x, &extent) in at.iter_mut().zip(&step.extents).rev() {
                *x = (*x + 1) % extent;
                if *x > 0 {
                    break;
                }
            }
        }
        result.values[index] = apply(&step.epilogue.expression, &operands);
    }
    result
}

/// Runs the routes that `draw` gives for each seed. The step's arguments are numbered without gaps.
pub(crate) fn check_routes(draw: impl Fn(&Model, u64, &mut Rng) -> (Step, Vec<Route>) + Sync) {
    let Some(card) = card() else { return };
    let setting = |name: &str, default: u64| std::env::var(name).map_or(default, |number| number.parse().unwrap());
    let first = setting("EINFOLD_TEST_SEED", 0);
    (first..first + setting("EINFOLD_TEST_CASES", 60)).into_par_iter().for_each(|seed| {
        let (queue, mut rng) = (Arc::new(Queue::new(card).unwrap()), Rng::with_seed(seed));
        let (step, routes) = draw(&card.model, seed, &mut rng);
        // A copy has no second input, and gets data for one that it does not read.
        let stand_in = |index: usize| (index < RESULT).then_some(&step.output);
        let access = |index| step.accesses().find(|access| access.place == Place::Argument(index)).or(stand_in(index));
        let accesses = (0..).map_while(access);
        let data: Vec<Data> = accesses.map(|access| Data::new(&step, access, &mut rng)).collect();
        let expected = evaluate(&step, &data).bytes();
        for route in &routes {
            let operations = card.model.operations(route).unwrap();
            let Some(mut got) = run(&queue, operations, route.estimate.workspace, &data) else { continue };
            // A negative zero counts as zero.
            let (part, is_float) = (step.output.dtype.real().size(), step.output.dtype.real().is_float());
            let is_negative_zero =
                |x: &[u8]| is_float && x[part - 1] == 0x80 && x[..part - 1].iter().all(|&byte| byte == 0);
            for zero in got.chunks_mut(part).filter(|x| is_negative_zero(x)) {
                zero[part - 1] = 0;
            }
            assert!(got == expected, "seed {seed}: {step:?} by {route:?}");
        }
    });
}

/// The whole buffer of the result after `operations`; `None` if the library refuses one.
pub(super) fn run(queue: &Arc<Queue>, operations: Vec<Operation>, workspace: usize, data: &[Data]) -> Option<Vec<u8>> {
    let (card, _entered) = (queue.card, queue.card.context.enter());
    let commands = prepare(card, vec![operations]).remove(0).unwrap()?;
    let upload = |data: &Data| {
        let (bytes, buffer) =
            (data.bytes(), DeviceBuffer::allocate(queue, data.values.len() * data.dtype.size()).unwrap());
        // SAFETY: the buffer has these bytes.
        unsafe { queue.upload(buffer.address, &bytes) }.unwrap();
        buffer
    };
    let (buffers, workspace): (Vec<DeviceBuffer>, _) =
        (data.iter().map(upload).collect(), queue.lease(workspace).unwrap());
    let address = |place: Place| match place {
        Place::Argument(index) => buffers[index].address + (data[index].origin * data[index].dtype.size()) as u64,
        Place::Workspace(offset) => workspace.address + offset as u64,
        _ => unreachable!(),
    };
    let (scalars, mut result) = (SCALARS.map(Scalar::from), data[RESULT].bytes());
    // SAFETY: the context is current, and each buffer holds all that the step reaches.
    unsafe {
        commands.iter().for_each(|command| command.queue(card, address, &scalars, queue.stream()).unwrap());
        queue.download(buffers[RESULT].address, &mut result).unwrap();
    }
    Some(result)
}
