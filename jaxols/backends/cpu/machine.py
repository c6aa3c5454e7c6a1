"""The processor, and LLVM's part in making a kernel for it."""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any

from jaxols.backends.cpu.buffers import Machine
from jaxols.backends.cpu.code import Code

_FLUSH_TO_ZERO = {"x86_64": 0x8040, "aarch64": 1 << 24, "arm64": 1 << 24}  # in MXCSR, and in FPCR

_helpers: dict[Machine, dict[str, int]] = {}  # their addresses


@functools.cache
def host() -> Machine | None:
    """This processor, or None if kernels cannot be built or run on it."""
    try:
        llvm = _llvm()
        llvm.check_jit_execution()
        machine = described(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
    except (ImportError, OSError, RuntimeError):
        return None
    architecture = machine.triple.split("-")[0]
    has_fma = architecture != "x86_64" or {"+avx2", "+fma", "+f16c"} <= set(machine.features.split(","))
    # On Windows, large stack frames call a function that the process need not have.
    return machine if architecture in _FLUSH_TO_ZERO and has_fma and sys.platform != "win32" else None


def described(triple: str, cpu: str, features: str) -> Machine:
    """AVX-512 has 32 vectors of 8 numbers. AVX2 has 16 of 4, and so has AArch64 if its registers go in pairs."""
    return Machine(triple, cpu, features, *((8, 32) if "+avx512f" in features.split(",") else (4, 16)))


def flush_subnormals(code: Code, machine: Machine) -> Callable[[], None]:
    """As XLA does on its own threads, so that no result depends on the thread. Returns what writes the way back."""
    flags = _FLUSH_TO_ZERO[machine.triple.split("-")[0]]
    if machine.triple.startswith("x86"):
        code.others["mxcsr"] = "declare void @llvm.x86.sse.stmxcsr(ptr)\ndeclare void @llvm.x86.sse.ldmxcsr(ptr)"
        old, new = code.allocate("i32"), code.allocate("i32")
        code.write(f"call void @llvm.x86.sse.stmxcsr(ptr {old})")
        flushing = code.named(f"or i32 {code.named(f'load i32, ptr {old}')}, {flags}")
        code.write(f"store i32 {flushing}, ptr {new}\ncall void @llvm.x86.sse.ldmxcsr(ptr {new})")
        return lambda: code.write(f"call void @llvm.x86.sse.ldmxcsr(ptr {old})")
    code.others["fpcr"] = "declare i64 @llvm.aarch64.get.fpcr()\ndeclare void @llvm.aarch64.set.fpcr(i64)"
    old = code.named("call i64 @llvm.aarch64.get.fpcr()")
    code.write(f"call void @llvm.aarch64.set.fpcr(i64 {code.named(f'or i64 {old}, {flags}')})")
    return lambda: code.write(f"call void @llvm.aarch64.set.fpcr(i64 {old})")


def load(text: str, name: str, prototype: Any, machine: Machine) -> Any:
    """One function of a module of IR, compiled, as a ctypes function of this prototype.

    Its other external functions are helpers, which their names identify. Each is compiled once, for all modules.
    """
    (module, target), known = _optimised(text, machine), _helpers.setdefault(machine, {})
    engine, external = _llvm().create_mcjit_compiler(module, target), _llvm().Linkage.external
    helpers = [
        own for own in module.functions if own.linkage == external and not own.is_declaration and own.name != name
    ]
    new = [helper.name for helper in helpers if helper.name not in known]
    for helper in helpers:
        if helper.name in known:
            helper.linkage = "available_externally"
            engine.add_global_mapping(helper, known[helper.name])
    engine.finalize_object()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))  # a thread may still be in its code when Python exits
    known |= {helper: engine.get_function_address(helper) for helper in new}
    return prototype(engine.get_function_address(name))


def assembly(text: str, machine: Machine) -> str:
    """What a module of IR compiles to, for any processor."""
    _llvm().initialize_all_targets()
    _llvm().initialize_all_asmprinters()
    module, target = _optimised(text, machine)
    return target.emit_assembly(module)


def _optimised(text: str, machine: Machine) -> tuple[Any, Any]:
    """The loops are already as they should be, so a few passes are enough."""
    llvm = _llvm()
    target = llvm.Target.from_triple(machine.triple).create_target_machine(
        machine.cpu, machine.features, opt=2, jit=True
    )
    module = llvm.parse_assembly(f"{text}\nattributes #0 = {{ nounwind }}")
    module.triple, module.data_layout = machine.triple, str(target.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
    return module, target


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm  # here, so that a machine without it gets plain XLA

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm
