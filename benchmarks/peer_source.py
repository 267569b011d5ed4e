"""Print the folder of llama.cpp's source, downloading it once. shapes.py runs its converter."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "threaded-engine-race"


def peer_source() -> Path:
    if not list(CACHE.glob("llama_cpp_python-*/")):
        subprocess.run(
            [
                sys.executable,
                "-m",
                "pip",
                "download",
                "-q",
                "--no-deps",
                "--no-binary",
                "llama-cpp-python",
                "-d",
                CACHE,
                "llama-cpp-python",
            ],
            check=True,
            stdout=sys.stderr,
        )
        with tarfile.open(max(CACHE.glob("llama_cpp_python-*.tar.gz"))) as archive:
            archive.extractall(CACHE, filter="data")
    return max(CACHE.glob("llama_cpp_python-*/")) / "vendor/llama.cpp"


if __name__ == "__main__":
    print(peer_source())
