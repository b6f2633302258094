"""Loads a trained potential as an ASE calculator, through its own package."""

import importlib
import importlib.util
import re
import sys
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..runtime.evaluator import placement

_FUNCTION = re.compile(r"(?P<module>[\w.]+):(?P<function>\w+)")
_PEEK_BYTES = 16 << 20  # of a checkpoint's pickle, which holds no weights


def _require_head(head: str | None, heads: Sequence[str]) -> None:
    if head is None and len(heads) > 1:
        raise ValueError(f"the model has the heads {', '.join(heads)}; choose one with --head")
    if head is not None and head not in heads:
        raise ValueError(f"the model has no head {head!r}; it has {', '.join(heads) or 'only one'}")


def _mace(source: str, device: str, head: str | None) -> Any:
    from mace.calculators import MACECalculator

    if any(name.endswith("/constants.pkl") for name in _members(Path(source))):
        model = torch.jit.load(source, device)
    else:
        model = torch.load(source, device, weights_only=False)
    if getattr(model, "original_name", "") == "LAMMPS_MACE":
        if head is None and hasattr(model.model, "heads"):
            head = model.model.heads[int(model.head)]
        model = model.model
    _require_head(head, getattr(model, "heads", ["Default"]))
    dtype = str(placement(model)[1]).removeprefix("torch.")
    return MACECalculator(models=[model], device=device, default_dtype=dtype, head=head)


def _sevennet(source: str, device: str, head: str | None) -> Any:
    from sevenn.calculator import SevenNetCalculator
    from sevenn.util import load_checkpoint

    model = load_checkpoint(source).build_model()
    _require_head(head, list(model.modal_map or ()))
    return SevenNetCalculator(model, "model_instance", device, modal=head)


def _nequip(source: str, device: str, head: str | None) -> Any:
    from nequip.integrations.ase import NequIPCalculator

    _require_head(head, ())
    compiled = source.endswith((".nequip.pt2", ".nequip.pth"))
    load = NequIPCalculator.from_compiled_model if compiled else NequIPCalculator._from_saved_model
    return load(source, device, chemical_species_to_atom_type_map=True)


def _xnn(source: str, device: str, head: str | None) -> Any:
    from xnn.common.deploy import XNNCalculator

    return XNNCalculator.from_pretrained(source, device, head=head)


def _chgnet(source: str, device: str, head: str | None) -> Any:
    from chgnet.model import CHGNet, CHGNetCalculator

    _require_head(head, ())
    if Path(source).exists():
        model = CHGNet.from_file(source)
    else:
        version = {} if source.lower() == "chgnet" else {"model_name": source}
        model = CHGNet.load(**version, use_device=device, verbose=False)
    return CHGNetCalculator(model, use_device=device)


def _matgl(source: str, device: str, head: str | None) -> Any:
    import matgl
    from matgl.ext.ase import PESCalculator

    _require_head(head, ())
    return PESCalculator(matgl.load_model(source).to(device), stress_unit="eV/A3")


class _Package(NamedTuple):
    load: Callable[[str, str, str | None], Any]
    distribution: str
    names: str  # a pattern for the whole of what the user typed
    contents: tuple[bytes, ...] = ()  # all stand in a checkpoint's pickle, or in the names of its files


# By the name that is imported. The first that fits is taken.
_PACKAGES = {
    "nequip": _Package(_nequip, "nequip", r"nequip\.net:.+|.+\.nequip\.(zip|pt2|pth)", (b"nequip.train",)),
    "xnn": _Package(_xnn, "xnns", "", (b"xnn.common.config",)),
    "mace": _Package(_mace, "mace-torch", "", (b"mace.modules",)),
    "sevenn": _Package(_sevennet, "sevenn", r"(7net|sevennet)[\w-]*", (b"model_state_dict", b"_type_map")),
    "chgnet": _Package(_chgnet, "chgnet", "chgnet", (b"model_args", b"atom_fea_dim")),
    "matgl": _Package(_matgl, "matgl", "", (b"model.json", b"state.pt")),
}


def _members(path: Path) -> list[str]:
    if path.is_dir():
        return [member.name for member in path.iterdir()]
    if not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as archive:
        return archive.namelist()


def _contents(path: Path) -> bytes:
    """What tells a checkpoint's package, read without running any of it."""
    members = _members(path)
    pickles = [name for name in members if name.endswith("/data.pkl")]
    if not pickles:
        return " ".join(members).encode()
    with zipfile.ZipFile(path) as archive, archive.open(pickles[0]) as pickled:
        return pickled.read(_PEEK_BYTES)


def _package_of(model: str) -> tuple[str, str] | None:
    """The package, and what its loader is given."""
    path = Path(model)
    prefix, _, rest = model.partition(":")
    if prefix in _PACKAGES and rest and not path.exists():
        return prefix, rest
    contents = _contents(path)
    for name, package in _PACKAGES.items():
        if re.fullmatch(package.names, model, re.IGNORECASE) or all(mark in contents for mark in package.contents):
            return name, model
    return None


def _from_function(module: str, name: str) -> Any:
    if "" not in sys.path:
        sys.path.append("")  # as for `python -m`, a module in the working directory is found
    if importlib.util.find_spec(module) is None:
        raise ValueError(f"there is no module {module!r}, in the working directory or among the installed ones")
    function = getattr(importlib.import_module(module), name, None)
    if not callable(function):
        raise ValueError(f"the module {module!r} has no function {name!r}")
    calculator = function()
    if not hasattr(calculator, "get_potential_energy"):
        raise ValueError(f"{module}:{name} returned a {type(calculator).__name__}; expected an ASE calculator")
    return calculator


def loader_of(model: str, device: str | None = None, head: str | None = None) -> Callable[[], Any]:
    """A function that loads the calculator. What can be known to be wrong without loading it is raised now."""
    if found := _package_of(model):
        name, source = found
        package = _PACKAGES[name]
        if importlib.util.find_spec(name) is None:
            raise ImportError(f"{model} needs {package.distribution}: pip install {package.distribution}")
        return lambda: package.load(source, device or ("cuda" if torch.cuda.is_available() else "cpu"), head)
    if (match := _FUNCTION.fullmatch(model)) and not Path(model).exists():
        if device or head:
            raise ValueError(f"--device and --head don't reach {model}; set them inside that function")
        return lambda: _from_function(match["module"].removesuffix(".py"), match["function"])
    raise ValueError(
        f"{model} {'is no model that fuseval knows' if Path(model).exists() else 'does not exist'}; expected a model "
        f"of {', '.join(_PACKAGES)} (say which as in xnn:{model}), or module:function that returns an ASE calculator"
    )
