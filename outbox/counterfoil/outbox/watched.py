"""Counts and traces what the relay sends."""

import time
from collections.abc import Sequence

from opentelemetry.trace import SpanKind

from counterfoil.outbox.packing import Record
from counterfoil.outbox.sender import Rejection, Sender
from counterfoil.outbox.sequencer import Sequencer
from counterfoil.runtime import Settings, tracing
from counterfoil.runtime.metrics import Metrics


class WatchedSender(Sender):
    def __init__(self, settings: Settings, sequencer: Sequencer, relay: str, metrics: Metrics | None) -> None:
        super().__init__(settings, sequencer)
        self._relay = relay
        self._metrics = metrics

    async def send(self, records: Sequence[Record]) -> dict[int, Rejection]:
        started = time.monotonic()
        rejected = await (self._traced(records) if tracing.is_on() else super().send(records))
        if self._metrics is not None:
            outcomes = {"sent": len(records) - len(rejected), "rejected": len(rejected)}
            self._metrics.sent(self._relay, outcomes, time.monotonic() - started)
        return rejected

    async def _traced(self, records: Sequence[Record]) -> dict[int, Rejection]:
        """A message keeps the context that it was created with. One without any gets no span."""
        prefix = self._settings.topic_prefix
        members = {record[0]: tracing.outgoing("send", prefix + record[1], record[4]) for record in records}
        members = {id: member for id, member in members.items() if member.parent.is_valid}
        if not members:
            return await super().send(records)
        with tracing.working_on(list(members.values()), "send", SpanKind.CLIENT) as spans:
            rejected = await super().send(records)
            for id, span in zip(members, spans, strict=True):
                if id in rejected:
                    tracing.fail(span, rejected[id].cause)
            return rejected
