"""Block-sparse tensors. `values` has their flat arrays, `tensor` the class, and `calls` their contractions."""
