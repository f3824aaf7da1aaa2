"""Each tenant's own Stripe client, made from the environment."""

import logging
import math
import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Annotated

import stripe
from pydantic import Field, StringConstraints, TypeAdapter, ValidationError

from counterfoil.consumers import Refused
from counterfoil.runtime import SettingsError

_SecretKey = Annotated[str, StringConstraints(pattern=r"^[sr]k_[A-Za-z0-9_]+$")]
_KEYS: TypeAdapter[dict[str, str]] = TypeAdapter(Annotated[dict[str, _SecretKey], Field(min_length=1)])
_is_safe_for_a_key = re.compile(r"(https://[A-Za-z0-9.-]+|http://(127\.0\.0\.1|localhost))(:[0-9]{1,5})?").fullmatch


class Accounts:
    def __init__(self) -> None:
        self._clients: dict[str, stripe.StripeClient] = {}

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        keys, base = _keys(), _api_base()
        # The client has only process-wide switches for these. Its log quotes payloads, and parts of a wrong key.
        stripe.enable_telemetry = False
        logging.getLogger("stripe").setLevel(logging.WARNING)
        http = stripe.HTTPXClient(timeout=None)
        self._clients = {
            tenant: stripe.StripeClient(key, base_addresses={"api": base}, max_network_retries=0, http_client=http)
            for tenant, key in keys.items()
        }
        try:
            yield
        finally:
            await http.close_async()  # type: ignore[no-untyped-call]

    def of(self, tenant: str) -> stripe.StripeClient:
        """There is no key to fall back on: with it, any tenant could refund its owner's payments."""
        if tenant not in self._clients:
            raise Refused("this tenant has no key in COUNTERFOIL_STRIPE_KEYS", code="no_stripe_key")
        return self._clients[tenant]


def read_max_per_second() -> float:
    """Return the provider's rate limit. A call makes three requests, and a Stripe sandbox allows 25 a second."""
    text = os.environ.get("COUNTERFOIL_STRIPE_MAX_PER_SECOND") or "8"
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise SettingsError("COUNTERFOIL_STRIPE_MAX_PER_SECOND must be a finite number greater than 0")


def _keys() -> dict[str, str]:
    try:
        return _KEYS.validate_json(os.environ.get("COUNTERFOIL_STRIPE_KEYS", ""))
    except ValidationError:
        # pydantic's own text would quote the keys.
        raise SettingsError(
            'COUNTERFOIL_STRIPE_KEYS must give each tenant its secret or restricted key, as {"acme": "sk_..."}'
        ) from None


def _api_base() -> str:
    """It has no default, so that nothing reaches Stripe by an oversight."""
    base = os.environ.get("COUNTERFOIL_STRIPE_API_BASE", "").removesuffix("/")
    if not _is_safe_for_a_key(base):
        raise SettingsError(
            f"COUNTERFOIL_STRIPE_API_BASE must be {stripe.DEFAULT_API_BASE} for Stripe itself; "
            "a stand-in needs https://HOST or http://127.0.0.1:PORT"
        )
    return base
