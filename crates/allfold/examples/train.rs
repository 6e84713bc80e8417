//! Data-parallel training of a network with one hidden layer. Each rank has a share of the samples of a parabola, and
//! the ranks average their gradients.

use allfold::{Communicator, Host, Location, Op, Reduction, Result};

const RANKS: usize = 4;
const SAMPLES: usize = 64;
const STEPS: usize = 2000;
const RATE: f32 = 0.1;

/// For each hidden unit: its weight, its bias, and its weight in the output.
type Model = [[f32; 3]; 8];

fn main() -> Result<()> {
    let ranks = Communicator::in_process(&[Location::Host; RANKS])?;
    let threads: Vec<_> = ranks.into_iter().map(|rank| std::thread::spawn(|| train(rank))).collect();
    let outcomes =
        threads.into_iter().map(|thread| thread.join().expect("no panic")).collect::<Result<Vec<_>>>()?;
    let (model, loss) = outcomes[0];
    assert!(outcomes.iter().all(|outcome| outcome.0 == model), "every rank has the same bits");
    assert!(loss < 0.01, "the loss is {loss}");
    println!("after {STEPS} steps on {RANKS} ranks the mean squared error is {loss:.5}");
    Ok(())
}

fn train(communicator: Communicator) -> Result<(Model, f32)> {
    let mut model = Model::default();
    if communicator.rank() == 0 {
        model.as_flattened_mut().iter_mut().zip(1u8..).for_each(|(weight, at)| *weight = f32::from(at).sin());
    }
    communicator.run(Op::broadcast(&Host, &mut model, 0))?;

    let share =
        (communicator.rank()..SAMPLES).step_by(RANKS).map(|at| 2.0 * at as f32 / SAMPLES as f32 - 1.0);
    let (inputs, mut loss): (Vec<_>, _) = (share.collect(), [0.0]);
    for _ in 0..STEPS {
        let mut gradient;
        (gradient, loss[0]) = differentiate(&model, &inputs);
        communicator.run(Op::all_reduce_in_place(&Host, gradient.as_flattened_mut(), Reduction::Average))?;
        model
            .as_flattened_mut()
            .iter_mut()
            .zip(gradient.as_flattened())
            .for_each(|(weight, slope)| *weight -= RATE * slope);
    }
    communicator.run(Op::all_reduce_in_place(&Host, &mut loss, Reduction::Average))?;
    communicator.close().map(|()| (model, loss[0]))
}

/// The gradient of the mean squared error, and that error.
fn differentiate(model: &Model, inputs: &[f32]) -> (Model, f32) {
    let (mut gradient, mut loss, share) = (Model::default(), 0.0, 1.0 / inputs.len() as f32);
    for &x in inputs {
        let hidden = model.map(|[weight, bias, _]| (weight * x + bias).tanh());
        let error = model.iter().zip(hidden).map(|(unit, value)| unit[2] * value).sum::<f32>() - x * x;
        loss += share * error * error;
        for ((slopes, unit), value) in gradient.iter_mut().zip(model).zip(hidden) {
            let inner = unit[2] * (1.0 - value * value);
            slopes
                .iter_mut()
                .zip([inner * x, inner, value])
                .for_each(|(slope, part)| *slope += 2.0 * share * error * part);
        }
    }
    (gradient, loss)
}
