"""Which values of a topic's configs are safe, and which ones a new topic would get.

CreateTopics version 5 (Kafka 2.4), which aiokafka does not implement, returns the effective configs of a dry run.
"""

from collections.abc import Callable, Mapping
from itertools import combinations

from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import InvalidConfigurationError, PolicyViolationError, for_code
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.types import Boolean, CompactArray, CompactString, Int8, Int16, Int32, Schema

# Longer than an outage over a weekend.
MIN_RETENTION_MS = 72 * 3_600_000
CONFIG_REJECTIONS = PolicyViolationError, InvalidConfigurationError

_VALIDATION_TIMEOUT_MS = 15_000
_STRING = CompactString("utf-8")


def is_config_safe(name: str, value: str, replica_count: int) -> bool:
    """Return whether `value` keeps acknowledged messages. `name` is one of the keys of `topic_configs`."""
    checks: dict[str, Callable[[], bool]] = {
        "cleanup.policy": lambda: value == "delete",
        "min.insync.replicas": lambda: int(value) >= min(replica_count, 2),
        "retention.bytes": lambda: int(value) < 0,
        "retention.ms": lambda: not 0 <= int(value) < MIN_RETENTION_MS,
        "unclean.leader.election.enable": lambda: value == "false",
    }
    return checks[name]()


class _CreateTopicsResponseV5(Response):  # type: ignore[misc]
    API_KEY = 19
    API_VERSION = 5
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        (
            "topics",
            CompactArray(
                ("name", _STRING),
                ("error_code", Int16),
                ("error_message", _STRING),
                ("num_partitions", Int32),
                ("replication_factor", Int16),
                (
                    "configs",
                    CompactArray(
                        ("name", _STRING),
                        ("value", _STRING),
                        ("read_only", Boolean),
                        ("config_source", Int8),
                        ("is_sensitive", Boolean),
                        tagged_fields=(),
                    ),
                ),
                tagged_fields=(),
            ),
        ),
        tagged_fields=(),
    )


class _CreateTopicsRequestV5(RequestStruct):  # type: ignore[misc]
    API_KEY = 19
    API_VERSION = 5
    RESPONSE_TYPE = _CreateTopicsResponseV5
    SCHEMA = Schema(
        (
            "topics",
            CompactArray(
                ("name", _STRING),
                ("num_partitions", Int32),
                ("replication_factor", Int16),
                ("assignments", CompactArray(("index", Int32), ("broker_ids", CompactArray(Int32)), tagged_fields=())),
                ("configs", CompactArray(("name", _STRING), ("value", _STRING), tagged_fields=())),
                tagged_fields=(),
            ),
        ),
        ("timeout_ms", Int32),
        ("validate_only", Boolean),
        tagged_fields=(),
    )


class _ValidateTopicRequest(Request[_CreateTopicsRequestV5]):  # type: ignore[misc]
    API_KEY = 19

    def __init__(self, name: str, partition_count: int, replica_count: int, configs: Mapping[str, str]) -> None:
        self._topic = name, partition_count, replica_count, (), list(configs.items())

    def build(self, request_struct_class: type[_CreateTopicsRequestV5]) -> _CreateTopicsRequestV5:
        return request_struct_class([self._topic], _VALIDATION_TIMEOUT_MS, True)


async def find_accepted_configs(
    admin: AIOKafkaAdminClient, topic: str, partition_count: int, replica_count: int, configs: Mapping[str, str]
) -> tuple[dict[str, str], dict[str, str | None]] | None:
    """Return the largest subset of `configs` that the broker accepts for `topic`, and the effective configs with it.

    Creates nothing. Returns None if no subset is accepted, or if the broker has no dry run. The effective configs
    are empty without the DescribeConfigs ACL.
    """
    # A policy's error message has no standard format, and a policy can require one config while it forbids another.
    for size in reversed(range(len(configs))):
        for subset in map(dict, combinations(configs.items(), size)):
            request = _ValidateTopicRequest(topic, partition_count, replica_count, subset)
            try:
                ((_, error_code, _, _, _, entries),) = (await admin._send_to_controller(request)).topics
            except NotImplementedError:
                # aiokafka's error for a request version that the broker does not support.
                return None
            if not error_code:
                return subset, {name: value for name, value, *_ in entries or ()}
            if for_code(error_code) not in CONFIG_REJECTIONS:
                return None
    return None
