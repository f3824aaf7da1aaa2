"""Credits from a CSV or .xlsx file, through the gateway's batch route. Importing it needs the `services` extra."""

from counterfoil.bulk.checking import Checked, Credit, check_file
from counterfoil.bulk.faults import FaultList
from counterfoil.bulk.gateway_checks import GatewayReport, check_against_gateway
from counterfoil.bulk.results import ResultFile
from counterfoil.bulk.sending import Outcome, Run

__all__ = [
    "Checked",
    "Credit",
    "FaultList",
    "GatewayReport",
    "Outcome",
    "ResultFile",
    "Run",
    "check_against_gateway",
    "check_file",
]
