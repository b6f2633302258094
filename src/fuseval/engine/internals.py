"""Every private torch API that the engine uses.

Dispatch modes and pytrees have kept their place through all supported releases. The rest is looked up
when it is first needed; if it is gone, that lever fails its trial and the plain path runs.
"""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.data import DataLoader

__all__ = ["tree_flatten", "tree_unflatten"]

# Keys of a module's __dict__ that torch itself manages, and those among them that a forward pass uses.
BOOKKEEPING = frozenset(vars(nn.Module()))
FORWARD_STATE = ("_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")


def _private_op(name: str) -> Any:
    """If it is gone, a stand-in that no rewrite rule ever meets."""
    return getattr(getattr(torch.ops.aten, name, None), "default", name)


CPU_ATTENTION = _private_op("_scaled_dot_product_flash_attention_for_cpu")
UNSAFE_VIEW = _private_op("_unsafe_view")
RFFT, INVERSE_RFFT = _private_op("_fft_r2c"), _private_op("_fft_c2r")


class DispatchMode(TorchDispatchMode):
    """Sees every aten op on this thread."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports Dynamo, which takes a second; `uncompiled` keeps it away


def schema_arguments(op: Any) -> list[tuple[str, Any, bool]]:
    """Each argument's name, its default, and whether the op writes to it."""
    return [(a.name, a.default_value, bool(a.alias_info and a.alias_info.is_write)) for a in op._schema.arguments]


def uncompiled() -> contextlib.AbstractContextManager[Any]:
    """Run `torch.compile`d code as written, so that watching it neither recompiles nor disables it."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


def unwrap(model: Any) -> Any:
    """The module inside `DistributedDataParallel` and `torch.compile` wrappers."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    inner = vars(model).get("_modules", {}).get("_orig_mod") if isinstance(model, nn.Module) else None
    return model if inner is None else unwrap(inner)


def own_parameters(modules: Iterable[nn.Module]) -> list[Any]:
    """As `parameters(recurse=False)` gives them, in a tenth of the time."""
    return [parameter for module in modules for _, parameter in module._parameters.items() if parameter is not None]


def shallow_module(module: nn.Module, child: Callable[[nn.Module], nn.Module]) -> nn.Module:
    """A module that shares tensors with `module`, but has its own attributes and `child(...)` for submodules."""
    twin = object.__new__(type(module))
    state = {name: copy.copy(v) if type(v) in (list, dict) else v for name, v in vars(module).items()}
    state["_modules"] = {name: None if m is None else child(m) for name, m in module._modules.items()}
    state.pop("_compiled_call_impl", None)
    vars(twin).update(state)
    return twin


def private_loader(loader: DataLoader[Any], **attributes: Any) -> DataLoader[Any]:
    """A copy of `loader` with other attributes, and with no share in its persistent workers."""
    twin = copy.copy(loader)
    vars(twin).update(attributes, _iterator=None)
    return twin


def inductor(graph: torch.fx.GraphModule, example: list[Any], threads: int) -> Callable[..., Any]:
    """Compile a graph of aten ops for these shapes. The result has no guards, so any thread can call it."""
    from torch import _inductor

    return _inductor.compile(graph, example, {"cpp.threads": threads, "freezing": False})
