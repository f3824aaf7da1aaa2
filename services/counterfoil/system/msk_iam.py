"""Translates a deployment's Kafka ACLs into an IAM policy for Amazon MSK, where IAM access control ignores ACLs."""

import re
from typing import Any

from counterfoil.contracts import CounterfoilError
from counterfoil.system.needs import Needs

_CLUSTER_ARN = re.compile(r"(arn:aws[a-z-]*:kafka:[a-z0-9-]+:[0-9]{12}):cluster/([\w-]+/[\w-]+)")


def build_msk_iam_policy(needs: Needs, group_prefix: str, cluster_arn: str) -> dict[str, Any]:
    """Return the policy document. Unlike an ACL, an IAM action implies no other, so each `Describe` is listed."""
    if (match := _CLUSTER_ARN.fullmatch(cluster_arn)) is None:
        raise CounterfoilError(
            f"the cluster ARN must look like arn:aws:kafka:REGION:ACCOUNT:cluster/NAME/UUID, got {cluster_arn!r}"
        )

    def build_arns(resource_type: str, names: list[str]) -> list[str]:
        return [f"{match[1]}:{resource_type}/{match[2]}/{name}" for name in names]

    written_topics = needs.names("topic", "Write")
    transactional_ids = [f"{group_prefix}relay.*"] if written_topics else []
    grants = [
        (["Connect", "WriteDataIdempotently"] if written_topics else ["Connect"], [cluster_arn]),
        (
            ["DescribeTopic", "DescribeTopicDynamicConfiguration"],
            build_arns("topic", [topic.name for topic in needs.topics]),
        ),
        (["ReadData"], build_arns("topic", needs.names("topic", "Read"))),
        (["WriteData"], build_arns("topic", written_topics)),
        (["DescribeGroup", "AlterGroup"], build_arns("group", needs.names("group", "Read"))),
        (["DescribeTransactionalId", "AlterTransactionalId"], build_arns("transactional-id", transactional_ids)),
    ]
    statements = [
        {"Effect": "Allow", "Action": [f"kafka-cluster:{action}" for action in actions], "Resource": resources}
        for actions, resources in grants
        if resources
    ]
    return {"Version": "2012-10-17", "Statement": statements}
