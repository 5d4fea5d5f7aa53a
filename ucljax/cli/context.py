"""Process-wide settings, which only the command line may change."""

import codecs
import io
import re
import sys
from pathlib import Path
from typing import Any

_PLAIN = {"ε": "e", "δ": "d", "γ": "g", "≥": ">", "≈": "~", "−": "-", "±": "~"}


def tolerate_any_encoding() -> None:
    """Print stand-ins for the symbols that standard output cannot encode."""

    def stand_in(error: Any) -> tuple[str, int]:
        return _PLAIN.get(error.object[error.start], "?"), error.start + 1

    codecs.register_error("ucljax", stand_in)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="ucljax")


def mended_cache(warning: str) -> bool:
    """Delete the cached programs that a warning says are unreadable, as JAX never replaces one."""
    if found := re.match(
        r"Error reading persistent compilation cache entry for '([^']+)'", warning
    ):
        folder = Path(sys.modules["jax"].config.values["jax_compilation_cache_dir"])
        for path in folder.glob(re.sub(r"[^\w-]", "?", found[1]) + "-*"):
            path.unlink(missing_ok=True)
    return bool(found)


def allow_local_modules(source: str) -> None:
    """Let `module:function` name a file in this folder or beside the study file."""
    sys.path += [str(Path.cwd()), str(Path(source).resolve().parent)]


def leave_accelerators_alone() -> None:
    """Keep this process off the GPUs, which Ray may hand to its workers."""
    import jax

    jax.config.update("jax_platforms", "cpu")


def cache_programs() -> Path | None:
    """Keep compiled programs for later commands, in the user's own cache folder by default.

    Returns the folder, if it is in use and on this machine.
    """
    import jax
    import platformdirs

    if not jax.config.values["jax_compilation_cache_dir"]:
        # Cached programs are executable, so nobody else may write to their folder.
        folder = platformdirs.user_cache_path("ucljax")
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.chmod(0o700)
        except OSError as error:
            print(f"ucljax: compiled programs will not be cached: {error}", file=sys.stderr)
            return None
        jax.config.update("jax_compilation_cache_dir", str(folder / "programs"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    chosen = jax.config.values["jax_compilation_cache_dir"]
    local = jax.config.values["jax_enable_compilation_cache"] and "://" not in chosen
    return Path(chosen) if local else None
