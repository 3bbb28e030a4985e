"""CUDA's tensor-core instructions in software, so that a Vulkan device can check the kernels around them.

Each follows the layout that the PTX manual gives for the instruction, not the code that uses it.
In that manual a lane's `group` is lane / 4 and its `member` is lane % 4.
"""

from collections.abc import Callable, Sequence

from ..codegen.writer import Value
from ..loops import halves
from ..loops.expr import Expr, apply, bitcast
from ..loops.index import Index
from .exchange import publish
from .shared import Shared
from .vulkan import VulkanEmitter


class StandInEmitter(VulkanEmitter):
    def copy_async(self, target: Shared, position: Index, source: Expr, active: Value | None) -> None:
        address = self.wrap(self.byte_address(source.buffer, self.offset(source.address, active)))
        # Rounding down turns an address that the hardware would fault on into a wrong result.
        pointer, _ = self.pointer(self.value(address & -16), "vector<4xi32>")
        words = self.op(
            f'spirv.Load "PhysicalStorageBuffer" {pointer} ["Aligned", 16] : vector<4xi32>', "i32", 4
        )
        kept = words if active is None else self.select(active, words, self.constant(0, "i32"))
        target.store(position // 4 * 4, kept)

    def _word(self, source: Shared, position: Index) -> Expr:
        return self.wrap(source.load(position, dtype="u32"))

    def load_matrices(
        self, source: Shared, row_of: Callable[[Index], Index], transposed: bool
    ) -> list[Value]:
        """Lanes 8i to 8i + 7 name the rows of matrix i. Each lane gets word `member` of row `group`."""
        group, member = self.thread % 32 // 4, self.thread % 4
        words = []
        for first in range(0, 32, 8):
            if not transposed:
                words.append(self._word(source, row_of(group + first) // 4 * 4 + member))
                continue
            shift = self.wrap(self.bits_as(self.index(group % 2 * 16), "u32"))
            rows = [row_of(member * 2 + first + step) // 4 * 4 for step in (0, 1)]
            low, high = (apply("shr", self._word(source, row + group // 2), shift) for row in rows)
            words.append(low & 0xFFFF | apply("shl", high, 16))
        return [self.bits_as(self.value(word), "i32") for word in words]

    def _numbers(self, word: Expr, kind: str) -> list[Expr]:
        if kind == "tf32":
            return [bitcast(word + 0x1000 & 0xFFFFE000, "f32")]
        return [halves.widen(bits, kind) for bits in (word & 0xFFFF, apply("shr", word, 16))]

    def multiply_fragments(
        self, kind: str, lhs: Sequence[Sequence[Value]], rhs: Sequence[Sequence[Value]], sums: list[Value]
    ) -> list[Value]:
        """In words along k, of which there are eight:

        A's register r is row group + 8 * (r % 2), word member + 4 * (r / 2).
        B's register r is column group, word member + 4 * r.
        C's register r is row group + 8 * (r / 2), column 2 * member + r % 2.
        """
        board = publish(self, [word for fragment in (*lhs, *rhs) for word in fragment])
        warp, group, member = self.thread // 32 * 32, self.thread % 32 // 4, self.thread % 4
        word = self.variable("word", 8)

        def held(register: Index, by_group: Index) -> list[Expr]:
            position = register * self.threads + warp + by_group * 4 + word.index % 4
            return self._numbers(self._word(board, position), kind)

        def step(totals: list[Value]) -> list[Value]:
            upper = word.index // 4
            rows = [[held(upper * 2 + 4 * i + half, group) for half in (0, 1)] for i in range(len(lhs))]
            columns = [
                [held(upper + 4 * len(lhs) + 2 * j, member * 2 + c) for c in (0, 1)] for j in range(len(rhs))
            ]
            pairs = [(a[r // 2], b[r % 2]) for a in rows for b in columns for r in range(4)]
            return [
                self.value(sum((x * y for x, y in zip(*pair, strict=True)), self.wrap(total)))
                for pair, total in zip(pairs, totals, strict=True)
            ]

        return self.fold(word, sums, step)
