"""`python -m tests.chaos.broken NAME,... ARGUMENTS...` breaks functions of the product, then runs its command line."""

import asyncio
import sys
from secrets import token_hex
from unittest import mock

from msgspec.structs import replace

from counterfoil.cli import main


def replace_attribute(owner, name, replacement):
    """Patch for the life of the process. Raises AttributeError if the product no longer has the attribute."""
    mock.patch.object(owner, name, replacement).start()


def dedupe():
    """Consumers mint an identity for each delivery, so a second copy looks new."""
    from counterfoil.consumers.pipeline import decode

    def keep_parked_identity(message):
        return replace(message, id=message.parked_row.inbox_id)

    replace_attribute(decode, "operation_id", lambda *_: token_hex(16))
    replace_attribute(decode, "_pin_identity", keep_parked_identity)


def ordering():
    """The relay sends each page newest first."""
    from counterfoil.outbox.sender import Sender

    send = Sender.send
    replace_attribute(Sender, "send", lambda self, records: send(self, records[::-1]))


def acknowledgement():
    """The relay takes a message for acknowledged as soon as it is buffered, so a crash loses the buffer."""
    from counterfoil.outbox.sender import Sender

    send, in_turn, buffered = Sender.send, asyncio.Lock(), set()

    async def send_later(self, records):
        await asyncio.sleep(0.5)
        async with in_turn:
            await send(self, records)

    async def buffer(self, records):
        buffered.add(asyncio.create_task(send_later(self, records)))
        return {}

    replace_attribute(Sender, "send", buffer)


def resend():
    """A call with no answer is taken for one that failed, and is sent again without a look-up."""
    from counterfoil.consumers.effects import Progress

    def send_again(self, why):
        self.state, self.due_at = "scheduled", self.now
        self.note("UNKNOWN", why)

    replace_attribute(Progress, "_doubt", send_again)


BREAKS = {each.__name__: each for each in (dedupe, ordering, acknowledgement, resend)}

if __name__ == "__main__":
    for name in sys.argv.pop(1).split(","):
        BREAKS[name]()
    main()
