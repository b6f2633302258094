"""The simulated device's work: it is counted, and recorded while a graph is captured."""

import contextlib
import weakref
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_map_only


@dataclass
class Counts:
    launches: int = 0  # kernels, copies and replays
    syncs: int = 0  # times that the host waits for the device
    bytes: int = 0  # that kernels read and write, each tensor once
    captures: int = 0


class Queue:
    def __init__(self):
        self.counts = Counts()
        self.capture = None  # the graph that is recording
        self.sync_mode = 0
        self.busy = False

    def launch(self, kernel, arguments, moved=None):
        """Return `kernel(*arguments)`, which gets the device's tensors as the host's, and returns the host's."""
        results = kernel(*on_host(arguments))
        tensors = tensors_in((arguments, results))
        size = sum({t.data_ptr(): footprint(t) for t in tensors}.values()) if moved is None else moved(results)
        if self.capture is None:
            self.counts.launches += 1
            self.counts.bytes += size
            self.busy = True
        else:
            self.capture.record(kernel, arguments, results, size)
        return results

    def sync(self, cause):
        if self.sync_mode:
            raise RuntimeError(f"called a synchronizing operation ({cause})")
        if self.capture is not None:
            self.capture.broken = True
            raise RuntimeError(f"{cause} is not permitted while a stream is capturing")
        self.counts.syncs += 1
        self.busy = False


QUEUE = Queue()


def relabelled(tensor):
    return torch.ops.simulated.relabelled.default(tensor)


def on_host(values):
    if isinstance(values, torch.Tensor):
        return values if values.is_cpu else relabelled(values)
    if isinstance(values, dict):
        return {name: on_host(value) for name, value in values.items()}
    return [on_host(value) for value in values] if type(values) in (list, tuple) else values


def tensors_in(values):
    """Quicker than a pytree, which counts here."""
    if isinstance(values, torch.Tensor):
        return [values]
    parts = values.values() if isinstance(values, dict) else values if isinstance(values, list | tuple) else ()
    return [tensor for part in parts for tensor in tensors_in(part)]


def footprint(tensor):
    """Its bytes, without the repetitions of a broadcast."""
    if tensor.is_contiguous():
        return tensor.nbytes
    lengths = [length for length, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    return torch.Size(lengths).numel() * tensor.element_size()


@contextlib.contextmanager
def counted():
    """Yields the `Counts` of the work inside."""
    QUEUE.counts = Counts()
    try:
        yield QUEUE.counts
    finally:
        QUEUE.counts = Counts()


class Address:
    """What a graph knows of a tensor. It does not keep the memory alive."""

    def __init__(self, tensor):
        self.memory = weakref.ref(tensor.untyped_storage())
        self.dtype = tensor.dtype
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        if self.memory() is None:
            raise AssertionError("a graph reads memory that has been freed")
        return relabelled(torch.empty(0, dtype=self.dtype, device="sim").set_(self.memory(), *self.layout))


class Graph:
    """As `torch.cuda.CUDAGraph`. Scalars on the host are frozen into it, and its results are NaN until a replay."""

    def __init__(self):
        self.steps = []
        self.memory = []  # all that was allocated during the capture
        self.broken = False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if not torch.accelerator.current_stream().stream_id:
            raise RuntimeError("graphs must be captured on a non-default stream")
        QUEUE.counts.captures += 1
        QUEUE.capture = self

    def record(self, kernel, arguments, results, size):
        kept = tree_map_only(torch.Tensor, lambda t: t.clone() if t.is_cpu else Address(t), arguments)
        given = {tensor.data_ptr() for tensor in tensors_in(arguments)}
        made = {at: t for at, t in enumerate(tensors_in(results)) if t.data_ptr() not in given}
        self.steps.append((kernel, kept, made, size))

    def capture_end(self):
        QUEUE.capture = None
        if self.broken:
            raise RuntimeError("the capture failed due to a previous error")
        for memory in self.memory:
            relabelled(torch.empty(0, dtype=torch.uint8, device="sim").set_(memory)).fill_(255)

    def pool(self):
        return 0, id(self)

    @torch.inference_mode()
    def replay(self):
        for kernel, arguments, made, size in self.steps:
            results = tensors_in(kernel(*tree_map_only(Address, Address.tensor, arguments)))
            for at, tensor in made.items():
                tensor.copy_(results[at])
            QUEUE.counts.bytes += size
        QUEUE.counts.launches += 1
        QUEUE.busy = True
