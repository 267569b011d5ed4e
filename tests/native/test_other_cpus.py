"""The kernels of instruction sets that this machine lacks, under emulation."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "threaded_engine/kernels/csrc"
COMMON = [source for part in ("base", "weights", "mixers") for source in (SOURCES / part).glob("*.cpp")]

pytestmark = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="these emulate on x86-64 Linux"
)


def build(compiler, folder, tables, flags):
    command = [compiler, "-std=c++20", "-O1", "-ffp-contract=off", "-Wno-psabi", f"-I{SOURCES}"]
    jobs = [
        subprocess.Popen(
            [*command, f"-DTE_ISA={name}", *own, "-c", SOURCES / "isa/table.cpp", "-o", folder / f"{name}.o"]
        )
        for name, own in tables.items()
    ]
    assert [job.wait() for job in jobs] == [0] * len(jobs)
    program = folder / "selftest"
    subprocess.run(
        [*command, *flags, HERE / "selftest.cpp", *COMMON, *folder.glob("*.o"), "-pthread", "-o", program],
        check=True,
    )
    return program


def passes(command, isa):
    result = subprocess.run(
        command, env=os.environ | {"THREADED_ENGINE_ISA": isa}, capture_output=True, text=True
    )
    return result.stdout.strip() + result.stderr == isa


@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")),
    reason="needs Debian's g++-aarch64-linux-gnu and qemu-user",
)
def test_aarch64(tmp_path):
    tables = {"portable": [], "dotprod": ["-DTE_DOTPROD", "-march=armv8.2-a+dotprod"]}
    program = build("aarch64-linux-gnu-g++", tmp_path, tables, ["-static"])
    assert passes(["qemu-aarch64", "-cpu", "max", program], "dotprod")
    assert passes(["qemu-aarch64", "-cpu", "cortex-a53", program], "portable")


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_avx512_logic(tmp_path):
    if int(subprocess.check_output(["g++", "-dumpversion"], text=True).split(".")[0]) < 12:
        pytest.skip("the emulation needs _Float16, from g++ 12 on")
    emulated = f'-DTE_EMULATED="{HERE / "avx512_emulation.h"}"'
    tables = {
        "portable": [],
        "avx2": [],
        "avx512": ["-DTE_AVX512", emulated],
        "avx512_bf16": ["-DTE_AVX512", "-DTE_AVX512_BF16", emulated],
    }
    program = build("g++", tmp_path, tables, [emulated])
    assert passes([program], "avx512")
    assert passes([program], "avx512_bf16")
