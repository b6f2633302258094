"""What the name of a value says: which quantity it is, and who computed it."""

import enum
import functools
import re
from typing import NamedTuple

from ..atomistic.conventions import further_targets


class Role(enum.Enum):
    LABEL = enum.auto()  # REF_energy
    MODEL = enum.auto()  # MACE_energy
    PLAIN = enum.auto()  # energy
    UNKNOWN = enum.auto()  # run7_energy
    OTHER = enum.auto()  # kinetic_energy, which is scored only if the user names it


OUR_TAG = "fuseval"  # of the predictions that `fuseval eval` writes
VOIGT = (0, 5, 4, 5, 1, 3, 4, 3, 2)  # the nine components, from xx yy zz yz xz xy


class Program(NamedTuple):
    """How a program names its values. A tag is what stands before or after the quantity, in lower case."""

    tags: dict[str, Role]
    plain_is_prediction: bool = False  # beside these tags
    voigt: tuple[int, ...] = VOIGT
    voigt_sign: int = 1  # of a stress in six components


# metatrain, GPUMD and QUIP write plain names. The tags of the last two are a habit of their users.
PROGRAMS = {
    "MACE": Program({"ref": Role.LABEL, "mace": Role.MODEL}),
    "NequIP": Program({"original_dataset": Role.LABEL}, plain_is_prediction=True),
    "fuseval": Program({OUR_TAG: Role.MODEL}),
    "GAP": Program({"dft": Role.LABEL, "gap": Role.MODEL, "quip": Role.MODEL}),
    "GPUMD": Program({"nep": Role.MODEL, "gpumd": Role.MODEL}),
    "calorine": Program({"target": Role.LABEL, "predicted": Role.MODEL}),
    # y_energy is its copy of the plain label.
    "SevenNet": Program({"y": Role.PLAIN}, voigt=(0, 3, 5, 3, 1, 4, 5, 4, 2), voigt_sign=-1),
}
_LABEL_TAGS = ("reference", "true", "label", "vasp", "castep", "cp2k", "qe", "aims", "orca")
_MODEL_TAGS = ("pred", "prediction", "inferred", "model", "ml", "mlp", "mlip", "mlff")
_MODEL_NAMES = ("ace", "allegro", "chgnet", "deepmd", "mtp", "nequip", "pet", "sevenn", "sevennet", "7net")
_ANY_PROGRAM = Program(
    {"": Role.PLAIN} | dict.fromkeys(_LABEL_TAGS, Role.LABEL) | dict.fromkeys(_MODEL_TAGS + _MODEL_NAMES, Role.MODEL)
)
_PROGRAM_OF = {tag: program for program in (*PROGRAMS.values(), _ANY_PROGRAM) for tag in program.tags}
_ROLES = {tag: program.tags[tag] for tag, program in _PROGRAM_OF.items()}

# A zero under one of these means "no label". Those with `config_` are MACE's, and `weight` is also GPUMD's.
_EVERY_WEIGHT = ("weight", "config_weight")
WEIGHTS = {
    "energy": (*_EVERY_WEIGHT, "energy_weight", "config_energy_weight"),
    "forces": (
        *_EVERY_WEIGHT,
        "force_weight",
        "forces_weight",
        "config_forces_weight",
        "atom_force_weight",
        "forces_mask",
    ),
    "stress": (*_EVERY_WEIGHT, "stress_weight", "config_stress_weight"),
    "virial": (*_EVERY_WEIGHT, "virial_weight", "virials_weight", "config_virial_weight", "config_virials_weight"),
}

_TARGETS = {
    "energy": "energy",
    "force": "forces",
    "forces": "forces",
    "stress": "stress",
    "virial": "stress",
    "virials": "stress",
}
_STANDARD = tuple(further_targets())
_NEUTRAL_WORDS = ("total", "potential", "free")
_STATISTICS = "max|min|norm|std|stdev|var|variance|err|error|diff|mae|rmse|uncertainty|sigma|weight|mask|tol|units?"
_KINDS = (
    "kin|kinetic|fermi|cohesive|formation|binding|adsorption|atomi[sz]ation|interaction|dispersion|zero_point|gibbs"
    "|atomic|node|local|site|per_?atom|isolated_atom|band|band_?gap|homo|lumo|lumo_gap|cut|cut_?off|above_hull|initial"
)
# Another quantity has one of these as whole words, right before the quantity or anywhere after it.
_OTHER_PREFIX = re.compile(rf"(?:^|_)(?:{_STATISTICS}|{_KINDS})$")
_OTHER_SUFFIX = re.compile(rf"(?:^|_)(?:{_STATISTICS}|{_KINDS})(?:_|$)")
_LIKE_A_LABEL = re.compile(
    "energ|force|stress|virial|dipole|(?<!initial_)charges|(?<!initial_)magmoms|polarizab|hessian"
)
_SETTING = re.compile("_(?:weight|sigma|tol)$")


class Key(NamedTuple):
    """A name under which one of the files holds a target."""

    file: int
    name: str
    target: str
    tag: str
    role: Role
    virial: bool
    free: bool  # a free energy, which stands in only where there is no energy

    @property
    def program(self) -> Program:
        return _PROGRAM_OF.get(self.tag, _ANY_PROGRAM)

    @property
    def known(self) -> bool:
        """Whether the name alone shows that this is the target."""
        return self.tag in _ROLES and self.role is not Role.OTHER


def weights_of(target: str) -> tuple[str, ...]:
    return WEIGHTS.get(target, (*_EVERY_WEIGHT, f"{target}_weight", f"config_{target}_weight", f"{target}_mask"))


@functools.cache
def _name_pattern(words: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(rf"(?:(?P<prefix>.+)_)?(?P<word>{'|'.join(words)})(?:_(?P<suffix>.+))?")


def key_of(file: int, name: str, target: str | None = None) -> Key | None:
    """What `name` stands for, if it is a target. `target` is what the user says it is."""
    lower = re.sub(r"[-. ]", "_", name.lower())
    further = further_targets()
    # The user's own come first, as they may end in another's name, and dipoles last, as in `dipole_energy`.
    patterns = [tuple(name for name in further if name not in _STANDARD), tuple(_TARGETS), _STANDARD]
    match = next(filter(None, (_name_pattern(words).fullmatch(lower) for words in patterns if words)), None)
    found = match and _TARGETS.get(match["word"], match["word"])
    if match is None or found is None or target not in (None, found):
        return None if target is None else Key(file, name, target, lower, Role.OTHER, "virial" in lower, False)
    prefix = _without_neutral_words(match["prefix"])
    suffix = _without_neutral_words(match["suffix"])
    tag = "_".join(filter(None, (prefix, suffix)))
    role = Role.OTHER if _OTHER_PREFIX.search(prefix) or _OTHER_SUFFIX.search(suffix) else _role(tag)
    if role is Role.OTHER and target is None:
        return None
    return Key(file, name, found, tag, role, "virial" in match["word"], "free_energy" in lower)


def _without_neutral_words(words: str | None) -> str:
    return "_".join(word for word in (words or "").split("_") if word not in _NEUTRAL_WORDS)


def _role(tag: str) -> Role:
    """That of the whole tag. A model's may go on, as in `nep4` and `mace_mp_0`, but `tuned_on_dft` is no label."""
    if tag in _ROLES:
        return _ROLES[tag]
    roles = {_ROLES.get(word.rstrip("0123456789")) for word in tag.split("_")}
    return Role.MODEL if Role.MODEL in roles and Role.LABEL not in roles else Role.UNKNOWN


def is_weight(name: str) -> bool:
    return any(name.lower() in names for names in map(weights_of, [*WEIGHTS, *further_targets()]))


def looks_like_a_label(name: str) -> bool:
    return bool(_LIKE_A_LABEL.search(name.lower())) and not _SETTING.search(name.lower())
