//! Products whose loaders pad a factor or pick it. The last test needs a card.

use fastrand::Rng;

use super::super::hardware::Hardware;
use super::super::operation::Code;
use super::super::route::{Model, Route};
use super::super::{pack, tile};
use super::{assert_compiles, best, check_routes, codes, compiler};
use crate::program::{Access, Input, Lookup, Place, Positions, Step};
use crate::types::DType::{self, *};

/// The extent and the kind of a lookup, and the strides of its positions along some labels.
type LookedUp<'a> = (usize, Positions, &'a [(char, isize)]);

/// A product over axes with these labels and extents, of row-major tensors. In the first, `0`, `1` and so on are the axes of
/// the `lookups`.
fn product(terms: [&str; 3], axes: &[(char, usize)], lookups: &[LookedUp<'_>], dtype: DType) -> Step {
    let mut axes = axes.to_vec();
    axes.sort_by_key(|axis| !terms[2].contains(axis.0));
    let extent = |label: char| match label.to_digit(10) {
        Some(number) => lookups[number as usize].0,
        None => axes.iter().find(|axis| axis.0 == label).unwrap().1,
    };
    let stride = |term: &str, label| term.split_once(label).map_or(0, |it| it.1.chars().map(extent).product::<usize>());
    let access = |index: usize, dtype: DType, stride: &dyn Fn(char) -> isize| Access {
        place: Place::Argument(index),
        dtype,
        strides: axes.iter().map(|axis| stride(axis.0)).collect(),
        aligned: true,
    };
    let [a, b, c] = [0, 1, 2].map(|index| access(index, dtype, &|label| stride(terms[index], label) as isize));
    let mut step = Step::new(axes.iter().map(|axis| axis.1).collect(), terms[2].len(), [a, b].map(Input::plain), c);
    for (number, &(extent, kind, steps)) in lookups.iter().enumerate() {
        let along = |label: char| steps.iter().find(|step| step.0 == label).map_or(0, |step| step.1);
        step.inputs.push(Input::plain(access(3 + number, if extent % 2 == 0 { I32 } else { I64 }, &along)));
        let stride = stride(terms[0], (b'0' + number as u8).into()) as isize;
        step.lookups.push(Lookup { tensor: 0, positions: 2 + number, extent, stride, kind });
    }
    step.canonical(0)
}

/// A step that the host evaluates quickly.
pub(super) fn random_step(rng: &mut Rng) -> Step {
    std::iter::repeat_with(|| any_step(rng)).find(|step| step.outputs() * step.terms() <= 1 << 21).unwrap()
}

/// A convolution with channels last, the gradient of its filters, one with channels first, or a batch of picked matrices.
fn any_step(rng: &mut Rng) -> Step {
    let dtype = rng.choice([BF16, BF16, BF16, F16, F32, F64, C64]).unwrap();
    let mut draw = |sizes: &[usize]| *rng.choice(sizes).unwrap();
    let (c, o, form) = (draw(&[8, 32, 64, 136]), draw(&[8, 24, 64]), draw(&[0, 0, 1, 2, 3, 3]));
    if form == 3 {
        let axes = [('b', draw(&[2, 7])), ('m', draw(&[16, 50, 128])), ('k', c), ('n', draw(&[24, 64, 200]))];
        let picks = [(draw(&[2, 3]), Positions::Listed, &[('b', 1)][..])];
        return product([["0kn", "0nk"][draw(&[0, 1])], "bmk", "bmn"], &axes, &picks, dtype);
    }
    let axes = [('n', 2), ('y', draw(&[3, 8])), ('x', draw(&[8, 13, 32])), ('o', o), ('r', 2), ('s', 3), ('c', c)];
    let (stride, dilation) = (draw(&[1, 1, 2]) as isize, draw(&[1, 2]) as isize);
    let lookups = [
        (draw(&[3, 9]), Positions::Affine(-1), &[('y', 1), ('r', dilation)][..]),
        (draw(&[8, 14, 33]), Positions::Affine(-2), &[('x', stride), ('s', dilation)]),
    ];
    let terms = [["n01c", "orsc", "nyxo"], ["n01c", "nyxo", "orsc"], ["nc01", "ocrs", "noyx"]][form];
    product(terms, &axes, &lookups, if form == 2 && dtype.size() == 2 { F32 } else { dtype })
}

/// The best route, and some with random choices.
fn routes(model: &Model, step: &Step, rng: &mut Rng) -> Vec<Route> {
    let (packed, math) = (pack::pack(step, [false; 3]).unwrap(), tile::math(step, &model.hardware));
    let mut choice = |math| tile::tests::random_choice(step, math, &model.hardware, rng);
    let choices = math.into_iter().flat_map(|math| [math; 3]).map(&mut choice);
    choices.filter_map(|choice| model.tiled(&packed, choice)).chain([best(model, step.clone())]).collect()
}

#[test]
fn the_accelerator_pads_convolutions_and_follows_picks() {
    let model = Model::new(Hardware::example(90));
    let convolution = |stride: isize| {
        let axes = [('n', 64), ('y', 32), ('x', 32), ('o', 256), ('r', 3), ('s', 3), ('c', 64)];
        let along = [[('y', stride), ('r', 1)], [('x', stride), ('s', 1)]];
        let lookups = along.each_ref().map(|steps| (32 * stride as usize, Positions::Affine(-1), &steps[..]));
        product(["n01c", "orsc", "nyxo"], &axes, &lookups, BF16)
    };
    let axes = [('b', 200), ('m', 128), ('k', 1024), ('n', 512)];
    let picked = product(["0kn", "bmk", "bmn"], &axes, &[(16, Positions::Listed, &[('b', 1)])], F16);
    for step in [convolution(1), convolution(2), picked] {
        let route = best(&model, step);
        let kernels: Vec<Code> = codes(&model, &route).collect();
        assert!(kernels.len() == 1 && kernels[0].source().contains(super::TMA), "{route:?}");
    }
}

#[test]
fn kernels_with_lookups_compile() {
    let Some(compiler) = compiler() else { return };
    let rng = &mut Rng::with_seed(1);
    for arch in [80, 90, 90, 90] {
        let model = Model::new(Hardware::example(arch));
        for code in routes(&model, &random_step(rng), rng)[2..].iter().flat_map(|route| codes(&model, route)) {
            assert_compiles(&compiler, &code, arch);
        }
    }
}

#[test]
fn every_route_with_lookups_gives_the_exact_result() {
    check_routes(|model, _, rng| {
        let step = random_step(rng);
        let routes = routes(model, &step, rng);
        (step, routes)
    });
}
