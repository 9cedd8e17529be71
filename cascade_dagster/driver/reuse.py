"""Does only the work that changed.

An op is cut where results are worth keeping: at its outputs, marked Python stages, shared rows, small sides of joins
and the states of aggregates. Each such result is made only for the files that its kept units lack, as a plan of its
own. For the results above, it is then a source whose files are its units.
"""

from __future__ import annotations

import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from cascade_dagster.driver import changed_keys
from cascade_dagster.driver.kept import File, Kept, Ledger, Unit, UnitPart
from cascade_dagster.driver.loop import Finished
from cascade_dagster.driver.recipes import Recipes
from cascade_dagster.driver.shelf import Shelf
from cascade_dagster.frames import MIB, Schema
from cascade_dagster.logical import increments, nodes as n
from cascade_dagster.logical.fingerprints import describe, digest
from cascade_dagster.logical.graph import Roots, inputs_first, is_shared, rebuild, use_counts, with_inputs
from cascade_dagster.operators.meters import Report, Role, Tag
from cascade_dagster.physical.aggregates import NotWorthKeepingError, state_schema
from cascade_dagster.physical.planner import Target
from cascade_dagster.reporting.metrics import Reused
from cascade_dagster.shuffle.blocks import Blocks
from cascade_dagster.storage.base import Transaction

_SMALL_SIDE = 16 * MIB  # as stored
_PART_BYTES = 16 * MIB

Run = Callable[[n.Node, Target, Collection[n.Node]], Finished]
"""Runs the plan for one root. Its last stage has tasks of their own for the files of the given sources, if it can."""


class MustRunError(Exception):
    """Something has changed, where the caller only asked whether anything had."""


@dataclass
class Reuse:
    """`old` has what the last run kept. A result of over `most_bytes` is not kept, unless Python made it.

    Without `run`, it only finds that nothing has changed. `blocks` gets the parts of each source that it makes.
    """

    old: Sequence[Kept]
    shelf: Shelf
    recipes: Recipes
    most_bytes: float
    blocks: dict[n.Node, Sequence[Any]]
    run: Run | None
    results: list[Kept] = field(default_factory=list)
    outputs: dict[str, int] = field(default_factory=dict)
    """The place in `results` of each output that is made here."""
    used: list[Unit] = field(default_factory=list)
    replayed: Report = field(default_factory=Report)
    notes: list[Reused] = field(default_factory=list)
    _taken: set[int] = field(default_factory=set)

    def resolve(self, roots: Roots, targets: Mapping[str, Target], transactions: Mapping[str, Transaction]) -> Roots:
        """Makes the outputs that can be kept. Gives the other roots, with kept results in place of their nodes."""
        if not any(isinstance(node, n.Scan) or getattr(node, "reuse", False) for node in inputs_first(roots.values())):
            return roots
        uses, below_sieves, always = use_counts(roots), _below_filtered_joins(roots), set[n.Node]()

        def build(old: n.Node, inputs: list[n.Node]) -> n.Node:
            node, why = with_inputs(old, inputs), increments.why_it_always_runs(old)
            if why and always.isdisjoint(old.inputs):
                self.notes.append(Reused(old.origin, 0, why))
            if why or not always.isdisjoint(old.inputs):
                always.add(old)
                return node
            if isinstance(node, n.Aggregate | n.Unique) and old not in below_sieves:
                node = self._from_states(node)
            if changed_keys.applies(node):  # which reads the inputs twice
                node = with_inputs(node, [each if _is_plain(each) else self._rows(each) for each in node.inputs])
            return self._rows(node) if isinstance(node, n.PythonStage) or is_shared(old, uses) else node

        rest = {}
        for name, root in rebuild(roots, build).items():
            if roots[name] in always or name not in targets or not _reads_files(root):
                rest[name] = root
                continue
            self._make(self._with_kept_sides(root), f"output {name}", targets[name], transactions[name])
            self.outputs[name] = len(self.results) - 1
        return rest

    def _from_states(self, node: n.Aggregate | n.Unique) -> n.Node:
        """Where files come and go, and only small tables are joined to them."""
        if "partitions" in self.recipes.settings or getattr(node, "needs_whole_groups", False) or not node.inputs:
            return node
        paths = increments.paths(node.inputs[0])
        if not any(_has_parts(p.sources) and all(_is_small(side) for _, side in p.side_inputs()) for p in paths):
            return node
        node = with_inputs(node, [self._with_kept_sides(node.inputs[0])])  # type: ignore[assignment]
        with suppress(NotWorthKeepingError):
            states = self._rows(
                n.Partial(origin=node.origin, inputs=node.inputs, grouping=node, columns=state_schema(node))
            )
            return n.Final(origin=node.origin, inputs=(states,), grouping=node)
        return node

    def _with_kept_sides(self, root: n.Node) -> n.Node:
        sides = {
            side
            for path in increments.paths(root)
            for join, side in path.side_inputs()
            if _may_grow(path.sources) and _is_small(side) and getattr(join, "strategy", "") in ("auto", "hash")
            if not _may_grow(_sources(side)) or _bytes([side]) < _bytes(path.sources)
            if side.inputs or isinstance(side, n.Scan)
        }
        made: dict[n.Node, n.Node] = {}
        for node in inputs_first([root], stop=sides.__contains__):
            made[node] = self._rows(node) if node in sides else with_inputs(node, [made[each] for each in node.inputs])
        return made[root]

    def _rows(self, node: n.Node) -> n.Node:
        """A source of the node's rows."""
        is_marked = isinstance(node, n.PythonStage)
        name = f"{node.origin.label} {type(node).__name__} {getattr(getattr(node, 'function', None), '__name__', '')}"
        made = self._make(self._with_kept_sides(node), name, Target(node.origin, is_kept=True), None)
        source = n.StoredSource(
            origin=node.origin, role=Role.READ_KEPT, columns=node.schema, units=tuple(u.id for u in made.units)
        )
        self.blocks[source] = [
            UnitPart(unit.id, share)
            for unit in made.units
            if unit.blocks
            for share in unit.blocks.divided(1 + int(unit.blocks.size.bytes // _PART_BYTES))
        ]
        size = sum(part.size.bytes for part in self.blocks[source])
        if not is_marked and size > self.most_bytes:
            self.results[-1] = replace(made, units=[replace(unit, blocks=None) for unit in made.units])
        return source

    def _make(self, root: n.Node, name: str, target: Target, transaction: Transaction | None) -> Kept:
        nodes = inputs_first([root])
        sources, recipes = [node for node in nodes if not node.inputs], self.recipes
        logic = digest(recipes.logic(root), describe([target.writer and target.writer.recipe, target.hashes_rows]))
        settings = {} if isinstance(root, n.PythonStage) else self.recipes.settings
        facts = recipes.facts(root) | {f"the setting `{setting}`": value for setting, value in settings.items()}
        now = Kept(name, digest(logic, describe(settings)), facts, list(map(recipes.files, sources)))
        is_serial = bool(target.writer and target.writer.is_serial)
        choices = [tuple(map(sources.index, path.sources)) for path in increments.sound_paths(root) if not is_serial]
        old = self._closest(now)
        intact = self._intact(old.units, transaction) if old and old.recipe == now.recipe else []
        if old and old.recipe == now.recipe:
            if old.is_declined and not now.changed_from(old):
                self.results.append(old)
                raise NotWorthKeepingError
            now = now.continuing(old, intact, choices)
        reused, lacking = list(now.units), now.lacking
        self.used += reused
        spent = sum(unit.ledger.seconds for unit in reused)
        if lacking or not reused or (transaction and not any(unit.records for unit in reused)):
            if self.run is None:
                raise MustRunError
            if isinstance(root, n.Buffer) and changed_keys.applies(root):
                self.used += intact
                now, spent = self._by_key(now, root, intact[0] if intact else None, logic)
            else:
                try:
                    now = self._completed(now, root, target, choices, logic)
                except NotWorthKeepingError:
                    self.results.append(replace(now, is_declined=True))
                    raise
        for unit in reused:
            self._replay(unit.ledger, nodes)
        why = _why(now, old, sources) if len(now.units) > len(reused) else None
        self.notes.append(Reused(target.origin, spent, why))
        self.results.append(now)
        return now

    def _closest(self, now: Kept) -> Kept | None:
        """Two results of one op may have one recipe, as two joins' sides may, so each old one serves only once."""
        free = [each for each in self.old if id(each) not in self._taken]
        alike = [each for each in free if each.recipe == now.recipe]
        if len(alike) > 1:
            files = set(now.files(range(len(now.sources))))
            alike.sort(key=lambda each: -len(files.intersection(each.files(range(len(each.sources))))))
        self._taken.update(map(id, alike[:1]))
        return next(iter(alike), None) or next((each for each in free if each.name == now.name), None)

    def _intact(self, units: Sequence[Unit], transaction: Transaction | None) -> list[Unit]:
        found = [
            u
            for u in units
            if not u.is_lost and (u.blocks or self.run is None) and all(map(self.shelf.has, u.all_blocks))
        ]
        if transaction is None:
            return found
        recalled = transaction.recalled([unit.records for unit in found])
        return [replace(unit, records=tuple(own)) for unit, own in zip(found, recalled, strict=True) if own is not None]

    def _completed(
        self, now: Kept, root: n.Node, target: Target, choices: Sequence[tuple[int, ...]], logic: str
    ) -> Kept:
        """With units for the files that it lacks."""
        assert self.run is not None
        nodes, sources, wanted = inputs_first([root]), _sources(root), defaultdict(set)
        for place, identity in now.lacking:
            wanted[place].add(identity)
        if isinstance(root, n.Partial) and now.units:
            root = replace(root, is_on_trial=False)
        swapped = {sources[place]: self._only(sources[place], wanted[place]) for place in now.driving}
        root = rebuild({"": root}, lambda node, inputs: swapped.get(node) or with_inputs(node, inputs))[""]
        sources, choices = [swapped.get(each, each) for each in sources], [now.driving] if now.units else choices
        finished = self.run(root, target, [sources[place] for choice in choices for place in choice])
        by_files = defaultdict[tuple[File, ...], list[Report]](list)
        for unit, report in zip(finished.units or (), finished.last, strict=False):
            by_files[tuple((sources.index(source), identity) for source, identity in unit)].append(report)
        places = {place for files in by_files for place, _ in files}
        driving = next((each for each in choices if places <= set(each) and places), now.driving)
        now = replace(now, driving=driving)
        made: list[tuple[tuple[File, ...], Sequence[Report], Sequence[Report]]]
        if places and places <= set(driving):
            made = [(files, own, own) for files, own in by_files.items()]
            if idle := set(now.lacking).difference(*by_files):  # their rows were all skipped
                made.append((tuple(sorted(idle)), [], []))
        else:
            made = [(tuple(now.lacking), finished.last, finished.reports)]
        others = digest(*(digest(*sorted(own)) for place, own in enumerate(now.sources) if place not in driving))
        may_vary = any(map(increments.may_vary, nodes))
        units = (
            Unit(
                uuid.uuid4().hex if may_vary else digest(logic, others, repr(files)),
                files,
                _ledger(reports, nodes),
                Blocks.joined([report.blocks for report in last]),
                tuple(record for report in last for record in report.records),
            )
            for files, last, reports in made
        )
        return replace(now, units=[*now.units, *units])

    def _by_key(self, now: Kept, buffer: n.Buffer, old: Unit | None, logic: str) -> tuple[Kept, float]:
        """With its one unit; and the seconds that the unchanged keys had taken."""

        def run(node: n.Node) -> Finished:
            assert self.run is not None
            return self.run(node, Target(buffer.origin, is_kept=True), ())

        def source(blocks: Blocks, columns: Schema) -> n.Node:
            made = n.StoredSource(origin=buffer.origin, role=Role.READ_KEPT, columns=columns, units=blocks.paths)
            self.blocks[made] = [blocks]
            return made

        trap_schema, nodes = self.recipes.traps[buffer.trap.name] if buffer.trap else None, inputs_first([buffer])
        finished, beside, unchanged = changed_keys.Refresh(buffer, trap_schema, run, source).since(old)
        self._replay(unchanged, nodes)
        rows, ledger = (
            Blocks.joined([each.blocks for each in finished.last]),
            unchanged + _ledger(finished.reports, nodes),
        )
        unit = Unit(digest(logic, *(digest(*sorted(own)) for own in now.sources)), (), ledger, rows, beside=beside)
        return replace(now, units=[unit]), unchanged.seconds

    def _only(self, source: n.Node, identities: Collection[str]) -> n.Node:
        if isinstance(source, n.Scan):
            return replace(source, snapshot=source.snapshot.only(identities))
        if isinstance(source, n.StoredSource) and source.units is not None:
            fewer = replace(source, units=tuple(each for each in source.units if each in identities))
            self.blocks[fewer] = [part for part in self.blocks[source] if part.file_identity in identities]
            return fewer
        return source if identities else n.Limit(origin=source.origin, inputs=(source,), rows=0)

    def _replay(self, ledger: Ledger, nodes: Sequence[n.Node]) -> None:
        self.replayed.counters.update(ledger.counters)
        self.replayed.trapped += ledger.trapped
        for place, role, meter in ledger.meters:
            self.replayed.meters[Tag("", 0, nodes[place].origin, role)].add(meter)


def _ledger(reports: Iterable[Report], nodes: Sequence[n.Node]) -> Ledger:
    places = {node.origin: place for place, node in enumerate(nodes) if node.observes_rows}
    whole, ledger = Report(), Ledger()
    for report in reports:
        whole.add(report)
        ledger.seconds += report.seconds
    meters = (
        (places[tag.origin], tag.role, meter.only_rows())
        for tag, meter in whole.meters.items()
        if tag.origin in places and tag.role in (tag.origin.kind, "function")
    )
    return replace(ledger, counters=whole.counters, trapped=whole.trapped, meters=list(meters))


def _reads_files(root: n.Node) -> bool:
    return any(isinstance(each, n.Scan) or getattr(each, "units", None) is not None for each in inputs_first([root]))


def _is_plain(root: n.Node) -> bool:
    """Whether it is cheap to run twice, with the same rows and nothing to notice."""
    kinds = n.Scan | n.TableSource | n.StoredSource | n.Filter | n.Pick | n.Compute | n.Merge
    return all(isinstance(node, kinds) and not node.observes_rows for node in inputs_first([root]))


def _sources(root: n.Node) -> list[n.Node]:
    return [node for node in inputs_first([root]) if not node.inputs]


def _may_grow(sources: Iterable[n.Node]) -> bool:
    return any(each.snapshot.may_grow if isinstance(each, n.Scan) else getattr(each, "units", None) for each in sources)


def _has_parts(sources: Sequence[n.Node]) -> bool:
    """One large file in a folder is more likely to be replaced than to be joined by others."""
    files = sum(len(each.snapshot.files or ()) if isinstance(each, n.Scan) else 1 for each in sources)
    return _may_grow(sources) and (files > 1 or _bytes(sources) <= _SMALL_SIDE)


def _bytes(roots: Iterable[n.Node]) -> float:
    scans = (node for node in inputs_first(roots) if isinstance(node, n.Scan))
    return sum(size for scan in scans for size in (scan.snapshot.files or {}).values())


def _is_small(side: n.Node) -> bool:
    return _bytes([side]) <= _SMALL_SIDE


def _below_filtered_joins(roots: Roots) -> set[n.Node]:
    """The planner may thin these by the other side's keys, which would gain more than keeping their states."""
    filtered, below = set[n.Node](), set[n.Node]()
    nodes = inputs_first(roots.values())
    for node in nodes:
        filtered |= {node} if isinstance(node, n.Filter) or not filtered.isdisjoint(node.inputs) else set()
    for node in reversed(nodes):
        for side, child in enumerate(node.inputs):
            if node in below or (
                isinstance(node, n.Join) and node.inputs[1 - side] in filtered and not _is_small(child)
            ):
                below.add(child)
    return below


def _why(now: Kept, old: Kept | None, sources: Sequence[n.Node]) -> str:
    if old is None:
        return "nothing of it was kept"
    if old.recipe != now.recipe:
        changed = [name for name in {**old.facts, **now.facts} if old.facts.get(name) != now.facts.get(name)]
        causes = [name for name in changed if not name.startswith("the code")] or changed
        return f"{' and '.join(causes[:3]) or 'the flow'} changed"
    reasons = []
    for place in sorted(now.changed_from(old)):
        source, before, after = sources[place], set(old.sources[place]), set(now.sources[place])
        if not isinstance(source, n.Scan):
            reasons.append(
                f"the {getattr(source, 'role', 'table').replace(Role.READ_KEPT, 'rows')} of {source.origin} changed"
            )
            continue
        added, gone = ({each.partition("\0")[0] for each in own} for own in (after - before, before - after))
        counts = Counter({"new": len(added - gone), "changed": len(added & gone), "removed": len(gone - added)})
        reasons += (f"{count:,} {kind} file{'s' * (count > 1)}" for kind, count in counts.items() if count)
    return ", ".join(reasons) or "what was kept of it is gone"
