"""Whose code is whose, and which line fills a container. Reads bytecode, so it needs no source file."""

import dis
import linecache
import os
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from types import CodeType
from typing import NamedTuple

_ADDS = {"append", "appendleft", "extend", "add", "insert", "update", "setdefault", "put", "push"}
_JOINS = {"cat", "concat", "concatenate", "stack", "vstack", "hstack", "append"}
_NOT_THE_USERS = tuple(
    f"{folder}{os.sep}" for folder in (sysconfig.get_path("stdlib"), Path(__file__).parents[1])
)


@lru_cache(maxsize=4096)
def is_users(filename: str) -> bool:
    installed = "site-packages" in filename or "dist-packages" in filename
    return not (installed or filename.startswith((*_NOT_THE_USERS, "<frozen", "<eval_with_key")))


class Line(NamedTuple):
    file: str
    number: int
    stores: bool = False
    joins: bool = False


def find_line(names: list[str], places: Iterable[tuple[CodeType, int]]) -> Line | None:
    """Return the line that most likely adds to the holder whose path has these `names`.

    `places` are (code, the line that is running or 0), the likeliest first.
    """
    best, best_rank = None, None
    for order, (code, running) in enumerate(places):
        for number, instructions in _by_line(code).items():
            used = {word for instruction in instructions for word in _words(instruction)}
            depth = next((depth for depth, name in enumerate(reversed(names)) if name in used), None)
            if depth is None:
                continue
            stores = bool(used & _ADDS) or _rebinds(instructions, names[-1 - depth])
            # Without a store, only a mention inside a running loop tells anything.
            if not stores and not running:
                continue
            rank = (not stores, depth, order, number < running, abs(number - running))
            if best_rank is None or rank < best_rank:
                best, best_rank = Line(code.co_filename, number, stores, bool(used & _JOINS)), rank
    return best


def _by_line(code: CodeType) -> dict[int, list[dis.Instruction]]:
    lines = defaultdict(list)
    for instruction in dis.get_instructions(code):
        if instruction.positions and instruction.positions.lineno:
            lines[instruction.positions.lineno].append(instruction)
    return lines


def _words(instruction: dis.Instruction) -> list[str]:
    # From Python 3.13 one instruction may name two variables.
    values = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    return [value for value in values if isinstance(value, str)]


def _rebinds(instructions: list[dis.Instruction], name: str) -> bool:
    """Whether the line is `name[key] = ...`, or gives `name` a value made from its old one."""
    operations = [instruction.opname for instruction in instructions if name in _words(instruction)]
    loads = any("LOAD" in operation for operation in operations)
    stores = any("STORE" in operation for operation in operations)
    return loads and (stores or any(instruction.opname == "STORE_SUBSCR" for instruction in instructions))


def short_location(file: str, line: int) -> str:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    cell = getattr(getattr(shell, "compile", None), "format_code_name", lambda _: None)(file)
    return f"{cell[1]}, line {line}" if cell else f"{Path(file).name}:{line}"


def text_of(file: str, line: int) -> str:
    return linecache.getline(file, line).strip()
