"""The values of a run's parameters, for the asset page. None that may be a secret is shown."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import dagster as dg

from cascade_dagster.connectors.secrets import passwords_in, scrubbed
from cascade_dagster.orchestration import internals
from cascade_dagster.pipes.flow import Flow

_MAX_VALUE_LENGTH = 200
_SECRET_WORDS = r"passw|passphrase|pwd|secret|token|credential|salt|signature|(?:api|access|private|account)[_-]?key"
_SECRET_NAME = re.compile(_SECRET_WORDS, re.IGNORECASE)
_SECRET_OPTION = re.compile(rf"((?:(?:{_SECRET_WORDS})[\w-]*|[?&](?:key|sig))=)[^&;\s]+", re.IGNORECASE)
"""An option of a signed URL or of a connection string. The group is all but its value."""


def entry(context: dg.OpExecutionContext, flow: Flow, values: Mapping[str, Any]) -> dict[str, str]:
    variables = internals.config_from_environment(context)
    shown = []
    for name in flow.params:
        if name in variables:
            shown.append(f"{name} = ${variables[name]}")
        else:
            shown.append(f"{name} = {'(not shown)' if _SECRET_NAME.search(name) else _as_text(values[name])}")
    return {"parameters": ";\n".join(shown)} if shown else {}


def _as_text(value: Any) -> str:
    text = "null" if value is None else str(value)
    text = _SECRET_OPTION.sub(r"\1***", scrubbed(text, passwords_in(text)))
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:_MAX_VALUE_LENGTH]}..."
