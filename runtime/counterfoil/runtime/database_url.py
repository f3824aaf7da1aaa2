"""Turns a URL, as a provider prints it, into what asyncpg takes.

asyncpg reads libpq's TLS parameters itself, and sends any parameter that it does not know to the server as a setting.
"""

import os
import ssl
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, urlencode

from counterfoil.runtime.settings import SettingsError

# Tuning for other drivers and their pools. None of it bears on security, or on where a write goes.
_FOR_OTHER_CLIENTS = {
    *("connect_timeout", "fallback_application_name", "sslcompression", "sslsni", "tcp_user_timeout"),
    *("keepalives", "keepalives_count", "keepalives_idle", "keepalives_interval"),
    *("connection_limit", "pool_timeout", "socket_timeout", "supa"),
    *("prepared_statement_cache_size", "statement_cache_size"),
}
_NOTHING_ASKED = {
    *(("channel_binding", "disable"), ("channel_binding", "prefer")),
    *(("gssencmode", "disable"), ("gssencmode", "prefer")),
    *(("pgbouncer", "false"), ("schema", "public")),
}


@dataclass(frozen=True, slots=True)
class Target:
    dsn: str = field(repr=False)
    host_dsns: tuple[str, ...] = field(repr=False)
    """`dsn` once for each of its hosts, in order."""
    where: str
    """Host, port and database, with no secret."""
    pooled: bool
    prefers_standby: bool
    _public_trust: dict[str, str] | None = field(repr=False)

    def tls_context(self) -> ssl.SSLContext | None:
        """For a server that the system's authorities vouch for. None leaves TLS to the URL."""
        if (parameters := self._public_trust) is None:
            return None
        context = ssl.create_default_context()
        context.set_alpn_protocols(["postgresql"])
        if "sslcrl" in parameters:
            context.load_verify_locations(parameters["sslcrl"])
            context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
        if "sslcert" in parameters:
            context.load_cert_chain(parameters["sslcert"], parameters.get("sslkey"), parameters.get("sslpassword", ""))
        return context


def target_of(url: str) -> Target:
    address, _, query = url.partition("://")[2].partition("?")
    if {("sslmode", ""), ("ssl", "")} & set(parse_qsl(query, keep_blank_values=True)):
        # As from a template's unset variable. asyncpg would drop it, and settle for plain text.
        raise SettingsError("a database URL has an empty sslmode: give it a value, or leave it out")
    parameters = {
        name: value
        for name, value in parse_qsl(query)
        if name not in _FOR_OTHER_CLIENTS and (name, value) not in _NOTHING_ASKED
    }
    if (mode := parameters.pop("ssl", None)) is not None:
        parameters.setdefault("sslmode", {"true": "require", "false": "disable"}.get(mode, mode))
    if "schema" in parameters:
        parameters["search_path"] = '"{}"'.format(parameters.pop("schema").replace('"', '""'))
    pooled = _take(parameters, "pgbouncer", "true")
    # asyncpg cannot bind a login to its channel. Verifying the server in full shuts out the same impostor.
    bound = _take(parameters, "channel_binding", "require")
    if bound:
        parameters["sslmode"] = "verify-full"
    own_authority = parameters.get("sslrootcert") or os.environ.get("PGSSLROOTCERT")
    public = own_authority == "system" or (bound and not own_authority)
    return Target(
        dsn=_build_dsn(address, parameters),
        host_dsns=_split_hosts(address, parameters),
        where=address.rpartition("@")[2],
        pooled=pooled,
        prefers_standby=parameters.get("target_session_attrs") in ("prefer-standby", "standby", "read-only"),
        _public_trust=parameters if public else None,
    )


def _build_dsn(address: str, parameters: dict[str, str]) -> str:
    return f"postgresql://{address}?{urlencode(parameters)}".removesuffix("?")


def _split_hosts(address: str, parameters: dict[str, str]) -> tuple[str, ...]:
    """Return one DSN for each host in `address`, or else in the `host` and `port` parameters."""
    credentials, at_sign, location = address.rpartition("@")
    hosts, slash, database = location.partition("/")
    if hosts or "," not in parameters.get("host", ""):
        return tuple(
            _build_dsn(f"{credentials}{at_sign}{host}{slash}{database}", parameters) for host in hosts.split(",")
        )
    names, ports = parameters["host"].split(","), parameters.get("port", "").split(",")
    if len(ports) == 1:
        return tuple(_build_dsn(address, parameters | {"host": name}) for name in names)
    if len(ports) != len(names):
        raise SettingsError(
            f"a database URL must have one port or one for each host, got {len(ports)} for {len(names)}"
        )
    return tuple(
        _build_dsn(address, parameters | {"host": name, "port": port}) for name, port in zip(names, ports, strict=True)
    )


def _take(parameters: dict[str, str], name: str, value: str) -> bool:
    """Any other value stays, for the server to refuse by name."""
    return parameters.get(name) == value and bool(parameters.pop(name))
