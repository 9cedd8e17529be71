"""Packed blocks against plain Python lists."""

import random
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from kernels.test_key_table import VALUES, drawn

import cascade_dagster as cd
from cascade_dagster.columns.frames import Size, is_flat
from cascade_dagster.shuffle import packing
from cascade_dagster.shuffle.blocks import BlockWriter
from cascade_dagster.shuffle.routing import Routes

TYPES = [dtype for dtype in VALUES if is_flat({"": dtype})]


def rows_of(frames):
    return [repr(row) for frame in frames for row in frame.select(pl.all().to_physical()).iter_rows()]


def written(path, frames, partitions, block_bytes, draw):
    """Returns the blocks, and the rows that each partition should have. The last frame's blocks are Arrow's."""
    expected = [[] for _ in range(partitions)]
    with BlockWriter(str(path), block_bytes) as writer:
        for frame in frames:
            numbers = [int(partitions * draw.random() ** 3) for _ in range(frame.height)]
            Routes(np.array(numbers), partitions).write(frame, writer, uses_kernels=frame is not frames[-1])
            for number, row in zip(numbers, rows_of([frame]), strict=True):
                expected[number].append(row)
        return writer.finish(), expected


@pytest.mark.parametrize("seed", range(4))
def test_each_partition_gets_its_rows_in_order(kernels, tmp_path, seed):
    draw = random.Random(seed)
    for number, types in enumerate([*([dtype] for dtype in TYPES[seed::4]), TYPES, draw.choices(TYPES, k=4)]):
        frames = [
            pl.DataFrame({str(place): column for place, column in enumerate(drawn(draw, types, rows))})
            for rows in (2, 700, 130, 40)
        ]
        partitions, block_bytes = draw.choice([1, 3, 50]), draw.choice([300, 5000, 10**6])
        blocks, expected = written(tmp_path / str(number), frames, partitions, block_bytes, draw)
        assert Path(blocks.paths[0]).read_bytes().startswith(packing.MARK)
        for partition, rows in zip(blocks.by_partition(partitions), expected, strict=True):
            found = list(partition.read(draw.choice([1, 10**6])))
            assert rows_of(found) == rows
            assert all(frame.schema == frames[0].schema for frame in found)


def test_blocks_of_uneven_text_keep_to_their_size(kernels, tmp_path):
    frame = pl.DataFrame({"text": ["x" * (3000 if number < 50 else 1) for number in range(2000)]})
    blocks, _ = written(tmp_path / "blocks", [frame, frame.head(1)], 2, 10_000, random.Random(0))
    sizes = [Size.of(batch).bytes for batch in blocks.read(1)]
    assert max(sizes) <= 10_000 and sum(sizes) == pytest.approx(blocks.size.bytes, rel=0.01)


def test_any_damage_is_noticed(kernels, tmp_path):
    frame, draw = (
        pl.DataFrame({"n": [1, None, 3] * 9, "text": ["a", "a long text, of 21 b.", None] * 9}),
        random.Random(0),
    )
    blocks, _ = written(tmp_path / "blocks", [frame, frame.head(1)], 2, 10**6, draw)
    content = (tmp_path / "blocks").read_bytes()
    for place in range(len(content)):
        flipped = content[:place] + bytes([content[place] ^ 1 << draw.randrange(8)]) + content[place + 1 :]
        (tmp_path / "blocks").write_bytes(draw.choice([flipped, flipped, content[:place]]))
        with pytest.raises(cd.CascadeError, match="is damaged or missing"):
            list(blocks.read(10**6))
