"""Teaches Numba the kernels' types, and turns functions that build IR into functions that a kernel can call.

In a kernel, `pointer + n`, `pointer[n]` and `matrix[row]` (a pointer) work as in C, and vectors have arithmetic and
comparisons. A kernel's arguments are a NamedTuple on the Python side, and in the kernel a pointer to its words.
"""

import inspect
import operator
from collections.abc import Callable
from functools import cache, wraps
from typing import Annotated, Any, TypeAlias, TypeVar, cast, get_args

from llvmlite import ir
from numba import types
from numba.core.imputils import lower_builtin, lower_getattr_generic
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr, infer_global, signature
from numba.extending import models, register_jitable, register_model

from baton_engine.kernels.cpu.language.processor import LANES
from baton_engine.kernels.cpu.language.values import BYTES, ELEMENTS, F32, FLOATS, I1, I64, Pointer, Value

Function = TypeVar("Function", bound=Callable[..., Any])
STORED = "stored"  # stands for the element type that a kernel is compiled for

# Annotations. A matrix takes two words, its address and its row stride, and everything else takes one.
Floats: TypeAlias = Annotated[Any, "pointer", "float32"]
Ints: TypeAlias = Annotated[Any, "pointer", "int32"]
Words: TypeAlias = Annotated[Any, "pointer", "int64"]
Stored: TypeAlias = Annotated[Any, "pointer", STORED]
FloatMatrix: TypeAlias = Annotated[Any, "matrix", "float32"]
IntMatrix: TypeAlias = Annotated[Any, "matrix", "int32"]
Vector: TypeAlias = Any

OPTIONS = {"error_model": "numpy", "forceinline": True, "_nrt": False}  # a kernel can neither raise nor allocate


class KernelType(types.Type):  # type: ignore[misc]
    def __init__(self, kind: str, element: str = "", fields: Any = None) -> None:
        self.kind, self.element, self.fields = kind, element, fields
        super().__init__(f"{kind}_{element}_{fields.__name__ if fields else ''}")


VECTOR, MASK = KernelType("vector"), KernelType("mask")
LAYOUTS = {
    "vector": FLOATS,
    "mask": ir.VectorType(I1, LANES),
    "pointer": BYTES,
    "matrix": BYTES,  # the address of its two words
    "arguments": BYTES,
}
register_model(KernelType)(lambda manager, of: models.PrimitiveModel(manager, of, LAYOUTS[of.kind]))


def numba_type(annotation: Any, stored: str) -> Any:
    if annotation in (int, bool, float):
        return types.float32 if annotation is float else types.int64
    if details := get_args(annotation):
        _, kind, element = details
        return KernelType(kind, stored if element == STORED else element)
    return KernelType("arguments", stored, annotation)


def inline(function: Function) -> Function:
    """Let kernels call a Python function."""
    return cast(Function, register_jitable(**OPTIONS)(function))


def _kind(of: Any) -> str:
    return str(of.kind) if isinstance(of, KernelType) else "number"


def _widest(of: Any) -> Any:
    """Kernels compute in int64 and float32 alone."""
    if isinstance(of, KernelType):
        return of
    return types.float32 if isinstance(of, types.Float) else types.int64


def _define(function: Any, typer: Callable[..., Any], emit: Callable[..., Any], *patterns: tuple[Any, ...]) -> None:
    """`typer` gives the signature for some argument types, or None to leave the call to Numba's own definitions."""

    class Template(AbstractTemplate):  # type: ignore[misc]
        key = staticmethod(function)

        def generic(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            if not keywords:
                return typer(*arguments)
            parameters = inspect.signature(function)  # with this, Numba puts the keywords' values in order
            return typer(*parameters.bind(*arguments, **keywords).args).replace(pysig=parameters)

    def lower(context: Any, builder: Any, called: Any, raws: tuple[Any, ...]) -> Any:
        values = [
            Pointer(builder, raw, of.element) if _kind(of) in ("pointer", "matrix") else Value(builder, raw)
            for of, raw in zip(called.args, raws, strict=True)
        ]
        result = emit(*values)
        return context.get_dummy_value() if result is None else result.raw

    infer_global(function, types.Function(Template))
    for pattern in patterns:
        lower_builtin(function, *pattern)(lower)


def primitive(result: Any = types.void) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Let kernels call a function from `Value`s to a `Value`. The IR that it builds stands in place of the call."""

    def decorate(emit: Callable[..., Any]) -> Callable[..., Any]:
        _define(emit, lambda *given: signature(result, *map(_widest, given)), emit, (types.VarArg(types.Any),))
        return emit

    return decorate


def subroutine(emit: Callable[..., None]) -> Callable[..., None]:
    """A primitive in a machine function of its own, which has all the registers to itself."""

    @wraps(emit)
    def call(*arguments: Value) -> None:
        builder = arguments[0].builder
        name = ".".join([emit.__name__, *(x.element for x in arguments if isinstance(x, Pointer))])
        if name not in builder.module.globals:
            function = ir.Function(
                builder.module, ir.FunctionType(ir.VoidType(), [x.raw.type for x in arguments]), name
            )
            function.linkage = "internal"
            function.attributes.add("noinline")
            body = ir.IRBuilder(function.append_basic_block())
            pairs = zip(arguments, function.args, strict=True)
            emit(*(Pointer(body, raw, x.element) if isinstance(x, Pointer) else Value(body, raw) for x, raw in pairs))
            body.ret_void()
        builder.call(builder.module.globals[name], [x.raw for x in arguments])

    return primitive()(call)


def _define_vector_operator(function: Any, result: Any, apply: Callable[[Value, Value], Value]) -> None:
    def typer(*given: Any) -> Any:
        if function in (operator.add, operator.iadd) and _kind(given[0]) == "pointer":
            return signature(given[0], given[0], types.int64)
        if VECTOR in given:
            return signature(result, *(of if of == VECTOR else types.float32 for of in given))
        return None

    def emit(left: Value, right: Value) -> Value:
        return apply(left if isinstance(left, Pointer) else left.splat(), right)

    _define(function, typer, emit, (KernelType, KernelType), (KernelType, types.Number), (types.Number, KernelType))


for _name in ("add", "sub", "mul", "truediv"):
    for _function in (_name, f"i{_name}"):
        _define_vector_operator(getattr(operator, _function), VECTOR, getattr(operator, _name))
for _name, _relation in {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    _define_vector_operator(getattr(operator, _name), MASK, lambda a, b, how=_relation: a.compare(how, b))  # type: ignore[misc]


def _item_type(of: Any) -> Any:
    if of.kind == "matrix":
        return KernelType("pointer", of.element)
    return types.float32 if of.element == "float32" else getattr(types, f"int{ELEMENTS[of.element].width}")


def _word(builder: Any, words: Any, index: int, content: Any = I64) -> Any:
    """Read a word of a kernel's arguments. They are constant, which lets LLVM keep them in registers."""
    word = builder.load(builder.bitcast(builder.gep(words, [I64(8 * index)]), content.as_pointer()), typ=content)
    word.set_metadata("invariant.load", builder.module.add_metadata([]))
    return word


@infer_global(operator.getitem)
class _GetItem(AbstractTemplate):  # type: ignore[misc]
    def generic(self, given: tuple[Any, ...], keywords: object) -> Any:
        return signature(_item_type(given[0]), given[0], types.int64) if isinstance(given[0], KernelType) else None


@lower_builtin(operator.getitem, KernelType, types.int64)  # type: ignore[untyped-decorator]
def _get_item(context: Any, builder: Any, called: Any, raws: tuple[Any, Any]) -> Any:
    of, index = called.args[0], Value(builder, raws[1])
    if of.kind == "matrix":
        start = Pointer(builder, _word(builder, raws[0], 0, BYTES), of.element)
        return (start + index * index.new(_word(builder, raws[0], 1))).raw
    return (Pointer(builder, raws[0], of.element) + index).read().raw


_define(
    operator.setitem,
    lambda of, *_: signature(types.void, of, types.int64, _item_type(of)) if _kind(of) == "pointer" else None,
    lambda pointer, index, value: (pointer + index).write(value),
    (KernelType, types.int64, types.Any),
)


@primitive(types.int64)
def stride(matrix: Pointer) -> Value:
    return matrix.new(_word(matrix.builder, matrix.raw, 1))


def reinterpret(pointer: Pointer, like: Pointer) -> Pointer:
    """The same address, as a pointer to elements of the type that `like` points to."""
    return pointer


_define(reinterpret, lambda of, like: signature(like, of, like), reinterpret, (KernelType, KernelType))


@cache
def word_offsets(fields: Any) -> dict[str, int]:
    """Where each field of a kernel's arguments starts."""
    offsets, words = {}, 0
    for name, annotation in fields.__annotations__.items():
        offsets[name] = words
        words += 2 if "matrix" in get_args(annotation) else 1
    return offsets


@infer_getattr
class _Fields(AttributeTemplate):  # type: ignore[misc]
    key = KernelType

    def generic_resolve(self, of: Any, name: str) -> Any:
        return numba_type(of.fields.__annotations__[name], of.element)


@lower_getattr_generic(KernelType)  # type: ignore[untyped-decorator]
def _get_field(context: Any, builder: Any, of: Any, words: Any, name: str) -> Any:
    field, offset = numba_type(of.fields.__annotations__[name], of.element), word_offsets(of.fields)[name]
    if _kind(field) == "matrix":
        return builder.gep(words, [I64(8 * offset)])
    if field == types.float32:
        return builder.fptrunc(_word(builder, words, offset, ir.DoubleType()), F32)
    return _word(builder, words, offset, context.get_value_type(field))
