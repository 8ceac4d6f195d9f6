"""Putting what happened on the ranks into words."""

from collections.abc import Collection, Mapping, Sequence

from monarch.runtime.errors import group_ranks
from monarch.runtime.selector import label_of, name_ranks, say_of_ranks
from monarch_kernel import frames
from monarch_kernel.crew import Crew
from monarch_kernel.protocol import Ending, Frame, Problem

_MOST_TRACEBACKS = 4
_MOST_MESSAGES = 16
_LAST_LINES = 5
_STICKY_CUDA_ERRORS = (
    "device-side assert",
    "illegal memory access",
    "illegal instruction",
    "misaligned address",
    "unspecified launch failure",
    "uncorrectable ECC",
)


def labelled(ranks: Collection[int], text: str) -> str:
    return f"[{label_of(ranks)}] {text}"


def tracebacks(problems: Mapping[int, Problem]) -> list[str]:
    """Each distinct stack once, followed by its messages, which often differ only in a number."""
    parts = []
    traces = group_ranks((rank, problem.trace) for rank, problem in problems.items())
    for position, (trace, ranks) in enumerate(traces.items()):
        messages = group_ranks((rank, problems[rank].message) for rank in ranks)
        lines = [labelled(each, message) for message, each in messages.items()][:_MOST_MESSAGES]
        if len(messages) > _MOST_MESSAGES:
            lines.append(f"... and {len(messages) - _MOST_MESSAGES} more messages like these")
        if trace and position < _MOST_TRACEBACKS:
            heading = trace if trace.startswith("Traceback") else f"The cell failed:\n{trace}"
            lines = [labelled(ranks, heading.rstrip("\n")), *(lines if len(messages) > 1 else messages)]
        parts.append("\n".join(lines))
    return parts


def first_lines(problems: Mapping[int, Problem]) -> list[str]:
    groups = group_ranks((rank, problem.message.partition("\n")[0]) for rank, problem in problems.items())
    return [labelled(ranks, line) for line, ranks in groups.items()][:_MOST_MESSAGES]


def bystanders(problems: Mapping[int, Problem], cell_filename: str, were_stopped: bool) -> list[str]:
    """Where the ranks were that waited or were interrupted."""

    def describe(problem: Problem) -> str:
        is_waiter = not were_stopped and (problem.ending is Ending.RELEASED or problem.waited_in)
        what = f"waited in {problem.waited_in or 'a collective'}" if is_waiter else "KeyboardInterrupt"
        return what + frames.describe_place(problem.place, cell_filename)

    groups = group_ranks((rank, describe(problem)) for rank, problem in problems.items())
    return [labelled(ranks, text) for text, ranks in groups.items()]


def poisoned(problems: Mapping[int, Problem], crew: Crew) -> list[str]:
    ranks = [
        rank
        for rank, problem in problems.items()
        if "CUDA" in problem.message and any(sign in problem.message for sign in _STICKY_CUDA_ERRORS)
    ]
    advice = crew.restart_advice(also=ranks)
    return [f"After this CUDA error, {name_ranks(ranks)} cannot use the GPU again. {advice}"] if ranks else []


def deaths(ranks: Sequence[int], crew: Crew) -> list[str]:
    parts = []
    for how, group in group_ranks((rank, crew.dead[rank]) for rank in ranks).items():
        first = group[0]
        identity = crew.identities[first]
        hosts = ", ".join(dict.fromkeys(crew.identities[rank].host for rank in group))
        process = f"pid {identity.pid} on {hosts}" if len(group) == 1 else f"on {hosts}"
        lines = [f"R{say_of_ranks(group, how, f' ({process})')[1:]}."]
        if "SIGKILL" in how:
            lines.append("Unless someone killed it, the likely cause is that the machine ran out of memory.")
        if output := crew.last_output.get(first, "").splitlines()[-_LAST_LINES:]:
            lines += [f"The last output of rank {first}:", *(f"  {line}" for line in output)]
        if stack := crew.last_stacks.get(first):
            lines += [f"The last known stack of rank {first}:", frames.format_stack(stack)]
        parts.append("\n".join(lines))
    return [*parts, f"Only the variables of dead ranks are lost. {crew.restart_advice()}"] if parts else []


def stacks(by_rank: Mapping[int, Sequence[Frame]], waiting_in: Mapping[int, str], cell_filename: str | None) -> str:
    """A line for each group of ranks that are at the same place, then the stack of each group."""

    def describe(rank: int) -> str:
        if not by_rank[rank]:
            return "idle"
        place = frames.describe_place(frames.users_place(by_rank[rank]), cell_filename)
        return (f"in {waiting_in[rank]}" if rank in waiting_in else "running") + place

    groups = group_ranks((rank, (describe(rank), tuple(stack))) for rank, stack in sorted(by_rank.items()))
    return "\n".join(
        labelled(ranks, f"{text}\n{frames.format_stack(stack)}".rstrip()) for (text, stack), ranks in groups.items()
    )
