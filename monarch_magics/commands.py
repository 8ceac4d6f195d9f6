"""The subcommands of `%monarch`. They parse, call `monarch_kernel`, and print."""

import keyword
import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from monarch.actor import ProcMesh, debug_client
from monarch.debugger import program
from monarch.launchers.slurm import QUEUE_OPTIONS
from monarch.logs import query
from monarch.logs.terminal import kernel_shell, write
from monarch.runtime.errors import group_ranks
from monarch.runtime.selector import name_ranks
from monarch_kernel import live, logs, registry, screen, session, tables, transfer
from monarch_kernel.errors import MonarchError, interruption
from monarch_kernel.mesh import Mesh
from monarch_magics import arguments
from monarch_magics.arguments import Arguments, Kind
from monarch_magics.auto import AutoMode


class _Syntax(NamedTuple):
    run: Callable[[Commands, Arguments], None]
    usage: str
    options: dict[str, Kind]
    word_counts: range


SYNTAX: dict[str, _Syntax] = {}
_ANY = 1000
_MESH = {"mesh": Kind.WORD}
_RANKS = {"ranks": Kind.SELECTOR, **_MESH}
REMOTE_OPTIONS = {
    **_RANKS,
    **dict.fromkeys(["out", "timeout"], Kind.WORD),
    **dict.fromkeys(["local", "bg", "setup"], Kind.FLAG),
}


def _command(usage: str, options: dict[str, Kind], fewest: int = 0, most: int = 0) -> Callable[[Any], Any]:
    def register(run: Any) -> Any:
        SYNTAX[usage.split()[0]] = _Syntax(run, usage, options, range(fewest, most + 1))
        return run

    return register


def variable_name(text: str, option: str) -> str:
    if not text.isidentifier() or keyword.iskeyword(text):
        raise MonarchError(f"{option} needs the name of a variable, not {text!r}.")
    return text


class Commands:
    def __init__(self, namespace: dict[str, Any], auto: AutoMode) -> None:
        self._namespace, self._auto = namespace, auto

    def dispatch(self, line: str) -> None:
        has_name = line.strip() and not line.lstrip().startswith(("--", "#"))
        name, *rest = line.split(maxsplit=1) if has_name else ("status", line)
        if (name := name.lower()) not in SYNTAX:
            advice = arguments.suggest("%monarch", name, SYNTAX)
            raise MonarchError(f"%monarch has no command {name!r}. {advice} See %monarch?")
        syntax = SYNTAX[name]
        parsed = arguments.parse(f"%monarch {name}", "".join(rest), syntax.options, takes_code=name == "peek")
        if len(parsed.words) not in syntax.word_counts:
            raise MonarchError(f"Usage: %monarch {syntax.usage}")
        try:
            syntax.run(self, parsed)
        except KeyboardInterrupt as stop:
            raise interruption(str(stop) or f"%monarch {name} was interrupted.") from None

    @_command(
        "start [N | DIM=N ...] [--name NAME] [--keep] [--backend auto|gloo|nccl|none] [--env K=V] [--on TARGET]",
        {
            **dict.fromkeys(["name", "backend", "on", "python", *QUEUE_OPTIONS], Kind.WORD),
            **dict.fromkeys(["env", "option"], Kind.WORDS),
            "keep": Kind.FLAG,
        },
        most=_ANY,
    )
    def _start(self, parsed: Arguments) -> None:
        options, began = parsed.options, time.monotonic()
        settings = [setting.partition("=") for setting in options.get("env", [])]
        if bad := [name for name, equals, _ in settings if not (name and equals)]:
            raise MonarchError(f"--env needs NAME=VALUE, not {bad[0]!r}.")
        for_launcher = {name: options[name] for name in QUEUE_OPTIONS if name in options}
        for_launcher.update(each.lstrip("-").partition("=")[::2] for each in options.get("option", []))
        before = {record.token for record in registry.live()}
        mesh = session.start(
            _sizes(parsed.words),
            name=options.get("name"),
            backend=options.get("backend", "auto"),
            env={name: value for name, _, value in settings},
            keep="keep" in options,
            on=options.get("on"),
            options=for_launcher,
            python=options.get("python"),
        )
        description = tables.describe_mesh(mesh.info())
        if registry.find(mesh.name).token in before:
            print(f"Already running, with its variables: {description}. `%monarch restart` starts it afresh.")
        else:
            print(f"Started {description} in {time.monotonic() - began:.1f} s.")

    @_command("status [NAME]", _MESH, most=1)
    def _status(self, parsed: Arguments) -> None:
        mesh = _mesh(parsed)
        print(f"{tables.describe_mesh(mesh.info())}\n{tables.status_table(mesh.status(), mesh.extent)}")

    @_command("list", {})
    def _list(self, _: Arguments) -> None:
        mesh = session.current_or_none()
        print(tables.mesh_table(registry.live(), mesh.name if mesh else None))

    @_command("stop [NAME]", _MESH, most=1)
    def _stop(self, parsed: Arguments) -> None:
        print(f"Stopped {session.stop(_name(parsed))}.")

    @_command("restart [NAME] [--ranks SEL]", _RANKS, most=1)
    def _restart(self, parsed: Arguments) -> None:
        if (name := _name(parsed)) and re.fullmatch(r"[0-9,:-]+", name) and not session.find(name):
            raise MonarchError(f"No mesh here is named {name}. To replace some ranks: %monarch restart --ranks {name}")
        mesh, ranks, began = _mesh(parsed), parsed.options.get("ranks"), time.monotonic()
        mesh.restart(ranks=ranks)
        which = f"{name_ranks(ranks.resolve(mesh.extent))} of " if ranks else ""
        print(f"Restarted {which}{mesh.name} in {time.monotonic() - began:.1f} s.")

    @_command("use NAME", {}, 1, 1)
    def _use(self, parsed: Arguments) -> None:
        name = parsed.words[0]
        procs, mesh = self._namespace.get(name), session.find(name)
        if not isinstance(procs, ProcMesh):
            if mesh is None and name in self._namespace:
                raise MonarchError(
                    f"`{name}` has the type {type(procs).__name__}. %monarch use needs a ProcMesh, or a mesh's name."
                )
            mesh = session.use(name)
        elif mesh is not None and mesh.adopted is None and mesh.procs.addresses != procs.addresses:
            raise MonarchError(f"{name} is both a mesh and a variable that holds a ProcMesh. Rename the variable.")
        else:
            mesh = session.use(procs, name=name)
        print(f"Using {tables.describe_mesh(mesh.info())}.")

    @_command("keep [NAME]", _MESH, most=1)
    def _keep(self, parsed: Arguments) -> None:
        mesh = _mesh(parsed)
        mesh.keep()
        print(f"{mesh.name} now outlives this kernel. `%monarch attach {mesh.name}` joins it, and `stop` ends it.")

    @_command("detach [NAME]", _MESH, most=1)
    def _detach(self, parsed: Arguments) -> None:
        mesh = _mesh(parsed)
        mesh.detach()
        print(f"Left {mesh.name} running. `%monarch attach {mesh.name}` joins it, and `stop {mesh.name}` ends it.")

    @_command("attach NAME", {}, 1, 1)
    def _attach(self, parsed: Arguments) -> None:
        print(f"Attached to {tables.describe_mesh(session.attach(parsed.words[0]).info())}.")

    @_command("auto on|off", {}, most=1)
    def _set_auto(self, parsed: Arguments) -> None:
        if parsed.words:
            if (word := parsed.words[0].lower()) not in ("on", "off"):
                raise MonarchError("Usage: %monarch auto on|off")
            if word == "on":
                session.current()
            self._auto.is_on = word == "on"
        on = "Auto is on: plain cells run on the mesh. Begin a cell with %%local to run it here."
        print(on if self._auto.is_on else "Auto is off: plain cells run here.")

    @_command("push A [B ...] [--ranks SEL] [--scatter] [--mesh NAME]", {"scatter": Kind.FLAG, **_RANKS}, 1, _ANY)
    def _push(self, parsed: Arguments) -> None:
        mesh, names = session.named(parsed.options.get("mesh")), _names(parsed)
        try:
            values = {name: transfer.look_up(self._namespace, variable_name(name, "push")) for name in names}
        except MonarchError as error:
            raise MonarchError(f"Nothing was pushed: in the kernel, {error}") from None
        mesh.push(values, ranks=parsed.options.get("ranks"), scatter="scatter" in parsed.options)

    @_command("pull A [B ...] [--ranks SEL] [--as B] [--mesh NAME]", {"as": Kind.WORD, **_RANKS}, 1, _ANY)
    def _pull(self, parsed: Arguments) -> None:
        mesh, names = session.named(parsed.options.get("mesh")), _names(parsed)
        targets = [variable_name(parsed.options["as"], "--as")] if "as" in parsed.options else names
        if len(targets) != len(names):
            raise MonarchError("--as renames one variable. Pull the others on a line of their own.")
        for name, target in zip(names, targets, strict=True):
            if not all(map(str.isidentifier, name.split("."))):
                raise MonarchError(f"pull takes names. For an expression: %remote --out VARIABLE {name}")
            if not target.isidentifier():
                raise MonarchError(f"Name the variable for it: %monarch pull {name} --as {name.rpartition('.')[2]}")
        values = mesh.pull_many(names, ranks=parsed.options.get("ranks"))
        self._namespace.update({target: values[name] for name, target in zip(names, targets, strict=True)})

    @_command("reload [NAME] [--ranks SEL]", _RANKS, most=1)
    def _reload(self, parsed: Arguments) -> None:
        _mesh(parsed).reload(ranks=parsed.options.get("ranks"))

    @_command("wait [NAME]", _MESH, most=1)
    def _wait(self, parsed: Arguments) -> None:
        _mesh(parsed).wait()

    @_command("interrupt [NAME]", _MESH, most=1)
    def _interrupt(self, parsed: Arguments) -> None:
        print(_mesh(parsed).interrupt() or "No cell is running.")

    @_command("peek [--ranks SEL] [--mesh NAME] EXPR", _RANKS)
    def _peek(self, parsed: Arguments) -> None:
        if not parsed.code:
            raise MonarchError(f"Usage: %monarch {SYNTAX['peek'].usage}")
        code, options = parsed.code, parsed.options
        if late := re.search(r"\s--(ranks|mesh)\b[^'\"]*$", code):
            code, options = (
                code[: late.start()],
                options | arguments.parse("%monarch peek", late[0], _RANKS).options,
            )
        texts = session.named(options.get("mesh")).peek(code.strip(), ranks=options.get("ranks"))
        for text, ranks in group_ranks(texts.items()).items():
            print(screen.with_label(ranks, text))

    @_command("debug [NAME]", _MESH, most=1)
    def _debug(self, parsed: Arguments) -> None:
        if _name(parsed) is None and debug_client().list.call_one().get():
            program.attendant.prompt_until_done(stays=True)  # The kernel's own actors have stopped.
        else:
            _mesh(parsed).debug()

    @_command(
        "logs [NAME] [--text] [--ranks SEL] [--level LEVEL] [--cell N] [--grep RE] [--times]",
        {
            **_RANKS,
            **dict.fromkeys(["level", "cell", "grep"], Kind.WORD),
            **dict.fromkeys(["text", "times"], Kind.FLAG),
        },
        most=1,
    )
    def _logs(self, parsed: Arguments) -> None:
        name, options = _name(parsed), parsed.options
        mesh = session.latest() if name is None else session.find(name)
        log = mesh.log if mesh else logs.find(name or session.default_name())
        chosen = logs.query_for(log, *map(options.get, ["ranks", "level", "cell", "grep"]))
        if mesh:
            mesh.flush()
        write(2, logs.describe_if_ended(log))
        if "text" in options or "times" in options or not kernel_shell():
            logs.show_text(log, query.read(log.folder, chosen, "times" in options))
            return
        live.show_logs(
            log,
            None if mesh is None or mesh.has_ended else mesh,
            ranks=list(chosen.ranks) if "ranks" in options else None,
            level=chosen.level,
            cell=chosen.cell,
            pattern=options.get("grep"),
        )

    @_command("stacks [NAME]", _MESH, most=1)
    def _stacks(self, parsed: Arguments) -> None:
        print(_mesh(parsed).stacks())


def _name(parsed: Arguments) -> str | None:
    names = {*parsed.words, *filter(None, [parsed.options.get("mesh")])}
    if len(names) > 1:
        raise MonarchError(f"Name one mesh, not {' and '.join(sorted(names))}.")
    return next(iter(names), None)


def _mesh(parsed: Arguments) -> Mesh:
    return session.named(_name(parsed))


def _names(parsed: Arguments) -> list[str]:
    return list(dict.fromkeys(" ".join(parsed.words).replace(",", " ").split()))


def _sizes(words: list[str]) -> int | dict[str, int] | None:
    terms = "=".join(part.strip() for part in " ".join(words).split("=")).replace(",", " ").split()
    if len(terms) == 1 and re.fullmatch(r"-?[0-9]{1,18}", terms[0]):
        return int(terms[0])
    sizes: dict[str, int] = {}
    for term in terms:
        dimension = re.fullmatch(r"([^\W\d]\w*)=(-?[0-9]{1,18})", term)
        if dimension is None or dimension[1] in sizes:
            raise MonarchError(
                f"{term!r} is not a size. Give one number, as in `4`, or name each dimension once: `dp=2 tp=2`."
            )
        sizes[dimension[1]] = int(dimension[2])
    return sizes or None
