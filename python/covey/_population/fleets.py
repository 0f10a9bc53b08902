"""A policy at work on a fleet. It lasts from one `fit` to the next, and `save` keeps it."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from covey._jobs.native import Action
from covey._member import Member
from covey._messages import blaming
from covey._population import lineage, states
from covey._population.board import Board
from covey._population.knobs import Attribute, Knobs
from covey._population.lineage import Copy, Values
from covey._population.policies import PBT, EarlyStopping, Policy, space_of
from covey._sources import Sources

# What a saved fleet holds of its population. All else follows from ranking the scores again.
Record = dict[str, Any]


class Standing:
    """What the members share between calls."""

    def __init__(self, members: Sequence[Member], record: Record) -> None:
        self.members, self.record = list(members), record
        for member in members:
            member.standing = self

    @staticmethod
    def of(members: Sequence[Member]) -> Record | None:
        """Unless some have since trained under another policy, or in other company."""
        standing: Standing | None = members[0].standing
        if standing is None or standing.members != list(members):
            return None
        return standing.record if all(m.standing is standing for m in members) else None

    @staticmethod
    def drop(members: Sequence[Member]) -> None:
        for member in members:
            member.standing = None


def _roots(member: Member) -> dict[str, Any]:
    helpers = {"loss": member.loss, "forward": member.forward}
    return {name: helper for name, helper in helpers.items() if helper is not None} | member.parts()


def plain_attributes(member: Member, values: Values) -> dict[str, Attribute]:
    """Those that hold numbers or text. A choice among objects can be set only by a `fit` whose
    policy has those objects."""
    roots, paths = _roots(member), {key: key.split(".", 1) for key in values}
    return {
        key: Attribute(roots[root], path)
        for key, (root, path) in paths.items()
        if root in roots and not isinstance(values[key], dict)
    }


def _knobs_of(members: Sequence[Member], policy: PBT) -> list[Knobs]:
    if len(members) < 2:
        raise ValueError("PBT needs at least two members")
    found, owners = [], dict[tuple[str, int], Member]()
    first = states.layout_of(members[0].parts())
    for member in members:
        if difference := states.difference(states.layout_of(member.parts()), first):
            raise ValueError(
                f"member {member.index}: PBT needs members of one shape, but its {difference} "
                f"as in member {members[0].index}"
            )
        try:
            found.append(Knobs(policy.space, _roots(member)))
        except ValueError as error:
            raise ValueError(f"member {member.index}: {error}") from None
        for key, attribute in found[-1].attributes().items():
            if (owner := owners.setdefault((key, id(attribute.holder())), member)) is not member:
                raise ValueError(
                    f"member {member.index}: PBT cannot vary {key!r}, which it shares with member "
                    f"{owner.index}; give each its own, with covey.each"
                )
    return found


class Population:
    """For one call of `fit`."""

    def __init__(self, members: Sequence[Member], policy: Policy, scored_on: Sources) -> None:
        self._members, self._policy, self._space = members, policy, space_of(policy)
        # A best score on other data says nothing about this.
        self._data = scored_on.outline() if isinstance(policy, EarlyStopping) else None
        self.metric = policy.metric
        self._knobs = _knobs_of(members, policy) if isinstance(policy, PBT) else []
        self._keeps_best = isinstance(policy, EarlyStopping) and policy.restore_best
        for member in members if self._keeps_best else ():
            member.parts()  # which fails now, if it would later
        record = Standing.of(members)
        if record is None or (record["policy"], record["data"]) != (
            policy._description(),
            self._data,
        ):
            record = self._new_record()
        self._record = record
        self._board = Board(policy, len(members), record["seed"])
        self.stopped: dict[int, int] = {}
        self._donors: dict[int, int] = {}
        for step, scores in enumerate(record["scores"], 1):
            self._rank(step, scores)

    def _new_record(self) -> Record:
        return {
            "policy": self._policy._description(),
            "seed": self._members[0].seed,
            "origins": [lineage.encode(knobs.read(), self._space) for knobs in self._knobs],
            "data": self._data,
            "scores": [],
            "copies": [],
            "best": {},
        }

    def check_metric(self, names: Collection[str], hint: str = "") -> None:
        if self.metric not in names:
            raise ValueError(
                f'the policy\'s metric is "{self.metric}", but there is only: '
                f"{', '.join(names)}{hint}"
            )

    def restore_choices(self) -> None:
        """Sets the attributes that `load` could not."""
        for member, knobs in zip(self._members, self._knobs, strict=False):
            for key in member.unrestored & knobs.attributes().keys():
                knobs.attributes()[key].write(self._space[key]._decode(member.varied[key]))
                member.unrestored.remove(key)

    def begin(self) -> None:
        """Once the call's arguments have passed their checks."""
        Standing(self._members, self._record)
        self._note_attributes()

    def _note_attributes(self) -> None:
        for member, knobs in zip(self._members, self._knobs, strict=False):
            values = {key: attribute.read() for key, attribute in knobs.attributes().items()}
            member.varied |= lineage.encode(values, self._space)

    def epochs(self) -> int:
        return len(self._record["scores"])

    def active(self) -> list[Member]:
        return [m for position, m in enumerate(self._members) if position not in self.stopped]

    def _rank(self, step: int, scores: Sequence[float]) -> list[int]:
        """Gives the members that have a new best."""
        live = {p: score for p, score in enumerate(scores) if p not in self.stopped}
        verdicts = self._board.rank(live).items()
        self.stopped |= {p: step for p, verdict in verdicts if verdict.action == Action.STOP}
        self._donors = {p: v.donor for p, v in verdicts if v.action == Action.COPY}
        return [p for p, verdict in verdicts if verdict.action == Action.KEEP_AS_BEST]

    def end_epoch(self, active: Sequence[Member], scores: dict[str, Tensor]) -> None:
        self.check_metric(scores)
        own = dict(zip(active, scores[self.metric].tolist(), strict=True))
        row = [own.get(member, math.nan) for member in self._members]
        self._record["scores"].append(row)
        improved = self._rank(len(self._record["scores"]), row)
        for position in improved if self._keeps_best else ():
            state = states.state_of(self._members[position].parts())
            self._record["best"][position] = states.copy_of(state, "cpu")
        for position in self._record["best"].keys() & self.stopped:
            states.take_over(self._members[position].parts(), self._record["best"].pop(position))

    def has_copies_to_make(self) -> bool:
        copies = self._record["copies"]
        return bool(self._donors) and not (copies and copies[-1][0] == len(self._record["scores"]))

    def make_copies(self) -> None:
        """As the next epoch begins, so that a call ends with the weights that it last scored."""
        step = len(self._record["scores"])
        for position, donor in self._donors.items():
            member = self._members[position]
            with blaming(member):
                state = states.state_of(self._members[donor].parts())
                states.take_over(member.parts(), states.copy_of(state))
                index = step * len(self._members) + position
                values = self._knobs[position].explore(
                    self._knobs[donor].read(), self._record["seed"], index
                )
            self._record["copies"].append(
                [step, position, donor, lineage.encode(values, self._space)]
            )
        self._note_attributes()

    def restore_best(self) -> None:
        for position, best in self._record["best"].items():
            states.take_over(self._members[position].parts(), states.copy_of(best))

    def values(self) -> list[Values]:
        """Of the space's keys. Empty without PBT."""
        return [knobs.read() for knobs in self._knobs]

    def origins(self) -> list[Values]:
        return [lineage.decode(values, self._space) for values in self._record["origins"]]

    def lineage(self) -> list[Copy]:
        return [
            Copy(step, member, donor, step, lineage.decode(values, self._space))
            for step, member, donor, values in self._record["copies"]
        ]
