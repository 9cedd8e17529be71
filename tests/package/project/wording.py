def words(line):
    yield from line.split()
