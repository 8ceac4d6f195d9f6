"""The process that submits workers through TorchX, passes on their output, and cancels them when its input ends."""

import os
import signal
import sys
import threading
from typing import Any

from torchx import specs
from torchx.runner import get_runner
lazy from kubernetes import client

from monarch.launchers.launcher import FAILED, STATE, Needs, worker_command

_ROLE = "monarch"
_POLL_SECONDS = 0.25
_KEY_FOLDER = "/etc/monarch"
_MEGABYTES_PER_PROC = 4096


def main(scheduler: str, hosts: int, fields: list[Any]) -> None:
    ended = threading.Event()
    threading.Thread(target=_wait_for_end_of_input, args=[ended], daemon=True).start()
    with get_runner() as runner:
        try:
            request = plan(runner, scheduler, hosts, Needs(*fields))
            signal.signal(signal.SIGTERM, lambda *_: ended.set())  # The job has to be cancelled first.
            handle = runner.schedule(request)
        except Exception as error:  # Each scheduler has errors of its own. The user is shown this line.
            sys.exit(f"{type(error).__name__}: {error}")
        try:
            _follow(runner, handle, hosts, ended)
        finally:
            runner.cancel(handle)


def plan(runner: Any, scheduler: str, hosts: int, needs: Needs) -> Any:
    """What would be submitted. Options that are not the role's are the scheduler's."""
    options, procs = dict(needs.options), needs.per_host or 1
    is_here = scheduler == "local_cwd"
    python = needs.python if is_here or needs.python != sys.executable else "python"
    command = worker_command(python, "--once", *["--addr", "tcp://127.0.0.1:0"] * is_here)
    resource = specs.Resource(
        cpu=int(options.pop("cpu", procs)),
        gpu=int(options.pop("gpus-per-node", procs if needs.wants_gpus and not is_here else 0)),
        memMB=int(options.pop("memMB", procs * _MEGABYTES_PER_PROC)),
    )
    image, secret = options.pop("image", os.getcwd() if is_here else ""), options.pop("key_secret", "monarch-key")
    if not image:
        raise ValueError("name an image that has monarch-notebook and torch, with --option image=NAME")
    known = runner.scheduler_run_opts(scheduler)
    if unknown := [name for name in options if not known.get(name)]:
        raise ValueError(f"{scheduler} has no option {unknown[0]}. It has: {', '.join(name for name, _ in known)}")
    settings = known.cfg_from_str(",".join(f"{name}={value}" for name, value in options.items()))
    role = specs.Role(_ROLE, image, entrypoint=command[0], args=command[1:], num_replicas=hosts, resource=resource)
    request = runner.dryrun(specs.AppDef(_ROLE, [role]), scheduler, settings)
    if scheduler == "kubernetes":
        for task in request.request.resource["spec"]["tasks"]:
            _mount_key(task["template"].spec, secret)
    return request


def _mount_key(pod: Any, secret: str) -> None:
    """TorchX has no mount for a secret."""
    pod.volumes.append(client.V1Volume(name="monarch-key", secret=client.V1SecretVolumeSource(secret_name=secret)))
    for container in pod.containers:
        container.volume_mounts.append(client.V1VolumeMount(name="monarch-key", mount_path=_KEY_FOLDER, read_only=True))
        container.env.append(client.V1EnvVar(name="MONARCH_KEY_FILE", value=f"{_KEY_FOLDER}/key"))


def _follow(runner: Any, handle: str, hosts: int, ended: threading.Event) -> None:
    readers: list[threading.Thread] = []
    while status := runner.status(handle):
        if not readers and specs.api.is_started(status.state):
            readers = [threading.Thread(target=_pass_on, args=(runner, handle, at), daemon=True) for at in range(hosts)]
            for reader in readers:
                reader.start()
        if not readers:
            _say(f"{STATE} The job {handle} is {status.state.name.lower()}. Stop cancels it.")
        if status.is_terminal() or ended.wait(_POLL_SECONDS if not readers else 20 * _POLL_SECONDS):
            break
    for reader in () if ended.is_set() else readers:
        reader.join(1)


def _pass_on(runner: Any, handle: str, replica: int) -> None:
    for line in runner.log_lines(handle, _ROLE, replica, should_tail=True):
        _say(f"{replica}: {line.rstrip()}")
    _say(f"{replica}: {FAILED}")


def _wait_for_end_of_input(ended: threading.Event) -> None:
    while os.read(0, 4096):
        pass
    ended.set()


def _say(line: str) -> None:
    os.write(1, f"{line}\n".encode())
