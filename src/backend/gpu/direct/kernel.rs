//! The kernel of a spread.

use super::{Spread, THREADS, widest};
use crate::backend::gpu::kernel::{Builder, Expr, Unroll, Value, read, write};
use crate::backend::gpu::registers::{Cursor, Walk, footprint};
use crate::backend::gpu::{Launch, Limits};
use crate::program::{Access, Step};
use crate::types::Strides;

/// With several parts, `step` stores to the workspace, where each part has its own result.
pub(super) fn build(step: &Step, spread: &Spread, limits: &Limits) -> Launch {
    let large = step.outputs().saturating_mul(spread.parts) > 1 << 30 || step.terms() > 1 << 30;
    let b = Builder::new(super::family(step), THREADS, limits.wide_indices && (large || Builder::needs_wide(step)));
    body(&b, step, spread, limits);
    b.finish(spread.blocks(step) * spread.parts)
}

fn body<'a>(b: &Builder, step: &'a Step, spread: &Spread, limits: &Limits) {
    let (kept, blocks) = (0..step.kept, spread.blocks(step));
    let (part, block) = if spread.parts > 1 { b.block().div_rem_param(blocks) } else { (b.index(0), b.block()) };
    let (lane, column) = match (spread.across, spread.terms_first) {
        (1, _) => (b.index(0), b.thread()),
        (across, true) => (b.thread() % across, b.thread() / across),
        (_, false) => b.thread().div_rem(spread.along),
    };
    let (item, last) = (block * spread.along + column, b.param(spread.tiling.items(&kept) - 1));
    let cursor = Cursor::new(b, &spread.tiling, false).at(&kept, item.min(last));

    let walk = |access: &'a Access| cursor.walk(b.tensor(access), b.index(0), &access.strides, widest(access));
    let footprints: Vec<Strides> = (0..step.inputs.len()).map(|input| footprint(step, input)).collect();
    let gathered = |(input, footprint)| cursor.walk_through_lookups(step, input, footprint, widest);
    let mut inputs: Vec<Walk<'_, '_>> = footprints.iter().map(|it| &it[..]).enumerate().map(gathered).collect();
    inputs.iter_mut().zip(&step.inputs).for_each(|(walk, input)| walk.set_prologue(input, step.compute));
    let late: Vec<_> = step.epilogue.inputs.iter().map(|input| walk(&input.access)).collect();
    let output = match spread.parts {
        1 => walk(&step.output),
        _ => {
            let widest = widest(&step.output).min(1 << step.outputs().trailing_zeros());
            cursor.walk(b.tensor(&step.output), part * b.param(step.outputs()), &step.output.strides, widest)
        }
    };

    let totals = match spread.tiling.items(&(step.kept..step.extents.len())) {
        1 => cursor.accumulate(step, &inputs, None),
        _ => own_terms(b, step, spread, &cursor, &inputs, (part, lane)),
    };
    let totals = merge_threads(b, step, spread, limits, totals, (lane, column));
    let finish = |total, elements| b.epilogue(step, b.settled(step, total), elements);
    cursor.store(step.kept, item.le(last) & lane.equals(0), (&output, &late), &totals, finish);
}

/// Reduces the terms that fall to this thread.
fn own_terms<'b>(
    b: &'b Builder,
    step: &Step,
    spread: &Spread,
    cursor: &Cursor<'b, '_>,
    inputs: &[Walk<'b, '_>],
    (part, lane): (Expr<'b>, Expr<'b>),
) -> Vec<Value<'b>> {
    // To fit more blocks, the compiler would wait for a turn's loads a few at a time.
    b.resident_blocks(1);
    let reduced = step.kept..step.extents.len();
    let start = part * b.param(spread.chunk);
    let end = (start + b.param(spread.chunk)).min(b.param(spread.tiling.items(&reduced)));
    // Threads beyond the last whole row have no terms.
    let first = if spread.along * spread.across < THREADS {
        lane.lt(spread.across).select(start + lane, end)
    } else {
        start + lane
    };
    let variables = cursor.totals(step);
    b.stride(first, end, spread.across * spread.unroll, Unroll::By(1), |at| {
        let mut totals = read(&variables);
        for turn in 0..spread.unroll {
            let item = at + turn * spread.across;
            let cursor = cursor.at(&reduced, if turn == 0 { item } else { item.min(end - 1) });
            let counts = cursor.inside(&reduced) & if turn == 0 { b.boolean(true) } else { item.lt(end) };
            let merged = cursor.accumulate(step, inputs, Some(totals.clone()));
            totals = merged.into_iter().zip(totals).map(|(new, old)| new.or_else(counts, old)).collect();
        }
        write(&variables, totals);
    });
    read(&variables)
}

/// Merges the totals of the threads that share outputs, neighbours first. Lane 0 gets the result.
fn merge_threads<'b>(
    b: &'b Builder,
    step: &Step,
    spread: &Spread,
    limits: &Limits,
    mut totals: Vec<Value<'b>>,
    (lane, column): (Expr<'b>, Expr<'b>),
) -> Vec<Value<'b>> {
    let shuffled = spread.shuffled(limits);
    for round in 0..shuffled.ilog2() {
        totals.iter_mut().for_each(|total| *total = total.merge(step.reducer, total.shuffle_xor(1 << round)));
    }
    let rows = spread.across / shuffled;
    if rows == 1 {
        return totals;
    }
    let shared = b.workgroup(step.compute, totals.len() * rows * spread.along);
    let (row, leads) = (lane / shuffled, (lane % shuffled).equals(0));
    let (row_step, column_step) = if spread.terms_first { (1, rows) } else { (spread.along, 1) };
    let slot = |total: usize, row: Expr<'b>| column * column_step + row * row_step + total * rows * spread.along;
    b.when(leads & row.lt(rows), || {
        totals.iter().enumerate().for_each(|(at, &total)| shared.set(slot(at, row), total))
    });
    for half in (0..rows.next_power_of_two().ilog2()).map(|round| 1usize << round) {
        b.barrier();
        b.when(leads & (row % (2 * half)).equals(0) & row.lt(rows - half), || {
            for at in 0..totals.len() {
                let merged = shared.get(slot(at, row)).merge(step.reducer, shared.get(slot(at, row + half)));
                shared.set(slot(at, row), merged);
            }
        });
    }
    // Only lane 0 reads, and it wrote these itself.
    let first = lane.equals(0);
    (0..totals.len()).map(|at| shared.load_if(first, slot(at, b.index(0)), 1)[0]).collect()
}
