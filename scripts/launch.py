"""Set up .venv if it needs it, then run a command in it. Needs only Python and pip.

python scripts/launch.py ucljax run mixture
python scripts/launch.py pytest
python scripts/launch.py --h100 python -m benchmarks h100

Where there is an NVIDIA GPU, it installs the CUDA build of JAX. With --h100 it uses .venv-h100
instead, which can compile for a GPU that is not there.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TOOLS = ROOT / ".venv-uv"
BIN = "Scripts" if os.name == "nt" else "bin"


def uv(*arguments: object) -> None:
    """Run uv, which is installed on first use."""
    if not (TOOLS / "uv").exists():
        pip = [sys.executable, "-m", "pip", "install", "-q", "-c", ROOT / "constraints.txt"]
        subprocess.run([*pip, "--target", TOOLS, "uv"], check=True, stdout=sys.stderr)
    # uv sees only the active version of pyenv's Pythons unless they are on the path.
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv")).glob("versions/3.*/bin")
    path = os.pathsep.join([*map(str, sorted(pyenv, reverse=True)), os.environ["PATH"]])
    command = [sys.executable, "-m", "uv", "--quiet", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(TOOLS), "PATH": path}
    subprocess.run(command, env=environment, cwd=ROOT, check=True)


def has_gpu() -> bool:
    """Whether NVIDIA's driver lists a card. JAX has CUDA builds for Linux only."""
    lister = sys.platform == "linux" and shutil.which("nvidia-smi")
    return (
        bool(lister) and b"GPU " in subprocess.run([str(lister), "-L"], capture_output=True).stdout
    )


def extras(command: str, h100: bool) -> list[str]:
    """The development tools unless the command is ucljax itself, and CUDA where there is a card."""
    wanted = {"dev": command != "ucljax", "h100": h100, "cuda": not h100 and has_gpu()}
    return [extra for extra, needed in wanted.items() if needed]


def set_up(venv: Path, package: str) -> None:
    """Install `package`, unless it is installed from today's requirements already."""
    wanted = [(ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt")]
    digest = hashlib.sha256(repr((str(ROOT), package, wanted)).encode()).hexdigest()
    python = (ROOT / ".python-version").read_text().strip()
    stamp = venv / f"installed-{python}-{digest[:16]}"
    if stamp.exists():
        return
    print(f"Setting up {venv} ...", file=sys.stderr)
    if not any(venv.glob(f"installed-{python}-*")):
        uv("venv", "--clear", "--python", python, venv)  # which uv finds or fetches
    uv(
        "pip",
        "install",
        "--python",
        venv,
        "--compile-bytecode",
        "-c",
        "constraints.txt",
        "-e",
        package,
    )
    stamp.touch()


def main(command: list[str]) -> None:
    """Run `command` in an environment that has what it needs."""
    h100 = command[:1] == ["--h100"]
    command, venv = command[h100:], ROOT / (".venv-h100" if h100 else ".venv")
    if not command:
        sys.exit(__doc__)
    try:
        wanted = ",".join(extras(command[0], h100))
        set_up(venv, f".[{wanted}]" if wanted else ".")
    except subprocess.CalledProcessError:
        sys.exit("The set-up failed; see the message above.")
    program = str(venv / BIN / command[0])
    if os.name == "nt":
        sys.exit(subprocess.call([program, *command[1:]]))
    os.execv(program, [program, *command[1:]])


if __name__ == "__main__":
    main(sys.argv[1:])
