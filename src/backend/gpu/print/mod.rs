//! Kernels as text. This file walks the tree; a dialect spells what the languages do differently.

#[cfg(feature = "cuda")]
pub(crate) mod cuda;
#[cfg(feature = "wgpu")]
pub(crate) mod wgsl;

use super::kernel::{Id, Kernel, MatrixOp, Node, Op, Statement, Transfer, Ty};

/// An expression longer than this gets a name, which keeps lines readable and parsers' recursion shallow.
const INLINE_LENGTH: usize = 72;

/// How a loop gets unrolled.
enum Unrolling {
    /// By the compiler, after this line.
    Hint(String),
    /// By printing the body once for each turn, if the factor covers them all.
    #[cfg(feature = "wgpu")]
    WrittenOut,
}

/// Operands arrive as text that needs no parentheses, and expressions must leave so.
trait Dialect {
    fn constant(&mut self, ty: Ty, bits: u64) -> String;

    /// Any operator that is not the same infix symbol in both languages. `from` is the last operand's type.
    fn apply(&mut self, op: Op, ty: Ty, from: Ty, operands: &[&str]) -> String;

    fn shuffle_xor(&mut self, ty: Ty, value: &str, mask: usize) -> String;

    fn define(&self, mutable: bool, ty: Ty, name: &str, value: &str) -> String;

    /// Statements that define `name` as the vector of lanes, or as the lane if there is only one.
    fn load(&mut self, name: &str, transfer: &Transfer, index: &str, guard: Option<&str>) -> String;

    fn store(&mut self, transfer: &Transfer, index: &str, lanes: &[&str]) -> String;

    fn count(&mut self, transfer: &Transfer, index: &str) -> String;

    fn unroll(&self, factor: usize) -> Unrolling;

    fn barrier(&self) -> &'static str;

    /// `index` is that of the operation's submatrix, if it has one.
    fn matrix(&self, op: &MatrixOp, index: &str) -> String;
}

/// The statements of the kernel. They may use `thread`, `block`, and `p0`, `p1`, ... for the parameters.
fn body(kernel: &Kernel, dialect: &mut dyn Dialect) -> String {
    let mut printer = Printer { kernel, dialect, uses: uses(kernel), texts: Vec::new(), out: String::new() };
    printer.texts = (0..kernel.nodes.len()).map(|id| printer.leaf(id)).collect();
    printer.block(&kernel.body, 1);
    printer.out
}

#[derive(Clone, Copy, Default)]
struct Uses {
    count: usize,
    /// Whether any use lies past another statement, which may change what the node reads.
    distant: bool,
}

fn uses(kernel: &Kernel) -> Vec<Uses> {
    let mut uses = vec![Uses::default(); kernel.nodes.len()];
    // Each run of `Let`s, with the statement that ends it, is one stretch.
    let (mut stretch, mut stretches) = (0, vec![0; kernel.nodes.len()]);
    let mut note = |id: Id, distant: bool| {
        uses[id].count += 1;
        uses[id].distant |= distant;
    };
    Statement::walk(&kernel.body, &mut |statement| match statement {
        Statement::Let(id) => stretches[*id] = stretch,
        _ => {
            // A loop's header is evaluated again on each turn.
            let repeats = matches!(statement, Statement::Loop { .. });
            statement.operands().into_iter().for_each(|id| note(id, repeats || stretches[id] != stretch));
            stretch += 1;
        }
    });
    for (id, (_, node)) in kernel.nodes.iter().enumerate().rev() {
        if uses[id].count > 0 {
            for operand in node.operands() {
                uses[operand].count += 1;
                uses[operand].distant |= stretches[operand] != stretches[id];
            }
        }
    }
    uses
}

struct Printer<'a> {
    kernel: &'a Kernel,
    dialect: &'a mut dyn Dialect,
    uses: Vec<Uses>,
    /// How each node is written where it is used.
    texts: Vec<String>,
    out: String,
}

impl Printer<'_> {
    fn leaf(&mut self, id: Id) -> String {
        match self.kernel.nodes[id] {
            (ty, Node::Constant(bits)) if self.uses[id].count > 0 => self.dialect.constant(ty, bits),
            (_, Node::Parameter(number)) => format!("p{number}"),
            (_, Node::Thread) => "thread".into(),
            (_, Node::Block) => "block".into(),
            _ => format!("v{id}"),
        }
    }

    fn line(&mut self, depth: usize, text: &str) {
        for line in text.lines() {
            self.out.extend(std::iter::repeat_n("  ", depth).chain([line, "\n"]));
        }
    }

    fn block(&mut self, body: &[Statement], depth: usize) {
        for statement in body {
            let texts = &self.texts;
            let text = match statement {
                Statement::Let(id) => self.compute(*id).unwrap_or_default(),
                Statement::Declare(variable, id) => {
                    self.dialect.define(true, self.kernel.nodes[*id].0, &format!("r{variable}"), &texts[*id])
                }
                Statement::Assign(variable, id) => format!("r{variable} = {};", texts[*id]),
                Statement::Store(transfer, lanes) => {
                    let lanes: Vec<&str> = lanes.iter().map(|&id| texts[id].as_str()).collect();
                    self.dialect.store(transfer, &texts[transfer.index], &lanes)
                }
                Statement::If { condition, then, otherwise } => {
                    self.line(depth, &format!("if ({}) {{", texts[*condition]));
                    self.block(then, depth + 1);
                    if !otherwise.is_empty() {
                        self.line(depth, "} else {");
                        self.block(otherwise, depth + 1);
                    }
                    "}".into()
                }
                Statement::Loop { counter, start, end, step, unroll, body } => {
                    let [name, first, last, stride] = [counter, start, end, step].map(|&id| &texts[id]);
                    let first = self.dialect.define(true, self.kernel.index, name, first);
                    let header = format!("for ({first} {name} < {last}; {name} += {stride}) {{");
                    match self.dialect.unroll(*unroll) {
                        Unrolling::Hint(hint) => self.line(depth, &hint),
                        #[cfg(feature = "wgpu")]
                        Unrolling::WrittenOut
                            if self.write_out(*counter, [*start, *end, *step], *unroll, body, depth) =>
                        {
                            continue;
                        }
                        #[cfg(feature = "wgpu")]
                        Unrolling::WrittenOut => {}
                    }
                    self.line(depth, &header);
                    self.block(body, depth + 1);
                    "}".into()
                }
                Statement::Count(transfer) => self.dialect.count(transfer, &texts[transfer.index]),
                Statement::Barrier => self.dialect.barrier().into(),
                Statement::Matrix(op) => {
                    self.dialect.matrix(op, op.submatrix().map_or("", |place| &texts[place.index]))
                }
            };
            self.line(depth, &text);
        }
    }

    /// Prints a copy of the body for each turn of a loop, unless their number is unknown or more than `most`.
    #[cfg(feature = "wgpu")]
    fn write_out(&mut self, counter: Id, range: [Id; 3], most: usize, body: &[Statement], depth: usize) -> bool {
        let [Node::Constant(start), Node::Constant(end), Node::Constant(step)] =
            range.map(|id| &self.kernel.nodes[id].1)
        else {
            return false;
        };
        let turns = (*start as i64..*end as i64).step_by(*step as usize);
        if turns.clone().nth(most).is_some() {
            return false;
        }
        let before = self.out.len();
        self.block(body, depth + 1);
        let (body, ty) = (self.out.split_off(before), self.kernel.index);
        for turn in turns {
            let value = self.dialect.constant(ty, turn as u64);
            self.line(depth, &format!("{{ {}", self.dialect.define(false, ty, &self.texts[counter], &value)));
            self.out += &body;
            self.line(depth, "}");
        }
        true
    }

    /// The statement that computes a node, unless it is unused or can be written where it is used.
    fn compute(&mut self, id: Id) -> Option<String> {
        let Uses { count, distant } = self.uses[id];
        if count == 0 {
            return None;
        }
        let (nodes, texts) = (&self.kernel.nodes, &self.texts);
        let (ty, node) = &nodes[id];
        let mut inline = count == 1 && !distant;
        let text = match node {
            Node::Load(transfer, guard) => {
                let guard = guard.map(|guard| texts[guard].as_str());
                return Some(self.dialect.load(&texts[id], transfer, &texts[transfer.index], guard));
            }
            Node::Lane(load, lane) => {
                inline = true;
                let single = matches!(&nodes[*load].1, Node::Load(transfer, _) if self.kernel.lanes(transfer) == 1);
                format!("{}{}", texts[*load], if single { "" } else { [".x", ".y", ".z", ".w"][*lane] })
            }
            Node::ShuffleXor(value, mask) => {
                inline = false;
                self.dialect.shuffle_xor(*ty, &texts[*value], *mask)
            }
            Node::Read(variable) => format!("r{variable}"),
            Node::Apply(op, ids) => {
                let operands: Vec<&str> = ids.iter().map(|&id| texts[id].as_str()).collect();
                match symbol(*op) {
                    Some(symbol) if ids.len() == 1 => format!("({symbol}{})", operands[0]),
                    Some(symbol) => format!("({} {symbol} {})", operands[0], operands[1]),
                    None => self.dialect.apply(*op, *ty, nodes[ids[ids.len() - 1]].0, &operands),
                }
            }
            _ => return None,
        };
        if inline && text.len() <= INLINE_LENGTH {
            self.texts[id] = text;
            return None;
        }
        Some(self.dialect.define(false, *ty, &self.texts[id], &text))
    }
}

fn symbol(op: Op) -> Option<&'static str> {
    Some(match op {
        Op::Add => "+",
        Op::Subtract | Op::Negate => "-",
        Op::Multiply => "*",
        Op::Divide => "/",
        Op::Remainder => "%",
        Op::And => "&",
        Op::Or => "|",
        Op::Xor => "^",
        Op::Not => "!",
        Op::Less => "<",
        Op::LessOrEqual => "<=",
        Op::Equal => "==",
        Op::NotEqual => "!=",
        _ => return None,
    })
}
