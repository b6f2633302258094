"""The states of random generators: to see that something drew from them, and to put them back."""

import random
import threading
from typing import Any

import numpy as np
import torch

# The `random` modules stand for their global generators.
GENERATORS = torch.Generator, np.random.Generator, np.random.RandomState, random.Random


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)


def same_state(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return all(map(same_state, a.values(), b.values()))
    if isinstance(a, tuple) and isinstance(a[0], str):  # NumPy's
        return all(map(same_state, a, b))
    return np.array_equal(a, b) if isinstance(a, np.ndarray | torch.Tensor) else a == b


def owns_global_generators() -> bool:
    """Only the main thread may set them. Any other would rewind the draws of the thread that trains."""
    return threading.current_thread() is threading.main_thread()
