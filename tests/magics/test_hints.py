"""Definitions from cells that use what Python evaluates late: annotations, aliases, type parameters and imports."""

import pytest

CASES = {
    "unknown names": (
        "def sent(x: Missing[int], y: int = 2): return x",
        "sent(3), sent.__annotations__",
        "(3, {'x': ForwardRef('Missing[int]'), 'y': <class 'int'>})",
    ),
    "a method that hides a type": ("class sent:\n    def list(self) -> list[int]: return [1]", "sent().list()", "[1]"),
    "a class's own": ("class sent:\n    a: list[str]", "sent.__annotations__", "{'a': list[str]}"),
    "a dataclass beside a lock": (
        "lock = threading.Lock()\n@dataclasses.dataclass\nclass sent:\n    a: Missing\n    b: sent | None = None",
        "sent(1, sent(2))",
        "sent(a=1, b=sent(a=2, b=None))",
    ),
    "a named tuple": ("class sent(typing.NamedTuple):\n    a: Missing = 2", "sent()", "sent(a=2)"),
    "a typed dict": ("class sent(typing.TypedDict):\n    a: int", "sent.__annotations__", "{'a': <class 'int'>}"),
    "type parameters": (
        "class sent[T, *Ts, **P]:\n    def first(self, *given: P.args) -> T: return given[0]",
        "sent[int, str, [int]]().first(4)",
        "4",
    ),
    "an alias": (
        "type Batch = list[int]\ndef sent(x: Batch): pass",
        "sent.__annotations__['x'].__value__",
        "list[int]",
    ),
    "an alias of itself": ("type sent[T] = T | list[sent[T]]", "sent[int].__args__", "(<class 'int'>,)"),
    "a lazy import": ("lazy from fractions import Fraction\ndef sent(): return Fraction(1, 2)", "str(sent())", "'1/2'"),
    "a lazy submodule": (
        "lazy import wsgiref.util\ndef sent(): return wsgiref.util.guess_scheme({})",
        "sent()",
        "'http'",
    ),
    "defaults and bounds": ("class sent[T: Missing, U = int]: pass", "sent[str].__args__[1]", "<class 'int'>"),
    "a sentinel": (
        "NONE = sentinel('NONE')\ndef sent(x=NONE): return x is NONE",
        "sent(), sent(None)",
        "(True, False)",
    ),
    "a wrapped method": (
        "class sent:\n    @functools.cache\n    def same(self, x: int): return x",
        "sent().same(2), typing.get_type_hints(sent.same)",
        "(2, {'x': <class 'int'>})",
    ),
}


@pytest.mark.parametrize(("source", "expression", "expected"), CASES.values(), ids=CASES)
def test_a_definition_goes_to_a_rank_and_on_from_there(kernel, source, expression, expected):
    kernel.ok(
        "%monarch start 1 --backend none\n%remote import typing\nimport dataclasses, functools, threading, typing"
    )
    kernel.ok(f"{source}\n%monarch push sent")
    assert kernel.ok(f"%remote print(repr(({expression})))").stdout == f"[0] {expected}\n"
    kernel.ok("del sent\n%monarch pull sent --ranks 0")
    assert kernel.value(f"repr(({expression}))") == expected


def test_an_actor_may_be_annotated_with_names_that_only_a_type_checker_has(kernel):
    kernel.ok("""
        from monarch.actor import Actor, endpoint, this_host
        class Adder[T](Actor):
            def __init__(self, start: Missing): self.start = start
            @endpoint
            def add(self, more: Missing) -> Missing: return self.start + more
        def prepare(context: Missing): pass
        procs = this_host().spawn_procs(bootstrap=prepare)
        total = procs.spawn("adder", Adder[int], 1).add.call_one(2).get()
        procs.stop().get()
    """)
    assert kernel.value("total") == 3


def test_a_lazy_import_may_be_of_what_only_the_ranks_have(kernel, tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/part.py").write_text("value = 7")
    kernel.ok("""
        lazy import theirs.part, nowhere
        lazy import theirs as other
        lazy from theirs.part import value
        def sent(): return (theirs.part.value, other.__name__, value) if value else nowhere
    """)
    kernel.ok(f"%monarch start 1\n%monarch push sent\n%remote import sys; sys.path.append({str(tmp_path)!r})")
    assert kernel.ok("%remote sent()").shown == ["[0] (7, 'theirs', 7)"]


def test_completion_sees_through_a_lazy_import(start):
    mesh = start(1)
    mesh.run("lazy import netrc")
    assert "NetrcParseError" in str(mesh.complete("x = netrc.Ne", 12))


def test_reload_leaves_annotations_unevaluated(start, tmp_path):
    mesh, path = start(1), tmp_path / "typed.py"
    path.write_text("def f(x: Missing): return 1\ndef g(x: int): return 1")
    mesh.run(f"import sys; sys.path.append({str(tmp_path)!r})\nfrom typed import f, g\ng.__annotations__;")
    path.write_text("def f(x: Missing): return 22\ndef g(x: str): return 22")
    mesh.reload()
    assert mesh.run("f(0), g(0), g.__annotations__", ranks=0, out=True) == (22, 22, {"x": str})
