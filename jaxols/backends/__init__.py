"""What runs the mathematics of one fit over a batch: vector kernels on a CPU, a kernel on a GPU, or plain XLA."""
