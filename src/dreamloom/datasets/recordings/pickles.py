"""A restricted unpickler for arrays and plain values. It calls none of the functions that a file names.

NumPy's would let a file build an array of pointers from raw bytes. So each call only records its arguments, and
arrays are built from those afterwards.
"""

import io
import math
import pickle
import pickletools
import re
from pathlib import Path
from typing import Any

import numpy as np

from dreamloom.datasets.files import Unreadable, as_unreadable, read_bytes

MAX_VALUES = 10_000_000
MAX_DEPTH = 8
_NUMPY_NAMES = ("_reconstruct", "ndarray", "dtype", "scalar", "_frombuffer")


class _RecordedCall:
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        from_numpy = module.partition(".")[0] == "numpy" and name in _NUMPY_NAMES
        if not (from_numpy or (module, name) == ("_codecs", "encode")):
            raise pickle.UnpicklingError(f"it calls {module}.{name}, and only arrays and plain values are admitted")
        return type(name, (_RecordedCall,), {})


def read_arrays(path: Path, names: tuple[str, ...]) -> tuple[list[Any], list[str]]:
    """Return the named entries of a pickled dict, as arrays or nested lists, and the names of all its entries."""
    budget = MAX_VALUES  # A small pickle can refer to one list many times, and so expand enormously.

    def build(value: Any, depth: int = 0) -> Any:
        nonlocal budget
        if depth > MAX_DEPTH:
            raise Unreadable(path, f"it is nested more than {MAX_DEPTH} deep")
        if isinstance(value, _RecordedCall):
            value = _array(value, lambda objects: build(objects, depth + 1))
        sequence = isinstance(value, list | tuple)
        budget -= 20 * len(value) if sequence else np.size(value)
        if budget < 0:
            raise Unreadable(path, "it holds too many values")
        return [build(each, depth + 1) for each in value] if sequence else value

    with as_unreadable(path, EOFError, LookupError, TypeError, ValueError, AttributeError, MemoryError, OverflowError):
        content = read_bytes(path)
        # The unpickler allocates whatever a length or a memo index states. `genops` raises for a false length.
        scanned = content if content[:1] == b"\x80" else content.replace(b"\\x", b"xx")  # for Python 2's strings
        for code, argument, _ in pickletools.genops(scanned):
            if code.name.endswith("PUT") and (argument or 0) > len(content):
                raise ValueError("a memo index is out of range")
        try:
            found = _Unpickler(io.BytesIO(content), encoding="latin1").load()
        except pickle.UnpicklingError as error:
            raise Unreadable(path, str(error)) from None
        return [build(found[name]) for name in names], [key for key in found if isinstance(key, str)]


def _array(call: _RecordedCall, build: Any) -> np.ndarray:
    kind = type(call).__name__
    if kind == "_reconstruct":
        shape, dtype, column_major, content = call.state[-4:]
    elif kind == "_frombuffer":
        content, dtype, shape, order = call.arguments[:4]
        column_major = order == "F"
    else:
        (dtype, content), shape, column_major = call.arguments, (), False
    if isinstance(content, list):  # An object array, always listed in row-major order.
        numbers = np.array(build(content), np.float64)
        return numbers.reshape(*shape, -1) if numbers.size != math.prod(shape) else numbers.reshape(shape)
    if isinstance(content, _RecordedCall | str):
        content = (content if isinstance(content, str) else content.arguments[0]).encode("latin1")
    code = f"{dtype.state[1]}{dtype.arguments[0]}"
    if not re.fullmatch(r"[<>|=][biuf]\d{1,2}", code):
        raise ValueError("an array must hold numbers")
    return np.frombuffer(content, code).reshape(shape, order="F" if column_major else "C")
