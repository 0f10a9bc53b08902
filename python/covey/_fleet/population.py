"""A policy at work on a fleet. It lasts from one `fit` to the next, and `save` keeps it."""

import math
import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from covey._base import labels
from covey._fleet.copier import BestStates, Copier, shared_keys
from covey._fleet.inventory import roots_of
from covey._fleet.scored_rows import Fingerprinted
from covey._members.errors import blamed, warn
from covey._members.member import Member
from covey._members.optimizers import SWITCHES
from covey._routing.call_data import CallData
from covey._search import lineage, states
from covey._search.board import Board
from covey._search.hyperparameters import Attribute, Batching, Hyperparameters
from covey._search.lineage import Copy, Values
from covey._search.optimizer_options import Option
from covey._search.policies import PBT, EarlyStopping, Policy, space_of
from covey._search.space import Range

# What a saved fleet holds of its population. All else follows from ranking the scores again.
Record = dict[str, Any]

_BATCH_SIZE = "batch_size"


class Replay(NamedTuple):
    """What follows from a record."""

    board: Board
    decoded: lineage.Decoded
    best: BestStates


class Standing:
    """A policy's record, which its members share between calls."""

    # These only save time, and a copy of the fleet makes its own.
    replay: Replay | None = None
    copier: Copier | None = None

    def __init__(self, members: Sequence[Member], record: Record) -> None:
        self.members, self.record = list(members), record
        for member in members:
            member.standing = self

    def __getstate__(self) -> dict[str, Any]:
        if self.replay:  # pickling for another process moves tensors into shared memory
            self.replay.best.forget_addresses()
        return {"members": self.members, "record": self.record}

    @staticmethod
    def of(members: Sequence[Member]) -> Record | None:
        """The members' record, unless some have since trained under another policy or fleet."""
        standing: Standing | None = members[0].standing
        if standing is None or standing.members != list(members):
            return None
        return standing.record if all(m.standing is standing for m in members) else None

    @staticmethod
    def drop(members: Sequence[Member]) -> None:
        for member in members:
            member.standing = None


def plain_attributes(member: Member, values: Values) -> dict[str, Attribute]:
    """The attributes that hold numbers or text. A choice among objects can be set only by a
    `fit` whose policy has those objects."""
    roots = roots_of(member, member.parts())
    paths = {key: states.split_path(key, roots) for key in values}
    return {
        key: Attribute(roots[root], path)
        for key, (root, path) in paths.items()
        if root in roots and not isinstance(values[key], dict)
    }


def common_weights(members: Sequence[Member]) -> frozenset[str]:
    """The keys under which all hold one and the same parameter, as of a frozen base."""
    return shared_keys([member.model.state_dict(keep_vars=True) for member in members])[0]


def require_restored(members: Sequence[Member]) -> None:
    """A file names a choice among objects, such as functions, and cannot hold it."""
    for member in filter(operator.attrgetter("unrestored"), members):
        for key in sorted(member.unrestored):
            roots = roots_of(member, member.parts())
            root, path = states.split_path(key, roots)
            shown = member.varied[key]["shown"]
            held = labels.plain(Attribute(roots[root], path).read()) if root in roots else shown
            if held != shown or "<lambda>" in str(shown):
                raise ValueError(
                    f"member {member.index}: it was saved with {shown} as its {key}, which a file "
                    "cannot hold; set that, or call fit with the same policy (epochs=0 will do)"
                )
            member.unrestored.remove(key)


def _batchings(members: Sequence[Member], bounds: Range, data: CallData) -> dict[Member, Batching]:
    """The batch sizes that the call was given. Empty if the key names an optimizer's option."""
    if any(Option.is_in(_BATCH_SIZE, own) for own in members[0].optimizers):
        return {}
    ends = bounds._values or (bounds._low, bounds._high)
    if not bounds._gives_sizes() or not all(type(end) is int and end > 0 for end in ends):
        raise ValueError(
            f"PBT cannot vary {_BATCH_SIZE!r} within {bounds!r}: it needs whole numbers from 1, "
            "as covey.choice([16, 32, 64]) or covey.integer(16, 64) gives"
        )
    data.require_rebatching(max(ends))
    sizes = data.batch_sizes()
    return {member: Batching({_BATCH_SIZE: sizes[member]}) for member in members}


def _knobs_of(
    members: Sequence[Member], policy: PBT, copier: Copier, batchings: dict[Member, Batching]
) -> list[Hyperparameters]:
    if len(members) < 2:
        raise ValueError("PBT needs at least two members")
    found, owners = [], dict[tuple[str, int], Member]()
    first = copier.inventories[0].shapes
    for position, member in enumerate(members):
        own = copier.inventories[position]
        if own.shapes != first:
            difference = states.difference(own.shapes, first)
            raise ValueError(
                f"member {member.index}: PBT needs members of one shape, but its {difference} "
                f"as in member {members[0].index}"
            )
        try:
            config = batchings.get(member)
            found.append(Hyperparameters(policy.space, own.roots, config, known=own.targets))
        except ValueError as error:
            raise ValueError(f"member {member.index}: {error}") from None
        for key, attribute in found[-1].attributes.items():
            if (owner := owners.setdefault((key, id(attribute.holder())), member)) is not member:
                raise ValueError(
                    f"member {member.index}: PBT cannot vary {key!r}, which it shares with member "
                    f"{owner.index}; give each its own, with covey.each"
                )
    copier.check_sharing()
    return found


class Population:
    """Ranks, stops and copies the members during one call of `fit`."""

    def __init__(
        self,
        members: Sequence[Member],
        policy: Policy,
        trained_on: CallData,
        scored_on: CallData,
        is_whole: bool,
        fleet: Sequence[Member],
    ) -> None:
        """`is_whole` says whether each score is of all that data. The members may be only some of
        the `fleet`."""
        self._members, self._policy, self._space = members, policy, space_of(policy)
        # A best score on other data says nothing about this.
        self._data = scored_on.outline() if isinstance(policy, EarlyStopping) else None
        self._reading = Fingerprinted(scored_on) if self._data and is_whole else None
        self._has_met_rows = False
        self.scored_on = self._reading or scored_on
        self.metric = policy.metric
        self.ranking = policy._options()["policy"], policy.metric, policy.mode
        self.keeps_best = isinstance(policy, EarlyStopping) and policy.restore_best
        record = Standing.of(members)
        earlier: Standing | None = members[0].standing if record else None
        self._copier = (earlier and earlier.copier) or Copier(members)
        if self.keeps_best or isinstance(policy, PBT):
            self._copier.begin_call(fleet)
        bounds = self._space.get(_BATCH_SIZE)
        self._batchings = _batchings(members, bounds, trained_on) if bounds else {}
        self._knobs: list[Hyperparameters] = []
        if isinstance(policy, PBT):
            self._knobs = _knobs_of(members, policy, self._copier, self._batchings)
        pairs = zip(members, self._knobs, strict=False)
        self._attributes = {member: knobs.attributes for member, knobs in pairs if knobs.attributes}
        self._varies_more = bool(self._attributes) or any(
            key.rpartition(".")[2] in SWITCHES for key in self._space
        )
        if record and (record["policy"], record["data"]) == (policy._description(), self._data):
            self._take_up(record, earlier.replay if earlier else None)
        else:
            self._take_up(self._new_record())

    def _take_up(self, record: Record, replay: Replay | None = None) -> None:
        scores = record["scores"]
        if not (
            replay and replay.board.steps == len(scores) and replay.decoded.is_for(self._space)
        ):
            board = Board(self._policy, len(self._members), record["seed"])
            for row in scores:
                board.rank(row)
            decoded = lineage.Decoded(self._space, record["origins"])
            replay = Replay(board, decoded, BestStates(record["best"]))
        self._record, self._replay = record, replay
        self._board, self._decoded, self._best = replay
        self.stopped = self._board.stopped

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

    def batch_sizes(self) -> dict[Member, int]:
        """Empty unless PBT varies them."""
        return {member: own[_BATCH_SIZE] for member, own in self._batchings.items()}

    def restore_batch_sizes(self, are_given: bool) -> None:
        """No object of a member holds its batch size, so that follows from the record."""
        if not self._batchings:
            return
        first = [values[_BATCH_SIZE] for values in self._record["origins"]]
        latest = first.copy()
        for _, position, _, values in self._record["copies"]:
            latest[position] = values[_BATCH_SIZE]
        if are_given and list(self.batch_sizes().values()) not in (first, latest):
            raise ValueError(
                "PBT goes on with the batch sizes that it has chosen, so leave out batch_size, or "
                "pass the one that it began with"
            )
        for own, size in zip(self._batchings.values(), latest, strict=True):
            own[_BATCH_SIZE] = size

    def reconsider_stopped(self) -> None:
        """Whether they train depends on the data, so the first epoch would tell too late."""
        if self._reading and self.stopped and "rows" in self._record:
            self._reading.read_beforehand()
            self._meet_rows(self._reading)

    def _meet_rows(self, reading: Fingerprinted) -> None:
        if self._has_met_rows:  # a call takes its fingerprints once
            return
        self._has_met_rows = bool(reading.fingerprints)
        read = {p: reading.fingerprints.get(member) for p, member in enumerate(self._members)}
        read = {position: rows for position, rows in read.items() if rows}
        known = self._record.get("rows", {})  # the first release saved only the outline
        if any(known.get(position, rows) != rows for position, rows in read.items()):
            self._take_up(self._new_record())
        self._record["rows"] = self._record.get("rows", {}) | read

    def check_metric(self, names: Collection[str], hint: str = "") -> None:
        if self.metric not in names:
            raise ValueError(
                f'the policy\'s metric is "{self.metric}", but there is only: '
                f"{', '.join(names)}{hint}"
            )

    def restore_choices(self) -> None:
        """Sets the attributes that `load` could not."""
        for member, attributes in self._attributes.items():
            for key in member.unrestored & attributes.keys():
                attributes[key].write(self._space[key]._decode(member.varied[key]))
                member.unrestored.remove(key)

    def begin(self) -> None:
        """Gives the members the record, once the call's arguments have passed their checks."""
        standing = Standing(self._members, self._record)
        standing.replay, standing.copier = self._replay, self._copier
        self._note_attributes()

    def _note_attributes(self) -> None:
        for member, attributes in self._attributes.items():
            values = {key: attribute.read() for key, attribute in attributes.items()}
            member.varied |= lineage.encode(values, self._space)

    def ranked_at(self) -> list[int]:
        """The members' steps at each ranking. A file from before version 4 does not have them."""
        steps: list[int] = self._record.get("steps", [])
        return [0] * (len(self._record["scores"]) - len(steps)) + steps

    def active(self) -> list[Member]:
        return [m for position, m in enumerate(self._members) if position not in self.stopped]

    def _mention_nan(self, row: Sequence[float]) -> None:
        earlier = self._record["scores"]
        if all(map(math.isnan, row)) and not (earlier and all(map(math.isnan, earlier[-1]))):
            warn(f"every member's {self.metric} is NaN, which the policy cannot rank")

    def end_row(self, active: Sequence[Member], scores: dict[str, Tensor]) -> bool:
        """Gives whether the user's code may have run, to put a stopped member's best state back."""
        self.check_metric(scores)
        if self._reading:
            self._meet_rows(self._reading)
            self.begin()
        row = scores[self.metric].tolist()
        if len(active) < len(self._members):
            own = dict(zip(active, row, strict=True))
            row = [own.get(member, math.nan) for member in self._members]
        self._mention_nan(row)
        self._record["scores"].append(row)
        self._record.setdefault("steps", []).append(max(member.steps for member in active))
        self._board.rank(row)
        if self.keeps_best and (improved := self._board.improved()):
            self._best.keep(self._copier, improved)
        ended = self._best.states.keys() & self.stopped
        has_loaded = bool(ended) and self._best.restore(self._copier, ended)
        self._best.drop(ended)
        return has_loaded

    def has_copies_to_make(self) -> bool:
        copies = self._record["copies"]
        are_made = copies and copies[-1][0] == len(self._record["scores"])
        return bool(self._knobs and not are_made and self._board.donors())

    def make_copies(self) -> bool:
        """Called as a row begins, so that a call ends with the weights that it last scored.

        Gives whether it has changed more than tensors' values and optimizers' numbers."""
        space, step, donors = self._space, len(self._record["scores"]), self._board.donors()
        theirs = {donor: self._knobs[donor].read() for donor in set(donors.values())}
        taken = {donor: [lineage.encode(values, space)] for donor, values in theirs.items()}
        has_changed_more, failures = self._varies_more, []
        self._copier.begin_copies(donors)
        for position, donor in donors.items():
            try:
                has_changed_more |= self._copier.finish_copy(position, donor)
                index = step * len(self._members) + position
                values = self._knobs[position].explore(
                    theirs[donor], self._record["seed"], index, taken[donor]
                )
            except Exception as error:  # the others have their donors' weights, so they go on
                failures.append((error, self._members[position]))
                continue
            taken[donor].append(lineage.encode(values, space))
            self._record["copies"].append([step, position, donor, taken[donor][-1]])
        self._note_attributes()
        if failures:
            raise blamed(*failures[0]) from failures[0][0]
        return has_changed_more

    def restore_best(self) -> None:
        if self._best.states:
            self._best.restore(self._copier, self._best.states.keys())

    def values(self) -> list[Values]:
        """Each member's values for the space's keys. Empty without PBT."""
        return [knobs.read() for knobs in self._knobs]

    def origins(self) -> list[Values]:
        return self._decoded.origins

    def lineage(self) -> list[Copy]:
        return self._decoded.copies(self._record["copies"])
