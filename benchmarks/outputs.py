"""Recover what each rank printed from the way each subject displays it."""

import re
import subprocess
from collections import defaultdict
from typing import Any

from benchmarks.kernel import Execution

LinesByRank = dict[int, list[str]]

COLOUR = re.compile(r"\x1b\[[\d;]*m")
_MONARCH_LINE = re.compile(r"^\[(\d[\d,-]*)\] (.*)$", re.MULTILINE)
_MONARCH_TRIM_NOTICE = re.compile(r"left out; to see all: %monarch logs (\S+) --text --cell (\d+)$", re.MULTILINE)
_IPYPARALLEL_LABEL = re.compile(r"\[stdout:(\d+)\] \n?")
_JUPYTER_DISTRIBUTED_MIME = "application/vnd.jupyter-distributed.rank+json"


def read_monarch(execution: Execution) -> LinesByRank:
    notice = _MONARCH_TRIM_NOTICE.search(COLOUR.sub("", execution.stream("stderr")))
    text = _read_log(execution, notice[1], notice[2]) if notice else execution.stream("stdout")
    lines: LinesByRank = defaultdict(list)
    for label, line in _MONARCH_LINE.findall(COLOUR.sub("", text)):
        for rank in _ranks_in(label):
            lines[rank].append(line)
    return dict(lines)


def read_ipyparallel(execution: Execution) -> LinesByRank:
    """Each engine has a display of its own, which every update replaces."""
    lines = {}
    for data in _displays(execution):
        text = data.get("text/plain", "")
        if label := _IPYPARALLEL_LABEL.match(text):
            lines[int(label[1])] = text[label.end() :].splitlines()
    return lines


def read_jupyter_distributed(execution: Execution) -> LinesByRank:
    """One display holds every rank, and its last update is complete."""
    states = [data[_JUPYTER_DISTRIBUTED_MIME] for data in _displays(execution)]
    lines = {}
    for rank in states[-1]["ranks"] if states else []:
        chunks = (output["content"] for output in rank["outputs"] if output["type"] == "stream")
        text = "".join(chunk["text"] for chunk in chunks if chunk["name"] == "stdout")
        lines[rank["rank"]] = text.splitlines()
    return lines


def read_plain(execution: Execution) -> LinesByRank:
    return {0: execution.stream("stdout").splitlines()}


def _read_log(execution: Execution, name: str, cell: str) -> str:
    command = ["monarch", "logs", name, "--cell", cell]
    return subprocess.run(command, env=execution.workspace.env, capture_output=True, text=True, check=True).stdout


def _ranks_in(label: str) -> list[int]:
    ranks: list[int] = []
    for span in label.split(","):
        first, _, last = span.partition("-")
        ranks.extend(range(int(first), int(last or first) + 1))
    return ranks


def _displays(execution: Execution) -> list[dict[str, Any]]:
    kinds = ("display_data", "update_display_data")
    return [message["content"]["data"] for message in execution.messages if message["msg_type"] in kinds]
