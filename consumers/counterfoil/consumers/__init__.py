"""Receiving: listeners that take effect once for each operation, and keep the receipt."""

from counterfoil.consumers.consumer import Consumer
from counterfoil.consumers.delivery import Delivery
from counterfoil.consumers.errors import ListenerError, Refused
from counterfoil.consumers.gauges import exporting
from counterfoil.consumers.hosting import running, start_providers, workers_of
from counterfoil.consumers.listener import Policy
from counterfoil.consumers.pipeline.types import OutcomeCounts
from counterfoil.consumers.store.inbox import SavedOperation, saved_operations
from counterfoil.runtime.group_ownership import RegistrationError

__all__ = [
    "Consumer",
    "Delivery",
    "ListenerError",
    "OutcomeCounts",
    "Policy",
    "Refused",
    "RegistrationError",
    "SavedOperation",
    "exporting",
    "running",
    "saved_operations",
    "start_providers",
    "workers_of",
]
