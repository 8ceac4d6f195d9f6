"""Describe the hardware and software that the figures depend on."""

import json
import os
import platform
import re
import subprocess
from pathlib import Path

from benchmarks.workspace import OUR_INTERPRETER, Interpreter

SHARED_PACKAGES = ["Python", "torch", "ipykernel", "ipython", "pyzmq"]
PEER_PACKAGES = ["ipyparallel", "jupyter-distributed"]

_PRINT_VERSIONS = """
import importlib.metadata, json, platform
versions = {package.name: package.version for package in importlib.metadata.distributions()}
print(json.dumps({"Python": platform.python_version(), **versions}))
"""


def describe(peers: Interpreter | None, torchmonarch: Interpreter | None) -> list[str]:
    cpu = _search("/proc/cpuinfo", r"model name\s*: (.+)") or platform.machine()
    huge_pages = _search("/sys/kernel/mm/transparent_hugepage/enabled", r"\[(\w+)\]") or "unavailable"
    facts = [
        f"Machine: {len(os.sched_getaffinity(0))} cores, {cpu}",
        f"Transparent huge pages: {huge_pages} (the tensor targets assume always or madvise)",
        f"Ours: {_versions(OUR_INTERPRETER, ['monarch-notebook', *SHARED_PACKAGES])}",
    ]
    if peers:
        facts.append(f"Notebook peers: {_versions(peers, PEER_PACKAGES + SHARED_PACKAGES)}")
    if torchmonarch:
        facts.append(f"Actor peer: {_versions(torchmonarch, ['torchmonarch', 'Python', 'torch'])}")
    return facts


def _search(path: str, pattern: str) -> str | None:
    try:
        match = re.search(pattern, Path(path).read_text())
    except FileNotFoundError:
        return None
    return match[1] if match else None


def _versions(interpreter: Interpreter, packages: list[str]) -> str:
    installed = json.loads(subprocess.check_output([interpreter.executable, "-I", "-c", _PRINT_VERSIONS]))
    return ", ".join(f"{name} {installed.get(name, '(not installed)')}" for name in packages)
