"""Counting the machine instructions of a program that was compiled for an H100."""

import importlib.resources
import math
import re
import subprocess
import tempfile
from pathlib import Path

_LAUNCH = re.compile(r"kernel=(\w+),.*=blocks: \{(.*?)\}, threads/block: \{(.*?)\}")
_INSTRUCTION = re.compile(r"^\s+/\*[0-9a-f]{4,}\*/\s+(?!NOP)(\S.*);", re.MULTILINE)


def disassemble_kernel(ptx_path):
    """Returns the kernel's instructions, without padding."""
    tools = importlib.resources.files("nvidia.cu13") / "bin"
    cubin_path = ptx_path.with_suffix(".cubin")
    subprocess.run([tools / "ptxas", "-arch=sm_90a", ptx_path, "-o", cubin_path], check=True)
    listing = subprocess.check_output([tools / "nvdisasm", "-c", cubin_path], text=True)
    return _INSTRUCTION.findall(listing)


def count_instructions(lowered):
    """Returns the sum over all threads. Each instruction of a kernel counts once for a thread."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        lowered.compile({"xla_dump_to": name, "xla_dump_emitter_re": "ptx|llvm"})
        counts = {
            kernel: len(disassemble_kernel(path))
            for path in directory.glob("*.ptx")
            for kernel in re.findall(r"\.entry (\w+)", path.read_text())
        }
        (launches,) = directory.glob("*.thunk_sequence.txt")
        return sum(
            counts[kernel] * math.prod(map(int, f"{blocks},{threads}".split(",")))
            for kernel, blocks, threads in _LAUNCH.findall(launches.read_text())
        )
