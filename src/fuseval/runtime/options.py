"""The options that all evaluators take."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Options:
    """
    Attributes:
        tune: compile the model. False runs it as the reference evaluators do.
        compile: also try Inductor.
        precision: "full", or "bf16" to run the model under bfloat16 autocast.
        graphs: True replays CUDA graphs where launches limit the speed. With None, `explain()` says if they do.
        process_group: share the pass among the processes of this `torch.distributed` group.
        progress: show a bar. None shows one on a terminal, once a pass has taken three seconds.
    """

    tune: bool = True
    compile: bool = False
    precision: str = "full"
    graphs: bool | None = None
    process_group: Any = None
    progress: bool | None = None

    def __post_init__(self) -> None:
        if self.precision not in ("full", "bf16"):
            raise ValueError(f"precision is {self.precision!r}; expected 'full' or 'bf16'.")

    @property
    def bf16(self) -> bool:
        return self.precision == "bf16"
