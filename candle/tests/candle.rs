//! einfold's contractions and gradients beside those that candle composes from its own operations.
#![cfg(feature = "candle-0-11")]

use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, D, DType, Device, Result, Storage, Tensor, Var};
use einfold_candle::einfold::{Einsum, Error};
use einfold_candle::{Contraction, cause, einsum};
use fastrand::Rng;

/// The CPU and, with the feature `cuda`, a card on each of candle's two kinds of stream.
fn devices() -> Vec<Device> {
    let cards = [Device::new_cuda, Device::new_cuda_with_stream].into_iter().filter(|_| cfg!(feature = "cuda"));
    [Device::Cpu].into_iter().chain(cards.map(|open| open(0).unwrap())).collect()
}

fn random(rng: &mut Rng, shape: &[usize], device: &Device) -> Tensor {
    let values: Vec<f64> = (0..shape.iter().product()).map(|_| rng.f64() * 2.0 - 1.0).collect();
    Tensor::from_vec(values, shape, device).unwrap()
}

fn values(tensor: &Tensor) -> Vec<f64> {
    tensor.to_device(&Device::Cpu).unwrap().to_dtype(DType::F64).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

#[track_caller]
fn assert_close(ours: &Tensor, theirs: &Tensor, tolerance: f64, what: &str) {
    assert_eq!((ours.dims(), ours.dtype()), (theirs.dims(), theirs.dtype()), "{what}");
    let (ours, theirs) = (values(ours), values(theirs));
    let bound = tolerance * theirs.iter().fold(0.0, |most: f64, value| most.max(value.abs()));
    assert!(ours.iter().zip(&theirs).all(|(x, y)| (x - y).abs() <= bound), "{what}: {ours:?} is not {theirs:?}");
}

/// A layer of attention with two heads, and a bilinear classifier of rank 3 on its mean.
struct Model([Var; 6]);

impl Model {
    fn new(dtype: DType, device: &Device) -> Model {
        let shapes: [&[usize]; 6] = [&[6, 2, 4], &[6, 2, 4], &[6, 2, 4], &[2, 4, 3], &[6, 3], &[3, 3]];
        let mut rng = Rng::with_seed(1);
        Model(shapes.map(|shape| Var::from_tensor(&random(&mut rng, shape, device).to_dtype(dtype).unwrap()).unwrap()))
    }

    fn with_einfold(&self, x: &Tensor) -> Result<Tensor> {
        let [query, key, value, left, right, classes] = &self.0;
        let weights = softmax(&einsum("bsd,dhk,bte,ehk->bhst", &[x, query, x, key])?)?;
        let heads = einsum("bhst,btd,dhk->bhk", &[&weights, x, value])?.affine(0.2, 0.0)?.tanh()?;
        einsum("bhk,hkr,bsd,dr,rc->bc", &[&heads, left, x, right, classes])
    }

    fn with_candle(&self, x: &Tensor) -> Result<Tensor> {
        let ([query, key, value, left, right, classes], (batch, length, _)) = (&self.0, x.dims3()?);
        let project = |weight: &Tensor| {
            x.flatten_to(1)?
                .matmul(&weight.flatten_from(1)?)?
                .reshape((batch, length, 2, 4))?
                .transpose(1, 2)?
                .contiguous()
        };
        let weights = softmax(&project(query)?.matmul(&project(key)?.t()?)?)?;
        let heads = weights.matmul(&project(value)?)?.sum(2)?.affine(0.2, 0.0)?.tanh()?;
        (heads.flatten_from(1)?.matmul(&left.flatten_to(1)?)? * x.sum(1)?.matmul(right)?)?.matmul(classes)
    }
}

fn softmax(scores: &Tensor) -> Result<Tensor> {
    let powers = scores.broadcast_sub(&scores.max_keepdim(D::Minus1)?.detach())?.exp()?;
    powers.broadcast_div(&powers.sum_keepdim(D::Minus1)?)
}

#[test]
fn a_model_trains_and_has_candles_own_gradients_at_every_step() -> Result<()> {
    for device in devices() {
        for (dtype, tolerance) in [(DType::F64, 1e-10), (DType::F32, 1e-3)] {
            let (model, mut rng) = (Model::new(dtype, &device), Rng::with_seed(2));
            let x = random(&mut rng, &[12, 5, 6], &device).to_dtype(dtype)?;
            let labels: Vec<f64> = (0..36).map(|at| f64::from(at / 3 % 3 == at % 3)).collect();
            let labels = Tensor::from_vec(labels, (12, 3), &device)?.to_dtype(dtype)?;
            let entropy = |logits: Tensor| (softmax(&logits)?.log()? * &labels)?.sum(1)?.mean_all()?.neg();
            let mut losses = Vec::new();
            for step in 0..60 {
                let (ours, theirs) = (entropy(model.with_einfold(&x)?)?, entropy(model.with_candle(&x)?)?);
                assert_close(&ours, &theirs, tolerance, "the loss");
                let (gradients, expected) = (ours.backward()?, theirs.backward()?);
                for (at, weight) in model.0.iter().enumerate() {
                    let (gradient, what) =
                        (gradients.get(weight).unwrap(), format!("{device:?}, step {step}, weight {at}"));
                    assert_close(gradient, expected.get(weight).unwrap(), tolerance, &what);
                    weight.set(&weight.sub(&gradient.affine(0.3, 0.0)?)?)?;
                }
                losses.push(values(&ours)[0]);
            }
            assert!(losses[59] < 0.2 * losses[0], "{losses:?}");
        }
    }
    Ok(())
}

/// The contraction as a broadcast product over all labels, and a sum.
fn composed(terms: &[Vec<usize>], output: &[usize], extents: &[usize], operands: &[Tensor]) -> Result<Tensor> {
    let mut product = Tensor::ones((), DType::F64, operands[0].device())?;
    for (term, operand) in terms.iter().zip(operands) {
        let mut order: Vec<usize> = (0..term.len()).collect();
        order.sort_by_key(|&axis| term[axis]);
        let shape: Vec<usize> =
            (0..extents.len()).map(|label| if term.contains(&label) { extents[label] } else { 1 }).collect();
        product = product.broadcast_mul(&operand.permute(order)?.reshape(shape)?)?;
    }
    let order: Vec<usize> =
        output.iter().copied().chain((0..extents.len()).filter(|label| !output.contains(label))).collect();
    let shape: Vec<usize> = output.iter().map(|&label| extents[label]).collect();
    product.permute(order)?.reshape((shape.iter().product::<usize>(), ()))?.sum(1)?.reshape(shape)
}

#[test]
fn random_networks_of_views_match_candle_with_their_gradients() -> Result<()> {
    for device in devices() {
        let mut rng = Rng::with_seed(3);
        for _ in 0..if device.is_cpu() { 150 } else { 15 } {
            let extents: Vec<usize> = (0..4).map(|_| rng.usize(1..5)).collect();
            let some = |rng: &mut Rng, mut labels: Vec<usize>, least: usize| {
                rng.shuffle(&mut labels);
                labels[..rng.usize(least..=labels.len())].to_vec()
            };
            let terms: Vec<_> = (0..rng.usize(1..7)).map(|_| some(&mut rng, vec![0, 1, 2, 3], 1)).collect();
            let output = some(&mut rng, (0..4).filter(|label| terms.concat().contains(label)).collect(), 0);
            let (mut variables, mut operands) = (Vec::new(), Vec::new());
            for term in &terms {
                // A reversed order of axes, with a gap and an offset on one, which may also be broadcast.
                let shape: Vec<usize> = term.iter().map(|&label| extents[label]).collect();
                let mut stored: Vec<usize> = shape.iter().rev().copied().collect();
                let axis = rng.usize(..shape.len());
                let length = if rng.u8(..4) == 0 { 1 } else { stored[axis] };
                stored[axis] += 3;
                let variable = Var::from_tensor(&random(&mut rng, &stored, &device))?;
                let whole = if rng.u8(..4) == 0 { variable.detach() } else { variable.as_tensor().clone() };
                let reversed: Vec<usize> = (0..shape.len()).rev().collect();
                operands.push(whole.narrow(axis, rng.usize(..4), length)?.permute(reversed)?.broadcast_as(shape)?);
                variables.push(variable);
            }
            let spell = |term: &Vec<usize>| term.iter().map(|&label| ['a', 'b', 'c', 'd'][label]).collect::<String>();
            let expression = format!("{}->{}", terms.iter().map(spell).collect::<Vec<_>>().join(","), spell(&output));
            let ours = einsum(&expression, &operands.iter().collect::<Vec<_>>())?;
            let theirs = composed(&terms, &output, &extents, &operands)?;
            assert_close(&ours, &theirs, 1e-10, &expression);
            assert_eq!(ours.track_op(), theirs.track_op());
            let weights = random(&mut rng, ours.dims(), &device);
            let [ours, theirs] = [ours, theirs].map(|result| (result * &weights)?.sum_all()?.backward());
            let (ours, theirs) = (ours?, theirs?);
            for variable in &variables {
                assert_eq!(ours.get(variable).is_some(), theirs.get(variable).is_some(), "{expression}");
                ours.get(variable).zip(theirs.get(variable)).inspect(|(x, y)| assert_close(x, y, 1e-10, &expression));
            }
        }
    }
    Ok(())
}

#[test]
fn a_variable_may_repeat_and_threads_may_share_a_graph() -> Result<()> {
    for device in devices() {
        let a = Var::new(&[[1f64, 2.0], [3.0, 4.0]], &device)?;
        let trace = einsum("ij,jk,kl,li", &[&a, &a, &a, &a])?;
        let expected = a.matmul(&a)?.matmul(&a)?.t()?.affine(4.0, 0.0)?.detach();
        std::thread::scope(|scope| {
            for factor in [1.0, 2.0, 3.0] {
                let (trace, a, expected) = (&trace, &a, values(&expected));
                scope.spawn(move || {
                    for _ in 0..30 {
                        let gradients = trace.affine(factor, 0.0).unwrap().backward().unwrap();
                        assert!(values(gradients.get(a).unwrap()).iter().zip(&expected).all(|(x, y)| *x == factor * y));
                    }
                });
            }
        });
        assert_eq!(values(einsum("ii", &[&a])?.backward()?.get(&a).unwrap()), [1.0, 0.0, 0.0, 1.0]);
    }
    Ok(())
}

#[test]
fn every_shared_dtype_and_empty_tensors_are_operands() -> Result<()> {
    use DType::*;
    for device in devices() {
        let of = |dtype| Tensor::new(&[[1f32, 2.0], [3.0, 4.0]], &Device::Cpu)?.to_dtype(dtype)?.to_device(&device);
        for dtype in [U8, U32, I16, I32, I64, BF16, F16, F32, F64] {
            let square = einsum("ij,jk", &[&of(dtype)?, &of(dtype)?])?;
            assert_eq!((square.dtype(), values(&square)), (dtype, vec![7.0, 10.0, 15.0, 22.0]));
            assert!(square.device().same_device(&device));
        }
        let square = einsum("ij,jk", &[&of(F8E4M3)?, &of(F8E4M3)?])?;
        assert_eq!((square.dtype(), values(&square)), (BF16, vec![7.0, 10.0, 15.0, 22.0]));
        let narrow = Var::from_tensor(&of(BF16)?)?;
        let mixed = einsum("ij,ij,ij", &[&narrow, &of(F32)?, &of(U8)?])?;
        assert_eq!((mixed.dtype(), values(&mixed)), (F32, vec![100.0]));
        let gradient = mixed.backward()?.remove(&narrow).unwrap();
        assert_eq!((gradient.dtype(), values(&gradient)), (BF16, vec![1.0, 4.0, 9.0, 16.0]));
        let none = of(F32)?.narrow(1, 2, 0)?;
        assert_eq!(values(&einsum("ij,kj", &[&none, &none])?), [0.0; 4]);
        assert_eq!(einsum("ij,ik->jk", &[&none, &of(F32)?])?.dims(), [0, 2]);
    }
    Ok(())
}

/// Products that are long enough for a read out of the stream's order to meet old values.
#[test]
fn work_keeps_its_place_among_candles_own() -> Result<()> {
    for device in devices() {
        let side = if device.is_cpu() { 32 } else { 2048 };
        let (ones, product) =
            (Tensor::ones((side, side), DType::F32, &device)?, Contraction::new("ij,jk".parse().unwrap()));
        let mut x = ones.clone();
        for _ in 0..10 {
            let theirs = x.matmul(&ones)?.affine(1.0 / side as f64, 1.0)?;
            x = product.apply(&[&theirs, &ones])?.affine(1.0 / side as f64, 1.0)?;
        }
        assert_eq!([x.min_all()?, x.max_all()?].map(|it| values(&it)[0]), [21.0; 2]);
    }
    Ok(())
}

#[test]
fn bad_calls_are_errors_that_name_their_cause() -> Result<()> {
    let x = Tensor::ones((2, 3), DType::F32, &Device::Cpu)?;
    let error = einsum("ij,jk", &[&x, &x]).unwrap_err();
    assert!(matches!(cause(&error), Some(Error::Extent { .. })) && error.to_string().contains("label j has extent 3"));
    assert!(matches!(cause(&einsum("ij", &[]).unwrap_err()), Some(Error::InputCount { .. })));
    assert!(matches!(cause(&einsum("i→j", &[&x]).unwrap_err()), Some(Error::Expression { .. })));
    let tight = Contraction::new(Einsum::parse("ij,kj,kl,ml->im").unwrap().memory_limit(0));
    assert!(matches!(cause(&tight.apply(&[&x; 4]).unwrap_err()), Some(Error::MemoryLimit { .. })));
    let packed = Tensor::from_storage(Storage::Cpu(CpuStorage::F4(vec![0])), 2, BackpropOp::none(), false);
    assert!(einsum("i", &[&packed]).unwrap_err().to_string().contains("unsupported dtype F4"));
    let short = Tensor::from_storage(Storage::Cpu(CpuStorage::F32(vec![0.0; 5])), (2, 3), BackpropOp::none(), false);
    assert!(einsum("ij->", &[&short]).unwrap_err().to_string().contains("its storage holds 5"));
    for card in &devices()[1..] {
        assert!(einsum("ij,ij", &[&x, &x.to_device(card)?]).unwrap_err().to_string().contains("device mismatch"));
    }
    Ok(())
}

#[test]
fn an_error_shows_its_message_and_the_call() -> Result<()> {
    let x = Tensor::ones((2, 3), DType::F32, &Device::Cpu)?;
    let message = |expression| einsum(expression, &[&x, &x]).unwrap_err().to_string();
    assert!(message("ij,jk->il").contains("no operand\n    ij,jk->il\n"), "{}", message("ij,jk->il"));
    assert!(message("ij,jk->ik").contains("in einsum ij,jk->ik of f32[2, 3], f32[2, 3]"), "{}", message("ij,jk->ik"));
    Ok(())
}

#[test]
fn a_loss_that_uses_gradients_has_candles_own_gradients() -> Result<()> {
    for device in devices() {
        let rng = &mut Rng::with_seed(9);
        let [x, w, v] = [[3, 4], [4, 5], [5, 2]].map(|shape| Var::from_tensor(&random(rng, &shape, &device)).unwrap());
        let penalised = |y: Tensor| {
            let first = y.tanh()?.sum_all()?.backward()?;
            let penalty = |of: &Var| first.get(of).unwrap().sqr()?.sum_all();
            (y.sum_all()? + penalty(&x)? + penalty(&v)?)?.backward()
        };
        let theirs = penalised(x.matmul(&w)?.matmul(&v)?)?;
        let ours = penalised(einsum("bo,op->bp", &[&einsum("bi,io->bo", &[&x, &w])?, &v])?)?;
        for var in [&x, &w, &v] {
            assert_close(ours.get(var).unwrap(), theirs.get(var).unwrap(), 1e-4, "a gradient with a penalty");
        }
        // candle cuts its graph between two operations, so one contraction of all three is held against the gradient itself.
        let first = einsum("bi,io,op->", &[&x, &w, &v])?.backward()?;
        let ours = first.get(&x).unwrap().sqr()?.sum_all()?.backward()?;
        let theirs = w.matmul(&v)?.sum(1)?.broadcast_as((3, 4))?.sqr()?.sum_all()?.backward()?;
        for var in [&w, &v] {
            assert_close(ours.get(var).unwrap(), theirs.get(var).unwrap(), 1e-4, "a second derivative");
        }
    }
    Ok(())
}

#[test]
fn threads_that_set_variables_and_threads_that_contract_them_all_finish() -> Result<()> {
    let [a, b] = [(); 2].map(|()| Var::ones((2, 2), DType::F32, &Device::Cpu).unwrap());
    let ones = &a.copy()?.detach();
    std::thread::scope(|scope| {
        for (first, second) in [(&a, &b), (&b, &a)] {
            let check = move |_| assert_eq!(values(&einsum("ij,jk->", &[first, second]).unwrap()), [8.0]);
            scope.spawn(move || (0..20_000).for_each(check));
            scope.spawn(move || (0..100_000).for_each(|_| first.set(ones).unwrap()));
        }
    });
    Ok(())
}
