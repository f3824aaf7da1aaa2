"""`topics`."""

from typing import Annotated

import typer

from counterfoil.cli import shell, targets

commands = typer.Typer()

Parts = Annotated[list[str] | None, typer.Argument(metavar="[MODULE:NAME]...")]
SentTo = Annotated[list[str] | None, typer.Option("--topic", metavar="NAME", help="A topic that you send to.")]
MskClusterArn = Annotated[
    str | None,
    typer.Option("--msk-iam", metavar="CLUSTER_ARN", help="Print an IAM policy for this Amazon MSK cluster."),
]


@commands.command()
def topics(
    parts: Parts = None,
    topic: SentTo = None,
    actions: targets.ActionModules = None,
    msk_iam: MskClusterArn = None,
    json: shell.Json = False,
) -> None:
    """List the topics and ACLs that your consumers need or, given none, gateway and ledger. Asks no server."""
    from counterfoil.runtime import Settings
    from counterfoil.system.msk_iam import build_msk_iam_policy
    from counterfoil.system.needs import needs_of

    with shell.explained():
        # Whoever asks for topics may have no server's address yet.
        settings = Settings(database_url="postgresql://", kafka_bootstrap="unused")
        loaded = [targets.load_part(target) for target in parts or []]
        needs = needs_of(settings, loaded, topic or [], actions=targets.load_actions(actions))
        if msk_iam is not None:
            shell.print_json(build_msk_iam_policy(needs, settings.group_prefix, msk_iam))
            return
    if json:
        shell.print_json(needs)
        return
    rows = ((each.name, each.partitions, each.replication_factor) for each in needs.topics)
    shell.print_table("Topics", ("name", "partitions", "replicas"), rows)
    # Every topic has the same. In a column they would be folded, and could not be copied.
    configs = dict.fromkeys(f"  {name}={value}" for each in needs.topics for name, value in each.configs.items())
    print("Configs of each topic", *configs, "", sep="\n")
    shell.print_table("ACLs", ("allow", "on", "name"), ((acl.operation, acl.resource, acl.name) for acl in needs.acls))
    print("Optional: DescribeConfigs on each topic lets `doctor` check its configs, and `status` read its retention.")
    print(
        f"Optional: Write on the transactional ids with the prefix {settings.group_prefix}relay. speeds up the relay."
    )
