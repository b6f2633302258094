"""Runs an ASE calculator over a stream of structures, in batches where it can, and gets past those that fail."""

import contextlib
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.calculators.calculator import PropertyNotImplementedError

from ..atomistic.batches import complete, fields_of
from ..atomistic.conventions import MECHANICAL, TARGETS
from ..atomistic.prediction import Prediction
from ..atomistic.structures import Structures
from ..atomistic.traversal import by_structure
from ..compiler.errors import strict
from ..runtime.runtime import Results, Runtime
from .batching import Batching, batching_of, in_batches
from .keys import VOIGT, key_of

Values = dict[str, np.ndarray]  # by target, as `(rows, width)`
Outcome = Values | str  # a structure's predictions, or why there are none


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Some packages read torch's default type, and some set it."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def model_input(atoms: Atoms) -> Atoms:
    """A copy without constraints, which would zero forces, and without energies, forces and stress."""
    atoms = atoms.copy()
    atoms.constraints = []
    for values in (atoms.info, atoms.arrays):
        for name in [name for name in values if (key := key_of(0, str(name))) and key.target in MECHANICAL]:
            del values[name]
    return atoms


def has_stress(atoms: Atoms) -> bool:
    return bool(atoms.pbc.any() and atoms.cell.volume)


def calculated(calculator: Any, atoms: Atoms, targets: Collection[str]) -> Values:
    """Those of the targets that the calculator has. It is attached to `atoms`."""
    atoms.calc = calculator
    # A calculator that is asked for the derivatives first usually has the energy already.
    getters = {"stress": atoms.get_stress, "forces": atoms.get_forces, "energy": atoms.get_potential_energy}
    further = [target for target in targets if target not in getters]
    results = {target: get() for target, get in getters.items() if target in targets}
    if further and not results:
        atoms.get_potential_energy()
    for target in further:
        if target in calculator.results:
            results[target] = calculator.results[target]
        else:
            with contextlib.suppress(PropertyNotImplementedError):
                results[target] = calculator.get_property(target, atoms)
    if "stress" in results:
        results["stress"] = results["stress"].take(VOIGT)
    return {target: np.array(value, float).reshape(-1, TARGETS[target].width) for target, value in results.items()}


def _cause(error: Exception) -> str:
    """The last line: TorchScript puts a traceback first."""
    line = (str(error).strip().splitlines() or [""])[-1][:300]
    return line if isinstance(error, ValueError) and line else f"{type(error).__name__}: {line}"


def _require_geometry(atoms: Atoms) -> None:
    """Neighbour lists crash, or fill the memory, on these."""
    if not len(atoms):
        raise ValueError("it has no atoms")
    if not (np.isfinite(atoms.positions).all() and np.isfinite(atoms.cell.array).all()):
        raise ValueError("its positions or cell are not finite")
    if atoms.pbc.any() and np.linalg.matrix_rank(atoms.cell.array[atoms.pbc]) < atoms.pbc.sum():
        raise ValueError("it is periodic, but its cell is flat or missing")


class Calculation:
    """Hands `sink` the outcome for each structure, in order. An error of `sink` or of the stream ends the run."""

    def __init__(self, calculator: Any, targets: Sequence[str], sink: Callable[[Outcome], None]) -> None:
        self.calculator = calculator
        self.targets = targets
        self.sink = sink
        self.runtime = Runtime(progress=False)
        self._waiting: deque[Atoms | str] = deque()  # given to the engine, or refused before that
        self._model_runs = False

    def run(self, images: Iterable[Atoms], count: int) -> None:
        batching = batching_of(self.calculator)
        images = map(model_input, images)
        if batching is None:
            for atoms in images:
                self.sink(self._alone(atoms))
            return
        with default_dtype(batching.dtype):
            while not self._in_batches(batching, images, count):
                pass

    def _alone(self, atoms: Atoms) -> Outcome:
        try:
            _require_geometry(atoms)
            return calculated(self.calculator, atoms, self._targets_of(atoms))
        except Exception as error:
            return _cause(error)

    def _targets_of(self, atoms: Atoms) -> list[str]:
        return [target for target in self.targets if target != "stress" or has_stress(atoms)]

    def _in_batches(self, batching: Batching, images: Iterator[Atoms], count: int) -> bool:
        """Whether it reached the end. After a failure, the calculator takes the structures under way one by one."""
        prediction = Prediction(batching.model, None, self.targets, recurring=False)
        self._model_runs = True
        try:
            self.runtime.run(prediction, lambda _: (self._batches(batching, images, prediction), count), 0, self._hand)
        except Exception:
            if not (self._model_runs and self._waiting):
                raise
            outcomes = [item if isinstance(item, str) else self._alone(item) for item in self._waiting]
            pairs = zip(self._waiting, outcomes, strict=True)
            if strict() and not any(isinstance(outcome, str) and outcome is not item for item, outcome in pairs):
                raise
            self._waiting.clear()
            for outcome in outcomes:
                self.sink(outcome)
            return False
        self._hand_refusals()
        return True

    def _graphs(self, batching: Batching, images: Iterator[Atoms]) -> Iterator[tuple[Any, int]]:
        self._model_runs = False
        for atoms in images:
            self._model_runs = True
            try:
                _require_geometry(atoms)
                graph = batching.graph(atoms)
            except Exception as error:
                self._waiting.append(_cause(error))
            else:
                self._waiting.append(atoms)
                yield graph, len(atoms)
            self._model_runs = False
        self._model_runs = True

    def _batches(self, batching: Batching, images: Iterator[Atoms], prediction: Prediction) -> Iterator[Structures]:
        for some in in_batches(self._graphs(batching, images), lambda item: item[1]):
            batch = batching.collate([graph for graph, _ in some])
            fields = fields_of(batch)
            complete(fields, batching.convention, batching.model)
            structures = Structures(batch, fields, batching.convention)
            yield structures if prediction.device.type == "cpu" else structures.to(prediction.device)

    def _hand(self, results: Results[Structures]) -> None:
        for structures, outputs in results:
            self._model_runs = False
            for values in by_structure(structures, outputs):
                self._hand_refusals()
                targets = self._targets_of(self._waiting.popleft())
                self.sink({target: values[target].double().numpy() for target in targets if target in values})
            self._model_runs = True

    def _hand_refusals(self) -> None:
        while self._waiting and isinstance(cause := self._waiting[0], str):
            self._waiting.popleft()
            self.sink(cause)
