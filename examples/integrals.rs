//! Transforms two-electron integrals from atomic to molecular orbitals. Written as one expression the work is N⁸; the
//! planner finds the four quarter transforms, which take N⁵.
//!
//! `cargo run --release --example integrals [DEVICE]`

use einfold::{Device, Einsum, Error, Tensor, contract};

const ORBITALS: usize = 32;

fn main() -> Result<(), Error> {
    let device: Device = std::env::args().nth(1).as_deref().unwrap_or("auto").parse()?;
    let n = ORBITALS;
    let digits = |at: usize| [at / (n * n * n), at / (n * n) % n, at / n % n, at % n];
    let atomic: Vec<f64> = (0..n.pow(4)).map(|at| repulsion(digits(at))).collect();
    // The Hückel orbitals of a chain, which are orthonormal.
    let span = (n + 1) as f64;
    let coefficient = |site: usize, orbital: usize| {
        (2.0 / span).sqrt() * (std::f64::consts::PI * ((site + 1) * (orbital + 1)) as f64 / span).sin()
    };
    let c = Tensor::from_vec((0..n * n).map(|at| coefficient(at / n, at % n)).collect(), &[n, n])?.to(&device)?;
    let g = Tensor::from_vec(atomic.clone(), &[n; 4])?.to(&device)?;

    let descs = [c.desc(), c.desc(), g.desc(), c.desc(), c.desc()];
    let plan = Einsum::parse("pi,qj,pqrs,rk,sl->ijkl")?.plan(&descs, &device)?;
    println!("{plan}");
    let molecular = plan.run(&[&c, &c, &g, &c, &c])?;

    // An orthogonal transform keeps the norm and both traces.
    let invariants = |x: &Tensor| [contract("ijkl,ijkl", &[x, x]), contract("iijj", &[x]), contract("ijji", &[x])];
    for (before, after) in invariants(&g).into_iter().zip(invariants(&molecular)) {
        let (before, after) = (before?.to_vec::<f64>()?[0], after?.to_vec::<f64>()?[0]);
        assert!((before - after).abs() < 1e-11 * before.abs(), "{before} became {after}");
    }
    // A few elements, by the definition.
    let elements = molecular.to_vec::<f64>()?;
    let table: Vec<f64> = c.to_vec()?;
    for at in [0, n * n + 1, 2 * n.pow(3) + 5 * n * n + 4 * n + 7, n.pow(4) - 1] {
        let weight = |sites: [usize; 4]| {
            sites.iter().zip(digits(at)).map(|(site, orbital)| table[site * n + orbital]).product::<f64>()
        };
        let want: f64 = atomic.iter().enumerate().map(|(sites, integral)| integral * weight(digits(sites))).sum();
        println!("{:?} = {:.12}", digits(at), elements[at]);
        assert!((elements[at] - want).abs() < 1e-11, "the definition gives {want}");
    }
    Ok(())
}

/// A model of (pq|rs) on a chain of sites: two overlaps, and a softened Coulomb law between their centres.
fn repulsion(sites: [usize; 4]) -> f64 {
    let [p, q, r, s] = sites.map(|site| site as f64);
    (-0.5 * ((p - q).powi(2) + (r - s).powi(2))).exp() / (0.5 * (p + q - r - s)).hypot(1.0)
}
