"""A cached result, as a run leaves it in its manifest for the next."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from cascade_dagster.columns.frames import MIB
from cascade_dagster.connectors.sources import Compaction
from cascade_dagster.logical.nodes import Node
from cascade_dagster.operators.meters import Meter, Role, Tag, TaskReport
from cascade_dagster.shuffle.blocks import Blocks


class InputFile(NamedTuple):
    """A file of one of a result's sources. Where the source is another cached result, its fragments are the files."""

    source: int
    """The source's position among the result's sources."""
    identity: str


@dataclass(frozen=True)
class SideEffects:
    """What computing some rows showed the user. A run that reuses the rows shows the same again."""

    counters: Counter[str] = field(default_factory=Counter)
    trapped: Sequence[tuple[str, Blocks]] = ()
    meters: Mapping[tuple[int, str], Meter] = field(default_factory=dict)
    """The row counts of stages that observe rows, by the node's position in the result's plan and by role."""

    @classmethod
    def of(cls, reports: Iterable[TaskReport], nodes: Sequence[Node]) -> SideEffects:
        total = TaskReport()
        for report in reports:
            total.add(report)
        positions = {node.origin: position for position, node in enumerate(nodes) if node.observes_rows}
        meters = defaultdict[tuple[int, str], Meter](Meter)
        for tag, meter in total.meters.items():
            if tag.origin in positions and tag.role in (tag.origin.kind, Role.FUNCTION):
                meters[positions[tag.origin], tag.role].add(meter.only_rows())
        return cls(total.counters, total.trapped, dict(meters))

    @classmethod
    def combined(cls, parts: Iterable[SideEffects]) -> SideEffects:
        counters = Counter[str]()
        trapped: list[tuple[str, Blocks]] = []
        meters = defaultdict[tuple[int, str], Meter](Meter)
        for part in parts:
            counters.update(part.counters)
            trapped += part.trapped
            for key, meter in part.meters.items():
                meters[key].add(meter)
        return cls(counters, trapped, dict(meters))

    def digest_of_trapped(self) -> str:
        """Returns a digest of the trapped rows, in whatever order and batches they were trapped."""
        sums = [0, 0]
        for _, blocks in self.trapped:
            for batch in blocks.read(MIB):
                for seed in range(len(sums)):
                    sums[seed] += int(batch.hash_rows(seed).to_numpy().sum())
        return repr([total % 2**64 for total in sums])

    def as_report(self, nodes: Sequence[Node]) -> TaskReport:
        report = TaskReport(counters=self.counters.copy(), trapped=list(self.trapped))
        for (position, role), meter in self.meters.items():
            report.meters[Tag.of_earlier_run(nodes[position].origin, role)].add(meter)
        return report


@dataclass(frozen=True)
class Fragment:
    """The part of a result that came from some of its input `files`.

    Its rows are in `blocks`. An output's rows are in the output's own files instead, which `records` identify.
    """

    id: str
    """Equal in two runs only if the rows are."""
    files: tuple[InputFile, ...]
    seconds: float
    """How long its tasks took."""
    effects: SideEffects
    blocks: Blocks = field(default_factory=Blocks)
    records: tuple[Any, ...] = ()
    key_state: Mapping[str, Blocks] = field(default_factory=dict)
    """For a result that is updated by key: what the next run needs in order to find the keys that changed."""
    has_distinct_keys: bool = False
    """Whether it is a grouping's states, and known to have only one for each key."""
    is_placeholder: bool = False
    """In an index: it stands for files whose keys were not recorded."""

    @classmethod
    def combined(cls, id: str, files: Iterable[InputFile], parts: Sequence[Fragment]) -> Fragment:
        return cls(
            id=id,
            files=tuple(files),
            seconds=sum(part.seconds for part in parts),
            effects=SideEffects.combined(part.effects for part in parts),
            blocks=Blocks.joined([part.blocks for part in parts]),
            records=tuple(record for part in parts for record in part.records),
        )

    def with_files_replaced(self, old_files: Set[InputFile], new_files: Sequence[InputFile]) -> Fragment:
        if old_files.isdisjoint(self.files):
            return self
        return replace(self, files=(*(file for file in self.files if file not in old_files), *new_files))

    @property
    def bookkeeping(self) -> list[Blocks]:
        """The blocks without which it cannot be reused, even by a run that does not read its rows."""
        return [*self.key_state.values(), *(blocks for _, blocks in self.effects.trapped)]


@dataclass(frozen=True)
class CachedResult:
    """The rows of one node of a plan, in fragments.

    The fragments share out the files of the `driving` sources, and each has met all the files of the other sources.
    Without driving sources, every fragment depends on every file. Fragments that have a file in common hold its rows
    between them, so they stay or go together.
    """

    name: str
    """Tells which old result a new one takes the place of, when their logic differs."""
    logic_digest: str
    facts: Mapping[str, str]
    """Digests of what went into the logic digest, under names that can tell the user which one changed."""
    sources: Sequence[Sequence[str]]
    """For each source, the identities of its files."""
    output: str | None
    """The name of the output whose files hold its rows, if it is one."""
    driving: tuple[int, ...] = ()
    fragments: Sequence[Fragment] = ()
    selection: frozenset[str] = frozenset()
    """The outputs that were selected in the run that left it."""
    has_row_hashes: bool = False
    """Whether all of an output's files record a hash of their rows, of which Dagster's data versions are made."""
    is_hand_off: bool = False
    """Whether the output only passes rows to a later op, so that its files lie in the cache."""

    def files_of(self, sources: Iterable[int]) -> list[InputFile]:
        return [InputFile(source, identity) for source in sources for identity in self.sources[source]]

    @property
    def missing_files(self) -> list[InputFile]:
        """The driving sources' files that no fragment covers."""
        covered = {file for fragment in self.fragments for file in fragment.files}
        return [file for file in self.files_of(self.driving) if file not in covered]

    @property
    def records(self) -> list[Any]:
        return [record for fragment in self.fragments for record in fragment.records]

    def with_records(self, records: Sequence[Sequence[Any] | None]) -> CachedResult:
        """Gives each fragment of an output other records of its files, and drops those for which there are none."""
        pairs = list(zip(self.fragments, records, strict=True))
        updated = replace(self, fragments=[replace(part, records=tuple(new or ())) for part, new in pairs])
        return updated.without([part for part, new in pairs if new is None])

    def without(self, lost: Sequence[Fragment]) -> CachedResult:
        if not lost:
            return self
        lost_groups = {fragment.files for fragment in lost}
        while True:
            lost_files = {file for files in lost_groups for file in files}
            kept = [fragment for fragment in self.fragments if fragment.files not in lost_groups]
            tied_groups = {fragment.files for fragment in kept if not lost_files.isdisjoint(fragment.files)}
            if not tied_groups:
                return replace(self, fragments=kept)
            lost_groups |= tied_groups

    def with_fragments_of(self, previous: CachedResult, driving: tuple[int, ...]) -> CachedResult:
        """Returns the result with the old fragments whose files it still has of the `driving` sources."""
        fragments = previous.fragments
        if driving != previous.driving:  # Each old fragment has met all the old files of those sources.
            old_files = tuple(previous.files_of(driving))
            fragments = [] if previous.missing_files else [replace(part, files=old_files) for part in fragments]
        present = set(self.files_of(driving))
        outdated = [fragment for fragment in fragments if not present.issuperset(fragment.files)]
        valid = replace(self, driving=driving, fragments=fragments).without(outdated)
        return valid if valid.fragments else self

    def after_compaction(self, compaction: Compaction) -> CachedResult:
        """Returns the same rows, as those of the new files. The fragments of the old files now share them."""
        result = self
        for position, identities in enumerate(self.sources):
            if not compaction.before.issubset(identities):
                continue
            old_files = {InputFile(position, identity) for identity in compaction.before}
            new_files = [InputFile(position, identity) for identity in compaction.after]
            fragments = [fragment.with_files_replaced(old_files, new_files) for fragment in result.fragments]
            sources = list(result.sources)
            sources[position] = [*(name for name in identities if name not in compaction.before), *compaction.after]
            # Rows that no fragment had must not count as covered now.
            is_complete = old_files.isdisjoint(result.missing_files)
            incomplete = [] if is_complete else [part for part in fragments if new_files[0] in part.files]
            result = replace(result, sources=sources, fragments=fragments).without(incomplete)
        return result

    def changed_sources(self, previous: CachedResult) -> set[int]:
        pairs = enumerate(zip(self.sources, previous.sources, strict=True))
        return {source for source, (now, before) in pairs if set(now) != set(before)}

    def with_files_renamed(self, names: Mapping[str, str]) -> CachedResult:
        """The files of an earlier op's output get their lasting identities only when they are committed."""
        if not any(identity in names for identities in self.sources for identity in identities):
            return self

        def renamed(file: InputFile) -> InputFile:
            return InputFile(file.source, names.get(file.identity, file.identity))

        return replace(
            self,
            sources=[[names.get(identity, identity) for identity in identities] for identities in self.sources],
            fragments=[replace(fragment, files=tuple(map(renamed, fragment.files))) for fragment in self.fragments],
        )
