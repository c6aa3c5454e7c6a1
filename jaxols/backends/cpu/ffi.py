"""Lets a compiled XLA program call Python on its own buffers, which is how kernels run inside `jit`.

The structures are those of xla/ffi/api/c_api.h, which jaxlib ships.
"""

import atexit
import ctypes
import functools
import hashlib
import math
import re
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxols.backends import threads
from jaxols.backends.cpu import machine
from jaxols.backends.cpu.buffers import Machine

_TARGET = "jaxols_kernel"
_METADATA, _CANCELLED, _INTERNAL = 1, 1, 13  # an extension's type, and two error codes


def _structure(**fields: Any) -> Any:
    return type("Structure", (ctypes.Structure,), {"_fields_": [("struct_size", c_size_t), *fields.items()]})


_Version = _structure(extension=c_void_p, major=c_int, minor=c_int)
_Error = _structure(extension=c_void_p, message=c_char_p, code=c_int)
_Api = _structure(
    extension=c_void_p, version=_Version, internal=c_void_p, create_error=ctypes.CFUNCTYPE(c_void_p, POINTER(_Error))
)
_Extension = _structure(type=c_int, next=c_void_p, metadata=POINTER(_structure(version=_Version, traits=c_uint32)))
_Buffer = _structure(extension=c_void_p, dtype=c_int, data=c_void_p, rank=c_int64, dims=POINTER(c_int64))
_Buffers = _structure(extension=c_void_p, count=c_int64, types=c_void_p, items=POINTER(POINTER(_Buffer)))
_Scalar = type("Scalar", (ctypes.Structure,), {"_fields_": [("dtype", c_int), ("value", POINTER(c_int64))]})
_Attributes = _structure(
    extension=c_void_p, count=c_int64, types=c_void_p, names=c_void_p, items=POINTER(POINTER(_Scalar))
)
_Frame = _structure(
    extension=POINTER(_Extension), api=POINTER(_Api), context=c_void_p, stage=c_int,
    operands=_Buffers, results=_Buffers, attributes=_Attributes,
)  # fmt: skip
_Handler = ctypes.CFUNCTYPE(c_void_p, POINTER(_Frame))


class _Callee(NamedTuple):
    function: Callable[[list[np.ndarray], list[np.ndarray]], None]
    operand_types: tuple[np.dtype, ...]
    result_types: tuple[np.dtype, ...]


_callees: dict[int, _Callee] = {}
_this_thread = threading.local()


def lower(context: Any, values: Sequence[Any], function: Callable[[list[np.ndarray], list[np.ndarray]], None]) -> Any:
    """A call of function(operands, results), which must be hashable and fill the results."""
    _register(machine.host())
    callee = _Callee(function, *(tuple(a.dtype for a in avals) for avals in (context.avals_in, context.avals_out)))
    # The key is the same in every process, so that the program can come from JAX's persistent cache.
    key = int.from_bytes(hashlib.sha256(re.sub(" at 0x[0-9a-f]+", "", repr(callee)).encode()).digest()[:7])
    while _callees.setdefault(key, callee) != callee:
        key += 1
    return jax.ffi.ffi_lowering(_TARGET)(context, *values, key=np.int64(key))


def _handle(pointer: Any) -> int | None:
    frame = pointer.contents
    try:
        if frame.extension and frame.extension.contents.type == _METADATA:
            version = frame.extension.contents.metadata.contents.version
            version.major, version.minor = 0, 1
            return None
        _keep_thread_state()
        callee = _callees.get(frame.attributes.items[0].contents.value[0])
        if callee is None:
            raise RuntimeError("This program was lowered in another process. Use jax.export to carry programs over.")
        callee.function(_arrays(frame.operands, callee.operand_types), _arrays(frame.results, callee.result_types))
    except BaseException as error:  # ctypes would print it and let XLA go on
        message = "".join(traceback.format_exception(error)).encode()
        code = _CANCELLED if isinstance(error, KeyboardInterrupt) else _INTERNAL
        return frame.api.contents.create_error(_Error(ctypes.sizeof(_Error), None, message, code))
    return None


def _keep_thread_state() -> None:
    """Python would make a state for XLA's thread at each call and delete it after, unless a claim on it stays."""
    if not hasattr(_this_thread, "is_known"):
        _this_thread.is_known = True
        ctypes.pythonapi.PyGILState_Ensure()


def _arrays(buffers: Any, types: Sequence[np.dtype]) -> list[np.ndarray]:
    arrays = []
    for i, dtype in enumerate(types):
        buffer = buffers.items[i].contents
        shape = buffer.dims[: buffer.rank]
        arrays.append(np.ndarray(shape, dtype, _Memory.from_address(buffer.data) if math.prod(shape) else None))
    return arrays


_Memory = ctypes.c_char * 2**48  # ctypes would keep a type for each size for good

_GATE = """
define ptr @gate(ptr %frame) {{
  %before = atomicrmw add ptr {calls}, i64 1 seq_cst
  %state = load atomic i64, ptr {closed} seq_cst, align 8
  %open = icmp eq i64 %state, 0
  %api_field = getelementptr i8, ptr %frame, i64 {api}
  %api = load ptr, ptr %api_field
  %refuse_field = getelementptr i8, ptr %api, i64 {create_error}
  %refuse = load ptr, ptr %refuse_field
  %callee = select i1 %open, ptr {handler}, ptr %refuse
  %argument = select i1 %open, ptr %frame, ptr {refusal}
  %error = call ptr %callee(ptr %argument)
  %after = atomicrmw sub ptr {calls}, i64 1 seq_cst
  ret ptr %error
}}
"""


@functools.cache
def _register(processor: Machine) -> None:
    """XLA's threads run on while Python exits, and one that entered Python then would abort the process.

    So they pass a gate of machine code, which is closed at exit, and the calls in flight are cut short.
    """
    # NumPy 2.0 measures a type at its first use, and on those threads it would find no subnormal numbers.
    for finfo in (np.finfo, jax.numpy.finfo):
        finfo(np.float32), finfo(np.float64)
    handler, calls, closed = _Handler(_handle), c_int64(0), c_int64(0)
    refusal = _Error(ctypes.sizeof(_Error), None, b"Python is exiting.", _CANCELLED)
    addresses = {
        name: ctypes.addressof(a) for name, a in {"calls": calls, "closed": closed, "refusal": refusal}.items()
    }
    addresses["handler"] = ctypes.cast(handler, c_void_p).value or 0
    pointers = {name: f"inttoptr (i64 {address} to ptr)" for name, address in addresses.items()}
    text = _GATE.format(api=_Frame.api.offset, create_error=_Api.create_error.offset, **pointers)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((handler, calls, closed, refusal)))
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(machine.load(text, "gate", _Handler, processor)), "cpu")

    @atexit.register
    def close() -> None:
        closed.value = 1
        threads.exiting.set()  # its lock is also a barrier, so a call that saw the gate open is counted below
        while calls.value:
            time.sleep(0.001)
