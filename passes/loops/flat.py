"""Accesses by address, for kernels that merge their loops."""

from .buffer import Buffer
from .expr import Expr, Rewriter, load
from .nodes import Store


class Flattener(Rewriter):
    """Gives each access one index, its address, which stays right when loops are merged."""

    def __init__(self) -> None:
        super().__init__()
        self._replaces_exprs = True
        self._aliases: dict[Buffer, Buffer] = {}

    def __call__(self, expr: Expr) -> Expr:
        if expr not in self._done:
            done = super().__call__(expr)
            self._done[expr] = load(self.alias(done.buffer), [done.address]) if done.op == "load" else done
        return self._done[expr]

    def alias(self, buffer: Buffer) -> Buffer:
        if len(buffer.shape) == 1:
            return buffer
        return self._aliases.setdefault(
            buffer, Buffer((buffer.numel,), buffer.dtype, buffer.role, overwrites=buffer)
        )

    def store(self, store: Store) -> Store:
        return Store(self.alias(store.buffer), (self.index(store.address),), self(store.value))
