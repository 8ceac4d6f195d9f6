"""Annotations, type aliases and type parameters from cells, as they travel.

Python evaluates them only when asked, so they may name what does not exist. Such a name travels as a `ForwardRef`.
"""

import functools
import re
from annotationlib import (
    Format,
    ForwardRef,
    annotations_to_string,
    call_annotate_function,
    call_evaluate_function,
    get_annotations,
)
from types import FunctionType
from typing import Any, ParamSpec, ParamSpecArgs, ParamSpecKwargs, TypeAliasType, TypeVar, TypeVarTuple


def of(definition: Any) -> dict[str, Any]:
    return get_annotations(definition, format=Format.FORWARDREF)


def evaluated_copy(function: FunctionType) -> FunctionType:
    """Reading its `__annotations__` cannot raise."""
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    for name in ("__name__", "__qualname__", "__module__", "__doc__", "__kwdefaults__", "__dict__"):
        setattr(copy, name, getattr(function, name))
    copy.__annotations__ = of(function)
    return copy


def reduce_annotate(annotate: FunctionType) -> Any:
    """`functools.wraps` gives a wrapper this function, which holds the whole body of a method's class."""
    return functools.partial, (_annotate, call_annotate_function(annotate, Format.FORWARDREF))


def _annotate(annotations: dict[str, Any], format: Format) -> dict[str, Any]:
    return annotations_to_string(annotations) if format == Format.STRING else dict(annotations)


def reduce_forward_ref(reference: ForwardRef) -> Any:
    """Without the globals that it holds."""
    text = reference.evaluate(format=Format.STRING)
    return functools.partial(ForwardRef, module=reference.__forward_module__), (text,)


def reduce_alias(alias: TypeAliasType) -> Any:
    """One that names itself travels as text, since its value is needed to make it."""
    text = call_evaluate_function(alias.evaluate_value, Format.STRING)
    is_recursive = re.search(rf"(?<![\w.]){re.escape(alias.__name__)}\b", text)
    value = text if is_recursive else _value(alias.evaluate_value)
    return functools.partial(TypeAliasType, type_params=alias.__type_params__), (alias.__name__, value)


def reduce_variable(variable: TypeVar) -> Any:
    variance = {name: getattr(variable, f"__{name}__") for name in ("covariant", "contravariant", "infer_variance")}
    make = functools.partial(TypeVar, bound=_value(variable.evaluate_bound), **variance, **_default(variable))
    return make, (variable.__name__, *(_value(variable.evaluate_constraints) or ()))


def reduce_parameter(parameter: ParamSpec | TypeVarTuple) -> Any:
    return functools.partial(type(parameter), **_default(parameter)), (parameter.__name__,)


def _default(parameter: TypeVar | ParamSpec | TypeVarTuple) -> dict[str, Any]:
    return {"default": _value(parameter.evaluate_default)} if parameter.has_default() else {}


def _value(evaluate: Any) -> Any:
    return evaluate and call_evaluate_function(evaluate, Format.FORWARDREF)


def reduce_part(part: ParamSpecArgs | ParamSpecKwargs) -> Any:
    return type(part), (part.__origin__,)
