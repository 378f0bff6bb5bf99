//! Nonlinear ridge regression, by Gauss–Newton steps with differences for derivatives.

/// The most steps, and the share of the loss that a step must remove for another to follow.
const MOST_STEPS: usize = 12;
const LEAST_GAIN: f64 = 2e-3;

/// The change of a parameter from which its derivatives are taken.
const DIFFERENCE: f64 = 1e-4;

/// A step that raises the loss is halved, at most so many times.
const HALVINGS: i32 = 6;

fn dot(x: &[f64], y: &[f64]) -> f64 {
    x.iter().zip(y).map(|(x, y)| x * y).sum()
}

/// Solves a positive definite system, which needs no pivoting. Each row ends with its right-hand side.
fn solve(mut rows: Vec<Vec<f64>>) -> Vec<f64> {
    for at in 0..rows.len() {
        let pivot: Vec<f64> = rows[at].iter().map(|value| value / rows[at][at]).collect();
        for row in &mut rows {
            let factor = row[at];
            row.iter_mut().zip(&pivot).for_each(|(value, pivot)| *value -= factor * pivot);
        }
        rows[at] = pivot;
    }
    rows.iter().map(|row| row[rows.len()]).collect()
}

/// The `count` parameters near 0 that minimise `|residuals|² + ridge·|parameters|²`. `ridge` is positive.
pub(crate) fn minimise(count: usize, ridge: f64, residuals: impl Fn(&[f64]) -> Vec<f64>) -> Vec<f64> {
    let evaluate = |point: Vec<f64>| {
        let errors = residuals(&point);
        (dot(&errors, &errors) + ridge * dot(&point, &point), point, errors)
    };
    let (mut loss, mut point, mut errors) = evaluate(vec![0.0; count]);
    for _ in 0..MOST_STEPS {
        let slope = |parameter: usize| -> Vec<f64> {
            let mut moved = point.clone();
            moved[parameter] += DIFFERENCE;
            residuals(&moved).iter().zip(&errors).map(|(moved, error)| (moved - error) / DIFFERENCE).collect()
        };
        let slopes: Vec<Vec<f64>> = (0..count).map(slope).collect();
        let equation = |i: usize| {
            let left = (0..count).map(|j| dot(&slopes[i], &slopes[j]) + if i == j { ridge } else { 0.0 });
            left.chain([dot(&slopes[i], &errors) + ridge * point[i]]).collect()
        };
        let step = solve((0..count).map(equation).collect());
        let stepped = |halvings| point.iter().zip(&step).map(|(x, step)| x - step * 0.5f64.powi(halvings)).collect();
        let Some(better) = (0..=HALVINGS).map(stepped).map(evaluate).find(|trial| trial.0 < loss) else { break };
        let gain = 1.0 - better.0 / loss;
        (loss, point, errors) = better;
        if gain < LEAST_GAIN {
            break;
        }
    }
    point
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_a_curve_and_leaves_an_idle_parameter_alone() {
        let curve = |p: &[f64], x: f64| p[0].exp() * (p[1] * x).exp();
        let found = minimise(3, 1e-9, |p| [0.0, 1.0, 2.0].map(|x| curve(p, x) - curve(&[0.7, -0.4], x)).into());
        assert!((found[0] - 0.7).abs() < 1e-4 && (found[1] + 0.4).abs() < 1e-4 && found[2] == 0.0, "{found:?}");
    }

    #[test]
    fn the_ridge_pulls_towards_zero() {
        assert!((minimise(1, 3.0, |p| vec![p[0] - 4.0])[0] - 1.0).abs() < 1e-6);
    }
}
