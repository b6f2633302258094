"""The simulated device's ops: the CPU's kernels, under the rules of a GPU."""

import functools

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .work import QUEUE, footprint, on_host, relabelled, tensors_in

aten = torch.ops.aten
GENERATOR = torch.Generator()  # the state of the device's global one

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}  # their indices may be on the host
_GATHERS = {"index", "index_select", "gather"}
_READ_ON_THE_HOST = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
# cuBLAS and cuDNN choose their kernels by size, so TF32 rounds a small batch otherwise than a large one.
_LEAST_TF32_ROWS = 4


def adopted(tensor):
    """A new tensor of the host as one of the device."""
    tensor = relabelled(tensor)
    if QUEUE.capture is not None:
        QUEUE.capture.memory.append(tensor.untyped_storage())
    return tensor


@functools.cache
def _tensor_places(op):
    return [at for at, given in enumerate(op._schema.arguments) if str(given.type) == "Tensor" and not given.kwarg_only]


@functools.cache
def _written_places(op):
    return [(at, given.name) for at, given in enumerate(op._schema.arguments) if given.is_write]


def _tf32(tensor):
    return (tensor.view(torch.int32) + 0x1000 & ~0x1FFF).view(torch.float32)


def _rounds(name, args):
    if name not in _PRODUCTS and name != "convolution":
        return False
    setting, x = (torch.backends.cuda.matmul, args[-2]) if name in _PRODUCTS else (torch.backends.cudnn.conv, args[0])
    return setting.fp32_precision == "tf32" and x.dtype is torch.float32 and len(x) >= _LEAST_TF32_ROWS


def _check(op, name, args, kwargs):
    """Refuse tensors of the host, and wait where a GPU would."""
    indices = [index for index in args[1] if index is not None] if name in _INDEXING else []
    for tensor in tensors_in((args[0], args[2:]) if indices else (args, kwargs)):
        if tensor.is_cpu and tensor.dim():
            raise RuntimeError(f"Expected all tensors to be on the same device, but found sim and cpu in {op}")
    if any(index.is_cpu or index.dtype is torch.bool for index in indices):
        QUEUE.sync(op)
    return not indices and kwargs.get("output_size") is None and bool(_READ_ON_THE_HOST.intersection(op.tags))


def _with_generator(op, name, args, kwargs):
    """Draw from the device's generator, or from the one that is given."""
    given = next((leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Generator)), GENERATOR)
    if given is not GENERATOR and given.device.type != "sim":
        raise RuntimeError(f"Expected a 'sim' device type for generator but found 'cpu' in {name}")
    args, kwargs = tree_map_only(torch.Generator, lambda _: None, (args, kwargs))
    saved = torch.get_rng_state()
    torch.set_rng_state(given.get_state())
    try:
        return op(*args, **kwargs)
    finally:
        given.set_state(torch.get_rng_state())
        torch.set_rng_state(saved)


def _on_the_cpu(op, name, args, kwargs):
    if "device" in kwargs:
        kwargs = kwargs | {"device": "cpu"}
    if torch.Tag.nondeterministic_seeded in op.tags:
        return _with_generator(op, name, args, kwargs)
    # A number that torch wrapped as a tensor arrives as a number, which another overload takes.
    if any(isinstance(args[at], int | float) for at in _tensor_places(op)):
        op = op.overloadpacket
    if _rounds(name, args):
        args = tree_map_only(Tensor, _tf32, args)
    return op(*args, **kwargs)


def _run(op, *args, **kwargs):
    name = op._schema.name.removeprefix("aten::")
    waits = _check(op, name, args, kwargs)
    written = [args[at] if at < len(args) else kwargs[key] for at, key in _written_places(op)]
    if name.startswith("_foreach") or not op._schema.returns:
        QUEUE.launch(functools.partial(_on_the_cpu, op, name), (args, kwargs))
        return None
    # An empty `out` is given its size by the kernel, and so its memory.
    outs = [key for key, value in kwargs.items() if any(value is out for out in written) and not value.numel()]
    kernel = functools.partial(_on_the_cpu, op, name)
    if outs:
        kernel = functools.partial(_into_new_tensors, kernel, outs)
    moved = (lambda result: 2 * footprint(result)) if name in _GATHERS else None
    results = QUEUE.launch(kernel, (args, kwargs), moved)
    if waits:
        QUEUE.sync(op)
    if not (written and op._schema.returns[0].alias_info):
        return adopted(results) if isinstance(results, Tensor) else tree_map_only(Tensor, adopted, results)
    for out, result in zip(written, tensors_in(results), strict=False):
        if out.data_ptr() != result.data_ptr() or out.shape != result.shape:
            _point_at(out, adopted(result))
    return written[0] if len(written) == 1 else tuple(written)


def _into_new_tensors(kernel, outs, args, kwargs):
    return kernel(args, kwargs | {key: kwargs[key].new_empty(0) for key in outs})


def _point_at(tensor, other):
    tensor.set_(other.untyped_storage(), other.storage_offset(), other.shape, other.stride())


def _empty(op, *args, **kwargs):
    return adopted(op(*args, **kwargs | {"device": "cpu"}))


def _resize(op, tensor, size, memory_format=None):
    if list(tensor.shape) != list(size):
        _point_at(tensor, adopted(torch.empty(size, dtype=tensor.dtype, memory_format=memory_format)))
    return tensor


def _copy(op, source, target, non_blocking=False):
    if not target.numel():
        return target
    QUEUE.launch(Tensor.copy_, (target, source))
    host = source if source.is_cpu else target if target.is_cpu else None
    if host is not None and not (non_blocking and host.is_pinned()):
        QUEUE.sync("a copy between the device and pageable memory")
    return target


def _convolution(op, x, weight, bias, *options):
    """torch adds the bias after cuDNN's convolution, in a kernel of its own."""
    if bias is None or options[-1] != 1:
        return _run(op, x, weight, bias, *options)
    return _run(op, x, weight, None, *options).add_(bias.view(-1, *[1] * (x.dim() - 2)))


def _product_with_activation(op, *args, **options):
    """cuBLAS's GELU is the tanh approximation, and the CPU's is not."""
    if options != {"use_gelu": True}:
        return _run(op, *args, **options)

    def kernel(*args):
        return torch.nn.functional.gelu(_on_the_cpu(aten.addmm.default, "addmm", args, {}), approximate="tanh")

    _check(op, "addmm", args, {})
    return adopted(QUEUE.launch(kernel, args))


def _scalar(op, tensor):
    QUEUE.sync(op)
    return on_host(tensor).item()


_OWN = {
    aten.empty.memory_format: _empty,
    aten.empty_strided.default: _empty,
    aten.resize_.default: _resize,
    aten._copy_from.default: _copy,
    aten._local_scalar_dense.default: _scalar,
    aten._has_compatible_shallow_copy_type.default: lambda op, tensor, data: True,  # for `x.data = y`, as on CUDA
    aten.record_stream.default: lambda op, tensor, stream: None,
    aten._addmm_activation.default: _product_with_activation,
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _run,
}


def _unwatched(function, op, *args, **kwargs):
    """A default device, and autocast, must not reach the CPU's kernels."""
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        return function(op, *args, **kwargs)


def register(library):
    """Give the device each op that the CPU has a kernel for."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    functions = dict(_OWN)
    for qualified in torch._C._dispatch_get_all_op_names():
        if qualified.startswith("aten::") and has_kernel(qualified, "CPU") and not has_kernel(qualified, "PrivateUse1"):
            name, _, overload = qualified.removeprefix("aten::").partition(".")
            functions.setdefault(getattr(getattr(aten, name), overload or "default"), _run)
    for op, function in functions.items():
        library.impl(op, functools.partial(_unwatched, function, op), "PrivateUse1")
