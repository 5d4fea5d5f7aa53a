"""Process-wide settings, which only the command line may change."""

import sys
from pathlib import Path

import platformdirs


def allow_local_modules(source: str) -> None:
    """Let `module:function` name a file in this folder or beside the study file."""
    sys.path += [str(Path.cwd()), str(Path(source).resolve().parent)]


def leave_accelerators_alone() -> None:
    """Keep this process off the GPUs, which Ray may hand to its workers."""
    import jax

    jax.config.update("jax_platforms", "cpu")


def cache_programs() -> None:
    """Keep compiled programs for later commands, in the user's own cache folder by default."""
    import jax

    if not jax.config.values["jax_compilation_cache_dir"]:
        # Cached programs are executable, so nobody else may write to their folder.
        folder = platformdirs.user_cache_path("ucljax")
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.chmod(0o700)
        except OSError as error:
            print(f"ucljax: compiled programs will not be cached: {error}", file=sys.stderr)
            return
        jax.config.update("jax_compilation_cache_dir", str(folder / "programs"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
