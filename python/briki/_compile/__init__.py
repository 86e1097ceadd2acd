"""`briki.compile`: a function or a module whose kernels run as a fused plan."""

from briki._compile.function import CompiledFunction
from briki._compile.module import CompiledModule, compile

__all__ = ["CompiledFunction", "CompiledModule", "compile"]
