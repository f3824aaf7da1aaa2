"""TLS and SASL for every Kafka client, and why a connection failed."""

import asyncio
import inspect
import logging
import pkgutil
import ssl
from collections.abc import Sized
from typing import Any

from aiokafka.abc import AbstractTokenProvider
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.errors import (
    AuthenticationFailedError,
    IllegalSaslStateError,
    KafkaConnectionError,
    KafkaError,
    SaslAuthenticationFailed,
    UnsupportedSaslMechanismError,
)
from aiokafka.protocol.admin import SaslAuthenticateRequestStruct
from aiokafka.protocol.metadata import MetadataRequest

from counterfoil.runtime.database import causes
from counterfoil.runtime.settings import Settings, SettingsError, TokenHook
from counterfoil.runtime.supervisor import describe

TOKEN_DEADLINE_S = 10
PROBE_DEADLINE_S = 3


def is_security_option(name: str) -> bool:
    return name.startswith(("security_", "ssl_", "sasl_"))


def security_options(settings: Settings) -> dict[str, Any]:
    """aiokafka's arguments. Files are read anew for each client, so a rebuilt one has the renewed certificate."""
    options: dict[str, Any] = {"security_protocol": settings.kafka_protocol}
    if settings.kafka_protocol.endswith("SSL"):
        options["ssl_context"] = _tls_context(settings)
    if settings.kafka_token_hook is not None:
        provider = _Tokens(settings.kafka_token_hook, settings.kafka_sasl_extensions or {})
        options |= {"sasl_mechanism": "OAUTHBEARER", "sasl_oauth_token_provider": provider}
    elif settings.kafka_password is not None:
        options |= {
            "sasl_mechanism": settings.kafka_sasl_mechanism,
            "sasl_plain_username": settings.kafka_username,
            "sasl_plain_password": settings.kafka_password.get_secret_value(),
        }
    return options


def _tls_context(settings: Settings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.kafka_ca_file)
    except OSError as error:
        raise SettingsError(f"COUNTERFOIL_KAFKA_CA_FILE: is no readable PEM certificate ({error})") from None
    if settings.kafka_cert_file is not None:
        # With None, OpenSSL would ask at the terminal.
        password = settings.kafka_key_password.get_secret_value() if settings.kafka_key_password else ""
        try:
            context.load_cert_chain(settings.kafka_cert_file, settings.kafka_key_file, password)
        except OSError as error:
            raise SettingsError(
                "COUNTERFOIL_KAFKA_CERT_FILE: needs a PEM certificate, its own key there or in"
                f" COUNTERFOIL_KAFKA_KEY_FILE, and COUNTERFOIL_KAFKA_KEY_PASSWORD if that is encrypted ({error})"
            ) from None
    return context


class _Tokens(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, hook: str | TokenHook, extensions: dict[str, str]) -> None:
        self._extensions = extensions
        try:
            self._hook: TokenHook = pkgutil.resolve_name(hook) if isinstance(hook, str) else hook
        except (ImportError, AttributeError) as error:
            raise SettingsError(f"COUNTERFOIL_KAFKA_TOKEN_HOOK: {error}. Is its module on PYTHONPATH?") from None

    def extensions(self) -> dict[str, str]:
        return self._extensions

    async def token(self) -> str:
        try:
            async with asyncio.timeout(TOKEN_DEADLINE_S):
                # A plain function may block. An `async def` only makes its coroutine there.
                answer = await asyncio.to_thread(self._hook)
                token = await answer if inspect.isawaitable(answer) else answer
        except Exception as error:
            # Any other class would end aiokafka's background tasks. The text may quote a client secret.
            raise AuthenticationFailedError(f"COUNTERFOIL_KAFKA_TOKEN_HOOK raised {type(error).__name__}") from None
        if not isinstance(token, str):
            raise AuthenticationFailedError(f"COUNTERFOIL_KAFKA_TOKEN_HOOK gave {type(token).__name__}, not str")
        return token


def _holds_no_login(record: logging.LogRecord) -> bool:
    return not any(isinstance(argument, SaslAuthenticateRequestStruct) for argument in record.args or ())


# At DEBUG, aiokafka logs each request whole, the one with the password included.
logging.getLogger("aiokafka.conn").addFilter(_holds_no_login)


def require_brokers(brokers: Sized) -> None:
    """A broker that refused the login may answer one more request, with nothing, before it hangs up."""
    if not brokers:
        raise KafkaConnectionError("Kafka named no broker")


async def why_unreachable(options: dict[str, Any]) -> str:
    """aiokafka says only that it could not bootstrap, so this connects once more and looks at what happens."""
    security = {name: value for name, value in options.items() if is_security_option(name)}
    brokers = [(host, port) for host, port, _ in collect_hosts(options["bootstrap_servers"], randomize=False)]
    reasons = await asyncio.gather(*(_probe(host, port, security) for host, port in brokers))
    first_with: dict[str, str] = {}
    for (host, port), reason in zip(brokers, reasons, strict=True):
        first_with.setdefault(reason, f"{host}:{port}")
    return "; ".join(f"at {address}: {reason}" for reason, address in first_with.items())


async def _probe(host: str, port: int, security: dict[str, Any]) -> str:
    connection = None
    try:
        async with asyncio.timeout(PROBE_DEADLINE_S):
            connection = await create_conn(host, port, **security)
            require_brokers((await connection.send(MetadataRequest([]))).brokers)
    except (OSError, KafkaError) as error:
        return _reason(error, security, greeted=connection is not None)
    finally:
        if connection is not None:
            connection.close()
    return "it answers now, but did not a moment ago"


def _reason(error: Exception, security: dict[str, Any], greeted: bool) -> str:
    protocol, mechanism = security.get("security_protocol", "PLAINTEXT"), security.get("sasl_mechanism")
    match next((cause for cause in causes(error) if isinstance(cause, ssl.SSLError)), error):
        case ssl.SSLCertVerificationError() as distrusted:
            return (
                f"its certificate is not trusted ({distrusted.verify_message})."
                " Check COUNTERFOIL_KAFKA_CA_FILE, and the host name in COUNTERFOIL_KAFKA_BOOTSTRAP"
            )
        case ssl.SSLError() as alert if "ALERT" in str(alert):
            return f"it refused the TLS handshake ({alert.reason}). Check COUNTERFOIL_KAFKA_CERT_FILE"
        case AuthenticationFailedError():
            return str(error.args[0])
        case SaslAuthenticationFailed() if mechanism != "OAUTHBEARER":
            return f"it refused the {mechanism} login. Check COUNTERFOIL_KAFKA_USERNAME and COUNTERFOIL_KAFKA_PASSWORD"
        case UnsupportedSaslMechanismError():
            return f"it does not offer {mechanism}. Check COUNTERFOIL_KAFKA_SASL_MECHANISM"
        case IllegalSaslStateError():
            return "it takes no SASL login on this port. Check COUNTERFOIL_KAFKA_BOOTSTRAP"
        # aiokafka takes the broker's objection to a token for a welcome, and learns better with its next request.
        case KafkaError() as refusal if mechanism == "OAUTHBEARER" and (
            greeted or isinstance(refusal, SaslAuthenticationFailed)
        ):
            return (
                "it refused the OAuth token. Check COUNTERFOIL_KAFKA_TOKEN_HOOK and COUNTERFOIL_KAFKA_SASL_EXTENSIONS"
            )
        case KafkaError() if greeted and mechanism is None:
            return "it hung up on a client that had not logged in. Set COUNTERFOIL_KAFKA_SASL_MECHANISM"
        case KafkaError() | ConnectionResetError() | BrokenPipeError() | ssl.SSLError():
            also = ", and COUNTERFOIL_KAFKA_CERT_FILE if it wants a certificate" if protocol.endswith("SSL") else ""
            return f"it hung up on a {protocol} client. Check COUNTERFOIL_KAFKA_SECURITY_PROTOCOL{also}"
    return f"{describe(error)}. Check COUNTERFOIL_KAFKA_BOOTSTRAP"
