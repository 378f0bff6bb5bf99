//! The time to parse, to order and to plan networks of 1,000 and of 10,000 operands, on one thread.

use std::time::Instant;

use einfold::{DType, Device, Einsum, Result, TensorDesc};

/// The least milliseconds of three calls.
fn milliseconds<T>(call: impl Fn() -> Result<T>) -> Result<f64> {
    (0..3).try_fold(f64::INFINITY, |least, _| {
        let start = Instant::now();
        call().map(|_| least.min(1e3 * start.elapsed().as_secs_f64()))
    })
}

/// The terms of a lattice with open boundaries.
fn lattice(rows: u32, columns: u32) -> Vec<String> {
    let site = |at: u32| {
        let (row, column) = (at / columns, at % columns);
        let bonds = [
            (column + 1 < columns).then(|| 2 * at),
            (column > 0).then(|| 2 * at - 2),
            (row + 1 < rows).then(|| 2 * at + 1),
            (row > 0).then(|| 2 * (at - columns) + 1),
        ];
        bonds.into_iter().flatten().filter_map(|bond| char::from_u32(0x4E00 + bond)).collect()
    };
    (0..rows * columns).map(site).collect()
}

fn main() -> Result<()> {
    println!("lattice    parse ms  order ms   plan ms");
    for (rows, columns) in [(1000, 1), (10_000, 1), (100, 10), (1000, 10)] {
        let terms = lattice(rows, columns);
        let shapes: Vec<Vec<usize>> = terms.iter().map(|term| vec![2; term.chars().count()]).collect();
        let descs = shapes.iter().map(|shape| TensorDesc::new(shape, DType::F32)).collect::<Result<Vec<_>>>()?;
        let text = terms.join(",");
        let (einsum, parse) = (Einsum::parse(&text)?, milliseconds(|| Einsum::parse(&text))?);
        let order = milliseconds(|| einsum.find_order(&shapes))?;
        let plan = milliseconds(|| einsum.plan(&descs, &Device::cpu()))?;
        println!("{:9} {parse:9.2} {order:9.1} {plan:9.1}", format!("{rows}×{columns}"));
    }
    Ok(())
}
