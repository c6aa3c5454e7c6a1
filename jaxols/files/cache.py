"""Keeps XLA's compiled code, so that a second run does not compile again."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

MAX_BYTES = 2**27


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """The command owns its process, so it may set JAX's options. A folder that the user has named is left to JAX."""
    folder = _folder() if jax.config.jax_compilation_cache_dir is None else None
    if folder is None:
        yield
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    show = warnings.showwarning

    def heal(message: Warning | str, *details: Any, **more: Any) -> None:
        """JAX never replaces an entry that it cannot read or could not finish, and does not say which file it is."""
        if "persistent compilation cache entry" in str(message):
            _trim(folder, 0)
        else:
            show(message, *details, **more)

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("always", ".*persistent compilation cache entry")
            warnings.showwarning = heal  # type: ignore[assignment]
            yield
    finally:
        _trim(folder, MAX_BYTES)


def _folder() -> Path | None:
    with contextlib.suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxols"
        folder.mkdir(0o700, parents=True, exist_ok=True)
        return folder
    return None


def _trim(folder: Path, limit: int) -> None:
    """Keeps the entries that were used last."""
    with contextlib.suppress(OSError):  # another run may be at it too
        entries = {path: path.stat() for path in folder.glob("*-cache")}
        size = 0
        for path in sorted(entries, key=lambda path: entries[path].st_atime, reverse=True):
            if (size := size + entries[path].st_size) >= limit:
                path.unlink()
