"""On a rank: answering an editor's Tab and Shift-Tab from the live namespace, whatever the main thread is doing."""

import itertools
import re
import threading
import warnings
from typing import Any

from IPython.core.completer import ProvisionalCompleterWarning

from monarch.runtime import lazy_imports
from monarch_kernel.protocol import Completing, Describing, Suggestion
from monarch_kernel.shell import shell

_MOST_SUGGESTIONS = 5000

_lock = threading.Lock()


def answer(question: Completing | Describing) -> list[Suggestion] | dict[str, Any] | None:
    typed = question.name if isinstance(question, Describing) else question.code[: question.cursor].rpartition(".")[0]
    lazy_imports.load(shell.user_ns, set(re.split(r"[^\w.]", typed)[-1].split(".")))
    if isinstance(question, Describing):
        found = shell.object_inspect(question.name)["found"]
        return dict(shell.object_inspect_mime(*question)) if found else None
    # IPython's own context for this would undo filters that the main thread sets meanwhile.
    warnings.filterwarnings("ignore", category=ProvisionalCompleterWarning)
    with _lock:
        completions = itertools.islice(shell.Completer.completions(*question), _MOST_SUGGESTIONS)
        found = [Suggestion(each.start, each.end, each.text, each.type or "") for each in completions]
    known = {each.text for each in found}
    return found + [each for each in _names_in_cell(*question) if each.text not in known]


def _names_in_cell(code: str, cursor: int) -> list[Suggestion]:
    """Those that the cell is about to define, which the namespace does not have yet."""
    typed = re.search(r"(?<![\w.])[^\W\d]\w*\Z", code[:cursor])
    if typed is None:
        return []
    definitions = re.findall(rf"\b(?:def|class|for|as) +({typed[0]}\w+)|(?<![\w.])({typed[0]}\w+) *=(?!=)", code)
    return [Suggestion(typed.start(), cursor, name, "variable") for name in sorted(set(map("".join, definitions)))]
