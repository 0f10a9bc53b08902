"""The caller's end of the line to one node."""

import threading
from typing import Protocol

from covey._clusters.backend import Message
from covey._jobs import wire
from covey._library import Status


class Gone(Exception):
    """The node can no longer be reached."""


class Carrier(Protocol):
    """One thread gives while another takes. Either may raise Gone."""

    def give(self, messages: list[Message]) -> None: ...

    def take(self) -> list[Message]:
        """Waits a second or so at most."""


class Link:
    """Passes messages between a carrier and the head, to which its end is the node's loss."""

    def __init__(self, carrier: Carrier, control_name: str) -> None:
        self._carrier, self._control_name = carrier, control_name
        self.has_joined = self.has_worked = False
        self.trouble = ""  # of the node's own, as opposed to being sent away or shut down
        self.is_refusal = False  # the trouble is that no job could ever run there
        self._is_cut = False
        self._head: wire.Channel | None = None
        self._up = threading.Thread(target=self._carry_up, name="covey", daemon=True)
        self._up.start()

    @property
    def is_over(self) -> bool:
        return not self._up.is_alive()

    def cut(self) -> None:
        self._is_cut = True

    def join(self, seconds: float) -> None:
        self._up.join(seconds)

    def _carry_up(self) -> None:
        try:
            while not self._is_cut:
                self._pass_up(self._carrier.take())
        except Exception as error:
            self._note_failure(error)
        finally:
            if self._head:
                self._head.shut_down()

    def _note_failure(self, error: Exception) -> None:
        if not self.trouble and not self._is_cut and not (self.has_joined and type(error) is Gone):
            self.trouble = str(error) or type(error).__name__

    def _pass_up(self, messages: list[Message]) -> None:
        for message in messages:
            if message[0] == b"join":
                self._head = wire.Channel.to_run(self._control_name)
                self.has_joined = True
                threading.Thread(target=self._carry_down, name="covey", daemon=True).start()
            elif message[0] == b"ended":
                self.has_worked |= message[3] in (b"done", b"failed")
            elif message[0] == b"closed":
                status = int(message[1])
                self.is_refusal = status == Status.INVALID
                if status not in (Status.OK, Status.CANCELLED):
                    self.trouble = wire.text(message[2])
                self._is_cut = True
        if self._head and messages:
            self._head.send(b"".join(wire.message(*message) for message in messages))

    def _carry_down(self) -> None:
        head = self._head
        assert head is not None
        try:
            while not head.ended:
                head.receive()
                if messages := list(iter(head.take, None)):
                    self._carrier.give(messages)
        except Exception as error:
            self._note_failure(error)
        self._is_cut = True
        self._up.join()
        head.socket.close()
