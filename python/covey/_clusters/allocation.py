"""What runs in a Slurm allocation."""

import os
import signal
import socket
import threading
import time
from dataclasses import dataclass

from covey._clusters.agent import Agent, is_last
from covey._clusters.backend import Message
from covey._clusters.mailbox import Mailbox, Reader
from covey._jobs.run import GRACE_MILLISECONDS

# Seconds of silence after which the caller counts as dead.
PATIENCE = 240


@dataclass
class Order:
    home: str
    data: str
    outgoing: str
    incoming: str
    options: bytes
    versions: str


def _stop(milliseconds: int) -> Message:
    return [b"stop", b"%d" % milliseconds]


def _obey(agent: Agent, mailbox: Mailbox, is_ending: list[bool]) -> None:
    began = time.monotonic()
    try:
        while time.monotonic() - (mailbox.heard_at or began) < PATIENCE:
            agent.give([*([_stop(GRACE_MILLISECONDS)] if is_ending else []), *mailbox.take()])
        print(f"covey: the caller has been silent for {PATIENCE} s, so this allocation ends")
    finally:
        agent.give([_stop(0)])


def serve(order: Order) -> None:
    if os.path.getsize(order.outgoing):
        return  # Slurm has requeued it all the same, and its jobs have gone to others
    # Not an Event, whose lock a handler must not take.
    is_ending: list[bool] = []
    signal.signal(signal.SIGTERM, lambda *_: is_ending.append(True))
    agent, mailbox = Agent(), Mailbox(order.outgoing, order.incoming)
    for batch in Reader(order.data).batches():
        agent.store(batch)
    host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    name = f"{host}/{os.environ['SLURM_JOB_ID']}"
    cores = int(os.environ["SLURM_CPUS_ON_NODE"])  # SLURM_CPUS_PER_TASK may be the caller's
    agent.start(name, order.options, cores, order.versions, order.home)
    threading.Thread(target=_obey, args=(agent, mailbox, is_ending), daemon=True).start()
    try:
        messages: list[Message] = []
        while not is_last(messages):
            if messages := agent.take(1):
                mailbox.give(messages)
    finally:
        agent.close()
