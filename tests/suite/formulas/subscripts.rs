//! Gathers, scatters, windows and sparse operands: at sizes, in dtypes and with faults that random formulas leave out.

use einfold::{DType, Device, Error, Formula, Operand, SparseTensor, Tensor, TensorDesc, contract};

use crate::devices::{device, devices, is_alone};

pub(super) fn run(formula: &Formula, tensors: &[(&str, &Tensor)], device: &Device) -> einfold::Result<Tensor> {
    let moved = tensors.iter().map(|tensor| tensor.1.to(device)).collect::<einfold::Result<Vec<_>>>()?;
    let named: Vec<_> = tensors.iter().zip(&moved).map(|(it, moved)| (it.0, moved as &dyn Operand)).collect();
    Ok(formula.run(&named, &[])?.remove(0))
}

pub(super) fn vector<T: einfold::Element>(values: &[T]) -> Tensor {
    Tensor::from_vec(values.to_vec(), &[values.len()]).unwrap()
}

/// Small whole numbers, whose sums are exact in any order.
pub(super) fn whole(shape: &[usize], rng: &mut fastrand::Rng) -> Tensor {
    Tensor::from_vec((0..shape.iter().product()).map(|_| f32::from(rng.i8(-2..=2))).collect(), shape).unwrap()
}

fn plan(formula: Formula, tensors: &[(&str, &[usize], DType)]) -> einfold::FormulaPlan {
    let descs: Vec<_> =
        tensors.iter().map(|(name, shape, dtype)| (*name, TensorDesc::new(shape, *dtype).unwrap())).collect();
    // Each thread has a workspace of its own.
    formula.plan(&descs, &Device::cpu_with_threads(16).unwrap()).unwrap()
}

#[test]
fn bags_of_every_width_are_exact() {
    let (rng, bag) = (&mut fastrand::Rng::with_seed(2), Formula::parse("Y[b,d] = sum[s](T[ids[b,s],d])").unwrap());
    // These take every width of the CPU's kernel.
    for (width, dtype) in [(96 + 64 + 13, DType::F32), (48 + 16, DType::F64), (96 + 48, DType::F32), (44, DType::F32)] {
        let (table, ids) = (whole(&[50, width], rng), Vec::from_iter((0..40 * 70).map(|_| rng.u32(..50))));
        let rows = table.to_vec::<f32>().unwrap();
        let sum = |own: &[u32], d: usize| own.iter().map(|&id| rows[id as usize * width + d]).sum::<f32>();
        let expected: Vec<f32> = ids.chunks(70).flat_map(|own| (0..width).map(move |d| sum(own, d))).collect();
        let (table, ids) = (table.cast(dtype).unwrap(), vector(&ids).reshape(&[40, 70]).unwrap());
        let sums = run(&bag, &[("T", &table), ("ids", &ids)], &Device::cpu()).unwrap();
        assert_eq!(sums.cast(DType::F32).unwrap().to_vec::<f32>().unwrap(), expected);
    }
}

#[test]
fn long_skewed_scatters_and_gathers_are_exact() {
    let (rng, nodes, edges) = (&mut fastrand::Rng::with_seed(1), 300, 70_001);
    let passing = Formula::parse("Y[dst[e]:n, f] = w[e] * X[src[e],f]").unwrap().extent("n", nodes);
    let scores = Formula::parse("y[f] = sum[e](X[dst[e],f] * X[src[e],f])").unwrap();
    for width in [1, 5, 600] {
        let edges = edges / width.min(50);
        // One target has half of the entries, which fill chunks of every level, and one has none.
        let dst: Vec<i32> = (0..edges).map(|_| if rng.bool() { 7 } else { rng.i32(1..nodes as i32) }).collect();
        let src: Vec<u32> = (0..edges).map(|_| rng.u32(..nodes as u32)).collect();
        let (x, w) = (whole(&[nodes, width], rng), whole(&[edges], rng));
        let (rows, weights) = (x.to_vec::<f32>().unwrap(), w.to_vec::<f32>().unwrap());
        let (mut sums, mut dots) = (vec![0.0; nodes * width], vec![0.0; width]);
        for (edge, column) in (0..edges).flat_map(|edge| (0..width).map(move |column| (edge, column))) {
            let [to, from] = [dst[edge] as usize, src[edge] as usize].map(|node| node * width + column);
            sums[to] += weights[edge] * rows[from];
            dots[column] += rows[to] * rows[from];
        }
        let tensors = [("X", &x), ("src", &vector(&src)), ("dst", &vector(&dst)), ("w", &w)];
        for device in devices() {
            assert!(run(&passing, &tensors, &device).unwrap().to_vec::<f32>().unwrap() == sums, "{device}, {width}");
            assert_eq!(run(&scores, &tensors[..3], &device).unwrap().to_vec::<f32>().unwrap(), dots, "{device}");
        }
    }
}

#[test]
fn a_scatter_has_the_same_bits_in_every_run_and_on_any_threads() {
    let rng = &mut fastrand::Rng::with_seed(2);
    let dst = vector(&(0..60_000).map(|_| rng.i32(0..40)).collect::<Vec<_>>());
    let x = Tensor::from_vec((0..240_000).map(|_| rng.f32()).collect(), &[60_000, 4]).unwrap();
    let formula = Formula::parse("Y[dst[e]:n, f] = X[e,f]").unwrap().extent("n", 40);
    let bits = |device: &Device| {
        let plan = formula.plan(&[("X", x.desc()), ("dst", dst.desc())], device).unwrap();
        plan.run(&[&x.to(device).unwrap(), &dst.to(device).unwrap()], &[]).unwrap()[0].to_bytes().unwrap()
    };
    devices().iter().for_each(|device| assert_eq!(bits(device), bits(device)));
    let [one, three] = [1, 3].map(|threads| bits(&Device::cpu_with_threads(threads).unwrap()));
    assert_eq!(one, three);
}

#[test]
fn a_bad_position_gives_zero_or_is_dropped_and_is_reported_once() {
    let formula = Formula::parse("y[i] = where(i < 9, x[i], x[from[i]]) + x[from[i]]; z[to[i]:i] = x[i]").unwrap();
    for device in devices().into_iter().filter(is_alone) {
        let on = |tensor: Tensor| tensor.to(&device).unwrap();
        let (x, fine) = (on(vector(&[1f32, 2.0, 4.0])), on(vector(&[2, 2, 0])));
        let plan = formula.plan(&[("x", x.desc()), ("from", fine.desc()), ("to", fine.desc())], &device).unwrap();
        for (stray, in_gather) in [(3, true), (i32::MIN, true), (i32::MAX, false), (-1, false)] {
            let bad = on(vector(&[2, stray, 0]));
            let (mut y, mut z) = (on(vector(&[9f32; 3])), on(vector(&[9f32; 3])));
            let positions: [&dyn Operand; 3] = if in_gather { [&x, &bad, &fine] } else { [&x, &fine, &bad] };
            let error =
                plan.run_into(&positions, &[], &mut [&mut y, &mut z]).and_then(|()| device.synchronize()).unwrap_err();
            let (subscript, tensor) = if in_gather { ("from[i]", "x") } else { ("to[i]", "z") };
            assert_eq!(
                error.to_string(),
                format!("`{subscript}` gives position {stray}, but axis 0 of {tensor} has extent 3")
            );
            let want = if in_gather { [[5.0, 2.0, 5.0], [4.0, 0.0, 3.0]] } else { [[5.0, 6.0, 5.0], [4.0, 0.0, 1.0]] };
            assert_eq!([y, z].map(|result| result.to_vec::<f32>().unwrap()), want);
        }
        // Without a read, the error comes from a run after the bad one has ended.
        let bad = on(vector(&[0, 5, 0]));
        let late = plan.run(&[&x, &bad, &fine], &[]).and_then(|_| device.pending()?.wait());
        assert!(matches!(
            late.and_then(|()| plan.run(&[&x, &fine, &fine], &[])),
            Err(Error::Position { position: 5, .. })
        ));
        assert_eq!(plan.run(&[&x, &fine, &fine], &[]).unwrap()[0].to_vec::<f32>().unwrap(), [5.0, 6.0, 5.0]);
    }
}

#[test]
fn other_dtypes_and_computed_positions() {
    let (ids, x) = (vector(&[255u8, 0, 255]), vector(&(0..257).collect::<Vec<i32>>()));
    let z = Tensor::from_bytes(bytemuck::cast_slice(&[1f32, 2.0, 3.0, -4.0]), &[2], DType::C64).unwrap().conj();
    for (text, want) in [
        // A subscript is exact, whatever the dtype of its positions.
        ("y[t] = x[ids[t] + 1]", &[256.0, 1.0, 256.0][..]),
        ("y[t] = x[256 - ids[t]] + x[x[ids[t]]]", &[256.0, 256.0, 256.0]),
        ("low[t] = ids[t] == 0; at[t] = i32(low[t]); y[at[t]:t] = ids[t]", &[510.0, 0.0, 0.0]),
        ("at[t] = i32(ids[t] > 0); y[at[t]:t] = ids[t] > 0", &[0.0, 2.0, 0.0]),
        ("best = argmax[t](ids[t] - 1); y[t] = pad(x[best[] - t], -7) + 0 * ids[t]", &[1.0, 0.0, -7.0]),
        ("at[t] = i32(ids[t] > 0); s[at[t]:k] = z[at[t]] * 1j; y[k] = real(s[k]) + 0 * real(z[k])", &[2.0, -8.0]),
    ] {
        let formula = Formula::parse(text).unwrap();
        let mut tensors = vec![("ids", &ids), ("x", &x), ("z", &z)];
        tensors.retain(|tensor| formula.operands().contains(&tensor.0.into()));
        for device in devices().into_iter().filter(|device| device.supports(DType::I64)) {
            let result = run(&formula, &tensors, &device).unwrap().cast(DType::F32).unwrap();
            assert_eq!(result.to_vec::<f32>().unwrap(), want, "{text} on {device}");
        }
    }
}

#[test]
fn no_gathered_or_unfolded_copy_is_stored() {
    let (f32, i64) = (DType::F32, DType::I64);
    let edges =
        [("X", &[1000, 64][..], f32), ("w", &[500_000], f32), ("src", &[500_000], i64), ("dst", &[500_000], i64)];
    for text in ["Y[dst[e]:n, f] = w[e] * X[src[e],f]", "S[e] = w[e] * sum[f](X[dst[e],f] * X[src[e],f])"] {
        let formula = Formula::parse(text).unwrap();
        let plan = plan(if text.contains(":n") { formula.extent("n", 1000) } else { formula }, &edges);
        assert!(plan.peak_memory() < 3 << 20, "{plan}");
    }
    let text = "Y[n,y,x,o] = relu(sum[r,s,c](pad(X[n, y+r-2, x+s-2, c], 0) * W[o,r,s,c]))";
    let formula = Formula::parse(text).unwrap().extent("y", 64).extent("x", 64);
    let convolution = plan(formula, &[("X", &[32, 64, 64, 32], f32), ("W", &[32, 5, 5, 32], f32)]);
    assert!(convolution.peak_memory() < 2 * 32 * 64 * 64 * 32 * 4, "{convolution}");
}

#[test]
fn a_subscript_past_a_binding_is_refused_with_its_cause() {
    let Some(device) = device("wgpu") else { return };
    let descs =
        [("X", DType::F32), ("I", DType::I32)].map(|(name, it)| (name, TensorDesc::new(&[1 << 29], it).unwrap()));
    for (text, operands) in [("y[e] = X[I[e]]", 2), ("y[I[n]:e] = X[n]", 2), ("y[e] = pad(X[e - 1], 0)", 1)] {
        let formula = Formula::parse(text).unwrap().extent("e", 1 << 29);
        let error = formula.plan(&descs[..operands], &device).unwrap_err();
        assert!(error.to_string().contains("more memory than the device can bind"), "{text}: {error}");
    }
}

#[test]
fn a_sparse_operand_gives_the_dense_result() {
    let rng = &mut fastrand::Rng::with_seed(3);
    // The last two entries share a place, and row 1 has none.
    let (starts, columns, values) =
        (vector(&[0, 2, 2, 5]), vector(&[2, 0, 1, 2, 2]), vector(&[1f32, 2.0, 3.0, 4.0, 5.0]));
    let dense = Tensor::from_vec(vec![2f32, 0.0, 1.0, 0.0, 0.0, 0.0, 0.0, 3.0, 9.0], &[3, 3]).unwrap();
    let (b, narrow) = (whole(&[3, 3], rng), whole(&[1, 3], rng).cast(DType::I16).unwrap());
    for device in devices() {
        let on = |tensor: &Tensor| tensor.to(&device).unwrap();
        let sparse = SparseTensor::csr([3, 3], &on(&starts), &on(&columns), &on(&values)).unwrap();
        for expression in ["ij,jk,lk", "ij,ij,ij->", "ii,jk,ik->kj", "...j,kj,jl->l...", "ij,kl,mk->jlim"] {
            let got = sparse.contract(expression, &[&on(&b), &on(&narrow)]).unwrap();
            let want = contract(expression, &[&dense, &b, &narrow]).unwrap();
            assert_eq!((got.shape(), got.to_vec::<f32>()), (want.shape(), want.to_vec::<f32>()), "{expression}");
        }
    }
    for (outcome, cause) in [
        (SparseTensor::csr([3, 3], &vector(&[0, 3, 2, 5]), &columns, &values), "must rise from 0 to 5"),
        (SparseTensor::csr([2, 3], &starts, &columns, &values), "a vector of 3 integers"),
        (SparseTensor::coo(&[3], std::slice::from_ref(&values), &values), "a vector of 5 integers"),
        (SparseTensor::coo(&[3, 3], std::slice::from_ref(&columns), &values), "2 of positions are needed"),
    ] {
        assert!(outcome.unwrap_err().to_string().contains(cause), "{cause}");
    }
    let short = SparseTensor::coo(&[2], &[columns], &values).unwrap();
    assert!(matches!(short.contract("i->i", &[]), Err(Error::Position { position: 2, extent: 2, .. })));
}
