//! The flags that steer the planner, which `plan` and `run` share.

use std::path::PathBuf;
use std::time::Duration;

use einfold::{Einsum, Objective, Order, Plan, Search};

use crate::failure::{Failure, Outcome, note};
use crate::{files, values};

const SLOWDOWN_TO_WARN: f64 = 1000.0;
/// Opening a GPU and compiling its kernels takes tenths of a second, in which one core does this many multiply-adds.
pub const SMALL_JOB: f64 = 2e9;

#[derive(clap::Args)]
#[command(next_help_heading = "Planner")]
pub struct Flags {
    /// The most bytes of intermediates and workspace, such as 512MiB [default: half the device's memory]
    #[arg(long, value_name = "BYTES", value_parser = values::size)]
    pub memory_limit: Option<usize>,
    /// Slice labels down to extent 1 until no step's result has more elements than this
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    pub max_elements: Option<u64>,
    /// Slice until there are at least this many slices
    #[arg(long, value_name = "N")]
    pub min_slices: Option<u64>,
    /// Search for an order for this long
    #[arg(long, value_name = "SECONDS", value_parser = seconds, conflicts_with = "trials")]
    time: Option<Duration>,
    /// Search for a fixed amount of work, which gives the same order on any number of threads
    #[arg(long, value_name = "N")]
    trials: Option<u64>,
    /// The threads of the search [default: EINFOLD_NUM_THREADS, OMP_NUM_THREADS or one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// The seed of the search
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// What to minimise [default: time on a device, flops without one]
    #[arg(long, value_enum)]
    objective: Option<Goal>,
    /// Use the order and the slicing that `plan --save` wrote
    #[arg(long, value_name = "FILE", conflicts_with_all = ["time", "trials", "path"])]
    order: Option<PathBuf>,
    /// Use this path in opt_einsum's form, such as '[(1, 2), (0, 1)]'
    #[arg(long, conflicts_with_all = ["time", "trials"])]
    path: Option<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Goal {
    Flops,
    Size,
    Time,
}

fn seconds(text: &str) -> Result<Duration, String> {
    let time = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.ok_or_else(|| "type a number of seconds, such as 10 or 0.5".to_owned())
}

/// Says on stderr if the limits have made `plan` very much slower.
pub fn warn_if_slow(plan: &Plan) {
    if plan.slowdown() > SLOWDOWN_TO_WARN {
        let (times, seconds) = (plan.slowdown(), plan.modelled_seconds());
        note(format_args!(
            "warning: slicing to keep the limits makes this run {times:.1e} times longer, about {seconds:.1e} s; \
             raise --memory-limit, or search for a better order with --time"
        ));
    }
}

impl Flags {
    /// Whether so many `runs` of `einsum`, to which these flags were applied, are too little work to repay opening a GPU.
    /// Nor does an expression that will be refused repay it.
    pub fn is_small(&self, einsum: &Einsum, shapes: &[&[usize]], runs: f64) -> bool {
        // A search would be made twice, and what a memory limit costs is known only on a device.
        let is_plain = self.time.is_none() && self.trials.is_none() && self.memory_limit.is_none();
        is_plain && einsum.find_order(shapes).ok().is_none_or(|order| runs * order.log2_flops().exp2() < SMALL_JOB)
    }

    pub fn apply(&self, mut einsum: Einsum) -> Outcome<Einsum> {
        if let Some(bytes) = self.memory_limit {
            einsum = einsum.memory_limit(bytes);
        }
        if let Some(elements) = self.max_elements {
            einsum = einsum.max_elements(elements);
        }
        if let Some(search) = self.time.map(Search::time).or(self.trials.map(Search::trials)) {
            einsum =
                einsum.search(self.threads.map_or(search, |threads| search.threads(threads.into())).seed(self.seed));
        }
        if let Some(goal) = self.objective {
            einsum = einsum.objective(match goal {
                Goal::Flops => Objective::Flops,
                Goal::Size => Objective::Size,
                Goal::Time => Objective::Time,
            });
        }
        if let Some(file) = &self.order {
            let order = Order::from_json(&files::read_text(file)?);
            einsum = einsum.order(&order.map_err(|error| Failure::from(error).about(file.display()))?);
        }
        if let Some(path) = &self.path {
            let json = path.replace('(', "[").replace(')', "]").replace(' ', "").replace(",]", "]");
            let advice = |_| Failure::bad_input("type a path as a list of steps, such as '[(1, 2), (0, 1)]'");
            einsum = einsum.path(&serde_json::from_str::<Vec<Vec<usize>>>(&json).map_err(advice)?);
        }
        Ok(einsum.min_slices(self.min_slices.unwrap_or(0)))
    }
}
