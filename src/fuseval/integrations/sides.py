"""Decides, once for all frames, which keys hold the labels and which the predictions."""

import itertools
from collections.abc import Callable, Collection, Iterable, Sequence

from ..atomistic.conventions import MECHANICAL, further_targets
from .keys import Key, Role
from .survey import Survey

Keys = dict[str, list[Key]]  # by target; several are spellings or copies of one value
_TAGGED = Role.MODEL, Role.UNKNOWN


class Sides:
    """The candidates for each side, among targets whose names go together. `settled` checks that they are one value."""

    def __init__(self, survey: Survey, targets: Sequence[str] = MECHANICAL) -> None:
        self.survey = survey
        self.targets = targets
        self.shared = survey.files == 1 and len(survey.named) == 2  # one file holds both sides
        self.named = [self._named(side) for side in range(len(survey.named))]
        self.followed = [self._followed(named) for named in self.named]
        self.plain_predicts = self._plain_predicts()
        self.labels = self._labels()
        self.predictions = self._predictions() if len(survey.named) == 2 else {}

    def settled(self, side: int, target: str, option: str) -> list[Key]:
        """The keys of a target on side 0 (labels) or 1. `option` is how the user would name one."""
        keys = (self.labels, self.predictions)[side].get(target, [])
        what = f"{('reference', 'prediction')[side]} {target}"
        for key in keys:
            if key in self.survey.broken:
                raise ValueError(self.survey.broken[key])
        for first, second in itertools.combinations(keys, 2):
            number = self.survey.first_gap(first, second)
            if number is None:
                continue
            cause = f"the {what} could be {first.name} or {second.name}"
            if first.tag == second.tag and first.virial != second.virial:
                stress, virial = (key.name for key in sorted((first, second), key=lambda key: key.virial))
                cause = f"the {what} {stress!r} contradicts {virial!r}, as it is not -{virial} / volume"
            raise ValueError(f"{self.survey.unit} {number}: {cause}; choose with {option}")
        if target not in self.named[side]:
            alike = [key for key in keys if key.tag == keys[0].tag]
            for key in keys:
                if key not in alike and not self.survey.copies(key, alike):
                    raise ValueError(
                        f"the {what} is {keys[0].name} on some {self.survey.unit}s and {key.name} on others; "
                        f"choose with {option}, or name both there with a comma between"
                    )
        return sorted(keys, key=lambda key: key.virial)

    def guessed(self, target: str) -> bool:
        """Whether nothing but habit says which of the two is the label."""
        if not self.shared or any(target in named for named in self.named):
            return False
        sides = zip((self.labels, self.predictions), (Role.LABEL, Role.MODEL), self.followed, strict=True)
        return not any(key.role is role or key.tag in tags for keys, role, tags in sides for key in keys[target])

    def _file(self, side: int) -> int:
        return min(side, self.survey.files - 1)

    def _named(self, side: int) -> Keys:
        """Other letter cases of a name count too, unless they hold other values."""
        keys = [key for key in self.survey.names.values() if key and key.file == self._file(side)]
        named = {}
        for target, names in self.survey.named[side].items():
            if target not in self.targets:
                continue
            exact = [key for key in keys if key.name in names]
            alike = [key for key in keys if key.name.lower() in map(str.lower, names) and key not in exact]
            named[target] = exact + [key for key in alike if not self.survey.differs(key, exact)]
        return named

    def _followed(self, named: Keys) -> set[str]:
        """The tags of named keys, which then serve that side's other targets too."""
        return {
            key.tag
            for keys in named.values()
            for key in keys
            if not self.survey.differs(key, [own for own in self._pool(key.file) if own.tag == key.tag])
        }

    def _pool(self, file: int) -> list[Key]:
        """The keys that may be chosen without the user's word."""
        keys = [key for key in self.survey.keys(file) if key.role is not Role.OTHER and key.target in self.targets]
        # energy_gap is the band gap, unless other tags also stand last.
        if sum(key.tag != "" and key.name.lower().endswith(key.tag) for key in keys) == 1:
            keys = [key for key in keys if key.name.lower() != "energy_gap"]
        with_energy = {key.tag for key in keys if key.target == "energy" and not key.free}
        return [key for key in keys if not (key.free and key.tag in with_energy)]

    def _free_for(self, side: int) -> list[Key]:
        """The pool, without what the user gave to the other side."""
        keys = self._pool(self._file(side))
        if not self.shared:
            return keys
        named = self.named[1 - side]
        tags = self.followed[1 - side] - self.followed[side]
        return [key for key in keys if not (key in named[key.target] if key.target in named else key.tag in tags)]

    def _plain_predicts(self) -> bool:
        """As in NequIP's files, and in QUIP's: `energy` beside another `dft_energy`, and no third."""
        if self._program_predicts_plain(0):
            return True
        if not self.shared or "" in self.followed[0]:
            return False
        keys = self._pool(0)
        named = [key for own in self.named[0].values() for key in own]
        labels = named + [key for key in keys if key.role is Role.LABEL or key.tag in self.followed[0]]
        plain = [key for key in keys if key.role is Role.PLAIN and not key.free and key not in labels]
        rest = [key for key in keys if key.role in _TAGGED and key not in labels]
        return any(self.survey.differs(key, labels) for key in plain) and all(
            self.survey.copies(key, labels + plain) for key in rest
        )

    def _predicts(self, key: Key) -> bool:
        """Whether the user, or the program that wrote `key`, says that it is a prediction."""
        if key.role is Role.MODEL or key.tag in self.followed[1]:
            return True
        return key.role is Role.PLAIN and self._program_predicts_plain(key.file)

    def _program_predicts_plain(self, file: int) -> bool:
        return any(key.program.plain_is_prediction for key in self._pool(file))

    def _labels(self) -> Keys:
        keys = [key for key in self._free_for(0) if not (self.plain_predicts and key.role is Role.PLAIN)]
        only_models = not self.shared and all(key.role is Role.MODEL for key in keys)
        tags = list(dict.fromkeys(key.tag for key in keys))
        if self.shared and not any(self.named) and len(tags) == 2 and all(key.role is Role.UNKNOWN for key in keys):
            keys = [key for key in keys if key.tag == tags[0]]  # a guess: predictions are added last
        tiers: list[Callable[[Key], bool]] = [
            lambda key: key.tag in self.followed[0],
            lambda key: key.role in (Role.LABEL, Role.PLAIN) and not key.free,
            lambda key: key.role is Role.LABEL,
            lambda key: key.role is Role.UNKNOWN,
            lambda key: key.role is Role.PLAIN or only_models,
        ]
        return self._choose(0, keys, tiers, trusted=(Role.LABEL, Role.PLAIN))

    def _predictions(self) -> Keys:
        labels = [key for keys in self.labels.values() for key in keys]
        keys = [key for key in self._free_for(1) if key not in labels]
        only_labels = not self.shared and all(key.role is Role.LABEL for key in keys)
        fresh = [key for key in keys if self._predicts(key) or not self.survey.copies(key, labels)]
        tagged = {key.target for key in fresh if key.role in _TAGGED}
        if self.shared or tagged:  # the copies of labels came with the model's input
            keys = fresh
        if self.shared and not self.plain_predicts:
            keys = [key for key in keys if key.role is not Role.PLAIN or key.target in tagged or self._predicts(key)]
        tiers: list[Callable[[Key], bool]] = [
            lambda key: key.tag in self.followed[1],
            lambda key: key.role is not Role.LABEL and not key.free,
            lambda key: key.role in _TAGGED or (key.role is Role.PLAIN and not self.shared),
            lambda key: only_labels,
        ]
        return self._choose(1, keys, tiers, trusted=())

    def _choose(
        self, side: int, keys: Sequence[Key], tiers: Sequence[Callable[[Key], bool]], trusted: Collection[Role]
    ) -> Keys:
        """Each target's keys in the first tier that has any. A tag that loses one target doesn't fill in another."""

        def best(keys: Iterable[Key]) -> Keys:
            ranked = [own for tier in tiers if (own := list(filter(tier, keys)))]
            found = {
                target: [[key for key in own if key.target == target] for own in ranked] for target in self.targets
            }
            return {target: next(filter(None, found[target]), []) for target in self.targets} | self.named[side]

        chosen = best(keys)
        winners = {key.tag for own in self.named[side].values() for key in own}
        losers = {
            key.tag
            for key in self._pool(self._file(side))
            if not key.free and key not in chosen[key.target] and self.survey.differs(key, chosen[key.target])
        }
        chosen = best([key for key in keys if key.role in trusted or key.tag not in losers - winners])
        return {target: own for target, own in chosen.items() if own}


def sides_by_target(survey: Survey) -> dict[str, Sides]:
    """Further targets are settled each by itself: charges often come from another program than the energies."""
    return dict.fromkeys(MECHANICAL, Sides(survey)) | {target: Sides(survey, [target]) for target in further_targets()}
