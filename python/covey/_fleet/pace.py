"""How far each member of a `fit` goes before the next row of the history, and where it then is."""

import copy
import functools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from covey._base.checks import whole_number
from covey._data.consumers import Consumer, DataSource
from covey._members.member import Member
from covey._members.position import Position, Sums
from covey._routing.call_data import CallData

_MOST_ROWS = 1 << 20  # in a block of several epochs, whose order is listed
_ROW_SUMS = operator.attrgetter("position.row_sums")


class Length(NamedTuple):
    """What a call was asked for. It has either `epochs` or `steps`."""

    epochs: int | None
    steps: int | None
    every: int | None

    @classmethod
    def of(cls, epochs: Any, steps: Any, every: Any) -> "Length":
        every = None if every is None else whole_number(every, "every", 1)
        if steps is None:
            return cls(1 if epochs is None else whole_number(epochs, "epochs", 0), None, every)
        if epochs is not None:
            raise ValueError("pass epochs or steps, not both")
        return cls(None, whole_number(steps, "steps", 0), every)

    @property
    def counts_steps(self) -> bool:
        return self.steps is not None or self.every is not None


class _Course:
    """The way of one consumer's members through one call."""

    def __init__(self, source: DataSource, consumer: Consumer, length: Length) -> None:
        self.source, self.consumer, self._length = source, consumer, length
        self.left = length.epochs or length.steps or 0
        self.row_steps, self.is_full = 0, False
        self.has_sums = False  # whether those in the members' positions are of this row
        self._steps_before, self._has_stepped = 0, False

    @property
    def position(self) -> Position:
        """The members' differ only in their sums."""
        return self.consumer.member.position

    def move(self, **changes: Any) -> None:
        old, new = None, self.position
        for member in self.consumer.members:
            if member.position is not old:
                old, new = member.position, replace(member.position, **changes)
            member.position = new

    def place(self) -> tuple[Any, ...]:
        """Equal for as long as what the cursor keeps is of use."""
        consumer = self.consumer
        return id(self.source.data), consumer.cut, consumer.member.epochs, self.position.batches

    def whole_epochs(self, most_steps: int) -> int:
        """How many the members can take as one block, within the call and any row of steps."""
        if self.position.batches or not self.source.repeats(self.consumer):
            return 0
        length, steps = self._length, self.source.steps(self.consumer) or 1
        if length.every is not None:
            most_steps = min(most_steps, length.every - self.row_steps)
        most_steps = min(most_steps, self.left * steps if length.steps is None else self.left)
        return min(most_steps, _MOST_ROWS // self.consumer.batch_size) // steps

    def aim(self, epochs: int) -> bool:
        """Sets the cursor to its next steps in this row. False if there are none."""
        limits = [0] if self.is_full or not self.left else []
        limits += [] if self._length.steps is None else [self.left]
        limits += [] if self._length.every is None else [self._length.every - self.row_steps]
        cursor, position = self.consumer.cursor, self.position
        cursor.start, cursor.data, cursor.epochs = position.batches, position.data, epochs
        # No source tells of the end if the epoch has been read beforehand.
        cursor.limit, cursor.has_ended = min(limits, default=None), not limits
        self._steps_before = self.consumer.member.steps
        return cursor.limit != 0

    def advance(self) -> None:
        cursor, steps = self.consumer.cursor, self.consumer.member.steps - self._steps_before
        self._has_stepped |= steps > 0  # or the epoch that ends was the previous call's
        is_counted = cursor.has_ended and self._has_stepped
        self.left -= is_counted * cursor.epochs if self._length.steps is None else steps
        for member in self.consumer.members if cursor.epochs > 1 else ():
            member.epochs += cursor.epochs - 1  # the caller counts the last
        self.row_steps += steps
        if self._length.every is None:
            self.is_full, self.has_sums = cursor.has_ended, self.has_sums and cursor.start > 0
        else:
            self.is_full = self.row_steps == self._length.every
        batches, data = (0, "") if cursor.has_ended else (cursor.start + steps, cursor.data)
        if (batches, data) != (self.position.batches, self.position.data):
            self.move(batches=batches, data=data)


class Pace:
    def __init__(self, call_data: CallData, length: Length, kept: dict[Member, Any]) -> None:
        """`kept` has what the members' cursors keep from one call to the next."""
        self._length, self._kept = length, kept
        self._outline = functools.cache(lambda source: source.outline())
        self._going: list[_Course] = []
        self._of_member: dict[Member, _Course] = {}
        self._take(
            [_Course(own, part, length) for own in call_data.sources for part in own.consumers]
        )

    def _take(self, courses: list[_Course]) -> None:
        self._courses = courses
        for own in courses:
            self._of_member.update(dict.fromkeys(own.consumer.members, own))

    def follow(self, call_data: CallData) -> None:
        """Goes on with these consumers, which are the earlier ones or parts of them."""
        courses = []
        for source in call_data.sources:
            for consumer in source.consumers:
                courses.append(copy.copy(self._of_member[consumer.member]))
                courses[-1].consumer = consumer
        self._take(courses)

    def have_parted(self) -> bool:
        """Whether a callback has loaded only some of a consumer's members."""
        consumers = (own.consumer for own in self._courses)
        return any(len(own.divided(own.members)) > 1 for own in consumers if len(own.members) > 1)

    def is_by_whole_epochs(self) -> bool:
        is_open = any(own.position.batches for own in self._courses)
        return not (self._length.counts_steps or is_open)

    def require_equal_rows(self, varies_batches: bool) -> None:
        """A policy compares members that have all come to the end of a row."""
        if (self._length.steps is None) != (self._length.every is None):
            counts = {own.source.steps(own.consumer) for own in self._courses} - {None}
            if len(counts) > 1 or varies_batches:
                raise ValueError(
                    "the members' epochs differ in length, so a policy needs both steps and "
                    "every, or neither"
                )

    def outlook(self, span: int = 1) -> tuple[str, int | None]:
        """For the progress bar: where the next `span` epochs end, and the steps that all have left,
        if known."""
        courses, epochs = self._courses, self._length.epochs
        if epochs is None:
            left = sum(own.left * len(own.consumer.members) for own in courses)
            return f"{self._length.steps} steps", left
        where = f"epoch {epochs - max(own.left for own in courses) + span}/{epochs}"
        counts = [own.source.steps(own.consumer) for own in courses]
        if None in counts:
            return where, None
        return where, sum(
            max(0, own.left * (count or 0) - own.position.batches) * len(own.consumer.members)
            for own, count in zip(courses, counts, strict=True)
        )

    def is_done(self, members: Sequence[Member]) -> bool:
        return not any(self._of_member[member].left for member in members)

    def _mark(self, own: _Course) -> str:
        return f"{self._outline(own.source)}, {own.consumer.cut}"

    def follow_data(self) -> None:
        """Data that a callback has changed in place is still that of the open epochs."""
        courses = [own for own in self._courses if own.source.is_indexed() and own.position.data]
        courses = [own for own in courses if own.position.data == self._mark(own)]
        self._outline.cache_clear()
        for own in courses:
            own.move(data=self._mark(own))

    def _take_kept(self, own: _Course) -> Any:
        """What the members' cursors have kept, if it is one thing and still of use."""
        if not self._kept:
            return None
        found = [self._kept.pop(member, (None, None, None)) for member in own.consumer.members]
        place, kept = own.place(), found[0][2]
        return kept if all(at == place and each is kept for at, _, each in found) else None

    def begin_row(self) -> None:
        """Goes on from the members' positions, which a callback may have loaded."""
        rows = {(own.position.every, own.position.row_steps) for own in self._courses}
        goes_on = len(rows) == 1 and self._courses[0].position.every == self._length.every
        for own in self._courses:
            position = own.position
            if position.batches and own.source.is_indexed() and position.data != self._mark(own):
                # With a new order, or calls on changing data would all take the same rows.
                own.move(batches=0, data="", abandoned=position.abandoned + 1)
            own.consumer.cursor.kept = self._take_kept(own)
            own.row_steps, own.has_sums = position.row_steps if goes_on else 0, goes_on
            own.is_full = False

    def epochs_at_once(self, most_steps: int) -> int:
        if most_steps < 2:
            return 1
        return max(1, min(own.whole_epochs(most_steps) for own in self._courses))

    def aim(self, epochs: int) -> bool:
        """Sets the cursors to the next steps of this row. False if there are none."""
        self._going = [own for own in self._courses if own.aim(epochs)]
        return bool(self._going)

    def advance(self) -> list[Member]:
        """Called when those steps are taken. Gives the members that have finished an epoch."""
        ended: list[Member] = []
        for own in self._going:
            if own.source.is_indexed() and not own.consumer.cursor.has_ended:
                own.consumer.cursor.data = self._mark(own)
            own.advance()
        for own in (own for own in self._going if own.consumer.cursor.has_ended):
            if own.left and own.source.is_spent_after_one_epoch():
                raise own.source.error(
                    f"the iterator has ended too soon, at step {own.consumer.member.steps}; to go "
                    "through the data again, pass a list or a DataLoader"
                )
            ended += own.consumer.members
        return ended

    def full_rows(self) -> set[bool]:
        """Whether the members' rows are full: one answer, or both."""
        return {own.is_full for own in self._courses}

    def has_full_row(self, member: Member) -> bool:
        return self._of_member[member].is_full

    def has_earlier_sums(self) -> bool:
        consumers = (own.consumer for own in self._courses if own.has_sums)
        return any(any(map(_ROW_SUMS, own.members)) for own in consumers)

    def earlier_sums(self, member: Member) -> Sums:
        """Of the steps of this row that earlier calls took."""
        return member.position.row_sums if self._of_member[member].has_sums else ()

    def end_row(self, sums: dict[Member, Sums], closes_all: bool) -> None:
        """A row that is not full keeps its sums, for the next call to finish."""
        every = self._length.every
        for own in self._courses:
            members, kept = own.consumer.members, own.consumer.cursor.kept
            if not (own.is_full or closes_all):
                steps = own.row_steps if every else 0
                for member in members:
                    member.position = replace(
                        member.position, every=every, row_steps=steps, row_sums=sums[member]
                    )
            elif own.position.row_steps or any(map(_ROW_SUMS, members)):
                own.move(every=None, row_steps=0, row_sums=())
            if kept is not None:  # with the data, so that its id stays its own
                self._kept.update(dict.fromkeys(members, (own.place(), own.source.data, kept)))
