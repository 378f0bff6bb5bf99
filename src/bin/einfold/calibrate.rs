//! `einfold calibrate`: times kernels on a GPU, fits a profile to the timings, and stores it.

use std::path::PathBuf;
use std::time::Duration;

use einfold::Timings;

use crate::failure::{Failure, Outcome, note, say};
use crate::{devices, files};

#[derive(clap::Args)]
pub struct Args {
    /// cuda[:N] or wgpu[:N]; unless given, EINFOLD_DEVICE or else auto
    #[arg(long)]
    device: Option<String>,
    /// About how long to compile and time kernels
    #[arg(long, default_value = "60", value_parser = seconds)]
    seconds: Duration,
    /// The seed of the random products that CUDA times
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Write the timings to this file
    #[arg(long, value_name = "FILE")]
    save_timings: Option<PathBuf>,
    /// Fit to these saved timings, and use no device
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with_all = ["device", "seconds", "seed"])]
    timings: Vec<PathBuf>,
    /// Write the profile to this file, and not where the device will find it
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

/// The timings of a longer calibration might not fit in a file that can be read again.
const MOST_SECONDS: f64 = 1800.0;

fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.trim().parse().ok().filter(|seconds| (0.0..=MOST_SECONDS).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or_else(|| format!("give a number from 0 to {MOST_SECONDS}"))
}

fn timings(args: &Args) -> Outcome<Timings> {
    let Some((first, others)) = args.timings.split_first() else {
        let device = devices::open(args.device.as_deref(), [], &|| false)?;
        if !device.is_cpu() {
            note(format_args!("timing kernels on {device}: {}", device.description()));
        }
        return Ok(Timings::measure(&device, args.seed, args.seconds)?);
    };
    let mut timings = Timings::load(first)?;
    for path in others {
        timings.merge(Timings::load(path)?).map_err(|error| Failure::from(error).about(path.display()))?;
    }
    Ok(timings)
}

pub fn main(args: &Args) -> Outcome {
    args.save_timings.iter().chain(&args.output).try_for_each(|path| files::check_writable(path))?;
    let timings = timings(args)?;
    args.save_timings.iter().try_for_each(|path| timings.save(path))?;
    let profile = timings.fit()?;
    let path = match &args.output {
        Some(path) => profile.save(path).map(|()| path.clone())?,
        None => profile.store()?,
    };
    say(format_args!("{profile}\nWrote {}", path.display()))
}
