"""The `monarch` command. Its imports are lazy, so that no subcommand waits for what another needs."""

import sys
from typing import Any
lazy import json
lazy import tempfile
lazy from importlib import resources
lazy from pathlib import Path

import click
lazy from jupyter_client.kernelspec import KernelSpecManager

import monarch
from monarch.links.endpoint import DEFAULT_PORT, Endpoint
from monarch_kernel.errors import MonarchError
lazy from monarch.hosts.interfaces import LOOPBACK
lazy from monarch.hosts.worker import Worker
lazy from monarch.links import key
lazy from monarch.logs import catalog, query
lazy from monarch_kernel import debugging, doctor, head_start, logs, registry, repl, session, tables
lazy from monarch_kernel.link import Link


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # As under `| head`. click ends quietly.
            raise
        except (MonarchError, OSError) as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "token_normalize_func": str.lower})
@click.version_option(monarch.__version__)
def main() -> None:
    """Distributed PyTorch, interactively."""


@main.command("repl")
@click.option("-n", "size", type=int, metavar="N", help="Start a mesh of N ranks.")
@click.option("--attach", metavar="NAME", help="Join a mesh that is running.")
def open_repl(size: int | None, attach: str | None) -> None:
    """Open an IPython prompt with the magics loaded."""
    if size is not None and attach is not None:
        raise click.UsageError("-n starts a mesh and --attach joins one. Give only one of them.")
    if attach is None:
        head_start.for_repl(size)
    repl.run(size, attach)


@main.command()
@click.argument("name", required=False)
def debug(name: str | None) -> None:
    """Debug the ranks of a running script or notebook. NAME is needed only if there are several."""
    debugging.run(name)


@main.command()
def ps() -> None:
    """List your meshes on this machine."""
    click.echo(tables.mesh_table(registry.live()))


@main.command("logs")
@click.argument("name", required=False)
@click.option("-f", "--follow", is_flag=True, help="Go on with new lines until the mesh ends.")
@click.option("--ranks", metavar="SEL", help="Only these ranks, as in 0-3,6.")
@click.option("--level", metavar="LEVEL", help="Only this level and above: debug, info, warning, error or critical.")
@click.option("--cell", metavar="N", help="Only what this cell and its threads wrote.")
@click.option("--grep", metavar="RE", help="Only lines in which this regular expression is found.")
@click.option("--times", is_flag=True, help="Show when each line was written.")
def show_logs(name: str | None, follow: bool, times: bool, **filters: str | None) -> None:
    """Print the log of a mesh or script, running or ended. Without NAME, list the logs."""
    if name is None:
        if follow or any(filters.values()):
            raise click.UsageError("Name the log. `monarch logs` lists them.")
        click.echo(tables.log_table(catalog.stored()))
        return
    log = logs.find(name)
    chosen = logs.query_for(log, **filters)
    click.echo(logs.describe_if_ended(log), nl=False, err=True)
    for text in query.read(log.folder, chosen, times, follow):
        click.echo(text, nl=False)


@main.command()
@click.argument("name")
def stacks(name: str) -> None:
    """Show where each rank of a mesh is, without disturbing it."""
    link = Link(registry.find(name))
    click.echo(link.answer(link.coordinator.stacks.call_one()))


@main.command()
@click.argument("name")
def stop(name: str) -> None:
    """End a mesh. Its variables are lost."""
    click.echo(f"Stopped {session.stop(name)}.")


@main.command()
@click.option("--addr", metavar="ADDR", help="Where to listen, as in tcp://0.0.0.0:26600 for every interface.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=DEFAULT_PORT, help="Without --addr: the port on loopback."
)
@click.option("--timeout-sec", type=click.FloatRange(0, min_open=True), help="End after this long with no client.")
def worker(addr: str | None, port: int, timeout_sec: float | None) -> None:
    """Offer this host to notebooks and scripts that have your key."""
    try:
        wanted = Endpoint(LOOPBACK, port) if addr is None else Endpoint.parse(addr)
        serving = Worker(key.load(), timeout_sec)
        endpoint = serving.listen(wanted)
    except (OSError, ValueError, NotImplementedError) as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"Listening at {endpoint}, for clients with the key in {key.path()}.")
    if addr is None:
        click.echo(f"Only this machine can connect. For others, add --addr tcp://0.0.0.0:{endpoint.port}")
    serving.serve()


@main.command("doctor")
def check_installation() -> None:
    """Check the installation, by starting a mesh and using it."""
    sys.exit(0 if doctor.run() else 1)


@main.command("install-kernel")
@click.option("--sys-prefix", is_flag=True, help="Install into this Python environment, not for your user.")
@click.option("--prefix", type=click.Path(file_okay=False), help="Install under PREFIX/share/jupyter.")
@click.option("--name", default="monarch", show_default=True, help="To have one for each environment.")
def install_kernel(sys_prefix: bool, prefix: str | None, name: str) -> None:
    """Offer this environment's Monarch kernel to a Jupyter that is installed elsewhere."""
    spec = json.loads(resources.files("monarch_kernel").joinpath("kernel.json").read_text())
    spec["argv"][0] = sys.executable
    if name != "monarch":
        spec["display_name"] += f" ({name})"
    prefix = sys.prefix if sys_prefix else prefix
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "spec")  # Its mode is copied, and a temporary folder's own is private.
        folder.mkdir()
        (folder / "kernel.json").write_text(json.dumps(spec, indent=2))
        try:
            place = KernelSpecManager().install_kernel_spec(str(folder), name, user=prefix is None, prefix=prefix)
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--name") from None
    click.echo(f"Installed the kernel {spec['display_name']} in {place}")


if __name__ == "__main__":
    main(prog_name="monarch")
