//! A run that resumes from any bytes is refused and leaves them alone, or gives the right result.

use einfold::{Device, Einsum, Error, Order, Tensor};

pub fn check(bytes: &[u8]) {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("checkpoint");
    std::fs::write(&file, bytes).unwrap();
    if let Ok(Some(order)) = Order::from_checkpoint(&file) {
        crate::order_file::describe(&order);
    }
    // The run that the corpus's checkpoints were taken from.
    let x = Tensor::from_vec((1..=16).collect(), &[4, 4]).unwrap();
    let plan = Einsum::parse("ij,jk->i").unwrap().min_slices(8).plan(&[x.desc(), x.desc()], &Device::cpu()).unwrap();
    match plan.job(&[&x, &x]).checkpoint(&file).run() {
        Ok(result) => assert_eq!(result.to_vec::<i32>().unwrap(), [420, 964, 1508, 2052]),
        Err(Error::Checkpoint { .. }) => assert_eq!(std::fs::read(&file).unwrap(), bytes),
        Err(error) => panic!("{error}"),
    }
}
