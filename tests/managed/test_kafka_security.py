import asyncio
import logging
import traceback

import pytest
from aiokafka.conn import OAuthAuthenticator

from counterfoil.consumers import running
from counterfoil.consumers.admin import replay
from counterfoil.outbox import Relay
from counterfoil.runtime import Settings, SettingsError, open_admin, open_reader
from counterfoil.runtime.kafka import KafkaUnreachable
from tests.managed.secured import KEY_PASSWORD, PASSWORD, allow, changed, token
from tests.support.kafka import read_topic
from tests.support.processes import command
from tests.support.sending import commit, orders
from tests.support.shop import billing, caught_up, effects, finish, prepare

LOGIN = {"kafka_ca_file": "ca.pem", "kafka_username": "app", "kafka_password": PASSWORD}
PLAIN, SCRAM = (LOGIN | {"kafka_sasl_mechanism": name} for name in ("PLAIN", "SCRAM-SHA-256"))
TLS = {"kafka_ca_file": "ca.pem"}
MUTUAL = TLS | {"kafka_cert_file": "client.crt", "kafka_key_file": "client.key", "kafka_key_password": KEY_PASSWORD}
CLEAR = PLAIN | {"kafka_ca_file": None, "kafka_security_protocol": "SASL_PLAINTEXT"}


def broken_hook():
    raise RuntimeError(f"the client secret {PASSWORD} was refused")


@pytest.fixture
def through(settings, kafka, certificates):
    def configure(listener, options):
        files = {name: certificates[file] for name, file in options.items() if name.endswith("_file") and file}
        return changed(settings, kafka_bootstrap=kafka.bootstrap_of(listener), **options | files)

    return configure


@pytest.fixture
async def allowed(administrator, engine):
    for resource in ("topic", "group"):
        await allow(administrator, resource, administrator.topic_prefix, "All", prefixed=True)


@pytest.mark.usefixtures("allowed")
@pytest.mark.parametrize(
    ("listener", "options"),
    [
        pytest.param("TLS", TLS, id="tls"),
        pytest.param("MTLS", MUTUAL, id="mutual tls"),
        pytest.param("LOGIN", PLAIN, id="plain"),
        pytest.param("LOGIN", SCRAM, id="scram"),
        pytest.param("LOGIN", TLS | {"kafka_token_hook": "tests.managed.secured:token"}, id="oauth"),
        pytest.param("CLEAR", CLEAR, id="plain text by name"),
    ],
)
async def test_every_client_connects_and_logs_no_secret(engine, through, listener, options, caplog):
    caplog.set_level(logging.DEBUG, "aiokafka")
    settings = through(listener, options)
    await prepare(engine, settings)
    await commit(engine, orders("a", 1, 2))
    async with running(billing, settings=settings):
        await caught_up(engine, settings)
    assert await effects(engine) == ["a-1", "a-2"]
    assert (await finish(replay(billing, engine, settings))).tally.duplicate == 2
    assert "Request to" in caplog.text
    assert not [secret for secret in (PASSWORD, KEY_PASSWORD, "Bearer") if secret in caplog.text + repr(settings)]


async def test_sasl_extensions_from_the_environment_are_sent_with_the_token(kafka, certificates, monkeypatch):
    monkeypatch.setenv("COUNTERFOIL_KAFKA_SASL_EXTENSIONS", "logicalCluster=lkc-1, identityPoolId=pool-2")
    settings = Settings(
        database_url="postgresql://",
        kafka_bootstrap=kafka.bootstrap_of("LOGIN"),
        kafka_ca_file=certificates["ca.pem"],
        kafka_token_hook=token,
    )
    messages, step = [], OAuthAuthenticator.step

    async def record_step(authenticator, payload):
        result = await step(authenticator, payload)
        messages.extend(result[:1] if result else ())
        return result

    monkeypatch.setattr(OAuthAuthenticator, "step", record_step)
    async with open_admin(settings) as admin:
        assert (await admin.describe_cluster())["brokers"]
    assert {message.split(b"\x01", 2)[2] for message in messages} == {
        b"logicalCluster=lkc-1\x01identityPoolId=pool-2\x01\x01"
    }


@pytest.mark.usefixtures("allowed")
async def test_tokens_that_expire_are_replaced(engine, through, administrator):
    issued = []

    async def short_lived():
        issued.append(token(valid_s=2))
        return issued[-1]

    settings = through("LOGIN", TLS | {"kafka_token_hook": short_lived})
    await prepare(engine, settings)
    async with running(billing, settings=settings):
        await commit(engine, orders("a", 1))
        await read_topic(administrator, "answers", 1)
        before = len(issued)
        await asyncio.sleep(2.2)
        await commit(engine, orders("a", 2))
        await read_topic(administrator, "answers", 2)
    assert len(issued) > before
    assert await effects(engine) == ["a-1", "a-2"]


@pytest.mark.parametrize(
    ("listener", "options", "cause"),
    [
        ("LOGIN", PLAIN | {"kafka_password": f"{PASSWORD}x"}, "refused the PLAIN login.*KAFKA_PASSWORD"),
        ("LOGIN", SCRAM | {"kafka_password": f"{PASSWORD}x"}, "refused the SCRAM-SHA-256 login"),
        ("LOGIN", TLS, "had not logged in"),
        ("LOGIN", TLS | {"kafka_token_hook": lambda: token(-60)}, "refused the OAuth token"),
        ("LOGIN", TLS | {"kafka_token_hook": broken_hook}, "TOKEN_HOOK raised RuntimeError"),
        ("LOGIN", TLS | {"kafka_token_hook": dict}, "TOKEN_HOOK gave dict"),
        ("CLEAR", CLEAR | {"kafka_sasl_mechanism": "SCRAM-SHA-512"}, "does not offer SCRAM-SHA-512"),
        # The broker would take this login, were it sent in the clear.
        ("CLEAR", PLAIN | {"kafka_ca_file": None}, "hung up on a SASL_SSL client.*SECURITY_PROTOCOL"),
        ("TLS", {}, "hung up on a PLAINTEXT client.*SECURITY_PROTOCOL"),
        ("TLS", PLAIN, "takes no SASL login"),
        ("TLS", {"kafka_ca_file": "stranger-ca.pem"}, "not trusted.*KAFKA_CA_FILE"),
        ("TLS", {"kafka_security_protocol": "SSL"}, "not trusted.*KAFKA_CA_FILE"),
        ("MTLS", TLS, "KAFKA_CERT_FILE"),
        ("MTLS", MUTUAL | {"kafka_cert_file": "stranger-client.pem", "kafka_key_file": None}, "KAFKA_CERT_FILE"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
async def test_a_failed_connection_names_its_cause(through, listener, options, cause, caplog):
    with pytest.raises(KafkaUnreachable, match=cause) as raised:
        async with open_reader(through(listener, options)):
            pass
    assert PASSWORD not in "".join(traceback.format_exception(raised.value)) + caplog.text


async def test_the_host_name_is_verified(app):
    with pytest.raises(KafkaUnreachable, match="Hostname mismatch"):
        async with open_admin(changed(app, kafka_bootstrap=app.kafka_bootstrap.replace("127.0.0.1", "localhost"))):
            pass


async def test_relay_and_commands_name_a_wrong_password(engine, app):
    wrong = changed(app, kafka_password=f"{PASSWORD}x")
    relay = Relay(engine, wrong)
    with pytest.raises(KafkaUnreachable, match="refused the SCRAM-SHA-512 login"):
        await relay.step()
    await relay.close()
    printed = (await command(wrong, "status", code=1)).stderr
    assert "Check COUNTERFOIL_KAFKA_USERNAME and COUNTERFOIL_KAFKA_PASSWORD" in printed
    assert PASSWORD not in printed


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (TLS | {"kafka_ca_file": "client.key"}, "CA_FILE"),
        (TLS | {"kafka_ca_file": "absent.pem"}, "CA_FILE"),
        (MUTUAL | {"kafka_key_password": None}, "KEY_PASSWORD"),
        (MUTUAL | {"kafka_key_file": "stranger-client.key"}, "KEY_FILE"),
        (TLS | {"kafka_token_hook": "absent:token"}, "TOKEN_HOOK"),
    ],
)
async def test_an_unusable_file_or_hook_is_named(through, options, named):
    with pytest.raises(SettingsError, match=f"COUNTERFOIL_KAFKA_{named}"):
        async with open_admin(through("MTLS", options)):
            pass


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (LOGIN, "SASL_MECHANISM"),
        (PLAIN | {"kafka_password": None}, "PASSWORD"),
        ({"kafka_security_protocol": "SASL_SSL"}, "USERNAME"),
        (PLAIN | {"kafka_security_protocol": "SSL"}, "SECURITY_PROTOCOL"),
        (TLS | {"kafka_security_protocol": "PLAINTEXT"}, "SECURITY_PROTOCOL"),
        ({"kafka_key_file": "client.key"}, "CERT_FILE"),
        ({"kafka_sasl_mechanism": "OAUTHBEARER"}, "TOKEN_HOOK"),
        (PLAIN | {"kafka_token_hook": token}, "TOKEN_HOOK"),
        ({"kafka_token_hook": PASSWORD}, "TOKEN_HOOK"),
        (PLAIN | {"kafka_sasl_extensions": "logicalCluster=lkc-1"}, "SASL_EXTENSIONS"),
        *(
            ({"kafka_token_hook": token, "kafka_sasl_extensions": extensions}, "SASL_EXTENSIONS")
            for extensions in (PASSWORD, "auth=x", "a=1,a=2", "a=1\x01b=2", "a_b=1", "a=")
        ),
    ],
)
def test_settings_that_would_be_ignored_are_refused(options, named):
    with pytest.raises(SettingsError, match=f"COUNTERFOIL_KAFKA_{named}") as raised:
        Settings(database_url="postgresql://", kafka_bootstrap="127.0.0.1:1", **options)
    assert PASSWORD not in str(raised.value)
