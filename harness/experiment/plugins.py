"""Finds what a strategy's or a tree's `_target_` names, and checks its keys before anything is loaded."""

import inspect
from collections.abc import Callable
from importlib import import_module
from typing import Any, get_type_hints

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from harness.config import Component
from harness.config.schema import unknown_key
from harness.errors import UserError


def resolve(component: Component, group: str) -> Callable[..., Any]:
    """The class or function. Its first argument is ours to give: the target, or the tree's depth."""
    module, _, name = str(component.target).rpartition(".")
    try:
        found = getattr(import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"Cannot import {component.target}, the _target_ of {group}={component.name}: "
            f"{error}\nCorrect the name, and put the module in your --config-dir or on "
            "PYTHONPATH."
        ) from error
    if not callable(found):
        raise UserError(f"{component.target} cannot be called. Name a class as {group}'s _target_.")
    return found


def unset_keys(component: Component, group: str) -> list[str]:
    """The required keys that have no value. Raises UserError for an unknown key or a value's wrong type."""
    function = resolve(component, group)
    parameters = list(inspect.signature(function).parameters.values())[1:]
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    for key, value in component.options.items():
        if key not in named and not any(p.kind == p.VAR_KEYWORD for p in parameters):
            raise UserError(f"{group}={component.name}: {unknown_key(f'{group}.{key}', named)}")
        if value is not None or (key in named and named[key].default not in (None, inspect.Parameter.empty)):
            _check_type(function, f"{group}.{key}", value)
    return [key for key, p in named.items() if p.default is p.empty and component.options.get(key) is None]


def _check_type(function: Callable[..., Any], key: str, value: Any) -> None:
    try:
        hints = get_type_hints(
            function.__init__ if inspect.isclass(function) else function, include_extras=True
        )
        adapter = TypeAdapter(hints[key.partition(".")[2]])
    except (KeyError, NameError, TypeError, PydanticUserError):
        return  # no annotation that we can read: the plug-in checks the value itself
    try:
        converted = adapter.validate_python(value)
    except ValidationError as error:
        advice = error.errors()[0]["msg"].replace("Input", "It", 1)
        raise UserError(f"{key}={value!r} is not valid. {advice}.") from error
    # The plug-in gets the value as written, so 2.0, "2" and true will not do for an integer.
    if type(converted) is int and type(value) is not int:
        raise UserError(f"{key}={value!r} is not valid. It should be a whole number.")
