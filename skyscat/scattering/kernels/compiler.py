"""Numba's compiler, without the work that it would do twice.

Numba optimises each function together with all that it calls, and makes machine code of the whole. Here
only kernels go through that. A helper, which has no wrapper for Python to call, waits for one to take it in.
"""

import gc
from collections.abc import Callable

from llvmlite.binding import Linkage
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _Library(JITCodeLibrary):
    """The code of one function, with that of all which it calls."""

    _is_helper = False

    def finalize(self) -> None:
        if any(function.name.startswith("_ZN7cpython") for function in self._final_module.functions):
            super().finalize()
            return
        for library in dict.fromkeys(self._linking_libraries):
            self._final_module.link_in(library._get_module_for_linking(), preserve=True)
        self._finalized = self._is_helper = True

    def _optimize_final_module(self) -> None:
        # Numba tells the helpers of one factory apart only by a count of what its process has compiled.
        # Were they public, kernels from the disk could call one another's.
        for function in self._final_module.functions:
            if function.linkage == Linkage.linkonce_odr and function.name.startswith("_ZN"):
                function.linkage = Linkage.internal
        super()._optimize_final_module()

    @property
    def codegen(self) -> object:
        return self if self._is_helper else self._codegen

    def set_env(self, *_: object) -> None:
        """Stand in for the code generator, which has no machine code to tell of its Python globals."""


class Pipeline(Compiler):
    """Compiles a kernel, and whatever it calls, into libraries of that kind."""

    def compile_extra(self, function: Callable[..., object]) -> object:
        """Compile one function for one signature."""
        codegen = self.state.targetctx.codegen()
        usual, collecting = codegen._library_class, gc.isenabled()
        codegen._library_class = _Library  # Numba's lock keeps other threads from compiling meanwhile
        gc.disable()  # which would take a tenth of the time, to search objects that are still in use
        try:
            return super().compile_extra(function)
        finally:
            codegen._library_class = usual
            if collecting:
                gc.enable()
