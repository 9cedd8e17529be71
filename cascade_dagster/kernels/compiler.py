"""Compiles kernels with Numba. Only the process that `native.py` starts for that imports this."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import lower_builtin, register_jitable, type_callable

from cascade_dagster.kernels import instructions
from cascade_dagster.kernels.native import INLINED, Kernel, host_machine

# Without its runtime and Python's errors, Numba's code refers to nothing outside itself but the C library.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cpython_wrapper": True}
types: Any = numba.types
_INT32, _INT64, _INT128 = ir.IntType(32), ir.IntType(64), ir.IntType(128)


def object_code(module_name: str) -> bytes:
    """Returns an object file with the module's kernels, each under its own name."""
    kernels = [value for value in vars(importlib.import_module(module_name)).values() if isinstance(value, Kernel)]
    register_inlined_functions()
    linked = llvm.parse_assembly("")
    for kernel in kernels:
        entry = _entry(kernel)
        module = llvm.parse_assembly(entry.inspect_llvm())
        module.get_function(entry.native_name).name = kernel.function.__name__
        linked.link_in(module)
    # The linker would leave such a call pointing at nothing, and say nothing of it.
    declared = (function.name for function in linked.functions if function.is_declaration)
    if outside := [name for name in declared if not name.startswith("llvm.")]:
        raise RuntimeError(f"a kernel can raise, or otherwise needs Numba's runtime: it calls {outside}")
    code: bytes = host_machine().emit_object(linked)
    return code


def register_inlined_functions(**options: Any) -> None:
    """Lets compiled code call the `inlined` functions of the modules that have been imported."""
    while INLINED:
        register_jitable(**_OPTIONS, **options, forceinline=True, no_cfunc_wrapper=True)(INLINED.pop())


def _entry(kernel: Kernel[...]) -> Any:
    """Returns a C function that takes the kernel's arguments as words: an integer, or an array's address and length."""
    argument_types = [
        types.int64 if element is None else types.Array(numba.from_dtype(element), 1, "C")
        for element in kernel.element_types
    ]
    function = numba.njit(**_OPTIONS, forceinline=True, no_cfunc_wrapper=True)(kernel.function)

    @numba.extending.intrinsic  # type: ignore[untyped-decorator]
    def unpacked(_: Any, words: Any) -> Any:
        return types.Tuple(argument_types)(words), _unpack

    def entry(words: Any) -> Any:
        return function(*unpacked(words))

    return numba.cfunc(types.int64(types.CPointer(types.int64)), **_OPTIONS)(entry)


def _unpack(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> Any:
    words = (builder.load(builder.gep(args[0], [_INT64(index)])) for index in range(2 * len(signature.return_type)))
    values = [
        next(words) if kind == types.int64 else _array(context, builder, kind, next(words), next(words))
        for kind in signature.return_type
    ]
    return context.make_tuple(builder, signature.return_type, values)


def _array(context: Any, builder: Any, array_type: Any, address: Any, length: Any) -> Any:
    array, element = context.make_array(array_type)(context, builder), context.get_data_type(array_type.dtype)
    size = _INT64(context.get_abi_sizeof(element))
    convert = builder.inttoptr if address.type == _INT64 else builder.bitcast
    data = convert(address, element.as_pointer())
    context.populate_array(array, data=data, shape=[length], strides=[size], itemsize=size, meminfo=None)
    return array._getvalue()


def _implements(instruction: Callable[..., Any], result_type: Callable[..., Any]) -> Callable[[Any], Any]:
    """Decorates the function that emits an instruction. `result_type` gets the types of its arguments."""
    type_callable(instruction)(lambda _: result_type)
    register: Callable[[Any], Any] = lower_builtin(instruction, types.VarArg(types.Any))
    return register


def _as_word(context: Any, builder: Any, signature: Any, args: Sequence[Any], position: int) -> Any:
    return context.cast(builder, args[position], signature.args[position], types.int64)


def _first_array(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> Any:
    return context.make_array(signature.args[0])(context, builder, args[0])


@_implements(instructions.array_at, lambda address, length, element_type: types.Array(element_type.dtype, 1, "C"))
def _array_at(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> Any:
    address, length = (_as_word(context, builder, signature, args, position) for position in (0, 1))
    return _array(context, builder, signature.return_type, address, length)


def _check_bounds(context: Any, builder: Any, array: Any, start: Any, length: Any) -> None:
    if context.enable_boundscheck:
        for index in (start, length, builder.add(start, length)):
            cgutils.do_boundscheck(context, builder, index, builder.add(array.nitems, _INT64(1)))


@_implements(instructions.part, lambda array, start, length: array)
def _part(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> Any:
    array = _first_array(context, builder, signature, args)
    start, length = (_as_word(context, builder, signature, args, position) for position in (1, 2))
    _check_bounds(context, builder, array, start, length)
    return _array(context, builder, signature.return_type, builder.gep(array.data, [start]), length)


@_implements(instructions.viewed_as, lambda words, element_type: types.Array(element_type.dtype, 1, "C"))
def _viewed_as(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> Any:
    words, per_word = _first_array(context, builder, signature, args), 64 // signature.return_type.dtype.bitwidth
    return _array(context, builder, signature.return_type, words.data, builder.mul(words.nitems, _INT64(per_word)))


@_implements(instructions.word_at, lambda content, start: types.int64)
def _word_at(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> Any:
    content, start = _first_array(context, builder, signature, args), _as_word(context, builder, signature, args, 1)
    _check_bounds(context, builder, content, start, _INT64(8))
    return builder.load(builder.bitcast(builder.gep(content.data, [start]), _INT64.as_pointer()), align=1)


@_implements(instructions.put_word, lambda content, start, word: types.none)
def _put_word(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> Any:
    content = _first_array(context, builder, signature, args)
    start, word = (_as_word(context, builder, signature, args, position) for position in (1, 2))
    _check_bounds(context, builder, content, start, _INT64(8))
    builder.store(word, builder.bitcast(builder.gep(content.data, [start]), _INT64.as_pointer()), align=1)
    return context.get_dummy_value()


@_implements(instructions.prefetch, lambda array, index: types.none)
def _prefetch(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> Any:
    array, index = _first_array(context, builder, signature, args), _as_word(context, builder, signature, args, 1)
    pointer = builder.bitcast(builder.gep(array.data, [index]), cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
    to_read, in_all_caches, as_data = _INT32(0), _INT32(3), _INT32(1)
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [pointer, to_read, in_all_caches, as_data])
    return context.get_dummy_value()


@_implements(instructions.folded_product, lambda first, second: types.int64)
def _folded_product(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> Any:
    factors = (builder.zext(_as_word(context, builder, signature, args, position), _INT128) for position in (0, 1))
    product = builder.mul(*factors)
    return builder.xor(builder.trunc(product, _INT64), builder.trunc(builder.lshr(product, _INT128(64)), _INT64))


@_implements(instructions.count_ones, lambda word: types.int64)
def _count_ones(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> Any:
    return builder.ctpop(_as_word(context, builder, signature, args, 0))


@_implements(instructions.swap_bytes, lambda word: types.int64)
def _swap_bytes(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> Any:
    return builder.bswap(_as_word(context, builder, signature, args, 0))


@_implements(instructions.trailing_zeros, lambda word: types.int64)
def _trailing_zeros(context: Any, builder: Any, signature: Any, args: Sequence[Any]) -> Any:
    is_never_zero = ir.IntType(1)(1)
    return builder.cttz(_as_word(context, builder, signature, args, 0), is_never_zero)
