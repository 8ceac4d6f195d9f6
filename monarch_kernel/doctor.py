"""`monarch doctor`: checks an installation by using it, and says how to mend what fails."""

import importlib.metadata
import os
import sys
import time
from collections.abc import Callable

from jupyter_client.kernelspec import KernelSpecManager, NoSuchKernel

import monarch
from monarch.hosts import limits
from monarch.runtime.addresses import runtime_root
from monarch_kernel import session
from monarch_kernel.errors import MonarchError

_PACKAGES = ("torch", "pyzmq", "cloudpickle", "ipython", "ipykernel")
_ALL_REDUCE = "total = torch.tensor([rank + 1.0], device=device); dist.all_reduce(total); total.item()"
_TIMEOUT = 60


def run() -> bool:
    """Returns whether all is well."""
    results = [_report("versions", _versions), _report("kernel", _kernelspec)]
    if not (_report("sockets", lambda: f"in {runtime_root()}") and _report("mesh", _start)):
        return False
    results += [_report("GPUs", _gpus), _report("all-reduce", _all_reduce)]
    session.stop()
    return all(results)


def _report(name: str, check: Callable[[], str]) -> bool:
    try:
        print(f"ok    {name:<11} {check()}", flush=True)
    except (MonarchError, OSError) as error:
        print(f"FAIL  {name:<11} {getattr(error, 'report', error)}", flush=True)
        return False
    return True


def _versions() -> str:
    installed = {
        each.name.lower(): each.version
        for name in (*_PACKAGES, "torchmonarch")
        for each in importlib.metadata.distributions(name=name)
    }
    if "torchmonarch" in installed:
        raise MonarchError(
            "torchmonarch is installed too, and both provide `monarch`. Give each its own environment, or run "
            "`pip uninstall torchmonarch` and then install this package again."
        )
    if missing := [name for name in _PACKAGES if name not in installed]:
        raise MonarchError(f"Packages are missing. Run: {sys.executable} -m pip install {' '.join(missing)}")
    versions = ", ".join(f"{name} {version}" for name, version in installed.items())
    return f"monarch-notebook {monarch.__version__}, Python {sys.version.split()[0]}, {versions}"


def _kernelspec() -> str:
    try:
        spec = KernelSpecManager().get_kernel_spec("monarch")
    except NoSuchKernel:
        raise MonarchError("Jupyter does not list the Monarch kernel. Run: monarch install-kernel") from None
    python = spec.argv[0]
    if os.path.isabs(python) and not os.path.exists(python):
        raise MonarchError(f"The Monarch kernel runs {python}, which has gone. Run: monarch install-kernel")
    return f"in {spec.resource_dir}"


def _start() -> str:
    began = time.monotonic()
    try:
        mesh = session.start()
    except MonarchError as error:
        raise MonarchError(f'{error}\nCheck that this works: {sys.executable} -c "import torch.distributed"') from None
    return f"{mesh.extent.nelements} ranks started in {time.monotonic() - began:.1f} s"


def _gpus() -> str:
    code = "[torch.cuda.get_device_name(each) for each in range(torch.cuda.device_count())]"
    names = session.current().run(code, ranks=0, out=True, timeout=_TIMEOUT)
    if not names and limits.gpu_count(os.environ.get("CUDA_VISIBLE_DEVICES")):
        raise MonarchError(
            "This machine has NVIDIA GPUs, but torch sees none. Check `nvidia-smi`, and install a build of torch "
            "for a CUDA version that the driver supports: https://pytorch.org/get-started/locally/"
        )
    return ", ".join(names) or "none, so ranks use the CPU and gloo"


def _all_reduce() -> str:
    mesh = session.current()
    size, backend = mesh.extent.nelements, mesh.info().backend
    advice = "Run again with NCCL_DEBUG=INFO to see why." if backend == "nccl" else "Check that loopback is up."
    try:
        totals = mesh.run(_ALL_REDUCE, out=True, timeout=_TIMEOUT).values()
    except MonarchError as error:
        raise MonarchError(f"{getattr(error, 'report', error)}\n{advice}") from None
    if totals != [size * (size + 1) / 2] * size:
        raise MonarchError(f"The sums are wrong: {totals}. {advice}")
    return f"right on {size} ranks, with {backend}"
