"""An op's stages in the user's terms, in the order in which they ran, each with what was measured of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum

from cascade_dagster.common.errors import Origin
from cascade_dagster.common.lazy import cached_property
from cascade_dagster.logical import nodes as n
from cascade_dagster.logical.descriptions import counted, pipe_stages, source_name, stage_detail, the
from cascade_dagster.logical.graph import inputs_first
from cascade_dagster.logical.ops import Output
from cascade_dagster.operators.meters import Meter, Role, Tag
from cascade_dagster.operators.rowwise import Limit
from cascade_dagster.physical.stages import Shuffle
from cascade_dagster.reporting import rewrites
from cascade_dagster.reporting.loads import Load, Skew, Spill
from cascade_dagster.reporting.op_plans import OpPlan


class Reuse(Enum):
    NONE = "none"
    PARTIAL = "partial"
    WHOLE = "whole"


@dataclass(frozen=True, eq=False)
class PipeStage:
    """One stage of an op after the rewrites. A stage that a rewrite has split or copied is several of these.

    `rows` and `seconds` are of this run alone, and are None where nothing measured them.
    """

    op: str
    origin: Origin
    title: str
    inputs: tuple[int, ...]
    """The positions of its inputs among the op's stages."""
    rows: int | None
    seconds: float | None
    notes: tuple[str, ...]
    reuse: Reuse
    shuffle: Shuffle | None
    """A shuffle that it shares with other stages."""
    load: Load
    digest: str
    """Other runs know the stage by this."""
    source_rows: int
    traps: frozenset[str]
    reads: str | None
    """The name of the output or hand-off that it reads."""
    reads_hand_off: bool
    writes: str | None


@dataclass(eq=False)
class _Group:
    """Adjacent nodes that serve one pipe stage, of which the first gives its rows. An output's group has no nodes."""

    origin: Origin
    nodes: list[n.Node] = field(default_factory=list)
    narrowings: list[n.Node] = field(default_factory=list)
    """The nodes above those that only drop some of the stage's columns, for one of its users each."""
    output: Output | None = None
    inputs: list[_Group] = field(default_factory=list)
    users: list[_Group] = field(default_factory=list)


class PipeStages:
    """Groups an op's logical nodes into `stages`, and tells to which of them a node or an operator belongs."""

    def __init__(self, plan: OpPlan) -> None:
        self._plan = plan
        op = plan.op.whole or plan.op
        self._written = pipe_stages([*op.sources, *op.nodes])
        self._groups = self._grouped()
        self._positions = {group: position for position, group in enumerate(self._groups)}
        self._by_node = {node.serial: group for group in self._groups for node in (*group.nodes, *group.narrowings)}
        self._by_origin = {group.origin: group for group in self._groups}
        self._by_origin_serial = {group.origin.serial: group for group in reversed(self._groups)}

    @cached_property
    def stages(self) -> list[PipeStage]:
        """Each comes after its inputs."""
        return list(map(self._stage, self._groups))

    def position_of_node(self, node: n.Node) -> int | None:
        group = self._by_node.get(node.serial)
        return self._positions[group] if group else None

    def position_of_tag(self, tag: Tag) -> int | None:
        group = self._group_of(tag)
        return self._positions[group] if group else None

    def _grouped(self) -> list[_Group]:
        plan = self._plan
        sinks = [_Group(output.origin, output=output) for output in plan.outputs]
        users = defaultdict[n.Node, list[_Group]](list)
        for output, sink in zip(plan.outputs, sinks, strict=True):
            users[plan.roots[output.name]].append(sink)
        groups, narrowings = [], defaultdict[n.Node, list[n.Node]](list)
        for node in reversed(plan.planned):
            user = users[node][0] if len(set(users[node])) == 1 else None
            is_narrowing = isinstance(node, n.Pick) and node.inputs[0].origin == node.origin
            if user and user.origin == node.origin:
                group = user
            elif is_narrowing or self._only_prepares_columns(node):
                users[node.inputs[0]] += users[node]
                narrowings[node.inputs[0]] += [node, *narrowings[node]] if is_narrowing else []
                continue
            else:
                group = _Group(node.origin, users=users[node])
                groups.append(group)
            group.nodes.append(node)
            group.narrowings += narrowings[node]
            for child in node.inputs:
                users[child].append(group)
        groups.reverse()
        for group in groups:
            for user in group.users:
                user.inputs.append(group)
        return [*groups, *sinks]

    def _only_prepares_columns(self, node: n.Node) -> bool:
        """Whether the node is a helper of a later stage, from which a moved filter has parted it."""
        written = self._written.get(node.origin)
        if not isinstance(node, n.Projection) or written is None or not written.may_shuffle:
            return False
        lowest = node
        while isinstance(lowest.inputs[0], n.Projection) and lowest.inputs[0].origin == node.origin:
            lowest = lowest.inputs[0]
        return lowest.inputs[0].origin != node.origin

    def _group_of(self, tag: Tag) -> _Group | None:
        """What the engine does for a stage's next update, such as an index of its keys, counts for that stage."""
        node = self._plan.node_of(tag)
        group = self._by_node.get(node.serial) if node else None
        if group and group.origin == tag.origin:
            return group
        return self._by_origin.get(tag.origin) or self._by_origin_serial.get(tag.origin.serial)

    def _stage(self, group: _Group) -> PipeStage:
        plan, load = self._plan, self._load(group)
        digest = f"output {group.output.name}" if group.output else plan.digests.get(group.nodes[0], "")
        seconds, reuse = load.seconds or None, self._reuse(group)
        if reuse is not Reuse.NONE and digest in plan.earlier_loads:
            load = load.with_earlier(plan.earlier_loads[digest])
        read = next((out for out in (*plan.op.upstream, *plan.op.outputs) if out.read_at == group.origin), None)
        return PipeStage(
            op=plan.op.name,
            origin=group.origin,
            title=self._title(group),
            inputs=tuple(self._positions[child] for child in group.inputs),
            rows=None if reuse is Reuse.WHOLE else self._rows(group),
            seconds=seconds,
            notes=tuple(dict.fromkeys(self._notes(group, reuse))),
            reuse=reuse,
            shuffle=next((shuffle for shuffle in plan.shared_shuffles if group.origin in shuffle.serves), None),
            load=load,
            digest=digest,
            source_rows=self._source_rows(group),
            traps=frozenset(node.trap.name for node in group.nodes if node.trap),
            reads=read.name if read else None,
            reads_hand_off=bool(read and read.is_hand_off),
            writes=group.output.name if group.output else None,
        )

    def _title(self, group: _Group) -> str:
        origin, written = group.origin, self._written.get(group.origin)
        if written is None:
            return origin.label
        if not written.inputs:
            return source_name(written)
        if isinstance(group.nodes[0], n.StoredSource):
            return group.nodes[0].role
        return " ".join([origin.label, *stage_detail(written)])

    @cached_property
    def _meters(self) -> Mapping[_Group | None, dict[Tag, Meter]]:
        meters = defaultdict[_Group | None, dict[Tag, Meter]](dict)
        for tag, meter in self._plan.metrics.stages.items():
            meters[self._group_of(tag)][tag] = meter
        return meters

    def _load(self, group: _Group) -> Load:
        metrics, total = self._plan.metrics, Meter()
        for meter in self._meters[group].values():
            total.add(meter)

        def is_of_its_rows(tag: Tag) -> bool:
            """The engine's own indexes hold each key once, so they say nothing of the stage's skew."""
            return tag.origin == group.origin and self._group_of(tag) is group

        skew = Skew(
            [shuffle for shuffle in metrics.by_shuffle if is_of_its_rows(shuffle.tag)],
            [key for tag, key in metrics.absorbed_keys if is_of_its_rows(tag)],
        )
        return Load(total.seconds, skew, Spill(total.spill_bytes, total.spill_files, total.spill_seconds))

    def _source_rows(self, group: _Group) -> int:
        sources = [node for node in group.nodes if isinstance(node, n.Scan | n.TableSource)]
        if not any(isinstance(node, n.TableSource) or node.counts_as_source for node in sources):
            return 0
        return sum(meter.rows_out for tag, meter in self._meters[group].items() if tag.role == group.origin.kind)

    @cached_property
    def _rows_by_node(self) -> dict[int, int | None]:
        """By the nodes' serials. Of several queries that have a node, the last makes the rows that go on."""
        rows = {}
        for physical in self._plan.physical:
            for node, operator in physical.made_by.items():
                serial = node.grouping.serial if isinstance(node, n.Final) else node.serial
                rows[serial] = self._plan.rows_of(operator)
        return rows

    def _rows(self, group: _Group) -> int | None:
        if group.output and group.output.target.merging:  # It also writes the rows that stay of the files it changes.
            return self._rows(group.inputs[0])
        if group.output:
            meters = self._plan.meters.items()
            written = [meter.rows_in for tag, meter in meters if tag.origin == group.origin and tag.role == "write"]
            return sum(written) if written else None
        # A node may lack a count of its own, and then a later one that only drops columns stands in.
        counts = (self._rows_by_node.get(node.serial) for node in (group.nodes[0], *group.narrowings))
        return next((rows for rows in counts if rows is not None), None)

    @cached_property
    def _ran(self) -> dict[int, n.Node]:
        """The nodes of this run's queries, by their serials."""
        nodes = inputs_first(node for physical in self._plan.physical for node in physical.made_by)
        return {node.serial: node for node in nodes}

    @cached_property
    def _groupings_that_ran(self) -> dict[type[n.Node], set[int]]:
        """A grouping whose states are cached runs as two nodes of its own, which stand for it."""
        return {
            kind: {node.grouping.serial for node in self._ran.values() if isinstance(node, kind)}
            for kind in (n.Partial, n.Final)
        }

    @cached_property
    def _in_partial_results(self) -> set[_Group]:
        """A cached result reaches from the stage that its note names down to the next results."""
        is_partial = defaultdict[Origin, bool](bool)
        for note in self._plan.metrics.reuse:
            is_partial[note.origin] |= note.is_partial and note.why is not None
        groups: set[_Group] = set()
        for group in reversed(self._groups):
            if is_partial.get(group.origin, not groups.isdisjoint(group.users)):
                groups.add(group)
        return groups

    def _reuse(self, group: _Group) -> Reuse:
        if not (self._plan.has_run and self._plan.metrics.reused_share):
            return Reuse.NONE
        if group.origin in self._plan.reused:
            return Reuse.WHOLE
        serials = {node.serial for node in group.nodes}
        partials, finals = self._groupings_that_ran[n.Partial], self._groupings_that_ran[n.Final]
        if group in self._in_partial_results:
            return Reuse.NONE if self._reads_all_its_files(group) else Reuse.PARTIAL
        if serials & (finals - partials):
            return Reuse.PARTIAL
        has_run = group.output or any(serial in self._ran or serial in partials for serial in serials)
        return Reuse.NONE if has_run else Reuse.WHOLE

    def _reads_all_its_files(self, group: _Group) -> bool:
        if group.inputs or not isinstance(group.nodes[-1], n.BoundSource):
            return False
        source = group.nodes[-1]
        as_read = self._ran.get(source.serial)
        return isinstance(as_read, n.BoundSource) and len(as_read.files or ()) == len(source.files or ())

    @cached_property
    def _moved_filters(self) -> set[int]:
        return {node.serial for rewrite in self._plan.rewrites for node, _ in rewrites.moved_filters(rewrite)}

    @cached_property
    def _notes_on_counts(self) -> Mapping[_Group | None, list[str]]:
        """Says why a stage's rows do not follow from those of its inputs."""
        plan, notes = self._plan, defaultdict[_Group | None, list[str]](list)
        for operator in plan.operators:
            tag, meter = operator.tag, plan.meters.get(operator.tag)
            node = plan.node_of(tag)
            if tag.role == Role.PUSHED_DOWN_FILTER and node:
                group = self._by_node.get(node.serial) or self._by_origin.get(node.origin)
                dropped = counted(meter.rows_in - meter.rows_out, "row") if meter else "rows"
                notes[group].append(f"first drops {dropped} that {the(tag.origin)} cannot match")
            elif isinstance(operator, Limit) and operator.stops and plan.rows_of(operator) in (None, operator.rows):
                for below in operator.inputs[0].tree() if plan.has_run else ():
                    if below.tag.origin != tag.origin and below.tag.role != Role.READ_STORED:
                        notes[self._group_of(below.tag)].append("runs only up to the limit")
            elif tag.role == Role.WITH_NULL_KEYS:
                for below in operator.inputs[0].tree():
                    notes[self._group_of(below.tag)].append("runs twice, once for the rows with null keys")
        for shuffle in plan.metrics.by_shuffle:
            if any(key.is_replicated for key in shuffle.hot_keys):
                serves = next((shared.serves for shared in plan.shared_shuffles if shuffle.origin in shared.serves), ())
                for group in [group for group in self._groups if group.origin in serves][:-1]:
                    notes[group].append("counts a hot key's rows in each task that gets a copy")
        return notes

    def _notes(self, group: _Group, reuse: Reuse) -> Iterator[str]:
        if group.output and group.output.is_hand_off:
            yield f"ends the op {self._plan.op.name}"
        if reuse is Reuse.PARTIAL:
            yield self._partial_reuse_in_words(group)
        for node in group.nodes:
            if isinstance(node, n.Filter) and node.lenient:
                yield "an early copy"
            elif node.serial in self._moved_filters:
                yield "moved earlier"
        for choice in self._plan.metrics.choices:
            if choice.origin == group.origin and choice.chosen != "MultiGroupBy":
                yield choice.chosen
        yield from self._notes_on_counts[group]
        meters = self._meters[group].values()
        trapped = sum(meter.failed_rows for meter in meters)
        if trapped:
            yield f"{trapped:,} trapped"
        spilled = sum(meter.spill_rows for meter in meters)
        if spilled:
            yield f"{spilled:,} spilled"

    def _partial_reuse_in_words(self, group: _Group) -> str:
        """Only a later stage that reads the whole cached result shows how many rows that has."""
        is_grouping = any(node.serial in self._groupings_that_ran[n.Final] for node in group.nodes)
        if not is_grouping and self._in_partial_results.isdisjoint(group.users):
            reads = (node for node in self._ran.values() if isinstance(node, n.CacheRead))
            reads = (read for read in reads if group.nodes and read.schema == group.nodes[0].schema)
            sizes = [
                sum(part.size.rows for part in read.blocks.values()) for read in reads if read.origin == group.origin
            ]
            if sizes:
                return f"partly reused: {counted(max(sizes), 'row')} in all"
        return "partly reused"
