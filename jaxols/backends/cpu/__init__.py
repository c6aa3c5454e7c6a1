"""Vector kernels for the CPU, compiled by LLVM from traced JAX code. They know no statistics."""
