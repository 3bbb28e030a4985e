"""How much a dump may ask of the readers. Each limit is far above any real dump."""

FILE_BYTES = 2**30
GRAPHS = 10_000
NODES = 500_000
# Calls and loops may unroll a dump to the first, plus the second for each operation that it spells out.
UNROLLED_NODES = 10_000
UNROLLED_NODES_FOR_EACH = 200
NESTING = 32
STATEMENT_CHARACTERS = 2**23
RANK = 32
TENSOR_ELEMENTS = 2**40
