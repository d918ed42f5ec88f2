"""Keywords are described once, where the extension module defines them."""

import inspect
from collections.abc import Callable
from typing import Protocol, TypeVar

_Class = TypeVar("_Class", bound=type)


class _Described(Protocol):
    @property
    def _field_docs(self) -> str: ...


def lists_keywords(options: _Described) -> Callable[[_Class], _Class]:
    """Returns a decorator that ends a class's docstring with these options and their defaults."""

    def extend(documented: _Class) -> _Class:
        documented.__doc__ = inspect.cleandoc(documented.__doc__ or "") + options._field_docs
        return documented

    return extend
