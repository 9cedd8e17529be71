"""Where a run writes each of a flow's outputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import permutations

from cascade_dagster.common.errors import CascadeError
from cascade_dagster.connectors.files.sinks import FileSink
from cascade_dagster.connectors.sinks import FOLDER, Destination, Sink
from cascade_dagster.driver.branches import redirects
from cascade_dagster.driver.branches.redirects import BranchDestination
from cascade_dagster.driver.snapshots import Snapshots
from cascade_dagster.driver.storage import Storage
from cascade_dagster.logical.ops import Output
from cascade_dagster.pipes.flow import Flow
from cascade_dagster.pipes.params import PARTITION_PARAMS, fixed_folder, params_in_path, varying_part


@dataclass(frozen=True)
class Destinations:
    """Makes the destinations of one run. Each sink's name starts with `owner`."""

    storage: Storage
    snapshots: Snapshots
    owner: str
    run_record_folder: str = ""

    def of(self, key: Sequence[str], sink: Sink, template: str | None = None) -> Destination:
        """`template` replaces the sink's path. Without either, the output lies in the storage under its key."""
        snapshots = self.snapshots
        template = template or sink.path
        placeholders = params_in_path(template or "")
        if template is None:
            path = self.storage.output_path(tuple(key), snapshots.partition_key)
            root = self.storage.output_path(tuple(key), None)
        else:
            path = sink.located(snapshots.filled(template))
            folder = fixed_folder(template)
            root = path if folder is None else snapshots.path(folder)
        is_shared_by_partitions = snapshots.partition_key is not None and set(PARTITION_PARAMS).isdisjoint(placeholders)
        kind = partial(BranchDestination, branch=snapshots.branch) if snapshots.branch else Destination
        return kind(
            path=path,
            root=root,
            sink=self.sink_name(key),
            writer=snapshots.writer,
            partition=snapshots.partition and snapshots.partition.at_path_by(placeholders),
            may_be_one_file=template is not None and not is_shared_by_partitions,
            pattern=".+" if template is None else varying_part(template),
            scratch=self.storage.store.scratch,
            found_by_run=snapshots.lookups,
            run_record=self.run_record_folder,
        )

    def sink_name(self, key: Sequence[str]) -> str:
        return "/".join([self.owner, *key])


@dataclass(frozen=True)
class FlowDestinations:
    """The destinations of all that a flow writes: its `outputs` by name, its traps, and the rows between its ops."""

    factory: Destinations
    outputs: Mapping[str, Destination]
    trap_keys: Mapping[str, Sequence[str]]
    hand_off_folder: str

    def of_output(self, output: Output) -> Destination:
        if not output.is_hand_off:
            return self.outputs[output.name]
        folder = self.hand_off_folder
        return Destination(folder, folder, self.factory.owner, self.factory.snapshots.writer, None)

    def of_trap(self, name: str) -> Destination:
        return self.factory.of(self.trap_keys[name], FileSink())


def check_distinct(flow: Flow, destinations: Mapping[str, Destination], *, asks_servers: bool = True) -> None:
    """Refuses two outputs in one table or folder, and one inside the other, however they are spelled."""
    by_kind = defaultdict(list)
    for output in flow.outputs:
        by_kind[output.target.place_kind(destinations[output.name].path)].append(output)
    for kind, outputs in by_kind.items():
        if len(outputs) < 2 or not (asks_servers or kind == FOLDER):
            continue
        places = {}
        for output in outputs:
            with output.origin.blame():
                destination = destinations[output.name]
                if isinstance(destination, BranchDestination):
                    places[output.name] = redirects.place(output.target, destination)
                else:
                    places[output.name] = output.target.place(destination.path)
        for inner, outer in permutations(places, 2):
            if f"{places[inner]}/".startswith(f"{places[outer]}/"):
                raise CascadeError(
                    f"the outputs {inner!r} and {outer!r} would both be stored in {destinations[outer].path}"
                )
