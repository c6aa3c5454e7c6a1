"""Starts the jaxols command."""

import gc


def main() -> None:
    # Searching JAX's many objects for cycles, at the start and at exit, would take a third of a short run.
    gc.set_threshold(200_000)
    from jaxols import cli

    gc.freeze()
    try:
        cli.main()
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()
