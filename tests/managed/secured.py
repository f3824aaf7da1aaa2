"""A broker as a provider would run it: TLS, logins and an authorizer."""

import asyncio
import base64
import hashlib
import json
import os
import struct
import time
from secrets import token_hex

import trustme
from aiokafka.protocol.admin import CreateAclsRequest
from cryptography.hazmat.primitives import serialization

from counterfoil.local import LocalKafka
from counterfoil.runtime import Settings, open_admin

PASSWORD = token_hex(12)
KEY_PASSWORD = token_hex(12)
PROTOCOLS = {"TLS": "SSL", "MTLS": "SSL", "LOGIN": "SASL_SSL", "CLEAR": "SASL_PLAINTEXT"}

_MODULES = "org.apache.kafka.common.security"
_JAAS = {
    "plain": f'{_MODULES}.plain.PlainLoginModule required user_app="{PASSWORD}" user_reader="{PASSWORD}";',
    "scram-sha-256": f"{_MODULES}.scram.ScramLoginModule required;",
    "scram-sha-512": f"{_MODULES}.scram.ScramLoginModule required;",
    "oauthbearer": f'{_MODULES}.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";',
}
_RESOURCES = {"topic": 2, "group": 3}
_OPERATIONS = {"All": 2, "Read": 3, "Write": 4, "Create": 5, "DescribeConfigs": 10}
_LITERAL, _PREFIXED, _ALLOW = 3, 4, 3


class Certificates:
    """`server` is valid for 127.0.0.1, and not for localhost. The `stranger` files come from another authority."""

    def __init__(self, directory):
        self.directory = directory
        for prefix, authority in (("", trustme.CA()), ("stranger-", trustme.CA())):
            authority.cert_pem.write_to_path(directory / f"{prefix}ca.pem")
            self._write(f"{prefix}server", authority.issue_cert("127.0.0.1"))
            self._write(f"{prefix}client", authority.issue_cert("app.test", common_name="app"), KEY_PASSWORD)

    def __getitem__(self, name):
        return self.directory / name

    def _write(self, name, issued, password=None):
        # Java reads only PKCS #8.
        key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.BestAvailableEncryption(password.encode()) if password else serialization.NoEncryption(),
        )
        certificate = issued.cert_chain_pems[0].bytes()
        for suffix, contents in (("key", key), ("crt", certificate), ("pem", key + certificate)):
            self[f"{name}.{suffix}"].write_bytes(contents)


def secured_kafka(directory, certificates):
    """Its PLAINTEXT listener is the administrator's. The users `app` and, with PLAIN, `reader` start with no ACL."""
    protocols = PROTOCOLS | {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT"}
    settings = {
        "listener.security.protocol.map": ",".join(map(":".join, protocols.items())),
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": str(certificates["server.pem"]),
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": str(certificates["ca.pem"]),
        "listener.name.mtls.ssl.client.auth": "required",
        "ssl.principal.mapping.rules": "RULE:^.*CN=([^,]*).*$/$1/",
        "listener.name.login.sasl.enabled.mechanisms": ",".join(_JAAS).upper(),
        **{f"listener.name.login.{name}.sasl.jaas.config": config for name, config in _JAAS.items()},
        "listener.name.login.oauthbearer.connections.max.reauth.ms": "3600000",
        "listener.name.clear.sasl.enabled.mechanisms": "PLAIN",
        "listener.name.clear.plain.sasl.jaas.config": _JAAS["plain"],
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
        # The limit of Azure Event Hubs.
        "socket.request.max.bytes": "1046528",
    }
    return LocalKafka(directory, settings=settings, listeners=PROTOCOLS)


def token(valid_s=600):
    """An unsigned JWT, which the broker's default validator takes."""
    parts = {"alg": "none"}, {"sub": "app", "iat": time.time() - 900, "exp": time.time() + valid_s}
    return "".join(base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") + "." for part in parts)


def changed(settings, **changes):
    """Validated, unlike a `model_copy`."""
    return Settings(**dict(settings) | changes)


async def allow(administrator, resource, name, operation, prefixed=False, user="app"):
    pattern = _PREFIXED if prefixed else _LITERAL
    request = CreateAclsRequest(
        _RESOURCES[resource], name, pattern, f"User:{user}", "*", _OPERATIONS[operation], _ALLOW
    )
    async with open_admin(administrator) as admin:
        assert [code for code, _ in (await admin._send_request(request)).creation_responses] == [0]


async def set_scram_passwords(bootstrap):
    """AlterUserScramCredentials by hand: aiokafka lacks it, and Kafka's tools are not among the pinned jars."""

    def compact(raw):
        return bytes([len(raw) + 1]) + raw

    for mechanism, digest in enumerate(("sha256", "sha512"), 1):
        salt = os.urandom(16)
        salted = hashlib.pbkdf2_hmac(digest, PASSWORD.encode(), salt, 4096)
        upsertion = compact(b"app") + struct.pack(">bi", mechanism, 4096) + compact(salt) + compact(salted) + b"\0"
        request = struct.pack(">hhih", 51, 0, 1, -1) + b"\0" + b"\1\2" + upsertion + b"\0"
        reader, writer = await asyncio.open_connection(*bootstrap.split(":"))
        writer.write(struct.pack(">i", len(request)) + request)
        answer = await reader.readexactly(int.from_bytes(await reader.readexactly(4)))
        writer.close()
        assert compact(b"app") + b"\0\0" in answer, answer
