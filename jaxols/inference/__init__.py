"""What follows from a solution: distributions, covariances and tests."""
