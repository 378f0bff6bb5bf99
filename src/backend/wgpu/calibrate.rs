//! Measures an adapter's rates: each is the one at which the model would give the measured time of a step that it bounds.

use std::time::{Duration, Instant};

use super::{Wgpu, rates};
use crate::backend::gpu::tune::{alone, dense_step, times};
use crate::backend::profile::Profile;
use crate::backend::profile::timings::{Case, Fitted, SECONDS, Timings, rounded};
use crate::backend::{Backend, CompileOptions};
use crate::error::{Error, Result};
use crate::program::{CostModel, Group, Program, Step};
use crate::types::DType;

/// A step is made larger until it takes this long, beside which its launch is nothing.
const LONG_SECONDS: f64 = 5e-3;

/// The sides of the matrices that are tried. The last for a copy is 256 MiB, which no cache holds.
const COPY_SIDES: [usize; 4] = [1024, 2048, 4096, 8192];
const PRODUCT_SIDES: [usize; 6] = [128, 256, 512, 1024, 2048, 4096];

/// A driver raises the clock only under steady work, so a step runs for this long, or for its share of the time.
const STEADY: Duration = Duration::from_secs(1);

/// The column of the work that the model counts in a step: its modelled time, times the rate.
const WORK: &str = "work";

/// The modelled time of `step`, and the best of its measured ones within `time`.
fn timed(backend: &Wgpu, step: Step, time: Duration) -> Result<(f64, f64)> {
    let failed =
        || Error::Launch { device: backend.capabilities().name.clone(), log: "a timed step did not run".into() };
    let group = Group::single(step);
    let estimate = backend.estimate(&group).ok_or_else(failed)?;
    let program = Program { estimates: vec![estimate], ..alone(&group) };
    let ways = [Some(backend.compile(&program, CompileOptions { specialize: true, ..CompileOptions::default() })?)];
    let (start, mut best) = (Instant::now(), f64::INFINITY);
    while best.is_infinite() || start.elapsed() < time {
        best = best.min(times(backend, &program, &ways)?[0].ok_or_else(failed)?);
    }
    Ok((estimate.seconds, best))
}

/// Times a copy and two matrix products, for about `time` at most.
pub(crate) fn measure(backend: &Wgpu, time: Duration) -> Result<Timings> {
    let own = rates::profile(&backend.0.device.adapter_info(), &backend.0.limits);
    let (copy, product) = ([vec![0, 1], vec![0, 1]], [vec![0, 2], vec![2, 1], vec![0, 1]]);
    let probes = [
        ("bandwidth", &copy[..], &COPY_SIDES[..], DType::F32),
        ("flops_32", &product[..], &PRODUCT_SIDES[..], DType::F32),
        ("flops_64", &product[..], &PRODUCT_SIDES[..], DType::F64),
    ];
    let (lacked, mut cases) = (&backend.capabilities().unsupported, Vec::new());
    for (name, terms, sides, dtype) in probes {
        if lacked.iter().any(|&(lacked, _)| lacked == dtype) {
            continue;
        }
        let step = |side: usize| dense_step(terms, &vec![side; terms.len()], dtype);
        let mut at = 0;
        while at + 1 < sides.len() && timed(backend, step(sides[at]), Duration::ZERO)?.1 < LONG_SECONDS {
            at += 1;
        }
        let (modelled, seconds) = timed(backend, step(sides[at]), STEADY.min(time / probes.len() as u32))?;
        let row = vec![(SECONDS.to_owned(), seconds), (WORK.to_owned(), modelled * own.weights[name])];
        cases.push(Case::new(name.into(), &[row]));
    }
    Ok(Timings::new("wgpu", &own.device, cases))
}

/// The profile of the adapter that `timings` are of.
pub(crate) fn fit(timings: &Timings) -> Result<Fitted, String> {
    let (mut profile, mut report) =
        (Profile::new("wgpu", &timings.device, []), format!("The rates of {}", timings.device));
    for case in &timings.cases {
        let (unit, name) = match case.name.as_str() {
            name @ "bandwidth" => ("GB/s", name),
            name @ ("flops_32" | "flops_64") => ("GFLOP/s", name),
            name => return Err(format!("case `{name}` is no rate of wgpu's")),
        };
        let (seconds, work) = (case.positive(SECONDS)?, case.positive(WORK)?);
        let rate = rounded(case.rows.iter().map(|row| row[work] / row[seconds]).fold(0.0, f64::max));
        profile.weights.insert(name.into(), rate);
        report += &format!("\n  {name:<10}{:>10.1} {unit}", rate / 1e9);
    }
    if profile.weights.is_empty() {
        return Err("there are no timings".into());
    }
    Ok(Fitted { profile, report })
}
