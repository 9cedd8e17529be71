def words(line):
    yield from line.split()


def lowered(batch):
    return batch.assign(line=batch["line"].str.lower())
