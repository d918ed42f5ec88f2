"""Keywords are described once, in the extension module, and signatures once, in its stubs."""

import ast
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, TypeVar

from fwdgrad import _native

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


def _add_signatures(owner: object, stubs: list[ast.stmt]) -> None:
    """Opens the docstring of each compiled function with its signature, for `help` to show."""
    classes = {stub.name: stub for stub in stubs if isinstance(stub, ast.ClassDef)}
    for stub in reversed(stubs):
        if isinstance(stub, ast.ClassDef) and stub.name in vars(owner):
            # _Saved exists only in the stubs, and its methods are compiled in each class.
            bases = [classes[name] for name in map(ast.unparse, stub.bases) if name == "_Saved"]
            body = [member for each in (stub, *bases) for member in each.body]
            _add_signatures(vars(owner)[stub.name], body)
        elif isinstance(stub, ast.FunctionDef) and stub.name in vars(owner):
            function = getattr(owner, stub.name)
            if inspect.isbuiltin(getattr(function, "__func__", function)):
                returns = f" -> {ast.unparse(stub.returns)}" if stub.returns else ""
                signature = f"{stub.name}({ast.unparse(stub.args)}){returns}"
                _native.set_doc(function, f"{signature}\n\n{function.__doc__ or ''}".rstrip())


_add_signatures(_native, ast.parse(Path(__file__).with_name("_native.pyi").read_bytes()).body)
