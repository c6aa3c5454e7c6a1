#!/usr/bin/env bash
# The tests and the benchmarks on a GPU, offline and within ten minutes. Usage: benchmarks/on_gpu.sh FOLDER
# It needs JAX for CUDA, torch, CuPy and pytest-xdist. Tests of optional libraries skip without them.
set -uo pipefail
out=$(realpath "${1:?name a folder for the results}")
cd "$(dirname "$0")/.."
mkdir -p "$out"
export PYTHONPATH=$PWD PYTHONUNBUFFERED=1 XLA_PYTHON_CLIENT_PREALLOCATE=false
python3 -c "import jax; print(jax.devices('gpu'))" || exit
failed=0

stage() {
  timeout "$2" python3 "${@:3}" 2>&1 | tee "$out/$1.log" || failed=1
}

stage peers 150 benchmarks/gpu.py
stage bench 100 -m jaxols bench --quick --out "$out/bench.json"
stage tests 330 -m pytest --thorough -n "$(nproc)" --maxprocesses 15 --dist worksteal --tb=short
exit $failed
