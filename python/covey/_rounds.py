"""Rounds: the work that an engine is given."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from covey._data import Block
from covey._member import Member

# In a round, each member takes the steps of one block. A stretch is checked whole, then run.
Round = list[tuple[Member, Block]]
Stretch = list[Round]

# Told each member's steps and the sum of their losses so far, as a run goes and when it ends.
Watcher = Callable[[Sequence[tuple[Member, Block, int, float]], bool], None]
# Given a member's next results, on the CPU, with a leading axis of steps on every tensor.
Taker = Callable[[Member, Block, Any], None]

# Schedulers run in Python, ahead of the members. This many of their steps take under 0.1 s.
_SCHEDULED_STEPS = 2048


class ReadAhead:
    """Stretches, the next of which can be read early. Its error waits for its turn."""

    def __init__(self, stretches: Iterator[Stretch]) -> None:
        self._stretches = stretches
        self._next: list[Stretch | Exception | None] = []

    def read(self) -> None:
        if not self._next:
            try:
                self._next.append(next(self._stretches, None))
            except Exception as error:
                self._next.append(error)

    def __iter__(self) -> Iterator[Stretch]:
        while True:
            self.read()
            if (stretch := self._next.pop()) is None:
                return
            if isinstance(stretch, Exception):
                raise stretch
            yield stretch


def in_parts(work: Round, steps: int) -> list[Round]:
    """Rounds of at most `steps` steps, in which members that shared a block still do."""
    parts = []
    for start in range(0, max(block.steps for _, block in work), steps):
        cut = {block: block.part(start, steps) for block in {block for _, block in work}}
        parts.append([(member, cut[block]) for member, block in work if start < block.steps])
    return parts


def in_scheduled_parts(work: Round) -> list[Round]:
    scheduled = sum(member.is_scheduled_each("step") for member, _ in work)
    if scheduled:
        return in_parts(work, max(8, _SCHEDULED_STEPS // scheduled))
    return [work] if work else []
