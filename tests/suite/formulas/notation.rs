//! Faults in a formula's text and in its operands, and the limits.

use einfold::{DType, Device, Error, Formula, Tensor, TensorDesc};

/// The text under the carets, and the whole message.
fn underlined(error: Error) -> (String, String) {
    let Error::Formula { text, span, .. } = &error else { panic!("{error}") };
    assert!(error.is_bad_input() && error.to_string().contains('^'), "{error}");
    (text.chars().skip(span.start).take(span.len().max(1)).collect(), error.to_string())
}

#[test]
fn faults_in_the_text_are_underlined_and_named() {
    for (text, place, cause) in [
        ("", "", "expected a statement"),
        ("# nothing", "", "expected a statement"),
        ("y[i] = A[i,j]", "j", "neither on the left nor bound"),
        ("y = softmax[k](x[k])", "k", "neither on the left nor bound"),
        ("y = sum[k](x[k]) + k", "k", "neither on the left nor bound"),
        ("y[i,i] = x[i]", "i", "named twice"),
        ("y[i+0] = x[i]", "i+0", "only the name of an index"),
        ("y[i] = i[i]", "i", "cannot be a tensor too"),
        ("y = 1; y = 2", "y", "set twice"),
        ("y = z\r\nz = 2", "z", "line 1, column 5: z is read before it is set"),
        ("z = 2\r\n\r\ny = y + 1", "y", "line 3, column 5"),
        ("y[i] = x[i] + x[i,i]", "x", "2 subscripts here, but 1"),
        ("y[i] = x[i] +\n x[i]", "", "only an open bracket continues a line"),
        ("y[i] = exp(x[i]", "(", "never closed"),
        ("y[i] = x[i])", ")", "the end of the statement"),
        ("y[i] = x[i]^2", "^", "type a power as `**`"),
        ("y[i] = 2 x[i]", "x", "expected an operator"),
        ("y[i] = 0 < x[i] < 1", "<", "do not chain"),
        ("y[i] = max(x[i], 0)", "max", "maximum(a, b)"),
        ("y[i] = tan(x[i])", "tan", "no function `tan`"),
        ("y[i] = where(x[i], 0)", "where", "three arguments"),
        ("y = argmax[i,j](x[i,j])", "argmax", "exactly one index"),
        ("y[i] = x[i*i]", "*", "a subscript is a sum"),
        ("y[i] = x[i/2]", "/", "a subscript is a sum"),
        ("y = 9223372036854775808", "9223372036854775808", "does not fit 64 bits"),
        ("y == 1", "=", "a single `=`"),
        ("inf = 1", "inf", "is a number"),
        ("y[t] = x[a[t] * b[t]]", "*", "a subscript is a sum"),
        ("y[t] = x[ids[k]]", "k", "neither on the left nor bound"),
        ("y[to[e]] = x[e]", "to[e]", "only the name of an index"),
        ("y[to[e]:n + 1] = x[e]", "n + 1", "only the name of an index"),
        ("y[to[e]:n] = x[n]", "n", "neither on the left nor bound"),
        ("y[y[e]:n] = 1", "y", "read before it is set"),
        ("y[i] = pad(2 * x[i-1], 0)", "pad", "takes an element and a value"),
    ] {
        let (found, message) = underlined(Formula::parse(text).unwrap_err());
        assert!(found == place && message.contains(cause), "{text:?}: {found:?} in {message}");
    }
}

#[test]
fn faults_in_the_operands_are_found_before_planning() {
    let desc = |shape: &[usize], dtype| TensorDesc::new(shape, dtype).unwrap();
    let known = [("A", desc(&[2, 3], DType::F32)), ("x", desc(&[1], DType::U8)), ("z", desc(&[2], DType::C64))];
    let fault = |formula: Formula| {
        let tensors: Vec<_> = known.iter().filter(|it| formula.operands().contains(&it.0.into())).cloned().collect();
        formula.result_descs(&tensors).unwrap_err()
    };
    for (text, cause) in [
        ("y[i] = sum[j](A[i,j] * x[j])", "index j has extent 3 in A but 1 in x"),
        ("T[i,j] = A[i,j]; y[i] = T[i,i]", "index i has extent 2 in A but 3 in T"),
        ("y[i] = A[i]", "has shape [2, 3], but 1 subscripts"),
        ("y[i] = i", "its extent must be given"),
        ("y[i] = A[i, 3 - i]", "runs from 2 to 3, but the axis of A has extent 3"),
        ("y[i] = A[i - 1, 0] + z[i]", "runs from -1 to 0"),
        ("y[i] = x[i] + 256", "256 does not fit u8"),
        ("y[i] = x[i] ** -1", "no negative power"),
        ("y[i] = z[i] < 0", "takes real numbers"),
        ("y = max[i](z[i])", "takes real numbers"),
        ("y[i] = x[i] & 1", "takes bools"),
        ("y[i] = -(x[i] > 1)", "bools have no minus"),
        ("T[i] = z[i]; y = T[2]", "runs from 2 to 2, but the axis of T has extent 2"),
        ("y[i] = x[A[i,0]]", "positions must be integers, but these are f32"),
        ("y[x[i]:n] = 1", "index n subscripts no axis alone"),
        ("y[2*i:i] = z[i]", "runs from 0 to 2, but the axis of y has extent 2"),
        ("y[i] = z[i] + pad(z[i + 9000000000000000000], 0)", "beyond any axis"),
    ] {
        let (_, message) = underlined(fault(Formula::parse(text).unwrap()));
        assert!(message.contains(cause), "{text:?}: {message}");
    }
    let copy = || Formula::parse("y[i] = z[i]").unwrap();
    for (formula, cause) in [
        (copy().extent("j", 2), "no index named \"j\""),
        (copy().extent("i", 3), "3 in the given extents but 2 in z"),
        (copy().outputs(&["z"]), "no statement named \"z\""),
        (copy().number("z", DType::I64), "z has subscripts, so it cannot be a number"),
        (Formula::parse("y[i] = w[i]").unwrap(), "no tensor is given for operand w"),
        (Formula::parse("y[i] = x[i]").unwrap().gradient(&["x"]).unwrap(), "x has no gradient"),
        (Formula::parse("y = max[i](i)").unwrap().extent("i", 0), "Max needs at least one element"),
        (Formula::parse("y[i] = i").unwrap().extent("i", usize::MAX), "too large to address"),
    ] {
        let message = fault(formula).to_string();
        assert!(message.contains(cause), "{message}");
    }
    let huge = Formula::parse("y = sum[i](i * i)").unwrap().extent("i", 1 << 50).plan(&[], &Device::cpu());
    assert!(matches!(huge, Err(Error::MemoryLimit { .. })), "{huge:?}");
}

#[test]
fn text_as_editors_save_it_means_the_same() {
    let x = Tensor::from_vec(vec![1, 2, 3], &[3]).unwrap();
    for text in [
        "t[i] = x[i] * 2; y = sum[i](t[i])",
        "\u{FEFF}# doubled\r\nt[i] = x[i] * 2\r\n\r\ny = sum[i](t[i])\r\n",
        "t[größe]=x[größe]*2\ry[]=sum[größe](t[größe]);;",
        "\tt [i] = (x[i]  # the operand; ]\n * 2)\u{a0}\ny = sum[\ni\n](t[i])",
    ] {
        let results = Formula::parse(text).unwrap().run(&[("x", &x)], &[]).unwrap();
        assert_eq!(results[0].to_vec::<i64>().unwrap(), [12], "{text:?}");
    }
}

#[test]
fn each_limit_is_reached_and_then_refused() {
    let x = Tensor::from_vec(vec![1i64], &[]).unwrap();
    let nested = |depth: usize| format!("y = {}x{}", "abs(".repeat(depth - 1), ")".repeat(depth - 1));
    let chained = |parts: usize| format!("y = x{}", " + x".repeat(parts / 2 - 1));
    let padded = |bytes: usize| format!("y = x{}", " ".repeat(bytes - 5));
    for (text, value) in [(nested(100), 1), (chained(4096), 2048), (padded(1 << 20), 1)] {
        assert_eq!(Formula::parse(&text).unwrap().run(&[("x", &x)], &[]).unwrap()[0].to_vec::<i64>().unwrap(), [value]);
    }
    let indexed = |count: usize| (0..count).map(|at| format!("y{at}[i{at}] = x\n")).collect::<String>();
    assert!(Formula::parse(&indexed(256)).is_ok());
    let signs = format!("y = {}x", "-".repeat(500_000));
    let subscripts = format!("y = {}", "x[".repeat(100_000));
    for text in [nested(101), chained(4098), padded((1 << 20) + 1), indexed(257), signs, subscripts] {
        assert!(matches!(Formula::parse(&text), Err(Error::Formula { .. })));
    }
}
