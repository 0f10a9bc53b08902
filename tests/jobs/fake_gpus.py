"""The simulated machine of tests/doubles/machine.h."""

import contextlib
import fcntl
import os
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from helpers import most_at_once, wait_until

ROOT = Path(__file__).parents[2]
GB = 10**9


def build_doubles(folder):
    source = ROOT / "tests/doubles"
    includes = [ROOT / "src", *Path(sysconfig.get_path("purelib")).glob("nvidia/*/include")]
    cc = ["cc", "-D_GNU_SOURCE", "-fPIC", *(f"-I{path}" for path in includes)]
    for name, arguments in {
        "libnvidia-ml.so.1": ["-shared", source / "nvml.c", source / "machine.c"],
        "libcuda.so.1": ["-shared", source / "cuda.c", source / "machine.c"],
        "host.so": ["-shared", source / "host.c"],
        "gpu_job": [source / "gpu_job.c", f"-L{folder}", "-l:libcuda.so.1"],
    }.items():
        subprocess.run([*cc, *arguments, "-o", folder / name], check=True)


@dataclass
class Card:
    gigabytes: float = 16
    traits: str = "-"
    parent: int = -1


class Machine:
    def __init__(self, folder):
        self.folder = folder
        self._held = []
        (folder / "memory").mkdir(parents=True)

    def install(self, *cards, release_seconds=0.0, nvml_status=0):
        self.cards = cards
        lines = [f"{release_seconds} {nvml_status}"]
        for i, card in enumerate(cards):
            size, name = int(card.gigabytes * GB), f"Double {card.gigabytes}"
            lines.append(f"{self.uuid(i)} {size} {card.parent} {card.traits} {name}")
        (self.folder / "next").write_text("\n".join(lines) + "\n")
        (self.folder / "next").replace(self.folder / "cards")

    def uuid(self, i):
        kind = "GPU" if self.cards[i].parent < 0 else "MIG"
        return f"{kind}-a{i:x}c0ffee-0000-1111-2222-333344445555"

    def occupy(self, card, gigabytes):
        """As another program would, until `vacate`."""
        name = self.folder / f"memory/{card}.{os.getpid()}.{int(gigabytes * GB)}.{len(self._held)}"
        self._held.append(os.open(name, os.O_RDWR | os.O_CREAT))
        fcntl.flock(self._held[-1], fcntl.LOCK_EX)

    def vacate(self):
        while self._held:
            os.close(self._held.pop())

    def meet(self, count, after=0):
        """The next `count` runs of gpu_job wait for each other, once `after` have run."""
        (self.folder / "arrivals").write_text("")
        (self.folder / "meeting").write_text(f"{after + 1} {after + count}")

    def hold_until_read(self):
        """The next run of gpu_job keeps its memory until NVML has been asked about it."""
        (self.folder / "readings").write_text("")

    @contextlib.contextmanager
    def between_readings(self):
        """Runs the block once covey has read a card's memory, and before it lists the processes."""
        (self.folder / "pause").touch()
        wait_until((self.folder / "paused").exists)
        try:
            yield
        finally:
            (self.folder / "paused").unlink()

    def uses(self):
        """Card, start and end of each gpu_job that has succeeded."""
        *lines, _unfinished = (self.folder / "uses").read_text().split("\n")
        rows = map(str.split, lines)
        return [(int(card), float(start), float(end)) for card, start, end in rows]

    def most_at_once(self):
        """By card."""
        uses = self.uses()
        return {
            card: most_at_once([(start, end) for where, start, end in uses if where == card])
            for card, _, _ in uses
        }
