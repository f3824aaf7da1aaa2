import re
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, SecretStr, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from counterfoil.contracts import CounterfoilError

_PREFIX = "COUNTERFOIL_"
_HOST = r"(\[[0-9A-Fa-f:.]+\]|[^\s:/?#@,\[\]]+)(:[0-9]{1,5})?"
# Checked here because the driver's own complaint would quote a piece of the password.
_ADDRESS = re.compile(rf"([^/?#@]*@)?({_HOST}(,{_HOST})*)?(/[^?#@]*)?(\?[^=&@]+=.*)?")


class SettingsError(CounterfoilError):
    pass


def _postgres_url(url: SecretStr) -> SecretStr:
    scheme, separator, rest = url.get_secret_value().partition("://")
    if not separator or scheme.partition("+")[0] not in ("postgresql", "postgres"):
        raise ValueError("must look like postgresql://user:password@host:port/database")
    if not _ADDRESS.fullmatch(rest):
        raise ValueError("has no valid host and port; percent-encode any / ? # or @ in the password")
    return url


def _brokers(bootstrap: str) -> str:
    if not re.fullmatch(rf"\s*{_HOST}\s*(,\s*{_HOST}\s*)*", bootstrap):
        raise ValueError("must be host:port, or several separated by commas")
    return bootstrap


DatabaseUrl = Annotated[SecretStr, AfterValidator(_postgres_url)]
TokenHook = Callable[[], str | Awaitable[str]]


def _hook(hook: str | TokenHook) -> str | TokenHook:
    # Checked here because a token pasted in its place would be quoted by the failed import.
    if isinstance(hook, str) and not re.fullmatch(r"[\w.]+:[\w.]+", hook):
        raise ValueError("must name a function as MODULE:NAME")
    return hook


def _parse_sasl_extensions(value: object) -> object:
    if not isinstance(value, str):
        return value
    pairs = [pair.partition("=") for pair in value.split(",")]
    extensions = {name.strip(): text.strip() for name, _, text in pairs}
    if len(extensions) < len(pairs):
        raise ValueError("has a duplicate name")
    return extensions


def _check_sasl_extensions(extensions: dict[str, str]) -> dict[str, str]:
    """Apply the grammar of RFC 7628, which aiokafka does not check."""
    for name, value in extensions.items():
        if not re.fullmatch("[A-Za-z]+", name) or name == "auth" or not re.fullmatch("[ -~]+", value):
            raise ValueError(
                "must be NAME=VALUE pairs separated by commas, where NAME has only letters and is not `auth`,"
                " and VALUE is printable ASCII"
            )
    return extensions


SaslExtensions = Annotated[
    dict[str, str], BeforeValidator(_parse_sasl_extensions), AfterValidator(_check_sasl_extensions)
]


class Settings(BaseSettings):
    """Read from `COUNTERFOIL_*` variables; keyword arguments win."""

    model_config = SettingsConfigDict(env_prefix=_PREFIX, env_ignore_empty=True, frozen=True)

    database_url: DatabaseUrl
    ledger_database_url: DatabaseUrl | None = None
    kafka_bootstrap: Annotated[str, AfterValidator(_brokers)]
    kafka_security_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] | None = None
    kafka_ca_file: Path | None = None
    kafka_cert_file: Path | None = None
    kafka_key_file: Path | None = None
    kafka_key_password: SecretStr | None = None
    kafka_sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"] | None = None
    kafka_username: str | None = None
    kafka_password: SecretStr | None = None
    kafka_token_hook: Annotated[str | TokenHook, AfterValidator(_hook)] | None = None
    kafka_sasl_extensions: Annotated[SaslExtensions | None, NoDecode] = Field(default=None, repr=False)
    # The default is the limit of Azure Event Hubs. The maximum is Apache Kafka's default `socket.request.max.bytes`.
    kafka_max_request_bytes: int = Field(default=1_046_528, ge=65_536, le=104_857_600)
    policy_file: Path | None = None
    topic_prefix: str = Field(default="", pattern=r"^[A-Za-z0-9._-]{0,100}$")
    group_prefix: str = Field(default="", pattern=r"^[A-Za-z0-9._-]{0,100}$")
    partitions: int = Field(default=6, ge=1, le=10_000)
    replication_factor: int | None = Field(default=None, ge=1)
    lease_s: float = Field(default=10, ge=1, le=3600)
    session_timeout_s: float = Field(default=10, ge=1, le=1800)

    _kafka_connection: Mapping[str, Any] | None = PrivateAttr(default=None)

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            # pydantic's own text would quote the values, and they hold passwords.
            faults = (
                f"{_PREFIX}{str(fault['loc'][0]).upper()}: "
                + ("not set" if fault["type"] == "missing" else fault["msg"].removeprefix("Value error, "))
                for fault in error.errors()
            )
            raise SettingsError("; ".join(faults)) from None
        if fault := self._kafka_contradiction():
            raise SettingsError(fault.replace("KAFKA_", f"{_PREFIX}KAFKA_"))

    def _kafka_contradiction(self) -> str | None:
        """A setting that would be ignored is an error, since whoever set it believes that it protects them."""
        login = self.kafka_username, self.kafka_password
        if self.kafka_sasl_extensions and self.kafka_token_hook is None:
            return "KAFKA_SASL_EXTENSIONS: only OAUTHBEARER sends them, and KAFKA_TOKEN_HOOK is not set"
        if self.kafka_token_hook is not None or self.kafka_sasl_mechanism == "OAUTHBEARER":
            if self.kafka_token_hook is None:
                return "KAFKA_TOKEN_HOOK: not set, and OAUTHBEARER needs it"
            if any(login) or self.kafka_sasl_mechanism not in (None, "OAUTHBEARER"):
                return "KAFKA_TOKEN_HOOK: goes with no user name, no password and no mechanism but OAUTHBEARER"
        elif self.kafka_protocol.startswith("SASL") and not all((self.kafka_sasl_mechanism, *login)):
            return "KAFKA_SASL_MECHANISM, KAFKA_USERNAME and KAFKA_PASSWORD: a SASL login needs all three"
        if self._logs_in and not self.kafka_protocol.startswith("SASL"):
            return f"KAFKA_SECURITY_PROTOCOL: {self.kafka_protocol} would ignore the login; use SASL_SSL"
        if (self.kafka_key_file or self.kafka_key_password) and not self.kafka_cert_file:
            return "KAFKA_CERT_FILE: not set, and a key needs its certificate"
        if self._has_certificates and not self.kafka_protocol.endswith("SSL"):
            return f"KAFKA_SECURITY_PROTOCOL: {self.kafka_protocol} would ignore the certificates"
        return None

    @property
    def _logs_in(self) -> bool:
        return any((self.kafka_sasl_mechanism, self.kafka_username, self.kafka_password, self.kafka_token_hook))

    @property
    def _has_certificates(self) -> bool:
        return any((self.kafka_ca_file, self.kafka_cert_file))

    @property
    def kafka_protocol(self) -> str:
        """A login or a certificate implies TLS, unless plain text is asked for by name."""
        implied = "SASL_SSL" if self._logs_in else "SSL" if self._has_certificates else "PLAINTEXT"
        return self.kafka_security_protocol or implied

    @property
    def kafka_connection(self) -> Mapping[str, Any] | None:
        return self._kafka_connection

    def with_kafka_connection(self, options: Mapping[str, Any]) -> Settings:
        """The same settings, with these arguments of aiokafka's in place of every `kafka_*` setting."""
        copy = self.model_copy(update={"kafka_bootstrap": ",".join(options["bootstrap_servers"])})
        copy._kafka_connection = options
        return copy

    def by_database(self) -> dict[str, Settings]:
        """`main`, and `ledger` if that is another one."""
        ledger = self.for_ledger()
        return {"main": self} | ({} if ledger.database_url == self.database_url else {"ledger": ledger})

    def for_ledger(self) -> Settings:
        """The same settings, with the ledger's database as the database."""
        return self.model_copy(update={"database_url": self.ledger_database_url or self.database_url})
