"""Installs the committed tree in fresh environments, and runs the main job from outside the checkout.

It takes minutes, so it is `make check-install` and no part of `make test`.
"""

import json
import os
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

ROOT = Path(__file__).parents[1]
QUESTION = "What is the capital of France?"


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True, **options)


def check_page(url):
    """The installed server gives each committed file of the web page."""
    web = "serve/threaded_serve/web"
    names = run("git", "ls-tree", "-r", "--name-only", f"HEAD:{web}", cwd=ROOT).stdout.split()
    assert "index.html" in names
    for name in names:
        with urllib.request.urlopen(f"{url}/" if name == "index.html" else f"{url}/web/{name}") as reply:
            assert reply.read().decode() == run("git", "show", f"HEAD:{web}/{name}", cwd=ROOT).stdout, name


def check(folder, requirement, *, native, environment=None):
    run(sys.executable, "-m", "venv", folder)
    log = run(
        folder / "bin/pip", "install", "-v", "--no-compile", requirement, env=os.environ | (environment or {})
    )
    assert ("No C++ compiler" in log.stdout + log.stderr) == bool(environment)
    program = folder / "bin/threaded-engine"
    result = run(program, "generate", QUESTION, "--temperature", 0, cwd=folder, stdin=subprocess.DEVNULL)
    assert ("Paris" in result.stdout, "kernels: stock" in result.stderr) == (True, not native), result
    with subprocess.Popen(
        [program, "serve", "--port", "0"], cwd=folder, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url = server.stderr.readline().split()[-1]
            next(line for line in server.stderr if line.startswith("ready"))
            body = json.dumps(
                {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0}
            ).encode()
            assert b"Paris" in urllib.request.urlopen(f"{url}/v1/chat/completions", body).read()
            check_page(url)
        finally:
            server.terminate()
    print(folder.name, "works:", " ".join(result.stderr.split()), flush=True)


def main():
    linux = sys.platform == "linux"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run("git", "clone", ROOT, folder / "source")
        run(
            sys.executable, "-m", "build", "--outdir", folder / "dist", folder / "source"
        )  # the wheel from the sdist
        check(folder / "wheel", next(folder.glob("dist/*.whl")), native=linux)
        check(folder / "git", f"git+{ROOT.as_uri()}", native=linux)
        if linux:
            check(
                folder / "no-compiler",
                next(folder.glob("dist/*.tar.gz")),
                native=False,
                environment={"CXX": "false"},
            )


if __name__ == "__main__":
    main()
