"""Classes and functions that travel by value: those from cells, and from a script's `__main__`.

Left to itself, cloudpickle overwrites a class whenever a copy of it arrives, even in the process that defined
it, which resets its attributes and cuts its methods off from their live globals. So each definition has an
id here, and one that arrives where it is already known resolves to the known object, unchanged unless the
`Arrival` says otherwise. A definition's source travels with it, for tracebacks and `inspect`.

This is the only module that knows the layout of cloudpickle's reduce tuples.
"""

import functools
import marshal
import sys
import types
import weakref
from annotationlib import ForwardRef
from collections.abc import Callable, Collection
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ParamSpec, ParamSpecArgs, ParamSpecKwargs, TypeAliasType, TypeVar, TypeVarTuple

from monarch.runtime import hints, lazy_imports, sources
from monarch.runtime.addresses import token

CACHED: Any = type(functools.cache(int))

_ids: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
_known: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_copies: weakref.WeakSet[Any] = weakref.WeakSet()
_unfinished: weakref.WeakSet[Any] = weakref.WeakSet()


@dataclass(frozen=True)
class Arrival:
    """How the definitions in one message are taken in."""

    refresh_copies: bool = False
    """Bring known classes up to date, unless they were defined in this process."""

    refresh: Collection[str] = ()
    """Ids of definitions to bring up to date in any case."""

    namespace: dict[str, Any] | None = field(default=None, repr=False)
    """Live globals for functions from `__main__`, which otherwise get a snapshot of the sender's."""

    offer_globals: Callable[[dict[str, Any]], None] | None = None
    """With `namespace`: is offered the sender's values for the globals that each such function uses."""


arrival: ContextVar[Arrival] = ContextVar("arrival", default=Arrival())  # noqa: B039 (frozen)


def id_of(definition: Any) -> str:
    known = _ids.get(definition)
    if known is None:
        known = _ids.setdefault(definition, token() + token())
        _known[known] = definition
    return known


def claim(definition: type, shared_id: str) -> None:
    """Give a class that was just defined the id that it also has in other processes that ran the same code."""
    if definition not in _ids:
        _ids[definition] = shared_id
        _known[shared_id] = definition


def defined_here() -> dict[str, Any]:
    """The definitions of this process that others may have, by id. They can send these back as an id alone."""
    return {name: definition for name, definition in list(_known.items()) if definition not in _copies}


def take_apart(definition: Any, cloudpickles: Callable[[Any], Any]) -> Any:
    """What cloudpickle reduces a class or function to. It would drop a class's annotations, and insist on others."""
    if isinstance(definition, type):
        reduced = cloudpickles(definition)
        if reduced is not NotImplemented and len(reduced) == 6 and getattr(definition, "__annotate__", None):
            attributes = reduced[2][0]
            attributes.pop("__annotations_cache__", None)
            attributes["__annotations__"] = hints.of(definition)
        return reduced
    if definition.__name__ == "__annotate__":
        return hints.reduce_annotate(definition)
    if definition.__module__ == "__main__":
        lazy_imports.load(definition.__globals__, _names_in(definition.__code__))
    try:
        reduced = cloudpickles(definition)
    except Exception:  # Annotations are user code. Any other error is raised again.
        reduced = cloudpickles(hints.evaluated_copy(definition))
    if reduced is not NotImplemented:
        carried = reduced[2][1]["__globals__"]
        proxies = {name: value for name, value in carried.items() if type(value) is types.LazyImportType}
        carried |= {name: lazy_imports.Unloaded(name, proxy) for name, proxy in proxies.items()}
    return reduced


def _names_in(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if type(each) is types.CodeType))


def reduce(definition: Any, by_value: tuple[Any, ...], receiver_has: Collection[str]) -> Any:
    """Wrap what cloudpickle reduced a class or function to."""
    if len(by_value) < 6:  # It is no definition of the user's.
        return by_value
    make, arguments, state, _, _, set_state = by_value
    is_function = isinstance(definition, types.FunctionType)
    # A closure holds state, so it is a value like any other object.
    name = None if is_function and definition.__closure__ else id_of(definition)
    if name in receiver_has:
        return _look_up, (name,)
    return _arrive, (name, make, arguments), (set_state, state), None, None, _finish


def without_globals(definition: Any, by_value: tuple[Any, ...], names: Collection[str]) -> tuple[Any, ...]:
    """For a receiver whose own `__main__` has these names, and is to be the globals of functions from ours."""
    if isinstance(definition, types.FunctionType) and definition.__globals__.get("__name__") == "__main__":
        carried = by_value[2][1]["__globals__"]
        for name in carried.keys() & names:
            del carried[name]
    return by_value


def _unless_importable(reduce_by_value: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For kinds that are pickled by name, which is no use for one from a cell."""

    def reduce_either_way(value: Any) -> Any:
        found = None if value.__module__ == "__main__" else sys.modules.get(value.__module__)
        for name in (getattr(value, "__qualname__", None) or getattr(value, "__name__", "")).split("."):
            found = getattr(found, name, None)
        return NotImplemented if getattr(found, "__func__", found) is value else reduce_by_value(value)

    return reduce_either_way


def _reduce_cached(cached: Any) -> Any:
    """The cache stays here."""
    attributes = {name: value for name, value in vars(cached).items() if name != "cache_parameters"}
    return _cache, (cached.__wrapped__, cached.cache_parameters()), attributes


def _cache(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _reduce_code(code: types.CodeType) -> Any:
    """Unlike cloudpickle's, this keeps the name of the file, and brings the text if that is a cell."""
    return _load_code, (marshal.dumps(code), sources.lines_of(code))


def _load_code(marshalled: bytes, lines: list[str] | None) -> types.CodeType:
    code: types.CodeType = marshal.loads(marshalled)
    if lines:
        sources.lend(code.co_filename, "".join(lines))
        sources.keep_for(code)
    return code


def _sentinel_named(name: str) -> sentinel:
    """As for pickle, its name is its identity."""
    own = vars(sys.modules["__main__"]).get(name)
    return own if type(own) is sentinel else _new_sentinel(name)


@functools.cache
def _new_sentinel(name: str) -> sentinel:
    return sentinel(name)


def _resolved(value: Any) -> Any:
    return value


REDUCERS: dict[type, Callable[[Any], Any]] = {
    types.CodeType: _reduce_code,
    types.LazyImportType: lambda proxy: (_resolved, (proxy.resolve(),)),
    CACHED: _unless_importable(_reduce_cached),
    sentinel: _unless_importable(lambda each: (_sentinel_named, (each.__name__,))),
    ForwardRef: hints.reduce_forward_ref,
    TypeAliasType: _unless_importable(hints.reduce_alias),
    TypeVar: _unless_importable(hints.reduce_variable),
    **dict.fromkeys((ParamSpec, TypeVarTuple), _unless_importable(hints.reduce_parameter)),
    **dict.fromkeys((ParamSpecArgs, ParamSpecKwargs), hints.reduce_part),
}
"""For the parts of definitions that cloudpickle cannot send as they are."""


def _look_up(name: str) -> Any:
    return _known[name]


def _arrive(name: str | None, make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    known = _known.get(name) if name else None
    if known is not None and known not in _copies:
        return known
    if isinstance(code := arguments[0], types.CodeType):
        namespace = arrival.get().namespace
        if namespace is not None and arguments[1].get("__name__") == "__main__":
            arguments = (code, namespace, *arguments[2:])
        # Unless its globals are live, each copy of a function has its own snapshot of them.
        if known is not None and known.__globals__ is not arguments[1]:
            known = None
    if known is not None:
        return known
    definition = make(*arguments)
    _copies.add(definition)
    _unfinished.add(definition)
    if name:
        _ids[definition] = name
        _known[name] = definition
    return definition


def _finish(definition: Any, packed: tuple[Callable[[Any, Any], object], Any]) -> None:
    set_state, state = packed
    rules = arrival.get()
    is_copy = definition in _copies
    if rules.offer_globals and getattr(definition, "__globals__", None) is rules.namespace:
        carried, state[1]["__globals__"] = state[1]["__globals__"], {}
        if is_copy:
            rules.offer_globals(carried)
    if definition in _unfinished or (is_copy and rules.refresh_copies) or _ids.get(definition) in rules.refresh:
        set_state(definition, state)
        _unfinished.discard(definition)
