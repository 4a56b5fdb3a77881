"""Checks a2a_actors against real agent frameworks, each in a virtualenv of its own. It needs uv."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]

# The first of each is the framework itself.
REQUIREMENTS = {
    "adk": ["google-adk[a2a]"],
    "strands": ["strands-agents[a2a]"],
    "agent_framework": ["agent-framework-a2a", "a2a-sdk[http-server]", "uvicorn"],
    "litellm": ["litellm[proxy]"],
    "crewai": ["crewai[a2a]", "crewai-files"],
    "agno": ["agno[a2a,os]"],
    "fasta2a": ["fasta2a[pydantic-ai]", "httpx", "uvicorn"],
}

# Telemetry, update checks and remote lists are off.
OFFLINE = {
    "AGENT_FRAMEWORK_USER_AGENT_DISABLED": "true",
    "AGNO_TELEMETRY": "false",
    "ANONYMIZED_TELEMETRY": "false",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TESTING": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "LITELLM_MODE": "PRODUCTION",  # or it reads the nearest .env file
    "OTEL_SDK_DISABLED": "true",
}


def install(name, folder):
    """One resolution takes the framework and this package. It fails if we would hold the framework back."""

    def uv(*arguments, **options):
        command = [os.environ.get("UV", "uv"), *map(str, arguments), "--quiet", "--no-python-downloads"]
        return subprocess.run(command, check=True, cwd=ROOT, stdout=subprocess.PIPE, text=True, **options)

    framework, *others = REQUIREMENTS[name]
    if not folder.exists():
        uv("venv", "--python", sys.executable, folder)
    alone = uv("pip", "compile", "-", "--python", folder, "--no-annotate", input=framework).stdout
    current = next(pin for pin in alone.splitlines() if pin.startswith(framework.split("[")[0] + "=="))
    uv("pip", "install", "--python", folder, "--upgrade", "-e", ".[sdk]", framework, current, *others)


def check(name, folder):
    """The framework's cells. It gets an empty home and none of our variables, so it can find no API key."""
    with tempfile.TemporaryDirectory() as home, open(folder / "last-run.log", "w") as log:
        results = Path(home) / "cells.json"
        command = [folder / "bin" / "python", "-m", "tests.interop.cells", name, results]
        environment = OFFLINE | {"HOME": home, "PATH": os.defpath, "PYTHONPATH": str(ROOT)}
        subprocess.run(command, cwd=home, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        if not results.exists():
            sys.exit(f"The checks of {name} did not finish. See {log.name}.")
        return json.loads(results.read_text())


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.interop", description=__doc__)
    parser.add_argument("frameworks", nargs="*", help=f"of {', '.join(REQUIREMENTS)}; by default all")
    parser.add_argument("--venvs", type=Path, default=ROOT / ".venv" / "interop", help="where they are kept")
    parser.add_argument("--no-install", action="store_true", help="use the virtualenvs as they are")
    options = parser.parse_args()
    if unknown := set(options.frameworks) - REQUIREMENTS.keys():
        parser.error(f"There is no framework {min(unknown)}. Choose from {', '.join(REQUIREMENTS)}.")
    failures = 0
    for name in options.frameworks or REQUIREMENTS:
        folder = options.venvs.absolute() / name
        if not options.no_install:
            install(name, folder)
        report = check(name, folder)
        print(f"\n{report['versions']}")
        for direction, case, verdict, note in report["cells"]:
            print(f"  {direction:<9}{case:<10}{verdict:<7}{note}".rstrip(), flush=True)
            failures += verdict == "FAIL"
    sys.exit(f"\n{failures} cells failed. Each virtualenv has a last-run.log." if failures else 0)


if __name__ == "__main__":
    main()
