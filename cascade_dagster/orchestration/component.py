"""A Dagster Component that loads a flow by its import path."""

import pkgutil
from typing import Any

import dagster as dg

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.orchestration.assets import flow_assets
from cascade_dagster.orchestration.sensors.sensor import flow_sensor
from cascade_dagster.orchestration.specs import CascadeTranslator, FlowOutput
from cascade_dagster.pipes.flow import Flow


def _imported(what: str, path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise CascadeError(f"cannot import the {what} {path!r}: {error}") from error


class FlowComponent(dg.Component, dg.Model, dg.Resolvable):
    """A flow's assets. `flow` is its import path, such as `my_project.flows.social` or `my_project.flows:social`.

    In its place, `sql` is a folder of SQL models, relative to the project's root, and `sources` is the import path of
    a mapping from table names to pipes. The flow is named as the folder.

    With `sensor: true`, a sensor runs the flow when its files change. Override `get_asset_spec` to change the assets.
    """

    flow: str | None = None
    sql: str | None = None
    sources: str | None = None
    key_prefix: str | None = None
    group_name: str | None = None
    owners: list[str] | None = None
    tags: dict[str, str] | None = None
    pool: str | None = None
    params: dict[str, Any] | None = None
    daily_partitions_from: str | None = None
    sensor: bool = False

    def get_asset_spec(self, output: FlowOutput) -> dg.AssetSpec:
        return output.spec

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        if self.flow and not (self.sql or self.sources):
            flow = _imported("flow", self.flow)
        elif self.sql and not self.flow:
            folder = context.project_root / self.sql
            flow = Flow.from_sql(folder.name, folder, _imported("sources", self.sources) if self.sources else None)
        else:
            raise CascadeError("give either flow, or sql with its sources")
        translator = CascadeTranslator()
        translator.get_asset_spec = self.get_asset_spec  # type: ignore[method-assign]
        start = self.daily_partitions_from
        assets = flow_assets(
            flow,
            key_prefix=self.key_prefix,
            group_name=self.group_name,
            owners=self.owners,
            tags=self.tags,
            pool=self.pool,
            params=self.params,
            partitions_def=dg.DailyPartitionsDefinition(start_date=start) if start else None,
            translator=translator,
        )
        return dg.Definitions(assets=[assets], sensors=[flow_sensor(assets)] if self.sensor else [])
