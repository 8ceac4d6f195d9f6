"""`%monarch`, `%%remote` and `%%local`. Their docstrings are the help that `?` shows."""

import contextlib
import inspect
import re
from typing import Any

from IPython.core import page
from IPython.core.magic import Magics, cell_magic, line_cell_magic, line_magic, magics_class, no_var_expand

from monarch.runtime.addresses import token
from monarch_kernel import session, transfer
from monarch_kernel.errors import MonarchError, RemoteError
from monarch_kernel.link import show_notices
from monarch_magics import arguments, hints
from monarch_magics.auto import AutoMode
from monarch_magics.commands import REMOTE_OPTIONS, Commands, variable_name
from monarch_magics.editor import Editor

_HELP = re.compile(r"\s*(\?{0,2})([^\W\d][\w.]*)(\?{0,2})\s*")


@magics_class
class MonarchMagics(Magics):
    shell: Any

    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        auto = AutoMode(shell)
        self._commands, self._editor = Commands(shell.user_ns, auto), Editor(shell, auto)
        shell.events.register("post_run_cell", hints.after_local_cell)
        shell.events.register("pre_run_cell", lambda _: show_notices())
        shell.events.register("post_run_cell", lambda _: _show_actors_output())

    @no_var_expand
    @line_magic
    def monarch(self, line: str) -> None:
        """Manage meshes of PyTorch processes. `%%remote` runs cells on them.

        Meshes:
          %monarch start [N | DIM=N ...]   Start a mesh; by default a rank for each GPU, or 2.
              --name NAME                  To have several. The default is the notebook's name.
              --keep                       Let it outlive this kernel.
              --backend auto|gloo|nccl|none
              --env K=V                    Set a variable for the ranks. May be repeated.
              --on TARGET                  Run on other hosts: slurm, ssh://a,b, a hostfile,
                                           tcp://a:26600,tcp://b:26600 or torchx://SCHEDULER.
              --partition P  --time T  --account A  --qos Q  --gpus-per-node N
              --option K=V                 Any other option of srun, ssh -o, or TorchX.
              --python PATH                The Python on those hosts, if not at this one's path.
          %monarch status                  Each rank's process, state, CPU and memory.
          %monarch list                    Your meshes on this machine.
          %monarch stop [NAME]             End a mesh.
          %monarch restart [--ranks SEL]   Replace all processes, or some.
          %monarch use NAME                Switch to a mesh, or to a variable that holds a ProcMesh.
          %monarch keep | detach           Let the mesh outlive this kernel | and leave it.
          %monarch attach NAME             Join a mesh, from any kernel or terminal.

        Variables:
          %monarch push A B [--ranks SEL] [--scatter]    Copy to the ranks, or split among them.
          %monarch pull A [--ranks SEL] [--as B]         Copy back, as a ValueMesh, or as the
                                                         plain value if SEL is one number.
          %monarch auto on|off             Send plain cells to the mesh. %%local keeps one here.
          %monarch reload                  Load your edited modules again, keeping the variables.

        Busy ranks:
          %monarch wait | interrupt        Follow | stop a `%%remote --bg` cell.
          %monarch peek EXPR               Evaluate an expression without waiting for the cell.
          %monarch stacks                  Where each rank is.
          %monarch debug                   One pdb for all ranks: at their breakpoint(), wherever
                                           a --bg cell is, or post-mortem of the last cell.

        Logs:
          %monarch logs [NAME]             A live view of all that the ranks have written.
              --text [--times]             The same lines as text.
              --ranks SEL  --level LEVEL  --cell N  --grep RE

        SEL is like `2`, `0,2`, `0-3,6`, `0:8:2` or `hosts=1, gpus=(0,2)`.
        `--mesh NAME` aims a command at a mesh other than the current one.

        Examples:
          %monarch start 4
          %monarch start dp=2 tp=2 --name big --env TORCH_LOGS=dynamo
          %monarch start hosts=2 gpus=8 --on slurm --time 2:00:00
          %monarch push data --scatter
          %monarch pull loss --ranks 0 --as final_loss
        """
        if line.strip().lower() in ("help", "--help", "-h"):
            print(inspect.getdoc(MonarchMagics.monarch))
        else:
            self._commands.dispatch(line)

    @no_var_expand
    @line_cell_magic
    def remote(self, line: str, cell: str | None = None) -> None:
        """Run a cell, or one statement, on the ranks of a mesh.

        A rank is an IPython namespace that lives across cells. It starts with `rank`, `world_size`,
        `local_rank`, `coords`, `device`, `torch`, `dist` and a ready process group.

        Options:
          --ranks SEL        Only these ranks: `2`, `0,2`, `0-3,6`, `0:8:2` or `hosts=1, gpus=(0,2)`.
          --mesh NAME        A mesh other than the current one.
          --out VAR          Put the last expression in a variable of the kernel, as `%monarch pull` would.
          --local            Run the cell in the kernel too, afterwards.
          --timeout SECONDS  Stop the cell after this long.
          --bg               Return at once. See `%monarch wait`, `interrupt`, `peek` and `stacks`.
          --setup            Run the cell again on every rank that `%monarch restart` replaces.

        Examples:
          %%remote
          x = torch.tensor([rank])
          dist.all_reduce(x)
          print(x)

          %remote --ranks 0 --out weights model.state_dict()
        """
        parsed = arguments.parse("%remote" if cell is None else "%%remote", line, REMOTE_OPTIONS, cell is None)
        options, code = parsed.options, parsed.code if cell is None else cell
        if parsed.words:
            raise MonarchError(
                f"%%remote does not understand {parsed.words[0]!r}. Code goes on the lines below, and ranks are "
                "chosen with --ranks. See %%remote?"
            )
        if not code.strip():
            raise MonarchError("There is nothing to run. For example: %remote print(rank)")
        out = variable_name(options["out"], "--out") if "out" in options else None
        mesh, shared = session.named(options.get("mesh")), token()
        if (query := _HELP.fullmatch(code)) and (marks := query[1] or query[3]):
            found = mesh.describe(query[2], len(marks) - 1, ranks=options.get("ranks"))
            if found is None:
                print(f"`{query[2]}` is not defined on the ranks.")
            else:
                page.page({"text/plain": found["text/plain"]})
            return
        try:
            value = mesh.run(
                code,
                ranks=options.get("ranks"),
                out=out is not None,
                timeout=_seconds(options["timeout"]) if "timeout" in options else None,
                background="bg" in options,
                setup="setup" in options,
                token=shared,
            )
        except RemoteError as error:
            hints.add_to_remote_error(error, self.shell, options.get("mesh"))
            raise
        if out:
            self.shell.user_ns[out] = value
        if "bg" in options:
            print("Running in the background. `%monarch wait` follows it, and `%monarch interrupt` stops it.")
        if "local" in options:
            self._run_here(code, shared)

    @no_var_expand
    @cell_magic
    def local(self, line: str, cell: str) -> None:
        """Run a cell in the kernel, even after `%monarch auto on`."""
        # A well-formed one never gets here: its first line is removed before IPython looks for magics.
        if line.strip():
            raise MonarchError(f"%%local takes no options, but was given {line.strip()!r}.")
        self._run_here(cell, token())

    def _run_here(self, code: str, shared: str) -> None:
        before = transfer.classes_in(self.shell.user_ns)
        result = self.shell.run_cell(code)
        transfer.share_new_classes(self.shell.user_ns, before, shared)
        if not result.success:
            raise MonarchError("The cell failed in the kernel, as shown above.")


def _show_actors_output() -> None:
    """Output that came any later would land in the next cell, or in none."""
    with contextlib.suppress(KeyboardInterrupt):
        for mesh in session.attached():
            if mesh.may_have_actors:
                mesh.flush()


def _seconds(text: str) -> float:
    try:
        return float(text.lower().removesuffix("s"))
    except ValueError:
        raise MonarchError(f"--timeout needs a number of seconds, not {text!r}.") from None
