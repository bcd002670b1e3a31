"""Switches trackers and hubs to their offline modes, in which they work without the connections that we refuse."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ...core.errors import BadInput
from .access import WEB_PORTS, Access, Host


@dataclass(frozen=True)
class Service:
    """``host`` is the public server, unless the variable ``host_variable`` names another.

    ``switches`` are the variables of its offline mode. ``sign`` matches an error that may be due to that mode.
    """

    name: str
    host: str
    host_variable: str
    switches: Mapping[str, str]
    sign: str


@dataclass(frozen=True)
class Offline:
    """A service that we have switched, and the host that it would have called."""

    service: Service
    host: str


# The user's own choice of one of these modes stays, as it needs no network either.
_OFF_ALREADY = ("disabled", "dryrun", "debug", "local")
SERVICES = (
    Service(
        "the Hugging Face Hub",
        "huggingface.co",
        "HF_ENDPOINT",
        {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "TRANSFORMERS_OFFLINE": "1"},
        r"OfflineModeIsEnabled|LocalEntryNotFoundError|[Oo]ffline mode",
    ),
    Service("Weights & Biases", "api.wandb.ai", "WANDB_BASE_URL", {"WANDB_MODE": "offline"}, r"-packages/wandb/"),
    Service("Neptune", "app.neptune.ai", "", {"NEPTUNE_MODE": "offline"}, r"-packages/neptune/"),
    Service("Comet", "www.comet.com", "COMET_URL_OVERRIDE", {"COMET_START_ONLINE": "0"}, r"-packages/comet_ml/"),
    Service("ClearML", "api.clear.ml", "CLEARML_API_HOST", {"CLEARML_OFFLINE_MODE": "1"}, r"-packages/clearml/"),
    Service("SwanLab", "api.swanlab.cn", "SWANLAB_API_HOST", {"SWANLAB_MODE": "offline"}, r"-packages/swanlab/"),
)
# These send reports of their own, also in their offline modes.
_NO_TELEMETRY = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}


def _mlflow(variables: Mapping[str, str], scratch: Path) -> list[Service]:
    """It has no offline mode, but a folder can take the place of its server."""
    server = variables.get("MLFLOW_TRACKING_URI", "")
    if not server.startswith(("http", "databricks", "postgresql", "mysql", "mssql")):
        return []
    switches = {"MLFLOW_TRACKING_URI": (scratch / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    return [Service("MLflow", "all", "MLFLOW_TRACKING_URI", switches, r"-packages/mlflow/")]


def _host(service: Service, variables: Mapping[str, str]) -> Host:
    with contextlib.suppress(BadInput):
        if "://" in variables.get(service.host_variable, ""):
            return Host.parse(variables[service.host_variable])
    return Host(service.host)


def _opens(opened: Host, host: Host) -> bool:
    names = {opened.name, host.name}
    is_the_same = len(names) == 1 or names == {"localhost", "127.0.0.1"}
    return is_the_same and opened.port in ((None, host.port) if host.port else (None, *WEB_PORTS))


def switch(variables: dict[str, str], access: Access, scratch: Path) -> tuple[Offline, ...]:
    """Changes the job's ``variables`` for each service whose host the user has not opened."""
    if access.all_hosts:
        return ()
    switched = []
    for service in (*SERVICES, *_mlflow(variables, scratch)):
        host, main_switch = _host(service, variables), next(iter(service.switches))
        is_open = any(_opens(opened, host) for opened in access.hosts)
        chosen = variables.get(main_switch, "").lower()
        if not is_open and chosen not in (service.switches[main_switch], *_OFF_ALREADY):
            switched.append(Offline(service, str(host)))
            variables.update(service.switches)
    variables.update(_NO_TELEMETRY)
    return tuple(switched)
