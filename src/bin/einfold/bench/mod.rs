//! `einfold bench`: the warm time of an expression or of each case of a suite, with its result checked.

mod check;
mod labels;
mod operands;

use std::path::Path;
use std::time::{Duration, Instant};

use einfold::{DType, Device, Einsum, Operand, Plan, Precision, Tensor, TensorDesc};

use crate::failure::{Failure, Outcome, note, say};
use crate::{devices, files, network, values};
use operands::Normals;

/// A graphics driver lowers the clock of a GPU that is mostly idle, as it is while operands are made and checked. This
/// much work on each case keeps it at the clock that steady use gets, and that CUDA always has.
const GRAPHICS_WARM_UP: Duration = Duration::from_millis(600);

#[derive(clap::Args)]
pub struct Args {
    /// An einsum expression; or a JSON list of cases, each with "id", "expr", "shapes" and "dtype"
    #[arg(value_name = "EXPR|SUITE.json")]
    subject: String,
    #[command(flatten)]
    operands: crate::operands::Flags,
    /// auto, cpu, cuda[:N] or wgpu[:N]; unless given, EINFOLD_DEVICE or else auto
    #[arg(long)]
    device: Option<String>,
    /// Print one JSON object a case instead of a table
    #[arg(long)]
    json: bool,
    /// Use this dtype in place of each case's own: f8e4m3, f8e5m2, f16, bf16, f32, f64, c64 or c128, or NumPy's name for one
    #[arg(long, value_parser = values::dtype)]
    dtype: Option<DType>,
    /// Run only these cases: each is a whole id, or else a part of some
    #[arg(long, value_name = "ID,...", value_delimiter = ',')]
    only: Vec<String>,
    /// Time the best few kernels for each step while planning
    #[arg(long)]
    tune: bool,
    /// Let tensor cores round f32 factors to TF32, and check to that accuracy
    #[arg(long)]
    tf32: bool,
    /// Print each plan on stderr
    #[arg(long)]
    show_plan: bool,
}

#[derive(serde::Deserialize)]
struct Case {
    id: String,
    expr: String,
    shapes: Vec<Vec<usize>>,
    dtype: Option<String>,
}

impl Case {
    fn dtype(&self, args: &Args) -> Outcome<DType> {
        args.dtype.map_or_else(|| values::dtype(self.dtype.as_deref().unwrap_or("f32")).map_err(Failure::BadInput), Ok)
    }
}

/// What is printed of a case that gave the right result.
#[derive(serde::Serialize)]
struct Row<'a> {
    id: &'a str,
    seconds: f64,
    dtype: &'static str,
    /// The operands and the result, each counted once.
    bytes: usize,
    planning_seconds: f64,
    /// The worst error in the sample, as a share of its bound.
    error: f64,
    families: Vec<&'static str>,
}

pub fn main(args: &Args) -> Outcome {
    let cases = read_suite(args)?;
    let device =
        devices::open(args.device.as_deref(), cases.iter().filter_map(|case| case.dtype(args).ok()), &|| false)?;
    let width = cases.iter().map(|case| case.id.chars().count()).max().unwrap_or(0).clamp(4, 60);
    if !args.json {
        say(format_args!("{device}: {}", device.description()))?;
        say(format_args!("{:width$}  dtype  microseconds     GB/s  plan ms  error/bound  kernel families", "case"))?;
    }
    let mut statuses = Vec::new();
    for case in &cases {
        match measure(case, args, &device) {
            Ok(row) if args.json => say(serde_json::json!(row))?,
            Ok(Row { id, seconds, dtype, bytes, planning_seconds, error, families }) => say(format_args!(
                "{id:width$}  {dtype:5}  {:12.1}  {:7.1}  {:7.1}  {error:11.3}  {}",
                seconds * 1e6,
                bytes as f64 / seconds / 1e9,
                planning_seconds * 1e3,
                families.join(" "),
            ))?,
            Err(failure) => {
                note(format_args!("FAILED {}: {failure}", case.id));
                statuses.push(failure.status());
            }
        }
    }
    let summary = format!("{} of {} cases failed", statuses.len(), cases.len());
    match statuses.iter().min() {
        None => Ok(()),
        Some(1) => Err(Failure::Other(summary)),
        Some(_) => Err(Failure::BadInput(summary)),
    }
}

/// The cases of the suite, or the one case of an expression.
fn read_cases(args: &Args) -> Outcome<Vec<Case>> {
    let subject = &args.subject;
    if network::is_file(subject) || (args.operands.is_empty() && Path::new(subject).exists()) {
        if !args.operands.is_empty() {
            return Err(Failure::bad_input("a suite has its own shapes; drop --shapes, sizes and files"));
        }
        let text = files::read_json(Path::new(subject))?;
        return serde_json::from_str(&text).map_err(|error| Failure::bad_input(error).about(subject));
    }
    let operands = args.operands.read(subject)?;
    let dtypes: Option<Vec<DType>> = operands.iter().map(|operand| operand.file_dtype()).collect();
    let shapes = operands.iter().map(|operand| operand.shape().to_vec()).collect();
    let common = |dtypes: Vec<DType>| match dtypes[..] {
        [first, ..] if dtypes.iter().all(|&other| other == first) => first,
        _ => DType::promote(dtypes),
    };
    let dtype = dtypes.map(|dtypes| common(dtypes).to_string());
    Ok(vec![Case { id: subject.clone(), expr: subject.clone(), shapes, dtype }])
}

fn read_suite(args: &Args) -> Outcome<Vec<Case>> {
    let mut cases = read_cases(args)?;
    let mut wanted = Vec::new();
    for pattern in &args.only {
        let is_whole = cases.iter().any(|case| case.id == *pattern);
        let ids = cases.iter().map(|case| &case.id).filter(|&id| id == pattern || (!is_whole && id.contains(pattern)));
        let before = wanted.len();
        wanted.extend(ids.cloned());
        if wanted.len() == before {
            return Err(Failure::bad_input(format!("no case is named {pattern:?}")));
        }
    }
    cases.retain(|case| args.only.is_empty() || wanted.contains(&case.id));
    Ok(cases)
}

fn measure<'a>(case: &'a Case, args: &Args, device: &Device) -> Outcome<Row<'a>> {
    let dtype = case.dtype(args)?;
    let normals = Normals::new(dtype)?;
    let descs: Vec<TensorDesc> =
        case.shapes.iter().map(|shape| TensorDesc::new(shape, dtype)).collect::<Result<_, _>>()?;
    let precision = if args.tf32 { Precision::Tf32 } else { Precision::Full };

    let start = Instant::now();
    let plan = Einsum::parse(&case.expr)?.precision(precision).tune(args.tune).plan(&descs, device)?;
    let planning_seconds = start.elapsed().as_secs_f64();
    if args.show_plan {
        note(format_args!("{}: {plan}", case.id));
    }

    let draw = |(index, desc): (usize, &TensorDesc)| normals.tensor(index, desc.shape());
    let on_host: Vec<Tensor> = descs.iter().enumerate().map(draw).collect::<Outcome<_>>()?;
    // On the CPU too, operands lie in memory that einfold allocated: on huge pages, as NumPy's own do.
    let place = |operand: &Tensor| {
        if device.is_cpu() { operand.to(device)?.cast(dtype) } else { operand.to(device) }
    };
    let on_device: Vec<Tensor> = on_host.iter().map(place).collect::<Result<_, _>>()?;
    let (seconds, result) = median_seconds(&plan, &on_device.iter().map(|x| x as &dyn Operand).collect::<Vec<_>>())?;
    let error = check::worst_error(&case.expr, &on_host, &normals, &result, precision)?;
    let bytes = descs.iter().chain([&result.desc()]).map(|desc| desc.len() * desc.dtype().size()).sum();
    Ok(Row { id: &case.id, seconds, dtype: dtype.name(), bytes, planning_seconds, error, families: plan.families() })
}

/// The median of five batches of about 10 ms after two warm-up calls, as `compare.py` times the peers; and the result
/// of the last call.
fn median_seconds(plan: &Plan, operands: &[&dyn Operand]) -> Outcome<(f64, Tensor)> {
    let batch = |calls: u32| -> Outcome<(f64, Tensor)> {
        let start = Instant::now();
        let mut result = plan.run(operands)?;
        for _ in 1..calls {
            result = plan.run(operands)?;
        }
        plan.device().synchronize()?;
        Ok((start.elapsed().as_secs_f64() / f64::from(calls), result))
    };
    batch(1)?;
    let (start, calls) = (Instant::now(), ((0.01 / batch(1)?.0) as u32).clamp(1, 200));
    while plan.device().name().starts_with("wgpu") && start.elapsed() < GRAPHICS_WARM_UP {
        batch(calls)?;
    }
    let mut times = (0..4).map(|_| Ok(batch(calls)?.0)).collect::<Outcome<Vec<f64>>>()?;
    let (last, result) = batch(calls)?;
    times.push(last);
    times.sort_by(f64::total_cmp);
    Ok((times[2], result))
}
