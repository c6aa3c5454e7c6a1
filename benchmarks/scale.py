"""Time and peak memory at one size and at ten times that, each in a process of its own.

python benchmarks/scale.py
"""

import os
import sys
import tempfile
import time
from pathlib import Path

from markdown_tables import header, row

ROWS = 2_000_000
WRITE = """
import sys, numpy as np, pyarrow as pa, pyarrow.csv, pyarrow.parquet
rng, n, path = np.random.default_rng(0), int(sys.argv[1]), sys.argv[2]
table = pa.table({name: rng.normal(size=n).round(5) for name in "aby"} | {"g": rng.integers(0, 1000, n)})
if path.endswith("csv"):
    pa.csv.write_csv(table, path)
else:
    pa.parquet.write_to_dataset(table, path, max_rows_per_file=2**20)
"""
IN_MEMORY = """
import sys, numpy as np, jaxols
rng, n = np.random.default_rng(0), int(sys.argv[1])
x, y = rng.normal(size=(2, n))
"""


def run(*arguments):
    """Seconds and megabytes."""
    start, quiet = time.perf_counter(), [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    process = os.posix_spawn(sys.executable, [sys.executable, *map(str, arguments)], os.environ, file_actions=quiet)
    _, status, usage = os.wait4(process, 0)
    assert status == 0, arguments
    return f"{time.perf_counter() - start:.1f}", f"{usage.ru_maxrss / 1024:.0f}"


def streamed(suffix, n):
    with tempfile.TemporaryDirectory() as folder:
        run("-c", WRITE, n, path := Path(folder) / f"rows{suffix}")
        return run("-m", "jaxols", "fit", path, "y ~ a + b", "--by", "g")


def in_memory(call, n):
    return run("-c", IN_MEMORY + call, n)


def main():
    os.environ["JAX_PLATFORMS"] = "cpu"
    header(f"{ROWS} rows, and ten times as many", "case", "seconds", "peak MB", "seconds at 10×", "peak MB at 10×")
    for case, (measure, what) in {
        "`jaxols fit --by`, a CSV file": (streamed, ".csv"),
        "the same, a folder of Parquet files": (streamed, ""),
        "`fit_groups`, half the rows in one group": (
            in_memory,
            "jaxols.fit_groups(x, y, np.arange(-n // 2, n // 2).clip(0) // 5)",
        ),
        "`fit_rolling`, window 5000": (in_memory, "jaxols.fit_rolling(x, y, 5000)"),
    }.items():
        if any(word in case for word in sys.argv[1:] or [""]):
            measure(what, ROWS)  # a warm-up
            row(case, *measure(what, ROWS), *measure(what, 10 * ROWS))


if __name__ == "__main__":
    main()
