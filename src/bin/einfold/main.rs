//! The `einfold` program. It uses the library's public API alone.

mod bench;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod calibrate;
mod devices;
mod eval;
mod failure;
mod files;
mod job;
mod network;
mod operands;
mod plan;
mod planner;
mod run;
mod values;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Contracts tensors written in einsum notation, on the CPU, CUDA or wgpu.
#[derive(Parser)]
#[command(name = "einfold", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Contract tensors that are stored in files
    Run(run::Args),
    /// Evaluate a formula, with functions, sums and any reduction between its products
    Eval(eval::Args),
    /// Show how a contraction would be done, or find an order for a network
    Plan(plan::Args),
    /// Time a contraction or a suite of them, and check the results
    Bench(bench::Args),
    /// Time kernels on a GPU, and store a profile with prices for it
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    Calibrate(calibrate::Args),
    /// List the devices, and say why a backend has none
    Devices,
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Run(args) => run::main(&args),
        Command::Eval(args) => eval::main(&args),
        Command::Plan(args) => plan::main(&args),
        Command::Bench(args) => bench::main(&args),
        #[cfg(any(feature = "cuda", feature = "wgpu"))]
        Command::Calibrate(args) => calibrate::main(&args),
        Command::Devices => devices::main(),
    };
    outcome.map_or_else(
        |failure| {
            if !matches!(failure, failure::Failure::ClosedPipe) {
                failure::note(format_args!("error: {failure}"));
            }
            ExitCode::from(failure.status())
        },
        |()| ExitCode::SUCCESS,
    )
}
