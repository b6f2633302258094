"""Every private torch API that fuseval uses.

Dispatch modes and pytrees have kept their place through all supported releases. The rest is looked up when it is
first needed; if it is gone, the call that needs it is not compiled.
"""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.data import DataLoader

__all__ = ["tree_flatten", "tree_unflatten"]

aten: Any = torch.ops.aten

# Keys of a module's __dict__ that torch itself manages, and those among them that a forward pass uses.
CALL_OVERRIDE = "_compiled_call_impl"  # if set, `module(...)` calls it. Copies and pickles leave it out
BOOKKEEPING = frozenset({*vars(nn.Module()), CALL_OVERRIDE})
FORWARD_STATE = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")


def _private_op(name: str) -> Any:
    """If it is gone, a stand-in that no rule ever meets."""
    return getattr(getattr(aten, name, None), "default", name)


ADDMM_ACTIVATION = _private_op("_addmm_activation")
CPU_ATTENTION = _private_op("_scaled_dot_product_flash_attention_for_cpu")
RFFT = _private_op("_fft_r2c")
INVERSE_RFFT = _private_op("_fft_c2r")
ITEM = aten._local_scalar_dense.default
TO_COPY = _private_op("_to_copy")


class CallOverride:
    """What stands under `CALL_OVERRIDE` while a module's call is compiled. It is no part of the model's state."""


class DispatchMode(TorchDispatchMode):
    """Sees every aten op on this thread."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports Dynamo, which takes a second; `uncompiled` keeps it away


class Released(Tensor):
    """What C++ still holds of an `unreadable` tensor, as TorchScript does of a constant that it folded."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with without_dispatch_modes():
            return op(*args, **kwargs or {})


def unreadable(like: Tensor, device: torch.device) -> Tensor:
    """A tensor with that shape and those strides, whose memory nothing can read. Only a dispatch mode can use it.

    Its class is `Tensor`, because libraries such as einops and opt_einsum go by the class.
    """
    tensor = Tensor._make_wrapper_subclass(
        Released, like.shape, like.stride(), like.storage_offset(), None, like.dtype, torch.strided, device
    )
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    tensor.__class__ = Tensor  # type: ignore[assignment]
    return tensor


def make_readable(tensor: Tensor, value: Tensor) -> None:
    """Turn an `unreadable` tensor into an ordinary one, in the hands of everyone who holds it."""
    former = value.detach()
    torch._C._swap_tensor_impl(tensor, former)
    former.__class__ = Released
    former.data = value


def is_ordinary(tensor: Tensor) -> bool:
    """Whether ops treat it as a plain tensor, as they do a parameter whose class only adds attributes and methods."""
    kind: Any = type(tensor)
    sees_functions = kind.__torch_function__ is not torch._C._disabled_torch_function_impl
    sees_ops = kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    return kind in (Tensor, Released) or not (sees_functions or sees_ops)


class Argument(NamedTuple):
    name: str
    default: Any
    keyword_only: bool
    written: bool


def schema_arguments(op: Any) -> list[Argument]:
    return [
        Argument(a.name, a.default_value, a.kwarg_only, bool(a.alias_info and a.alias_info.is_write))
        for a in op._schema.arguments
    ]


def is_composite(op: Any) -> bool:
    """Whether `op.decompose` can express it in other ops. Only `inference_mode` lets a mode see such an op."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


def direct_call(op: Any) -> Callable[..., Any]:
    """The op without its Python wrapper."""
    return getattr(op, "_op", op)


def without_function_modes() -> contextlib.AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


def without_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    return torch._C._DisableTorchDispatch()


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    return torch._C._DisableAutocast()


def is_batched(tensor: Tensor) -> bool:
    """Whether it stands for many, as the gradients do under `jacobian(vectorize=True)`."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor) or torch._C._functorch.is_batchedtensor(tensor)


def is_implicit_zero(tensor: Tensor) -> bool:
    """Whether it has no memory, as the gradient through `sgn` has none."""
    return tensor._is_zerotensor()


def run_backward(
    outputs: Sequence[Tensor], cotangents: Sequence[Tensor], targets: Sequence[Tensor], create_graph: bool
) -> Sequence[Tensor | None]:
    """`autograd.grad` with `allow_unused`. Its check of the cotangents' shapes imports sympy, which takes 0.5 s."""
    given = tuple(outputs), tuple(cotangents), create_graph, create_graph, tuple(targets)
    with without_function_modes():
        return torch.autograd.graph._engine_run_backward(*given, allow_unreachable=True, accumulate_grad=False)


def retains_graph() -> bool:
    """Whether the running backward pass may be repeated."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def has_own_gradient_rules(tensor: Tensor) -> bool:
    """Whether autograd does more for it than add up its gradient: it has a history, or hooks."""
    return tensor.grad_fn is not None or bool(tensor._backward_hooks)


def is_transformed() -> bool:
    """Whether something is watching this thread's ops or carrying more than values: a tracer, `vmap` or `jvp`."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._get_tracing_state() is not None
    )


def backward_pass() -> int:
    """The number of the one that is running on this thread; -1 if none is."""
    return torch._C._current_graph_task_id()


def is_gradient_wanted(node: Any) -> bool:
    """Whether the backward pass that is running goes on to this autograd node."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # raised for a leaf whose gradient `autograd.grad` is to return
        return True


def versions(tensors: Iterable[Tensor]) -> list[int]:
    """How often each tensor was written to. It misses fused optimizers, and writes through `.data`."""
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def scripted_attributes(module: Any) -> list[str] | None:
    """The names of what a TorchScript module holds in C++, its submodules aside. None if torch does not tell."""
    kind: Any = getattr(module, "_concrete_type", None)
    if not hasattr(kind, "get_attributes"):
        return None
    return [name for name in kind.get_attributes() if name != "_lineno_map"]  # torch.fx's, for tracebacks


def sets_attributes(module: Any) -> bool:
    """Whether any method of this TorchScript module assigns to one of its attributes."""
    graphs = (module._c._get_method(name).graph for name in module._c._method_names() if not name.startswith("__"))
    return any(graph.findNode("prim::SetAttr") is not None for graph in graphs)


def uncompiled() -> contextlib.AbstractContextManager[Any]:
    """Run `torch.compile`d code as written, so that tracing it neither recompiles nor disables it."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


def unwrap(model: Any) -> Any:
    """The module inside `DistributedDataParallel` and `torch.compile` wrappers."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    return unwrap(model._modules["_orig_mod"]) if is_compiled(model) else model


def is_compiled(model: Any) -> bool:
    """Whether it is the wrapper that `torch.compile` returns."""
    modules = vars(model).get("_modules") if isinstance(model, nn.Module) else None
    return modules is not None and "_orig_mod" in modules


def call_with_hooks(module: nn.Module) -> Callable[..., Any]:
    """What `module(...)` runs when nothing overrides it."""
    return module._call_impl


def global_hooks() -> list[dict[Any, Any]]:
    return [nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks]


def own_parameters(modules: Iterable[nn.Module]) -> list[Any]:
    """As `parameters(recurse=False)` gives them, in a tenth of the time."""
    return [parameter for module in modules for _, parameter in module._parameters.items() if parameter is not None]


def switch_autocast(context: torch.autocast, enabled: bool) -> bool:
    """Set whether entering `context` enables autocast, and return whether it did."""
    before = context._enabled
    context._enabled = enabled
    return before


def private_loader(loader: DataLoader[Any], **attributes: Any) -> DataLoader[Any]:
    """A copy of `loader` with other attributes, and with no share in its persistent workers."""
    twin = copy.copy(loader)
    vars(twin).update(attributes, _iterator=None)
    return twin
