"""The sizes that a plan is made for, and the guards that hold calls to those sizes.

A graph with dynamic shapes is planned for sizes somewhat above the current ones, so
that it seldom recompiles. The guards then bound the number of elements of its tensors,
not its symbols: a short, wide batch can share a plan with a long, narrow one.
"""

from collections import Counter

import sympy
from torch.fx import Graph

from .nodes import view_source
from .sizes import Sizes, tensors_of


def bytes_by_growth(graph: Graph, sizes: Sizes) -> dict[sympy.Expr, int]:
    """The bytes that the graph allocates, by the expression that they grow with."""
    totals: Counter[sympy.Expr] = Counter()
    for node in graph.nodes if sizes.values else ():
        if view_source(node) is None:
            for value in tensors_of(node):
                if not isinstance(numel := value.numel(), int):
                    expr = numel.node.expr
                    unbacked = expr.free_symbols - sizes.values.keys()
                    numbers = {s: sympy.Integer(sizes.of(s)) for s in unbacked}
                    if (expr := expr.xreplace(numbers)).free_symbols:
                        size = sizes.of(expr) * value.dtype.itemsize
                        totals[expr.as_coeff_Mul()[1]] += size
    return {expr: size for expr, size in totals.items() if size}


class SizeRange:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.current = Sizes(graph)
        self._env = self.current.shape_env
        self._fixed = self.current.marked
        if self._fixed:
            ends = {s: self.current.upper_bound(s) for s in self._fixed}
            self.current = Sizes(graph, {s: end for s, end in ends.items() if end})
        self.is_dynamic = bool(bytes_by_growth(graph, self.current))

    def unguarded(self) -> bool:
        """Whether a size may grow without bound, and yet cannot be guarded."""
        return any(self.current.upper_bound(s) is None for s in self._fixed)

    def at(self, wanted: dict[sympy.Symbol, int]) -> Sizes | None:
        """The sizes nearest to ``wanted``; None if they fail the graph's guards."""
        values = dict(self.current.values)
        for symbol in values.keys() - self._fixed:
            size = wanted.get(symbol, values[symbol])
            values[symbol] = min(size, self.current.upper_bound(symbol) or size)
        changed = {s for s in values if values[s] != self.current.values[s]}
        if not changed:
            return self.current
        numbers = {symbol: sympy.Integer(size) for symbol, size in values.items()}
        for guard in self._env.guards:
            relevant = guard.expr.free_symbols & changed
            if relevant and guard.expr.xreplace(numbers) is sympy.false:
                return None
        return Sizes(self._graph, values)

    def grown(self, share: float) -> Sizes | None:
        """The sizes ``share`` of the way from the current to the next powers of 2."""
        wanted = {
            symbol: size + int(share * ((1 << (size - 1).bit_length()) - size))
            for symbol, size in self.current.values.items()
        }
        return self.at(wanted)

    def guard_above(self, sizes: Sizes, peak: int, slack: int) -> None:
        """Guard against sizes that raise a plan's ``peak`` by more than ``slack``."""
        totals = bytes_by_growth(self._graph, sizes)
        # Half of the slack is set aside for the small tensors. They can then grow many
        # times over, and seldom cause a recompile.
        small = {expr for expr, size in totals.items() if size * len(totals) < peak}
        spare = slack / 2 if small else slack
        for expr, size in totals.items():
            growth = spare / (size * len(small) if expr in small else max(peak, 1))
            if not expr.free_symbols <= self._fixed:
                self.current.require(sympy.Le(expr, int(sizes.of(expr) * (1 + growth))))

    def guard_below(self) -> None:
        """Guard against batches under half this size, which can recompute less."""
        totals = bytes_by_growth(self._graph, self.current)
        expr = max(totals, key=totals.__getitem__)
        actual = int(expr.xreplace(self.current.hints))
        is_fixed = not self._fixed.isdisjoint(expr.free_symbols)
        if not is_fixed and actual == self.current.of(expr):
            self.current.require(sympy.Ge(expr, actual // 2))
