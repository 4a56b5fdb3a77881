"""Installs what the benchmarks need into git-ignored folders, and again only when a manifest changes.

Uses the standard library alone, because it runs before anything is installed.
"""

import os
import shutil
import subprocess
import sys
import venv
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

BENCH = Path(__file__).resolve().parents[1]
CHECKOUT = BENCH.parent
PEERS = BENCH / "peers"
VENV = BENCH / ".venv"


def run_inside(module: str, *more_requirements: Path) -> NoReturn:
    """Replace this process by `module`, run in the benchmarks' own environment with the same arguments."""
    python = str(VENV / "bin" / "python")
    if not (VENV / "bin" / "pip").exists():
        print("Creating bench/.venv", file=sys.stderr)
        venv.create(VENV, with_pip=True, symlinks=True)
    requirements = [BENCH / "requirements.txt", *more_requirements]
    _install(
        "this checkout, the peers and the load generator",
        [python, "-m", "pip", "install", *(f"-r{each}" for each in requirements), "-e", f"{CHECKOUT}[all]"],
        manifests=[*requirements, CHECKOUT / "pyproject.toml"],
        folder=VENV,
    )
    os.execv(python, [python, "-m", module, *sys.argv[1:]])


def install_js_peer() -> str | None:
    """Install the JavaScript peer, or say why it cannot run here."""
    if not (shutil.which("node") and shutil.which("npm")):
        return "node and npm are not installed"
    _install(
        "@a2a-js/sdk",
        ["npm", "install", "--prefix", str(PEERS), "--no-package-lock", "--no-audit", "--no-fund"],
        manifests=[PEERS / "package.json"],
        folder=PEERS / "node_modules",
    )
    return None


def _install(what: str, command: Sequence[str], *, manifests: Sequence[Path], folder: Path) -> None:
    wanted = b"".join(manifest.read_bytes() for manifest in manifests)
    installed = folder / ".manifests"
    if installed.exists() and installed.read_bytes() == wanted:
        return
    print(f"Installing {what}", file=sys.stderr)
    if subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit(f"Could not install {what}; the cause is above.")
    installed.write_bytes(wanted)
