//! Descriptor operations and semirings against a plain loop over all modes, on every device.

use einfold::{Binary, DType, Device, Einsum, Error, Operand, OperandDesc, Operation, Reduce, Scalar, Semiring};
use einfold::{Tensor, TensorDesc, Unary};
use num_complex::Complex64 as C;

use crate::reference::{Array, Dice, Fill};
use crate::toolkit::{Checked, close, elements, epsilon, for_seeds, written};

const MODES: usize = 4;

fn apply(unary: Unary, x: C) -> C {
    match unary {
        Unary::Identity => x,
        Unary::Negate => -x,
        Unary::Abs => x.norm().into(),
        Unary::Sqrt => x.sqrt(),
        Unary::Exp => x.exp(),
        Unary::Log => x.ln(),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Tanh if x.im == 0.0 => x.re.tanh().into(),
        Unary::Tanh => x.tanh(),
        Unary::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Unary::Relu => x.re.max(0.0).into(),
        Unary::Reciprocal => 1.0 / x,
        _ => x.conj(),
    }
}

fn join(binary: Binary, a: C, b: C) -> C {
    match binary {
        Binary::Add => a + b,
        Binary::Subtract => a - b,
        Binary::Multiply => a * b,
        Binary::Divide => a / b,
        Binary::Min => a.re.min(b.re).into(),
        _ => a.re.max(b.re).into(),
    }
}

fn log_add(a: C, b: C) -> C {
    (a.re.max(b.re) + (-(a.re - b.re).abs()).exp().ln_1p()).into()
}

struct Term {
    array: Array,
    modes: Vec<usize>,
    unary: Unary,
}

impl Term {
    fn at(&self, point: &[usize]) -> C {
        let Array { shape, strides, offset, .. } = &self.array;
        let steps = (0..shape.len()).map(|axis| point[self.modes[axis]].min(shape[axis] - 1) as isize * strides[axis]);
        apply(self.unary, self.array.get(offset.wrapping_add_signed(steps.sum())).complex())
    }

    fn desc(&self) -> Checked<OperandDesc> {
        let desc = TensorDesc::strided(&self.array.shape, &self.array.strides, self.array.dtype)?;
        let modes: Vec<i64> = self.modes.iter().map(|&mode| 10 - 7 * mode as i64).collect();
        Ok(OperandDesc::new(if self.array.conjugated { desc.conj() } else { desc }, &modes)?.unary(self.unary))
    }
}

/// The numbers that one case works with.
struct World {
    extents: Vec<usize>,
    stored: &'static [DType],
    compute: DType,
    unaries: Vec<Unary>,
}

impl World {
    fn draw(dice: &mut Dice) -> World {
        use {DType::*, Unary::*};
        let mut unaries = vec![Identity, Identity, Identity, Negate, Abs, Conjugate];
        let (stored, computes): (&[DType], _) = match dice.between(0, 3) {
            0 => (&[Bool, I8, U8, I16, U32, I64], [I32, I64]),
            1 => (&[F32, C64, C128], [C64, C128]),
            _ => (&[F16, BF16, F32, F32, F64, U8], [F32, F64]),
        };
        let compute = dice.pick(&computes);
        unaries.extend((!compute.is_complex()).then_some(Relu));
        if epsilon(compute) > 0.0 {
            unaries.extend([Sqrt, Exp, Log, Sin, Cos, Tanh, Sigmoid, Reciprocal]);
        }
        World { extents: (0..MODES).map(|_| dice.pick(&[1, 2, 3, 4, 5, 8, 17])).collect(), stored, compute, unaries }
    }

    /// An input with some of `modes`, at times as a diagonal, and at times of extent 1 unless it is `whole`.
    fn input(&self, modes: &[usize], whole: bool, dice: &mut Dice) -> Term {
        let mut own: Vec<usize> = modes.iter().copied().filter(|_| whole || !dice.one_in(3)).collect();
        own.extend(own.first().copied().filter(|_| dice.one_in(6)));
        dice.shuffle(&mut own);
        let thin = dice.between(0, 4 * MODES);
        let shape: Vec<usize> =
            own.iter().map(|&mode| if mode == thin && !whole { 1 } else { self.extents[mode] }).collect();
        let mut array = Array::scattered(&shape, dice.pick(self.stored), Fill::Positive, false, dice);
        array.conjugated = array.dtype.is_complex() && dice.one_in(3);
        Term { array, modes: own, unary: dice.pick(&self.unaries) }
    }

    fn output(&self, modes: &[usize], dice: &mut Dice) -> Term {
        let shape: Vec<usize> = modes.iter().map(|&mode| self.extents[mode]).collect();
        let (dtype, unary) = match self.compute {
            DType::C64 | DType::C128 if dice.one_in(4) => (DType::F32, Unary::Abs),
            DType::C64 | DType::C128 => (dice.pick(&self.stored[1..]), dice.pick(&self.unaries[..6])),
            DType::F32 | DType::F64 => {
                (dice.pick(&self.stored[1..5]), dice.pick(&[Unary::Identity, Unary::Tanh, Unary::Relu]))
            }
            _ => (dice.pick(&[DType::I32, DType::I64]), dice.pick(&self.unaries)),
        };
        let array = Array::scattered(&shape, dtype, Fill::Positive, true, dice);
        Term { array, modes: modes.to_vec(), unary }
    }

    fn scalar(&self, dice: &mut Dice) -> (Scalar, C) {
        let re = dice.pick(&[1.0, 1.0, -2.0, 3.0]);
        let im = if self.compute.is_complex() && dice.one_in(2) { 0.5 } else { 0.0 };
        (Scalar::complex(re, im), C::new(re, im))
    }

    /// Every point that differs from `start` in `modes` alone, in row-major order.
    fn points(&self, start: &[usize], modes: &[usize]) -> Vec<Vec<usize>> {
        modes.iter().fold(vec![start.to_vec()], |points, &mode| {
            let moved = |point: &Vec<usize>, at| [&point[..mode], &[at], &point[mode + 1..]].concat();
            points.iter().flat_map(|point| (0..self.extents[mode]).map(move |at| moved(point, at))).collect()
        })
    }

    /// `want` gives the value before the output's operator, and the size that its rounding errors scale with.
    fn compare(&self, output: &Term, got: &Array, want: impl Fn(&[usize]) -> (C, f64)) -> Result<(), String> {
        for (point, got) in self.points(&[0; MODES], &output.modes).iter().zip(elements(got)) {
            let (want, size) = want(point);
            let want = apply(output.unary, want);
            close(got, want, 32.0 * epsilon(self.compute) * size + epsilon(output.array.dtype) * want.norm())?;
        }
        Ok(())
    }
}

fn some_modes(dice: &mut Dice) -> [Vec<usize>; 2] {
    let mut modes: Vec<usize> = (0..MODES).collect();
    dice.shuffle(&mut modes);
    let rest = modes.split_off(dice.between(0, MODES));
    [modes, rest]
}

fn operands(tensors: &[Tensor]) -> Vec<&dyn Operand> {
    tensors.iter().map(|tensor| tensor as _).collect()
}

#[test]
fn toolkit_elementwise_operations_agree_with_plain_loops() {
    use Binary::*;
    for_seeds(150, |device, dice| {
        let (world, [modes, _]) = (World::draw(dice), some_modes(dice));
        let mut inputs: Vec<Term> = (0..dice.between(1, 3)).map(|_| world.input(&modes, false, dice)).collect();
        let known: &[Binary] = match world.compute {
            DType::C64 | DType::C128 => &[Add, Subtract, Multiply, Divide],
            DType::F32 | DType::F64 => &[Add, Subtract, Multiply, Divide, Min, Max],
            _ => &[Add, Subtract, Multiply, Min, Max],
        };
        let joins: Vec<Binary> = inputs[1..].iter().map(|_| dice.pick(known)).collect();
        // Divisors stay away from zero.
        inputs[1..]
            .iter_mut()
            .zip(&joins)
            .filter(|(_, join)| **join == Divide)
            .for_each(|(input, _)| input.unary = Unary::Exp);
        let (scalars, factors): (Vec<Scalar>, Vec<C>) = inputs.iter().map(|_| world.scalar(dice)).unzip();
        let (output, descs) = (world.output(&modes, dice), inputs.iter().map(Term::desc).collect::<Checked<Vec<_>>>()?);
        let operation = match &descs[..] {
            [input] => Operation::permutation(input, &output.desc()?),
            _ => Operation::elementwise(&descs, &joins, &output.desc()?),
        };
        let operation = operation.compute(world.compute);
        let tensors = inputs.iter().map(|input| input.array.to(device)).collect::<Result<Vec<_>, _>>()?;
        let mut result = output.array.to(device)?;
        operation.plan(device)?.run_into(&operands(&tensors), &scalars, &mut result)?;
        let want = |point: &[usize]| {
            let values: Vec<C> = inputs.iter().zip(&factors).map(|(input, factor)| factor * input.at(point)).collect();
            let value = values[1..].iter().zip(&joins).fold(values[0], |a, (&b, &binary)| join(binary, a, b));
            (value, values.iter().map(|value| 2.0 + value.norm()).product())
        };
        Ok(world
            .compare(&output, &written(&output.array, &result)?, want)
            .map_err(|why| format!("{operation:?}: {why}"))?)
    });
}

#[test]
fn toolkit_contractions_and_reductions_agree_with_plain_loops() {
    for_seeds(150, |device, dice| {
        let (world, [kept, summed]) = (World::draw(dice), some_modes(dice));
        let all = [&kept[..], &summed].concat();
        let mut factors: Vec<Term> = (0..dice.between(1, 4)).map(|at| world.input(&all, at == 0, dice)).collect();
        let semirings = match world.compute {
            DType::F32 | DType::F64 if dice.one_in(2) => Semiring::ALL,
            DType::I32 | DType::I64 if dice.one_in(2) => &Semiring::ALL[..4],
            _ => &Semiring::ALL[..1],
        };
        let semiring = dice.pick(semirings);
        let (sum, product, reduce): (fn(C, C) -> C, _, _) = match semiring {
            Semiring::SumProduct => (|a, b| a + b, Binary::Multiply, Reduce::Sum),
            Semiring::MaxPlus => (|a, b| join(Binary::Max, a, b), Binary::Add, Reduce::Max),
            Semiring::MinPlus => (|a, b| join(Binary::Min, a, b), Binary::Add, Reduce::Min),
            Semiring::MaxTimes => (|a, b| join(Binary::Max, a, b), Binary::Multiply, Reduce::Max),
            _ => (log_add, Binary::Add, Reduce::LogSumExp),
        };
        factors.iter_mut().filter(|_| semiring == Semiring::MaxTimes).for_each(|factor| factor.unary = Unary::Abs);
        let (output, in_place) = (world.output(&kept, dice), dice.one_in(4));
        let addend = match in_place {
            true => Some(Term { array: output.array.clone(), modes: kept.clone(), unary: dice.pick(&world.unaries) }),
            false => (!dice.one_in(3)).then(|| world.input(&kept, false, dice)),
        };
        let descs = factors.iter().map(Term::desc).collect::<Checked<Vec<_>>>()?;
        let added = addend.as_ref().map(Term::desc).transpose()?;
        let operation = match &descs[..] {
            [input] => Operation::reduction(reduce, input, added.as_ref(), &output.desc()?),
            _ => Operation::contraction(&descs, added.as_ref(), &output.desc()?).semiring(semiring),
        };
        let operation = operation.compute(world.compute);
        let [(first, alpha), (second, beta)] = [world.scalar(dice), world.scalar(dice)];
        let scalars = &[first, second][..1 + usize::from(addend.is_some())];
        let inputs = factors.iter().chain(addend.iter().filter(|_| !in_place));
        let tensors = inputs.map(|input| input.array.to(device)).collect::<Result<Vec<_>, _>>()?;
        let (plan, mut result) = (operation.plan(device)?, output.array.to(device)?);
        if in_place {
            plan.run_in_place(&operands(&tensors), scalars, &mut result)?;
        } else {
            plan.run_into(&operands(&tensors), scalars, &mut result)?;
        }
        let want = |point: &[usize]| {
            let term =
                |point: &Vec<usize>| factors.iter().map(|f| f.at(point)).reduce(|a, b| join(product, a, b)).unwrap();
            let size = |point: &Vec<usize>| factors.iter().map(|factor| 1.0 + factor.at(point).norm()).product::<f64>();
            let (points, old) = (world.points(point, &summed), addend.as_ref().map_or(0.0.into(), |c| c.at(point)));
            let value = alpha * points.iter().map(term).reduce(sum).unwrap() + beta * old;
            (value, 4.0 * (points.iter().map(size).sum::<f64>() + old.norm()))
        };
        Ok(world
            .compare(&output, &written(&output.array, &result)?, want)
            .map_err(|why| format!("{operation:?}: {why}\n{plan}"))?)
    });
}

/// The trace of a ring of four matrices, whose one-element result needs intermediates of a whole matrix.
#[test]
fn toolkit_sliced_operations_and_semirings_agree_with_whole_ones() -> Checked {
    for device in crate::devices::devices() {
        let a = Array::dense(&[48, 48], DType::F32, Fill::Random, &mut fastrand::Rng::with_seed(4)).to(&device)?;
        let ring = [[0, 1], [1, 2], [2, 3], [3, 0]];
        let near = |got: Tensor, want: Tensor| {
            close(elements(&Array::of(&got).unwrap())[0], f64::from(want.to_vec::<f32>().unwrap()[0]).into(), 1e-2)
        };
        for semiring in [Semiring::MaxPlus, Semiring::MinPlus, Semiring::LogSumExp] {
            let einsum = Einsum::from_labels(&ring, None)?.semiring(semiring);
            let [whole, sliced] =
                [einsum.clone(), einsum.min_slices(3)].map(|e| e.plan(&vec![a.desc(); 4], &device).unwrap());
            assert!(sliced.slices() >= 3);
            near(sliced.run(&[&a, &a, &a, &a])?, whole.run(&[&a, &a, &a, &a])?)?;
        }
        let factors = ring.map(|modes| OperandDesc::new(a.desc(), &modes).unwrap().unary(Unary::Sin));
        let (c, scalars) = (Tensor::from_vec(vec![3.0f32], &[])?.to(&device)?, [0.5.into(), 2.into()]);
        let scalar = OperandDesc::new(c.desc(), &[])?;
        let operation = Operation::contraction(&factors, Some(&scalar), &scalar.clone().unary(Unary::Negate));
        let whole = operation.plan(&device)?;
        let limit = whole.peak_memory() * 2 / 3;
        let sliced = operation.memory_limit(limit).plan(&device)?;
        assert!(sliced.peak_memory() <= limit);
        near(sliced.run(&[&a, &a, &a, &a, &c], &scalars)?, whole.run(&[&a, &a, &a, &a, &c], &scalars)?)?;
    }
    Ok(())
}

#[test]
fn toolkit_a_zero_beta_never_reads_the_addend() -> Checked {
    for device in crate::devices::devices() {
        let [x, c] = [2.0, f32::NAN].map(|value| Tensor::from_vec(vec![value; 3], &[3]).unwrap().to(&device).unwrap());
        let vector = OperandDesc::new(x.desc(), &[0])?;
        let plan = Operation::contraction(&[vector.clone(), vector.clone()], Some(&vector), &vector).plan(&device)?;
        assert_eq!(plan.run(&[&x, &x, &c], &[2.into(), 0.into()])?.to_vec::<f32>()?, [8.0; 3]);
    }
    Ok(())
}

#[test]
fn toolkit_bad_operations_are_typed_errors() -> Checked {
    use DType::*;
    let cpu = Device::cpu();
    let of = |shape: &[usize], dtype, modes: &[i64]| {
        OperandDesc::new(TensorDesc::new(shape, dtype).unwrap(), modes).unwrap()
    };
    let vector = |dtype| of(&[2], dtype, &[0]);
    let pair = |dtype, join| Operation::elementwise(&[vector(dtype), vector(dtype)], &[join], &vector(dtype));
    for lacking in [
        Operation::permutation(&vector(I32).unary(Unary::Sqrt), &vector(I32)),
        Operation::permutation(&vector(C64).unary(Unary::Relu), &vector(C64)),
        Operation::permutation(&vector(C64), &vector(F32)),
        Operation::permutation(&vector(C64), &vector(C64)).compute(F32),
        Operation::contraction(&[vector(C64)], None, &vector(C64)).semiring(Semiring::MaxPlus),
        Operation::contraction(&[vector(I32)], None, &vector(I32)).semiring(Semiring::LogSumExp),
        Operation::reduction(Reduce::Mean, &vector(I32), None, &of(&[], I32, &[])),
        pair(I32, Binary::Divide),
        pair(Bool, Binary::Subtract),
        pair(C128, Binary::Max),
    ] {
        assert!(matches!(lacking.plan(&cpu), Err(Error::UnsupportedDType { .. })), "{lacking:?}");
    }
    let (x, matrix) = (vector(F32), of(&[2, 2], F32, &[0, 1]));
    for senseless in [
        Operation::permutation(&matrix, &x),
        Operation::permutation(&x, &of(&[2, 2], F32, &[0, 0])),
        Operation::contraction(&[x.clone(), x.clone()], None, &matrix),
        Operation::reduction(Reduce::Sum, &matrix, Some(&matrix), &x),
        Operation::reduction(Reduce::TopK(1), &matrix, None, &x),
    ] {
        assert!(matches!(senseless.plan(&cpu), Err(Error::Descriptor { .. })), "{senseless:?}");
    }
    assert!(matches!(Operation::permutation(&x, &of(&[3], F32, &[0])).plan(&cpu), Err(Error::Extent { .. })));
    assert!(matches!(Operation::permutation(&x, &of(&[1], F32, &[0])).plan(&cpu), Err(Error::OutputMismatch { .. })));
    assert!(matches!(Operation::contraction(&[], None, &x).plan(&cpu), Err(Error::InputCount { .. })));

    let (plan, a) = (pair(I32, Binary::Add).plan(&cpu)?, Tensor::from_vec(vec![1, 2], &[2])?);
    let ones = [Scalar::from(1); 2];
    assert!(matches!(plan.run(&[&a], &ones), Err(Error::InputCount { expected: 2, actual: 1, .. })));
    assert!(matches!(plan.run(&[&a, &a], &ones[..1]), Err(Error::ScalarCount { expected: 2, actual: 1, .. })));
    assert!(matches!(plan.run(&[&a, &a], &[0.5.into(); 2]), Err(Error::UnsupportedDType { .. })));
    assert!(matches!(plan.run(&[&a, &a.step_by(0, -1)?], &ones), Err(Error::OperandMismatch { operand: 1, .. })));
    assert!(matches!(plan.run_into(&[&a, &a], &ones, &mut a.clone()), Err(Error::OutputOverlapsInput { .. })));
    assert!(matches!(plan.run_in_place(&[&a], &ones, &mut a.scale(1)?), Err(Error::Descriptor { .. })));
    Ok(())
}

#[test]
fn toolkit_unary_operators_cost_no_step() -> Checked {
    let matrix = |modes: &[i64], unary| {
        Ok::<_, Error>(OperandDesc::new(TensorDesc::new(&[24, 24], DType::F32)?, modes)?.unary(unary))
    };
    let inputs = [matrix(&[0, 1], Unary::Exp)?, matrix(&[1, 0], Unary::Tanh)?];
    let (factors, output) = ([inputs[0].clone(), matrix(&[1, 2], Unary::Abs)?], matrix(&[0, 2], Unary::Relu)?);
    for device in crate::devices::devices() {
        for operation in [
            Operation::elementwise(&inputs, &[Binary::Add], &inputs[1]),
            Operation::contraction(&factors, Some(&output), &output),
        ] {
            let table = operation.plan(&device)?.to_string();
            assert_eq!(table.lines().filter(|line| line.contains("in0[")).count(), 1, "{table}");
            assert!(table.contains("→ out[") && !table.contains("t0["), "{table}");
        }
    }
    Ok(())
}

#[test]
fn toolkit_a_complex_sigmoid_saturates() -> Checked {
    let parts = [-100.0f32, 1.0, 100.0, 1.0].map(f32::to_ne_bytes);
    for device in crate::devices::devices() {
        let got = Tensor::from_bytes(parts.as_flattened(), &[2], DType::C64)?.to(&device)?.map(Unary::Sigmoid)?;
        for (part, want) in got.to_bytes()?.chunks(4).zip([0.0, 0.0, 1.0, 0.0]) {
            assert!((f32::from_ne_bytes(part.try_into()?) - want).abs() < 1e-6, "{part:?} on {device}");
        }
    }
    Ok(())
}
