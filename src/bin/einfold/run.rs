//! `einfold run`: files in, one contraction, a file or a printed tensor out.

use std::path::PathBuf;

use einfold::{Einsum, Operand, Precision, Semiring, Tensor, TensorDesc};

use crate::failure::{Outcome, note, say};
use crate::{devices, files, planner, show};

#[derive(clap::Args)]
pub struct Args {
    /// auto, cpu, cuda[:N] or wgpu[:N]; unless given, EINFOLD_DEVICE or else auto
    #[arg(long)]
    device: Option<String>,
    /// What stands for the sum and the product: max-plus, min-plus, max-times or log-sum-exp
    #[arg(long, default_value = "sum-product", value_parser = semiring)]
    semiring: Semiring,
    /// Refuse to broadcast an extent of 1 against another extent
    #[arg(long)]
    strict: bool,
    /// Let tensor cores round f32 factors to TF32
    #[arg(long)]
    tf32: bool,
    /// Print the plan on stderr before it runs
    #[arg(long)]
    show_plan: bool,
    /// Write the result to this .npy or .safetensors file, whole or not at all, instead of printing it
    #[arg(short, long, value_name = "OUT.npy")]
    output: Option<PathBuf>,
    /// An einsum expression, such as 'ij,jk->ik'; quote it, or the shell takes the `>`
    #[arg(value_name = "EXPR")]
    expression: String,
    /// One for each term: a .npy, .npz or .safetensors file, or FILE:NAME for one member of an archive
    #[arg(value_name = "FILE")]
    operands: Vec<PathBuf>,
    #[command(flatten)]
    planner: planner::Flags,
}

fn semiring(name: &str) -> Result<Semiring, String> {
    let names = || Semiring::ALL.iter().map(|semiring| semiring.name()).collect::<Vec<_>>().join(", ");
    Semiring::from_name(name).ok_or_else(|| format!("use one of {}", names()))
}

pub fn main(args: &Args) -> Outcome {
    let precision = if args.tf32 { Precision::Tf32 } else { Precision::Full };
    let einsum = Einsum::parse(&args.expression)?.strict(args.strict).precision(precision).semiring(args.semiring);
    let einsum = args.planner.apply(einsum)?;
    let operands: Vec<Tensor> = args.operands.iter().map(|path| files::read_tensor(path)).collect::<Outcome<_>>()?;
    let descs: Vec<TensorDesc> = operands.iter().map(Tensor::desc).collect();

    let device = devices::open(args.device.as_deref())?;
    let plan = einsum.plan(&descs, &device)?;
    if let Some(path) = &args.output {
        files::check_destination(path, plan.output_desc().dtype())?;
    }
    if args.show_plan {
        note(&plan);
    }

    let operands: Vec<Tensor> = operands.into_iter().map(|operand| operand.to(&device)).collect::<Result<_, _>>()?;
    let result = plan.run(&operands.iter().map(|operand| operand as &dyn Operand).collect::<Vec<_>>())?;
    drop(operands);
    match &args.output {
        Some(path) => files::write_tensor(path, &result),
        None => say(show::tensor(&result)?),
    }
}
