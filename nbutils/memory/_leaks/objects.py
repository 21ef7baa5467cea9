"""What one object holds, read without running any of its code."""

import contextlib
import sys
import types
from collections import deque
from collections.abc import Iterator
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from nbutils.memory._leaks.source import is_users

LRU_CACHE = type(lru_cache(abs))

# Machinery that leads to the whole interpreter, and never to a training loop's data.
_MACHINERY = {
    *("IPython", "ipykernel", "ipywidgets", "traitlets", "zmq", "tornado", "asyncio", "_asyncio", "debugpy"),
    *("_pytest", "pluggy", "hypothesis", "execnet", "xdist", "runpy", "importlib", "_frozen_importlib"),
    *("logging", "threading", "matplotlib", "numba", "typing", "re", "weakref"),
}


def is_machinery(module: object) -> bool:
    if not isinstance(module, str):
        return False
    return module.partition(".")[0] in _MACHINERY or module.startswith(
        ("nbutils.memory._", "torch._dynamo.output")
    )


def _in_users_module(name: object) -> bool:
    module = sys.modules.get(name) if isinstance(name, str) else None
    return name == "__main__" or module is None or is_users(vars(module).get("__file__") or "<frozen")


def attributes(obj: Any) -> Iterator[tuple[str, Any]]:
    """Yield (".name", value), or ("name", value) for a variable, which needs no prefix."""
    kind: Any = type(obj)
    if kind is types.FunctionType:
        for name, cell in zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # not yet assigned
                yield name, cell.cell_contents
        if is_users(obj.__code__.co_filename):
            arguments = obj.__code__.co_varnames[: obj.__code__.co_argcount]
            yield from zip(reversed(arguments), reversed(obj.__defaults__ or ()), strict=False)
            yield from (
                (name, obj.__globals__[name]) for name in obj.__code__.co_names if name in obj.__globals__
            )
    elif kind is types.MethodType:
        yield from ((".__self__", obj.__self__), (".__func__", obj.__func__))
        return
    elif kind is partial:
        yield from ((".func", obj.func), (".args", obj.args), (".keywords", obj.keywords))
    elif issubclass(kind, types.ModuleType | type):
        is_class = issubclass(kind, type)
        if _in_users_module(obj.__module__ if is_class else vars(obj).get("__name__")):
            yield from ((f".{name}", value) for name, value in list(vars(obj).items()) if name[:2] != "__")
        return
    own = object.__getattribute__(obj, "__dict__") if kind.__dictoffset__ else {}
    for name, value in list(own.items()):
        if name in ("_modules", "_parameters", "_buffers") and issubclass(kind, torch.nn.Module):
            yield from ((f".{inner}", member) for inner, member in list(value.items()))
        else:
            yield f".{name}", value
    for slot in _slots(kind):
        with contextlib.suppress(AttributeError):
            yield f".{slot.__name__}", slot.__get__(obj)
    if _in_users_module(kind.__module__):
        yield kind.__name__, kind


@lru_cache(maxsize=1024)
def _slots(kind: Any) -> list[Any]:
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values())
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]


def methods(kind: type) -> list[types.CodeType]:
    functions = (member for base in kind.__mro__ for member in vars(base).values())
    codes = (function.__code__ for function in functions if type(function) is types.FunctionType)
    return [code for code in codes if is_users(code.co_filename) and code.co_name != "__init__"]


def newest_first(obj: Any) -> tuple[int, Iterator[tuple[Any, Any]]] | None:
    """Return a container's length and its (key, item) pairs, through the built-in type's own methods."""
    kind = type(obj)
    if issubclass(kind, dict):
        return dict.__len__(obj), reversed(dict.items(obj))
    base: Any
    for base in (list, deque, tuple, set, frozenset):
        if issubclass(kind, base):
            length = base.__len__(obj)
            items = base.__reversed__(obj) if base in (list, deque) else base.__iter__(obj)
            return length, zip(
                range(length - 1, -1, -1) if base in (list, deque) else range(length), items, strict=False
            )
    return None


def room_left(obj: Any) -> float | None:
    """For a container with a size limit, return its free places as a multiple of its filled ones."""
    if issubclass(type(obj), deque) and obj.maxlen is not None:
        return obj.maxlen / max(1, len(obj)) - 1
    if type(obj) is LRU_CACHE and (info := obj.cache_info()).maxsize is not None:
        return info.maxsize / max(1, info.currsize) - 1
    return None


def saved_by(node: Any) -> Iterator[Tensor]:
    """Yield the tensors that an autograd node holds. `_saved_*` would rerun checkpointed code."""
    kind: Any = type(node)
    for name in _saved_names(kind):
        with contextlib.suppress(RuntimeError):  # freed by backward
            saved = getattr(node, name)
            for item in saved if isinstance(saved, tuple) else (saved,):
                data = item if name == "variable" else getattr(item, "data", None)
                yield from (
                    part
                    for part in (data if isinstance(data, tuple) else (data,))
                    if isinstance(part, Tensor)
                )
    yield from (value for value in getattr(node, "__dict__", {}).values() if isinstance(value, Tensor))


@cache
def _saved_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_") or name == "variable"]


def variables_of(frame: types.FrameType) -> list[tuple[str, Any]]:
    snapshot = frame.f_locals
    variables = list(snapshot.items())
    # Before Python 3.13 a function's frame keeps this copy, and with it tensors that the loop deletes.
    # A higher count of references means that someone else, such as a caller of locals(), is using it.
    if type(snapshot) is dict and frame.f_code.co_flags & 1 and sys.getrefcount(snapshot) <= 3:
        snapshot.clear()
    return variables
