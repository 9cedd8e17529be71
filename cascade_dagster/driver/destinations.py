"""Where a run writes each of a flow's outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cascade_dagster.driver.snapshots import Snapshots
from cascade_dagster.driver.store import Store
from cascade_dagster.errors import CascadeError
from cascade_dagster.pipes.flow import Flow
from cascade_dagster.pipes.params import PARTITION_PARAMS, fixed_folder, names_in, varying_part
from cascade_dagster.storage.base import Destination, Sink


@dataclass(frozen=True)
class Destinations:
    """`owner` is the start of each sink's name."""

    store: Store
    run: Snapshots
    owner: str

    def of(self, key: Sequence[str], sink: Sink, template: str | None = None) -> Destination:
        """Without a path of its own, an output lies in the storage under its key."""
        partition_key, template = self.run.partition_key, template or sink.path
        if template is None:
            path, root = (self.store.output_path(tuple(key), each) for each in (partition_key, None))
        else:
            path, folder = sink.located(self.run.filled(template)), fixed_folder(template)
            root = path if folder is None else self.run.path(folder)
        is_own = template is not None and (partition_key is None or bool({*PARTITION_PARAMS} & {*names_in(template)}))
        pattern = ".+" if template is None else varying_part(template)
        partition = self.run.partition and self.run.partition.at_path_by(names_in(template or ""))
        name, scratch = self.sink_name(key), self.store.scratch
        return Destination(path, root, name, self.run.writer, partition, is_own, pattern, scratch)

    def sink_name(self, key: Sequence[str]) -> str:
        return "/".join([self.owner, *key])

    def at(self, path: str) -> Destination:
        return Destination(path, path, self.owner, self.run.writer, None)


def check_distinct(flow: Flow, destinations: Mapping[str, Destination]) -> None:
    paths = {output.name: output.target.place(destinations[output.name].path) for output in flow.outputs}
    for name, path in paths.items():
        for other, outer in paths.items():
            if other != name and f"{path}/".startswith(f"{outer}/"):
                raise CascadeError(f"the outputs {name!r} and {other!r} would both be stored in {outer}")
