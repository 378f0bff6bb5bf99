//! Extents, strides and offsets near overflow: a view is refused or lies inside its buffer, and planning never panics.

use crate::reference::Dice;
use einfold::{DType, Device, Einsum, ResultLayout, Tensor, TensorDesc, ViewMut};

const CAPACITY: usize = 64;

pub fn check(tape: &[u8]) {
    let dice = &mut Dice::new(0, tape);
    if dice.one_in(2) { plan(dice) } else { view(dice) }
}

/// A small number, or one near a power of two or its negative.
fn number(dice: &mut Dice) -> usize {
    match dice.between(0, 5) {
        0..=2 => dice.between(0, 8),
        3 => dice.between(0, 8).wrapping_neg(),
        4 => (1usize << dice.between(0, 63)).wrapping_add(dice.between(0, 2)).wrapping_sub(1),
        _ => (1usize << dice.between(0, 63)).wrapping_neg(),
    }
}

fn numbers(dice: &mut Dice, count: usize) -> Vec<usize> {
    (0..count).map(|_| number(dice)).collect()
}

fn strides(dice: &mut Dice, rank: usize) -> Vec<isize> {
    numbers(dice, rank).into_iter().map(|stride| stride as isize).collect()
}

/// Each element of the buffer holds its own position, so a view must read back as its positions.
fn view(dice: &mut Dice) {
    let buffer = Tensor::from_vec((0..CAPACITY as i32).collect(), &[CAPACITY]).unwrap();
    let mut view = buffer.clone();
    for _ in 0..dice.between(1, 6) {
        let (rank, axis) = (dice.between(0, 4), dice.between(0, 4));
        let next = match dice.between(0, 6) {
            0 => buffer.as_strided(&numbers(dice, rank), &strides(dice, rank), number(dice)),
            1 => view.slice(axis, number(dice)..=number(dice)),
            2 => view.step_by(axis, number(dice) as isize),
            3 => view.select(axis, number(dice)),
            4 => view.reshape(&numbers(dice, rank)),
            5 => view.broadcast(&numbers(dice, rank)),
            _ => view.permute(&numbers(dice, rank)),
        };
        view = next.unwrap_or(view);
        if view.desc().is_empty() {
            assert!(view.to_vec::<i32>().is_ok_and(|elements| elements.is_empty()));
            continue;
        }
        let axes =
            || view.shape().iter().zip(view.strides()).map(|(&extent, &stride)| (extent as i128, stride as i128));
        let end =
            |side: fn(i128, i128) -> i128| axes().map(|(extent, stride)| side((extent - 1) * stride, 0)).sum::<i128>();
        let origin = view.offset() as i128;
        assert!(origin + end(i128::min) >= 0 && origin + end(i128::max) < CAPACITY as i128);
        if view.desc().len() <= 512 {
            let positions = axes().fold(vec![origin], |outer, (extent, stride)| {
                outer.iter().flat_map(|start| (0..extent).map(move |at| start + at * stride)).collect()
            });
            assert!(view.to_vec::<i32>().unwrap().into_iter().map(i128::from).eq(positions.iter().copied()));
            accumulate(&view, &positions);
        }
    }
}

/// As an output, the same layout is refused, or each of its elements is written once and no other is.
fn accumulate(view: &Tensor, positions: &[i128]) {
    let mut sums = [1i32; CAPACITY];
    let mut output = ViewMut::strided(&mut sums, view.shape(), view.strides(), view.offset()).unwrap();
    let written = einfold::contract_into("...", &[view], 1, 1, &mut output).is_ok();
    for (position, sum) in sums.into_iter().enumerate() {
        let uses = positions.iter().filter(|&&used| written && used == position as i128).count();
        assert!(uses <= 1 && sum as usize == 1 + uses * position);
    }
}

fn plan(dice: &mut Dice) {
    let expression =
        dice.pick(&["ij,jk->ik", "ij,jk,kl->li", "ijk->kji", "iij->", "ijk,ikl->ijl", "i,j,k,l->", "ij,kl,ik,jl->"]);
    let (extents, dtype) = (numbers(dice, 4), dice.pick(DType::ALL));
    let mut desc = |term: &str| {
        let shape: Vec<usize> = term.bytes().map(|label| extents[usize::from(label - b'i')]).collect();
        match dice.between(0, 2) {
            0 => TensorDesc::new(&shape, dtype),
            1 => TensorDesc::strided(&shape, &vec![0; shape.len()], dtype),
            _ => TensorDesc::strided(&shape, &strides(dice, shape.len()), dtype),
        }
    };
    let (inputs, output) = expression.split_once("->").unwrap();
    let Ok(descs) = inputs.split(',').map(&mut desc).collect::<Result<Vec<_>, _>>() else { return };
    let layout = desc(output).map_or(ResultLayout::Free, ResultLayout::Like);
    match Einsum::parse(expression).unwrap().result_layout(layout).plan(&descs, &Device::cpu()) {
        Ok(plan) => assert!(plan.to_string().contains("peak memory")),
        Err(error) => assert!(!error.to_string().is_empty()),
    }
}
