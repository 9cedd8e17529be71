"""The engine's settings, key sets and tokens as Dagster resources."""

import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import dagster as dg
from pydantic import Field, PrivateAttr, field_validator

from cascade_dagster.columns.frames import as_schema
from cascade_dagster.common.errors import CascadeError
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.connectors.key_sets import open_key_set
from cascade_dagster.connectors.manifests import Writer
from cascade_dagster.driver.engine import LOG, Engine
from cascade_dagster.driver.results import Result
from cascade_dagster.driver.run_options import RunOptions
from cascade_dagster.driver.settings import Settings
from cascade_dagster.driver.snapshots import Snapshots
from cascade_dagster.orchestration.internals import KeepsSettings
from cascade_dagster.orchestration.locations import params_of_partition, series_of
from cascade_dagster.orchestration.steps.attempts import resumes_failure, writer_for
from cascade_dagster.pipes.flow import Flow
from cascade_dagster.pipes.params import PARTITION_PARAMS
from cascade_dagster.user_code.objects.tokens import TokenRegistry

_UNSET: Any = None
_FROM_ENVIRONMENT = (dg.EnvVar, type(dg.EnvVar.int("_")))
_SETTINGS = (
    "storage",
    "branch_of",
    "memory",
    "workers",
    "partitions",
    "spill_threshold",
    "ray_address",
    "show_keys",
    "retention_hours",
    "reuse_limit",
)


class KeySetResource(dg.ConfigurableResource):  # type: ignore[type-arg]
    """Key sets by name. Only their paths are configuration; each run reads the files as they then are."""

    paths: dict[str, str] = Field(default={}, description="For each set, a text, CSV or Parquet file.")

    @field_validator("paths", mode="before")
    @classmethod
    def _as_text(cls, paths: Mapping[str, Any]) -> dict[str, Any]:
        return {name: os.fspath(path) if isinstance(path, os.PathLike) else path for name, path in paths.items()}

    def load(self, name: str, type: Any = str) -> frozenset[Any]:
        """The set's keys, for a plain asset. Those in a text or CSV file are read as `type`."""
        reader = Snapshots({}, Writer())
        source = open_key_set(name, self.paths, None, reader)
        if source.is_text and len(source.schema) == 1:
            source = open_key_set(name, self.paths, as_schema(dict.fromkeys(source.schema, type)), reader)
        batches = (batch.drop_nulls() for batch in source.batches())
        return frozenset(key for batch in batches for key in (batch.rows() if batch.width > 1 else batch.to_series()))


class TokenRegistryResource(dg.ConfigurableResource):  # type: ignore[type-arg]
    """Serialization tokens: `tokens` is a `TokenRegistry`, or what one takes. The site's mappings are added."""

    tokens: dg.ResourceDependency[Any] = _UNSET

    def __init__(self, tokens: Any = None, **settings: Any) -> None:
        settings["tokens"] = TokenRegistry.of(tokens)
        super().__init__(**settings)

    @cached_property
    def registry(self) -> TokenRegistry:
        """The tokens, with the site's."""
        registry: TokenRegistry = self.tokens.with_site_tokens()
        return registry

    def decode(self, column: Any) -> Any:
        """The objects in a stored column, as a list; or the object in one stored value."""
        return (
            self.registry.decode_column([column])[0]
            if isinstance(column, dict)
            else self.registry.decode_column(column)
        )


class CascadeResource(KeepsSettings):
    """The engine that runs flows. It has the settings of `Engine`, and they can be changed in the Launchpad."""

    storage: str | None = Field(None, description="A folder or s3:// URI. By default, in the instance's storage.")
    branch_of: str | None = Field(None, description="A storage to read from, and never to write to, as its branch.")
    memory: str | None = Field(None, description="For all workers together, such as '2GB'.")
    workers: int | None = Field(None, description="Tasks at once. 0 runs everything in the op's process.")
    partitions: int | None = Field(None, description="Shuffle every grouping into this many partitions.")
    spill_threshold: str | None = Field(None, description="Rows, or a size, past which a group goes to disk.")
    ray_address: str | None = Field(None, description="A Ray cluster to run on, such as 'ray://head:10001'.")
    show_keys: bool = Field(True, description="Whether metadata and errors may name keys of 10,000 rows or more.")
    retention_hours: float = Field(6, description="How long superseded versions stay.")
    reuse_limit: str = Field("10GB", description="For all that is kept to spare later runs work.")
    key_sets: dg.ResourceDependency[Any] = _UNSET
    tokens: dg.ResourceDependency[Any] = _UNSET

    takes_numbers = ("memory", "spill_threshold", "reuse_limit")

    _default_storage: str | None = PrivateAttr(None)

    def __init__(self, **settings: Any) -> None:
        for name in ("storage", "branch_of", *self.takes_numbers):  # Dagster's configuration has no unions
            if isinstance(settings.get(name), os.PathLike | int):
                settings[name] = str(settings[name])
        super().__init__(**settings)
        # Dagster makes the resource anew with each run's config, before any op starts.
        values = {name: getattr(self, name) for name in _SETTINGS}
        for name in _SETTINGS:
            if isinstance(values[name], _FROM_ENVIRONMENT):  # It has no value until then.
                values[name] = type(self).model_fields[name].default
        if values["storage"] is None and values["branch_of"]:  # The two can be compared only in a run.
            values["branch_of"] = None
        try:
            Settings.of(**values, key_sets=None, tokens=None)
        except CascadeError as error:
            raise CascadeError(f"A setting of the CascadeResource is wrong: {error}") from None

    def setup_for_execution(self, context: dg.InitResourceContext) -> None:
        if context.instance:
            self._default_storage = os.path.join(context.instance.storage_directory(), "cascade")

    @property
    def engine(self) -> Engine:
        """An engine with these settings."""
        return self.engine_with({})

    def engine_with(self, changes: Mapping[str, Any]) -> Engine:
        """Returns an engine with some of these settings changed."""
        settings = {name: changes.get(name, getattr(self, name)) for name in _SETTINGS}
        key_sets, tokens = self.key_sets, self.tokens
        return Engine(
            settings.pop("storage") or self._default_storage,
            key_sets=key_sets.paths if isinstance(key_sets, KeySetResource) else key_sets,
            tokens=tokens.registry if isinstance(tokens, TokenRegistryResource) else tokens,
            **settings,
        )

    def run(
        self, flow: Flow, context: dg.OpExecutionContext | dg.AssetExecutionContext | None = None, **options: Any
    ) -> Result:
        """Run a flow inside a plain op or asset. Given the context, it logs there and follows the run's partition.

        `options` are those of `Engine.run`. A retry of the op writes in place of its earlier attempts.
        """
        log = options.pop("log", context.log if context else LOG)
        if context and context.has_partition_key:
            partitions = context.assets_def.partitions_def if context.has_assets_def else context.job_def.partitions_def
            key = options.setdefault("partition_key", str(context.partition_key))
            known = params_of_partition(partitions, key) if key == context.partition_key else {}
            wanted = {name: value for name, value in known.items() if name in (*PARTITION_PARAMS, *flow.params)}
            options["series"] = series_of(partitions, key) if known else ()
            options["params"] = wanted | dict(options.get("params") or {})
        op = _running_op(context)
        if op is None:
            return self.engine.run_as(Writer(uuid.uuid4().hex), "", flow, RunOptions(**options), log)
        options.setdefault("resume", resumes_failure(op))
        caller = f"{op.op_handle}{op.get_mapping_key() or ''} "
        flow_name = flow.name if isinstance(flow, Flow) else ""  # The engine refuses anything else.
        writer = writer_for(op, f"{caller}{flow_name} {options.get('partition_key')}", caller)
        return self.engine.run_as(writer, caller, flow, RunOptions(**options), log)


def _running_op(given: dg.OpExecutionContext | dg.AssetExecutionContext | None) -> dg.OpExecutionContext | None:
    """Returns None without a run, as in a sensor or in an op that a test calls directly.

    Dagster knows the running op only on its own thread, so a caller on another thread must give the context.
    """
    op = given.op_execution_context if isinstance(given, dg.AssetExecutionContext) else given
    if type(op) is dg.OpExecutionContext:
        return op
    with suppress(dg.DagsterInvariantViolationError):
        return dg.OpExecutionContext.get()
    return None
