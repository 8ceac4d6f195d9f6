"""Telling at a glance that IPython would leave a cell as it is. Its own way costs each rank more than most cells do."""

import re

from IPython.core.autocall import IPyAutocall
from IPython.core.inputtransformer2 import TransformerManager
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.macro import Macro

_MAY_CHANGE = re.compile(
    r"""
    \A\s | ^[ \t]+$ | [^\S \t\n]  # Space that it tidies.
    | ^\s*[%!,;/.>] | =\s*[%!] | \?  # Magics, commands and help.
    | In\ \[  # A pasted prompt.
    """,
    re.MULTILINE | re.VERBOSE,
)
_USUAL_TRANSFORMERS = vars(TransformerManager())


def is_plain(source: str, shell: InteractiveShell) -> bool:
    is_customised = shell.input_transformers_post or vars(shell.input_transformer_manager) != _USUAL_TRANSFORMERS
    if is_customised or shell.autocall or not source or _MAY_CHANGE.search(source):
        return False
    word = re.split(r"\W", source, maxsplit=1)[0]  # It may name a magic without its %, as in `pwd`.
    return not (shell.find_line_magic(word) or issubclass(type(shell.user_ns.get(word)), Macro | IPyAutocall))
