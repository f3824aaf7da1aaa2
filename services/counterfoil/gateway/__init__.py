"""Decides what callers with API keys propose, releases what is allowed, and keeps the receipts that answer it."""

from counterfoil.gateway.acceptance import Accepted, Changed, TurnedAway, accept
from counterfoil.gateway.actions import Action, ActionError, Actions, Facts, action
from counterfoil.gateway.approvals import approve, cancel, reject
from counterfoil.gateway.audit import CONTROL_TRACE, MAX_STAGES, Stage, read_trace, record_control
from counterfoil.gateway.budgets import Meter, read_meters
from counterfoil.gateway.coalescer import Coalescer
from counterfoil.gateway.exposure import Exposure, exposure
from counterfoil.gateway.external import ExternalActions
from counterfoil.gateway.gate import Gateway
from counterfoil.gateway.housekeeper import Housekeeper
from counterfoil.gateway.intents import (
    Declined,
    Intent,
    Status,
    find_intent,
    intent_id,
    is_id,
    list_intents,
    parsed,
    unknown_intent,
)
from counterfoil.gateway.invalid import Failure, Recorded, answer_invalid
from counterfoil.gateway.keys import (
    EVERY_TENANT,
    ApiKey,
    Keyring,
    NewKey,
    Role,
    create_key,
    list_keys,
    list_tenants,
    read_key,
    revoke_key,
)
from counterfoil.gateway.listener import ReceiptKeeper
from counterfoil.gateway.lost_releases import LostSendWorker
from counterfoil.gateway.proposals import Invalid, Proposal, ProposalReader
from counterfoil.gateway.records import IntentRecord, ReceiptRecord, all_intents, all_receipts
from counterfoil.gateway.schemas import Evidence, proposal_model, tool_schema
from counterfoil.gateway.search import LAST_POSITION, Found, search_intents
from counterfoil.gateway.sessions import SESSION_S, Session, end_session, find_session, set_notice, start_session
from counterfoil.gateway.shadow import Agreement, review, shadow_report
from counterfoil.gateway.switches import Switch, list_switches, set_switch
from counterfoil.gateway.watcher import Watcher
from counterfoil.runtime import Schema

GATEWAY_SCHEMA = Schema("gateway", "counterfoil.gateway")

__all__ = [
    "CONTROL_TRACE",
    "EVERY_TENANT",
    "GATEWAY_SCHEMA",
    "LAST_POSITION",
    "MAX_STAGES",
    "SESSION_S",
    "Accepted",
    "Action",
    "ActionError",
    "Actions",
    "Agreement",
    "ApiKey",
    "Changed",
    "Coalescer",
    "Declined",
    "Evidence",
    "Exposure",
    "ExternalActions",
    "Facts",
    "Failure",
    "Found",
    "Gateway",
    "Housekeeper",
    "Intent",
    "IntentRecord",
    "Invalid",
    "Keyring",
    "LostSendWorker",
    "Meter",
    "NewKey",
    "Proposal",
    "ProposalReader",
    "ReceiptKeeper",
    "ReceiptRecord",
    "Recorded",
    "Role",
    "Session",
    "Stage",
    "Status",
    "Switch",
    "TurnedAway",
    "Watcher",
    "accept",
    "action",
    "all_intents",
    "all_receipts",
    "answer_invalid",
    "approve",
    "cancel",
    "create_key",
    "end_session",
    "exposure",
    "find_intent",
    "find_session",
    "intent_id",
    "is_id",
    "list_intents",
    "list_keys",
    "list_switches",
    "list_tenants",
    "parsed",
    "proposal_model",
    "read_key",
    "read_meters",
    "read_trace",
    "record_control",
    "reject",
    "review",
    "revoke_key",
    "search_intents",
    "set_notice",
    "set_switch",
    "shadow_report",
    "start_session",
    "tool_schema",
    "unknown_intent",
]
