"""Compiles kernels into an object file, for any target.

numba infers the types and lowers the control flow. Its own JIT is left out: that would optimise
each function again in every caller, and only for this host. LLVM sees the whole module once.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, get_type_hints

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import cgutils, codegen, compiler, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.datamodel.models import OpaqueModel, PrimitiveModel
from numba.core.registry import cpu_target
from numba.core.typing import signature
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, register_model, typeof_impl

from tgi_py.kernels.cpu.native import emit, vector
from tgi_py.kernels.cpu.native.language import Const, Native, Scratch
from tgi_py.kernels.cpu.native.unroll import expand

_SCALARS = {
    emit.I64: types.int64,
    emit.F32: types.float32,
    emit.F64: types.float64,
    ir.IntType(1): types.boolean,
}


class _TileType(types.Type):
    """numba's type for a tile."""

    def __init__(self, kind: str, rows: int, lanes: int) -> None:
        self.kind, self.rows = kind, rows
        self.llvm = ir.ArrayType(ir.VectorType(emit.ELEMENTS[kind], lanes), rows)
        super().__init__(f"tile[{kind}, {rows}, {lanes}]")


class _PointerType(types.Type):
    """numba's type for a pointer with a row stride."""

    def __init__(self, kind: str) -> None:
        self.kind, self.llvm = kind, emit.POINTER
        super().__init__(f"pointer[{kind}]")


@register_model(_TileType)
@register_model(_PointerType)
class _DataModel(PrimitiveModel):
    """Tells numba which LLVM type holds a tile or a pointer."""

    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, numba_type.llvm)


class _IrCollector(codegen.JITCodeLibrary):
    """A numba code library that only collects the IR modules that it is given."""

    def __init__(self) -> None:
        super().__init__(cpu_target.target_context.codegen(), "kernels")
        self.modules: list[Any] = []

    def add_ir_module(self, module: Any) -> None:
        self.modules.append(module)


@dataclass
class _Compilation:
    """The state of one compilation: its constants, and the functions compiled so far."""

    constants: dict[str, Any]
    collector: _IrCollector = field(default_factory=_IrCollector)
    compiled: dict[Any, Any] = field(default_factory=dict)
    roles: dict[str, str] = field(default_factory=dict)  # by symbol

    def specialise(self, native: Native, arguments: tuple[Any, ...]) -> Any:
        if (native, arguments) not in self.compiled:
            source = native.source
            copy = expand(source, source.__globals__ | vector.BUILTINS | self.constants)
            flags = compiler.Flags()
            flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
            flags.nrt, flags.error_model = False, "numpy"
            contexts = cpu_target.typing_context, cpu_target.target_context
            result = compiler.compile_extra(
                *contexts, copy, arguments, None, flags, {}, library=self.collector
            )
            self.compiled[native, arguments] = result
            self.roles[result.fndesc.mangled_name] = native.role
        return self.compiled[native, arguments]


_compilation: ContextVar[_Compilation] = ContextVar("build")


def _unwrap(builder: Any, numba_type: Any, value: Any) -> Any:
    """numba's value as a primitive takes it."""
    if isinstance(numba_type, types.Literal):
        return numba_type.literal_value
    if isinstance(numba_type, _TileType):
        rows = [builder.extract_value(value, r) for r in range(numba_type.rows)]
        return emit.TileValue(numba_type.kind, rows)
    if isinstance(numba_type, _PointerType):
        return emit.PointerValue(
            numba_type.kind, *(builder.extract_value(value, i) for i in (0, 1))
        )
    return value


def _wrap(builder: Any, value: Any) -> tuple[Any, Any]:
    """A primitive's result, as numba's type and value."""
    if value is None:
        return types.none, cpu_target.target_context.get_dummy_value()
    if isinstance(value, int):
        return types.literal(value), emit.I64(value)
    if isinstance(value, emit.TileValue):
        tile = _TileType(value.kind, len(value.rows), value.lanes)
        return tile, cgutils.pack_array(builder, value.rows)
    if isinstance(value, emit.PointerValue):
        return _PointerType(value.kind), cgutils.pack_struct(builder, value[1:])
    return _SCALARS[value.type], value


def _emit(emitter: Callable[..., Any], builder: Any, arguments: Any, values: Any) -> Any:
    operands = [_unwrap(builder, *pair) for pair in zip(arguments, values, strict=True)]
    return _wrap(builder, emitter(builder, *operands))


@functools.cache
def _emitted_signature(emitter: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Learns a primitive's result type by emitting it into a function that is thrown away."""
    parameters = [cpu_target.target_context.get_value_type(t) for t in arguments]
    trial = ir.Function(ir.Module(), ir.FunctionType(emit.VOID, parameters), "trial")
    result, _ = _emit(emitter, ir.IRBuilder(trial.append_basic_block()), arguments, trial.args)
    return signature(result, *arguments)


def _parameter_type(hint: Any, given: Any) -> Any:
    if hint == Const:
        return given
    return {int: types.int64, float: types.float32}.get(hint) or types.unliteral(given)


def _call(native: Native, builder: Any, arguments: tuple[Any, ...], values: Any) -> Any:
    result = _compilation.get().specialise(native, arguments)
    context = cpu_target.target_context
    callee = context.declare_function(builder.module, result.fndesc)
    returns = result.signature.return_type
    return context.call_conv.call_function(builder, callee, returns, arguments, values)[1]


class _NativeType(types.Callable, types.Opaque):
    """numba's type for one `Native` function in a kernel's globals."""

    def __init__(self, native: Native) -> None:
        self.native, self.hints = native, native.parameters if native.role != "primitive" else []
        super().__init__(f"native[{id(native)}]")

    def get_call_type(self, context: Any, arguments: Any, keywords: Any) -> Any:
        if self.native.role == "primitive":
            return _emitted_signature(self.native.source, tuple(arguments))
        arguments = tuple(map(_parameter_type, self.hints, arguments))
        return _compilation.get().specialise(self.native, arguments).signature

    def get_call_signatures(self) -> Any:
        return (), True

    def get_impl_key(self, called: Any) -> Any:
        return self.native


register_model(_NativeType)(OpaqueModel)


@functools.cache
def _native_type(native: Native) -> _NativeType:
    @lower_builtin(native, types.VarArg(types.Any))
    def lower(context: Any, builder: Any, called: Any, values: Any) -> Any:
        if native.role == "primitive":
            return _emit(native.source, builder, called.args, values)[1]
        return _call(native, builder, called.args, values)

    cpu_target.target_context.refresh()
    return _NativeType(native)


typeof_impl.register(Native)(lambda native, context: _native_type(native))


def _overload(operator: Any, emitter: Callable[..., Any]) -> None:
    """Makes a Python operator on tiles or pointers call `emitter`."""

    @infer_global(operator)
    class OperatorTemplate(AbstractTemplate):
        """The operator's typing rule."""

        def generic(self, arguments: Any, keywords: Any) -> Any:
            if any(isinstance(t, _TileType | _PointerType) for t in arguments[:2]):
                return _emitted_signature(emitter, tuple(map(types.unliteral, arguments)))
            return None

    def lower(context: Any, builder: Any, called: Any, values: Any) -> Any:
        return _emit(emitter, builder, called.args, values)[1]

    for first in (_TileType, _PointerType):
        lower_builtin(operator, first, types.VarArg(types.Any))(lower)
    lower_builtin(operator, types.Number, _TileType)(lower)


for _operator, _emitter in vector.OPERATORS.items():
    _overload(_operator, _emitter)


def _add_entry(module: Any, name: str, native: Native) -> None:
    """`void name(words, task, scratch)`, which reads the kernel's arguments from the words."""
    entry = ir.Function(module, emit.KERNEL, name)
    builder = ir.IRBuilder(entry.append_basic_block())
    words, task, scratch = entry.args

    def word(element: Any) -> Any:
        nonlocal words
        value = builder.load(words, typ=element)
        words = builder.gep(words, [emit.I64(1)], source_etype=emit.I64)
        return value

    def read(hint: Any) -> tuple[Any, Any]:
        if hint == Scratch:
            return _wrap(builder, emit.PointerValue("f32", scratch, emit.I64(0)))
        if hint is int:
            return types.int64, word(emit.I64)
        if hint is float:
            return types.float32, builder.fptrunc(word(emit.F64), emit.F32)
        if isinstance(hint, type):
            fields = map(read, get_type_hints(hint, include_extras=True).values())
            members, values = zip(*fields, strict=True)
            record = types.BaseTuple.from_types(members, hint)
            return record, cpu_target.target_context.make_tuple(builder, record, values)
        kind = hint.__metadata__[0]
        return _wrap(builder, emit.PointerValue(kind, word(emit.ADDRESS), word(emit.I64)))

    given = [(types.int64, task), *map(read, native.parameters[1:])]
    _call(native, builder, *zip(*given, strict=True))
    builder.ret_void()


@global_compiler_lock
def compile_kernels(kernels: dict[str, Native], constants: dict[str, Any], machine: Any) -> bytes:
    """Returns an object file that has an entry point of each name."""
    cpu_target.typing_context.refresh()
    cpu_target.target_context.refresh()
    compilation = _Compilation(constants)
    _compilation.set(compilation)
    entries = ir.Module()
    for name, native in kernels.items():
        _add_entry(entries, name, native)

    linked = llvm.parse_assembly("")
    linked.triple, linked.data_layout = machine.triple, str(machine.target_data)
    for module in [entries, *compilation.collector.modules]:
        module.triple, module.data_layout = linked.triple, linked.data_layout
        for function in module.functions:
            if module is entries or compilation.roles.get(function.name) == "function":
                function.attributes.add("noinline")
                # Otherwise a spilled register may straddle two cache lines, which halves the speed.
                function.attributes.alignstack = 64
        linked.link_in(llvm.parse_assembly(str(module)))
    for function in linked.functions:
        if function.is_declaration and "numba" in function.name:
            raise TypeError(f"a kernel calls {function.name}, which only numba's JIT provides")
        if role := compilation.roles.get(function.name):
            function.linkage = "internal"
            if role != "function":
                function.add_function_attribute("alwaysinline")

    # The kernels are vectorised and tiled by hand; LLVM's attempts would only cost time.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(linked, passes)
    return bytes(machine.emit_object(linked))
