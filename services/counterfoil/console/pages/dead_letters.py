"""Dead letters by cause. A retry or a dismissal is counted first, and takes only what was counted."""

import re
from collections import Counter
from collections.abc import Collection
from functools import partial

from starlette.responses import Response

from counterfoil.console.showing import counted
from counterfoil.console.visit import PAGE_SIZE, Refusal, Visit
from counterfoil.consumers.admin import (
    AdminError,
    Selection,
    dead_letter_groups,
    dismiss_dead_letters,
    list_parked,
    parked_record,
    retry_dead_letters,
    would_change,
)
from counterfoil.runtime import redact_text

MAX_AT_ONCE = 5000
MAX_GROUPS = 100

_VERBS = ("retry", "dismiss")
_STATE_DESCRIPTIONS = {
    "dismissed": "Already dismissed",
    "retrying": "Already being retried",
    "waiting": "Waiting behind an earlier message",
    "dead": "Still dead",
}
_are_ids = re.compile(rf"[0-9]{{1,18}}( [0-9]{{1,18}}){{0,{MAX_AT_ONCE - 1}}}").fullmatch


async def show_groups(visit: Visit) -> Response:
    groups = []
    by_database = await visit.ask_each(partial(dead_letter_groups, tenant=visit.tenant, limit=MAX_GROUPS))
    for database, found in by_database.items():
        firsts = Selection([group.first_id for group in found])
        examples = await list_parked(visit.deployment.databases[database], firsts, limit=MAX_GROUPS)
        details = {letter.id: letter.detail for letter in examples}
        groups += [(database, group, details.get(group.first_id)) for group in found]
    return await visit.page("dead_letters", groups=sorted(groups, key=lambda each: -each[1].count))


async def show_group(visit: Visit) -> Response:
    letters = await list_parked(visit.database(), _selection(visit), after=visit.number("after"), limit=PAGE_SIZE + 1)
    after = letters[PAGE_SIZE - 1].id if len(letters) > PAGE_SIZE else None
    return await visit.page("dead_letter_group", letters=letters[:PAGE_SIZE], after=after)


async def show_letter(visit: Visit) -> Response:
    engine, selection = visit.database(), Selection([visit.number("id")], tenant=visit.tenant)
    for letter in await list_parked(engine, selection, states=list(_STATE_DESCRIPTIONS)):
        if record := await parked_record(engine, letter.id):
            headers = {name: _text(value) for name, value in record.headers}
            return await visit.page(
                "dead_letter", letter=letter, value=record.value, key=_text(record.key), headers=headers
            )
    raise Refusal(404, "There is no such parked message. One that has gone through is no longer parked.")


async def confirm(visit: Visit) -> Response:
    verb = visit.choice("verb", _VERBS)
    ids = await would_change(visit.database(), _selection(visit), dismissing=verb == "dismiss")
    return await visit.page("dead_letter_change", verb=verb, ids=ids[:MAX_AT_ONCE], total=len(ids))


async def change(visit: Visit) -> Response:
    verb, engine, selection = visit.choice("verb", _VERBS), visit.database(), _selection(visit)
    if not selection.ids:
        raise Refusal(400, "The form names no dead letter.")
    reason = visit.reason() if verb == "dismiss" else None
    about = {"database": visit.text("database"), "consumer": selection.owner, "cause": selection.cause}
    # The audit may be in another database. Written first, it cannot miss an action that is cut short.
    await visit.audit(f"{verb.upper()}_REQUESTED", **about, count=len(selection.ids), reason=reason)
    if reason is None:
        done, changed = "retried", await retry_dead_letters(engine, selection)
    else:
        try:
            done, changed = "dismissed", await dismiss_dead_letters(engine, selection, reason)
        except AdminError as error:
            # Each batch commits separately, so those before the error stay dismissed.
            states = await _describe_states(visit, selection.ids)
            await visit.audit("DISMISS_STOPPED", **about, error=str(error), states=states)
            raise Refusal(409, f"The dismissal stopped, because {error}. {states}") from error
    await visit.audit(f"DEAD_LETTERS_{done.upper()}", **about, count=len(changed), ids=changed)
    notice = f"{done.capitalize()} {len(changed):,} of {counted(len(selection.ids), 'dead letter')}."
    if unchanged_ids := set(selection.ids) - set(changed):
        states = await _describe_states(visit, unchanged_ids)
        notice = f"{notice} {states}" if changed else f"This request changed nothing. {states}"
    if changed and verb == "retry":
        notice += " Any that fail again will come back here."
    return await visit.done(notice, "/dead-letters")


async def _describe_states(visit: Visit, ids: Collection[int]) -> str:
    """Return one sentence for each current state of the parked messages `ids`, with its count."""
    selection = Selection(list(ids), tenant=visit.tenant)
    messages = await list_parked(visit.database(), selection, states=list(_STATE_DESCRIPTIONS), limit=len(ids))
    counts = Counter(_STATE_DESCRIPTIONS[message.state] for message in messages)
    counts["No longer parked"] = len(ids) - len(messages)
    return " ".join(f"{description}: {count:,}." for description, count in counts.items() if count)


def _selection(visit: Visit) -> Selection:
    if (ids := visit.text("ids")) and not _are_ids(ids):
        raise Refusal(400, f"The ids must be at most {MAX_AT_ONCE:,} whole numbers.")
    return Selection([int(id) for id in ids.split()] or None, visit.text("owner"), visit.text("cause"), visit.tenant)


def _text(value: bytes | None) -> str | None:
    return None if value is None else redact_text(value.decode(errors="backslashreplace"))
