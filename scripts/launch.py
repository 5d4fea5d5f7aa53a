"""Set up .venv if it needs it, then run a command in it. Needs only Python 3.11 and pip.

python scripts/launch.py ucljax run mixture
python scripts/launch.py pytest
"""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
TOOLS = ROOT / ".venv-uv"
BIN = "Scripts" if os.name == "nt" else "bin"
NEWER_PYTHON = ">=3.12,<3.15"  # its JAX is faster than the last one made for 3.11


def uv(*arguments: object, check: bool = True) -> bool:
    """Run uv, which is installed on first use, and say whether it succeeded."""
    if not (TOOLS / "uv").exists():
        pip = [sys.executable, "-m", "pip", "install", "-q", "-c", ROOT / "constraints.txt"]
        subprocess.run([*pip, "--target", TOOLS, "uv"], check=True, stdout=sys.stderr)
    # uv sees only the active version of pyenv's Pythons unless they are on the path.
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv")).glob("versions/3.*/bin")
    path = os.pathsep.join([*map(str, sorted(pyenv, reverse=True)), os.environ["PATH"]])
    command = [sys.executable, "-m", "uv", "--quiet", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(TOOLS), "PATH": path}
    done = subprocess.run(command, env=environment, cwd=ROOT, check=check, capture_output=not check)
    return done.returncode == 0


def set_up(package: str) -> None:
    """Install `package`, unless it is installed from today's requirements already."""
    wanted = [(ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt")]
    digest = hashlib.sha256(repr((str(ROOT), package, wanted)).encode()).hexdigest()
    stamp = VENV / f"installed-{digest[:16]}"
    if stamp.exists():
        return
    print(f"Setting up {VENV} ...", file=sys.stderr)
    if not VENV.exists() and not uv("venv", "--python", NEWER_PYTHON, VENV, check=False):
        uv("venv", "--python", sys.executable, VENV)
    uv(
        "pip",
        "install",
        "--python",
        VENV,
        "--compile-bytecode",
        "-c",
        "constraints.txt",
        "-e",
        package,
    )
    stamp.touch()


def main(command: list[str]) -> None:
    """Run `command`, with the development tools installed unless it is ucljax itself."""
    if not command:
        sys.exit(__doc__)
    try:
        set_up("." if command[0] == "ucljax" else ".[dev]")
    except subprocess.CalledProcessError:
        sys.exit("The set-up failed; see the message above.")
    program = str(VENV / BIN / command[0])
    if os.name == "nt":
        sys.exit(subprocess.call([program, *command[1:]]))
    os.execv(program, [program, *command[1:]])


if __name__ == "__main__":
    main(sys.argv[1:])
