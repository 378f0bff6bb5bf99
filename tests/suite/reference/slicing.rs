//! Options that make the planner slice a case, which must not change its result.

use einfold::{Device, Plan};

use super::{Case, Dice};

#[derive(Clone, Copy, Debug)]
pub enum Slicing {
    None,
    MemoryLimit(usize),
    MinSlices(u64),
}

impl Slicing {
    pub fn draw(dice: &mut Dice) -> Slicing {
        match dice.between(0, 3) {
            0 | 1 => Slicing::None,
            2 => Slicing::MemoryLimit(dice.pick(&[0, 64, 500, 4096, 30_000, 200_000])),
            _ => Slicing::MinSlices(dice.between(2, 12) as u64),
        }
    }

    /// As [`Case::check`], and checks that the plan keeps the limit.
    pub fn check(self, case: &Case, device: &Device) -> Result<Option<Plan>, String> {
        let verdict = case.check(device, |einsum| match self {
            Slicing::None => einsum,
            Slicing::MemoryLimit(bytes) => einsum.memory_limit(bytes),
            Slicing::MinSlices(slices) => einsum.min_slices(slices),
        });
        match (self, verdict) {
            (Slicing::MemoryLimit(bytes), Ok(Some(plan))) if plan.peak_memory() > bytes => {
                Err(format!("the peak passes the limit of {bytes}\n{case:?}\n{plan}"))
            }
            (_, verdict) => verdict.map_err(|fault| format!("{fault}\nslicing: {self:?}")),
        }
    }
}
