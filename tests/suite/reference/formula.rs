//! Random formulas as trees, and their text. The engine sees only the text, and the oracle only the tree.

use einfold::DType;

use super::subscript::Subscript;
use super::{Array, Dice, Fill};

pub const INDICES: [&str; 5] = ["i", "j", "k", "row", "β"];

#[derive(Clone, Debug)]
pub enum Tree {
    Number(f64),
    /// The number that the run is given.
    Given,
    Index(usize),
    /// An element, and if it is padded its value outside.
    Element(Named, Vec<Subscript>, Option<Box<Tree>>),
    /// A function, or an operator in front of or between its operands.
    Call(&'static str, Vec<Tree>),
    Reduce(&'static str, Vec<usize>, Box<Tree>),
}

/// A tensor, by its number among its kind.
#[derive(Clone, Copy, Debug)]
pub enum Named {
    Operand(usize),
    Statement(usize),
}

#[derive(Debug)]
pub struct Statement {
    /// For each axis, the index whose extent it has, and the position at which a value is added.
    pub axes: Vec<(usize, Subscript)>,
    /// The indices of those positions.
    pub scope: Vec<usize>,
    pub tree: Tree,
}

#[derive(Debug)]
pub struct RandomFormula {
    /// By index.
    pub extents: Vec<usize>,
    pub operands: Vec<Array>,
    /// The operands that hold positions.
    pub positions: Vec<Array>,
    /// Whether one of those positions is still to be drawn out of range, and that position once it has been.
    pub wants_stray: bool,
    pub stray: Option<i128>,
    /// Whether it is a chain of gathers, scatters and sums of products, on operands with few axes. A value then often lacks
    /// an index that is summed or addressed, which the rewrites that move sums must allow for.
    pub is_linear: bool,
    pub statements: Vec<Statement>,
    pub results: Vec<usize>,
    pub given: f64,
    pub dtype: DType,
}

fn call<const N: usize>(name: &'static str, operands: [Tree; N]) -> Tree {
    Tree::Call(name, operands.into())
}

fn positive(tree: Tree) -> Tree {
    call("+", [call("abs", [tree]), Tree::Number(0.5)])
}

/// As in Python.
fn precedence(tree: &Tree) -> u8 {
    match tree {
        Tree::Call("-" | "~", operands) if operands.len() == 1 => 5,
        Tree::Number(value) if *value < 0.0 => 5,
        Tree::Call("<" | "<=" | "==" | "!=" | ">=" | ">", _) => 0,
        Tree::Call("|", _) => 1,
        Tree::Call("&", _) => 2,
        Tree::Call("+" | "-", _) => 3,
        Tree::Call("*" | "/", _) => 4,
        Tree::Call("**", _) => 6,
        _ => 7,
    }
}

fn list(indices: &[usize]) -> String {
    indices.iter().map(|&index| INDICES[index]).collect::<Vec<_>>().join(",")
}

/// With no more parentheses than it needs.
fn print(tree: &Tree, weakest: u8) -> String {
    let own = precedence(tree);
    let text = match tree {
        Tree::Number(value) => value.to_string(),
        Tree::Given => "gain".to_owned(),
        Tree::Index(index) => INDICES[*index].to_owned(),
        Tree::Element(Named::Statement(statement), subscripts, None) if subscripts.is_empty() => {
            format!("T{statement}")
        }
        Tree::Element(tensor, subscripts, outside) => {
            let subscripts = subscripts.iter().map(Subscript::to_string).collect::<Vec<_>>().join(", ");
            let element = match tensor {
                Named::Operand(operand) => format!("X{operand}[{subscripts}]"),
                Named::Statement(statement) => format!("T{statement}[{subscripts}]"),
            };
            outside.as_ref().map_or(element.clone(), |outside| format!("pad({element}, {})", print(outside, 0)))
        }
        Tree::Reduce(name, indices, inner) => format!("{name}[{}]({})", list(indices), print(inner, 0)),
        Tree::Call(name, operands) => match (&operands[..], own) {
            (_, 7) => format!("{name}({})", operands.iter().map(|it| print(it, 0)).collect::<Vec<_>>().join(", ")),
            ([only], _) => format!("{name}{}", print(only, own)),
            (_, 6) => format!("{}**{}", print(&operands[0], 7), print(&operands[1], 5)),
            _ => format!("{} {name} {}", print(&operands[0], own.max(1)), print(&operands[1], own + 1)),
        },
    };
    if own < weakest { format!("({text})") } else { text }
}

impl RandomFormula {
    /// If `wants_stray`, a gather or a scatter may leave its tensor.
    pub fn draw(dice: &mut Dice, wants_stray: bool) -> RandomFormula {
        let is_linear = dice.one_in(3);
        // Few distinct extents let a tensor be read under other indices.
        let sizes = match dice.between(0, 7) {
            0 => [dice.between(17, 40), dice.between(2, 9)],
            1 => [dice.between(0, 1), dice.between(1, 4)],
            _ => [dice.between(2, 7), dice.between(2, 5)],
        };
        let extents =
            (0..INDICES.len()).map(|index| if index < 2 { sizes[0] } else { dice.pick(&sizes).min(sizes[1].max(7)) });
        let mut formula = RandomFormula {
            extents: extents.collect(),
            operands: Vec::new(),
            positions: Vec::new(),
            wants_stray: wants_stray && !sizes.contains(&0),
            stray: None,
            is_linear,
            statements: Vec::new(),
            results: Vec::new(),
            given: dice.pick(&[0.375, -1.25, 2.0]),
            dtype: dice.pick(&[DType::F64, DType::F64, DType::F32, DType::F32, DType::F32, DType::BF16, DType::F16]),
        };
        for _ in 0..dice.between(1, 4) {
            let (count, depth) = (dice.between(0, 3), dice.between(1, 4));
            let scope = some(&[0, 1, 2, 3, 4], count, dice);
            let axes = formula.left_side(&scope, dice);
            let tree = if is_linear { formula.link(&scope, dice) } else { formula.real(&scope, depth, dice) };
            formula.statements.push(Statement { axes, scope, tree });
        }
        let last = formula.statements.len() - 1;
        formula.results = (0..=last).filter(|&statement| statement == last || dice.one_in(4)).collect();
        formula
    }

    pub fn text(&self) -> String {
        let axis = |(index, position): &(usize, Subscript)| match position.as_index() {
            Some(_) => position.to_string(),
            None => format!("{position}:{}", INDICES[*index]),
        };
        let line = |(at, Statement { axes, tree, .. }): (usize, &Statement)| {
            format!("T{at}[{}] = {}", axes.iter().map(axis).collect::<Vec<_>>().join(", "), print(tree, 0))
        };
        self.statements.iter().enumerate().map(line).collect::<Vec<_>>().join("\n")
    }

    pub fn shape(&self, tensor: Named) -> Vec<usize> {
        match tensor {
            Named::Operand(operand) => self.operands[operand].shape.clone(),
            Named::Statement(at) => self.statements[at].axes.iter().map(|axis| self.extents[axis.0]).collect(),
        }
    }

    /// One in so many choices is a computed subscript, where in most formulas it is one in `usual`.
    pub fn rarity(&self, usual: usize) -> usize {
        if self.is_linear { usual.div_ceil(3) } else { usual }
    }

    /// Indices from `scope` for axes of these extents, mostly distinct ones.
    fn subscripts(&self, shape: &[usize], scope: &[usize], dice: &mut Dice) -> Option<Vec<usize>> {
        let mut chosen = Vec::new();
        for &extent in shape {
            let mut fitting: Vec<usize> =
                scope.iter().copied().filter(|&index| self.extents[index] == extent).collect();
            dice.shuffle(&mut fitting);
            let unused = fitting.iter().find(|index| !chosen.contains(*index));
            chosen.push(*unused.or(fitting.first().filter(|_| dice.one_in(3)))?);
        }
        Some(chosen)
    }

    fn element(&mut self, scope: &[usize], dice: &mut Dice) -> Tree {
        let plain = |indices: Vec<usize>| indices.into_iter().map(Subscript::plain).collect::<Vec<_>>();
        let statements = (0..self.statements.len()).rev().map(|statement| (Named::Statement(statement), 2));
        let known: Vec<_> = statements.chain((0..self.operands.len()).map(|at| (Named::Operand(at), 5))).collect();
        // A statement with one reader has a cotangent that lacks the indices that its reader sums.
        let is_fresh = self.is_linear && !dice.one_in(4);
        for (tensor, rarity) in known.into_iter().filter(|_| !is_fresh) {
            if dice.one_in(8 * rarity) {
                return self.computed(tensor, scope, dice);
            }
            if let Some(indices) = self.subscripts(&self.shape(tensor), scope, dice).filter(|_| dice.one_in(rarity)) {
                return Tree::Element(tensor, plain(indices), None);
            }
        }
        let ranks = if self.is_linear { [0, 1, 1, 1, 1, 2, 2] } else { [0, 1, 2, 2, 2, 3, 3] };
        let (count, is_computed) = (dice.pick(&ranks), dice.one_in(self.rarity(8)));
        let indices = some(scope, count, dice);
        let margin = |dice: &mut Dice| if is_computed { dice.pick(&[0, 0, 1, 3, 9]) } else { 0 };
        let shape: Vec<usize> = indices.iter().map(|&index| self.extents[index] + margin(dice)).collect();
        let dtype = if self.dtype == DType::F32 && dice.one_in(30) { DType::F64 } else { self.dtype };
        self.operands.push(Array::scattered(&shape, dtype, Fill::Random, dice.between(0, 3) > 0, dice));
        let tensor = Named::Operand(self.operands.len() - 1);
        if is_computed { self.computed(tensor, scope, dice) } else { Tree::Element(tensor, plain(indices), None) }
    }

    /// An element with any kind of subscript.
    fn computed(&mut self, tensor: Named, scope: &[usize], dice: &mut Dice) -> Tree {
        let shape = self.shape(tensor);
        let is_padded = dice.one_in(3) || shape.contains(&0);
        let subscripts = shape.into_iter().map(|extent| self.subscript(extent, scope, is_padded, dice)).collect();
        let outside = is_padded.then(|| if dice.one_in(2) { Tree::Number(0.0) } else { self.real(scope, 0, dice) });
        Tree::Element(tensor, subscripts, outside.map(Box::new))
    }

    /// A link of a linear formula: the last statement times a few elements, summed over the indices that `scope` lacks.
    fn link(&mut self, scope: &[usize], dice: &mut Dice) -> Tree {
        let last = self.statements.len().checked_sub(1);
        let read: Vec<usize> = last.iter().flat_map(|&at| &self.statements[at].axes).map(|axis| axis.0).collect();
        let is_summed = |index: &usize| !scope.contains(index) && (read.contains(index) || dice.one_in(8));
        let summed: Vec<usize> = (0..INDICES.len()).filter(is_summed).collect();
        let wider = [scope, &summed].concat();
        let first = match last.map(Named::Statement) {
            Some(last) if dice.one_in(3) => self.computed(last, &wider, dice),
            Some(last) => Tree::Element(last, read.into_iter().map(Subscript::plain).collect(), None),
            None => self.element(&wider, dice),
        };
        let product = (0..dice.between(0, 2)).fold(first, |left, _| call("*", [left, self.element(&wider, dice)]));
        if summed.is_empty() { product } else { Tree::Reduce("sum", summed, Box::new(product)) }
    }

    fn condition(&mut self, scope: &[usize], depth: usize, dice: &mut Dice) -> Tree {
        let relation = dice.pick(&["<", "<=", "==", "!=", ">=", ">"]);
        match dice.between(0, 6) {
            0 if depth > 0 => call(dice.pick(&["&", "|"]), [0; 2].map(|_| self.condition(scope, depth - 1, dice))),
            1 if depth > 0 => call("~", [self.condition(scope, depth - 1, dice)]),
            2..=4 if !scope.is_empty() => {
                let [a, b] = [0; 2].map(|_| Tree::Index(dice.pick(scope)));
                call(relation, [a, if dice.one_in(2) { b } else { call("-", [b, Tree::Number(1.0)]) }])
            }
            _ => call(relation, [self.real(scope, depth.min(1), dice), Tree::Number(0.125)]),
        }
    }

    fn real(&mut self, scope: &[usize], depth: usize, dice: &mut Dice) -> Tree {
        if depth == 0 {
            return match dice.between(0, 15) {
                0 => Tree::Number(dice.pick(&[2.0, -0.75, 0.0, 1.0])),
                1 => Tree::Given,
                2 if !scope.is_empty() => call("/", [Tree::Index(dice.pick(scope)), Tree::Number(8.0)]),
                _ => self.element(scope, dice),
            };
        }
        let mut inner = |scope: &[usize], dice: &mut Dice| {
            let depth = if dice.one_in(3) { 0 } else { depth - 1 };
            self.real(scope, depth, dice)
        };
        let count = if scope.len() < 3 { dice.pick(&[1, 1, 2]) } else { 1 };
        let bound = some(&[0, 1, 2, 3, 4][..if scope.len() < 4 { 5 } else { 2 }], count, dice);
        let wider: Vec<usize> = scope.iter().filter(|index| !bound.contains(index)).chain(&bound).copied().collect();
        match dice.between(0, 19) {
            0..=3 => {
                let first = inner(&wider, dice);
                let product =
                    (0..dice.pick(&[1, 1, 1, 2, 3])).fold(first, |left, _| call("*", [left, inner(&wider, dice)]));
                let term = if dice.one_in(5) { call("-", [inner(&wider, dice), product]) } else { product };
                Tree::Reduce("sum", bound, Box::new(term))
            }
            4 | 5 => {
                let name = dice.pick(&["sum", "prod", "mean", "max", "min", "logsumexp"]);
                Tree::Reduce(name, bound, Box::new(inner(&wider, dice)))
            }
            6 if bound.len() == 1 => {
                Tree::Reduce(dice.pick(&["argmax", "argmin"]), bound, Box::new(inner(&wider, dice)))
            }
            7 | 8 if !scope.is_empty() => {
                let (along, scores) = (dice.pick(scope), inner(scope, dice));
                let mask = call("<=", [Tree::Index(along), Tree::Index(dice.pick(scope))]);
                let masked = call("where", [mask, scores.clone(), Tree::Number(f64::NEG_INFINITY)]);
                Tree::Reduce("softmax", vec![along], Box::new(if dice.one_in(2) { masked } else { scores }))
            }
            9 | 10 => {
                let names =
                    ["-", "abs", "exp", "sin", "cos", "tanh", "erf", "sigmoid", "relu", "silu", "gelu", "conj", "f32"];
                call(dice.pick(&names), [inner(scope, dice)])
            }
            11 => call(dice.pick(&["sqrt", "rsqrt", "log"]), [positive(inner(scope, dice))]),
            12 => call("/", [inner(scope, dice), positive(inner(scope, dice))]),
            13 => match dice.between(0, 2) {
                0 => call("**", [inner(scope, dice), Tree::Number(dice.pick(&[0.0, 1.0, 2.0, 2.0, 3.0]))]),
                1 => call("**", [positive(inner(scope, dice)), Tree::Number(dice.pick(&[-2.0, -0.5, 0.5, 1.5]))]),
                _ => call("**", [positive(inner(scope, dice)), inner(scope, dice)]),
            },
            14 => {
                let (a, b) = (inner(scope, dice), (!dice.one_in(3)).then(|| inner(scope, dice)));
                let condition = self.condition(scope, 2, dice);
                if let Some(b) = b { call("where", [condition, a, b]) } else { call("*", [condition, a]) }
            }
            _ => call(
                dice.pick(&["+", "+", "-", "-", "*", "*", "*", "maximum", "minimum"]),
                [0; 2].map(|_| inner(scope, dice)),
            ),
        }
    }
}

/// Up to `count` of `indices`, in any order.
pub fn some(indices: &[usize], count: usize, dice: &mut Dice) -> Vec<usize> {
    let mut indices = indices.to_vec();
    dice.shuffle(&mut indices);
    indices.truncate(count);
    indices
}
