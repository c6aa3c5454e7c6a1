"""Pure JAX: rows -> moments -> Cholesky -> Solution, with refinement and the derivative rule."""
