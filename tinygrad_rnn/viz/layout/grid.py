"""Assign a column and a y coordinate to each value of one step: a layered graph layout.

The output and each other state have a horizontal row, and the other values lie between the first
two rows. An edge gets a dummy node in each column that it skips, so it never crosses a box.
"""

from collections.abc import Collection, Hashable, Iterable, Sequence
from itertools import accumulate, pairwise
from statistics import fmean
from typing import NamedTuple

type NodeKey = Hashable
type Edge = tuple[NodeKey, NodeKey]

BOX_HEIGHT = 40.0  # of a box with two lines of text
PORT_SPACING = 17.0  # between edges that enter one box: the height of a label
INPUT_ROW_Y = -34.0  # the input's row is below the states' rows


class DummyNode(NamedTuple):
    """Reserves space for the edges from `source` in a column that they pass through."""

    source: NodeKey
    column: int


class Grid:
    """`column` is 0 for the input and the previous states. `y` is 0 on the first state's row.

    `waypoints` lists the boxes and dummy nodes on each edge, and `row_edges` the edges that lie on
    a state's row. For the arguments, see `lay_out_step`.
    """

    def __init__(
        self,
        keys: Iterable[NodeKey],
        edges: Sequence[Edge],
        states: Sequence[Edge],
        input_key: NodeKey,
        highway_edges: Collection[Edge],
    ) -> None:
        self.states, self.input_key = states, input_key
        self.inputs = [input_key, *(old for old, _ in states)]
        self.sources: dict[NodeKey, list[NodeKey]] = {key: [] for key in [*self.inputs, *keys]}
        self.targets: dict[NodeKey, list[NodeKey]] = {key: [] for key in self.sources}
        for source, target in edges:
            self.sources[target].append(source)
            self.targets[source].append(target)
        self.state_row = {key: i for i, pair in enumerate(states) for key in pair}
        self.column = self._assign_columns()
        self.last_column = max(self.column.values())
        self.chains = [self._build_state_chain(old, new, highway_edges) for old, new in states]
        self.row_edges = {edge for chain in self.chains for edge in pairwise(chain)}
        self.waypoints: dict[Edge, list[NodeKey]] = {
            (a, b): [a, *(DummyNode(a, c) for c in range(self.column[a] + 1, self.column[b])), b]
            for a, b in edges
        }
        self.y: dict[NodeKey, float] = {input_key: INPUT_ROW_Y}
        self._assign_y()

    def has_shared_segment(self, key: NodeKey) -> bool:
        """Whether a value's outgoing edges overlap at their start, where no label can go."""
        return len(self.targets[key]) > 1 or key == self.input_key or key in self.state_row

    def get_left_sources(self, key: NodeKey) -> list[NodeKey]:
        """The sources whose edges enter a box from the left."""
        return [source for source in self.sources[key] if self.column[source] < self.column[key]]

    def is_label_at_target(self, source: NodeKey, target: NodeKey) -> bool:
        """Whether an edge's label is placed just before its target."""
        is_long = self.column[target] - self.column[source] > 1
        is_long_row_edge = is_long and (source, target) in self.row_edges
        return self.has_shared_segment(source) and not is_long_row_edge

    def get_port_spacing(self, key: NodeKey) -> float:
        """The vertical distance between the edges that enter a box."""
        has_labels = any(self.is_label_at_target(s, key) for s in self.get_left_sources(key))
        return PORT_SPACING if has_labels else 7.0

    def get_height(self, node: NodeKey) -> float:
        """The height of a box or a dummy node."""
        if isinstance(node, DummyNode):
            return 10.0
        sources = self.get_left_sources(node)
        # An edge on a state's row takes the central port, so the others may all be on one side.
        side_count = 1 + any((s, node) in self.row_edges for s in sources)
        return max(BOX_HEIGHT, side_count * (len(sources) - 1) * self.get_port_spacing(node) + 12)

    def _assign_columns(self) -> dict[NodeKey, int]:
        """Longest-path layering, with the new states in the last column where possible."""
        column = dict.fromkeys(self.inputs, 0)
        for key, sources in self.sources.items():
            column.setdefault(key, 1 + max((column[source] for source in sources), default=0))
        final_states = {new for _, new in self.states if not self.targets[new]}
        final_states |= {  # a state used only by an adjacent state shares its column
            new
            for _, new in self.states
            if all(
                t in final_states and abs(self.state_row[t] - self.state_row[new]) == 1
                for t in self.targets[new]
            )
        }
        last_column = 1 + max(index for key, index in column.items() if key not in final_states)
        return column | dict.fromkeys(final_states, last_column)

    def _get_last_target_column(self, key: NodeKey) -> int:
        return max((self.column[target] for target in self.targets[key]), default=0)

    def _build_state_chain(
        self, old: NodeKey, new: NodeKey, highway_edges: Collection[Edge]
    ) -> list[NodeKey]:
        """The boxes on a state's row. Highway boxes move next to the new state, if they fit."""
        chain = [new]
        while predecessors := [
            source
            for source in self.sources[chain[0]]
            if (source, chain[0]) in highway_edges and not self.has_shared_segment(source)
        ]:
            chain.insert(0, predecessors[0])
        first_column = self.column[new] - len(chain) + 1
        other_columns = [self.column[target] for target in self.targets[old] if target not in chain]
        if (old, chain[0]) in highway_edges and max(other_columns, default=0) <= first_column:
            self.column |= {key: first_column + i for i, key in enumerate(chain)}
            return [old, *chain]
        # A highway box with other uses stays in its column. No edge may pass it on the row.
        for key in self.sources[new]:
            is_between = (old, key) in highway_edges and (key, new) in highway_edges
            if is_between and all(
                self._get_last_target_column(a) == self.column[b]
                for a, b in ((old, key), (key, new))
            ):
                return [old, key, new]
        return [old, new]

    def _assign_state_rows(self) -> dict[tuple[int, int], NodeKey]:
        """The node at each occupied (state row, column)."""
        row_nodes: dict[tuple[int, int], NodeKey] = {}
        for i, (old, *boxes) in enumerate(self.chains):
            for column in range(1, min(self._get_last_target_column(old), self.column[boxes[0]])):
                row_nodes[i, column] = DummyNode(old, column)
            row_nodes |= {(i, self.column[key]): key for key in boxes}
            ends = [*(self.column[key] for key in boxes[1:]), self.last_column + 1]
            for key, end in zip(boxes, ends, strict=True):
                for column in range(self.column[key] + 1, end):
                    row_nodes[i, column] = DummyNode(key, column)
        return row_nodes

    def _assign_y(self) -> None:
        """Place each node as near to the mean y of its neighbors as spacing allows."""
        row_nodes = self._assign_state_rows()
        pinned = set(row_nodes.values())
        movable: dict[int, list[NodeKey]] = {
            column: [] for column in range(1, self.last_column + 1)
        }
        for key in reversed(self.sources):  # bottom to top, so that the first key is on top
            first_column = self.column[key]
            end_column = max(self._get_last_target_column(key), first_column + 1)
            for column in range(max(first_column, 1), end_column):
                node = key if column == first_column else DummyNode(key, column)
                if key == self.input_key:
                    self.y[node] = INPUT_ROW_Y
                elif node not in pinned:
                    movable[column].append(node)

        def get_lower_bounds(column: int) -> list[float]:
            """The minimum y of each movable node, and then of the second state's row."""
            stack = [row_nodes.get((0, column)), *movable[column], row_nodes.get((1, column))]
            return list(accumulate(self._get_min_distance(*pair) for pair in pairwise(stack)))

        left_neighbors, right_neighbors = self._find_neighbors()
        first_gap = max(self.get_height(key) for _, *boxes in self.chains[:2] for key in boxes) + 34
        upper_gaps = [self._get_row_gap(row_nodes, i) for i in range(1, len(self.states) - 1)]
        # Barycenter heuristic: sorting each column reduces crossings. The last iteration keeps the
        # order and only straightens the edges.
        for iteration, neighbors in enumerate([right_neighbors, left_neighbors] * 2):
            second_row_y = max(first_gap, *(get_lower_bounds(column)[-1] for column in movable))
            row_ys = [0.0, *accumulate(upper_gaps, initial=second_row_y)]
            self.y |= {node: row_ys[i] for (i, _), node in row_nodes.items()}
            self.y |= {old: row_ys[i] for i, (old, _) in enumerate(self.states)}
            for column, nodes in sorted(movable.items(), reverse=neighbors is right_neighbors):
                preferred_y = {
                    node: fmean(self.y.get(other, 0) for other in neighbors.get(node, [node]))
                    for node in nodes
                }
                if iteration < 3:
                    nodes.sort(key=preferred_y.__getitem__)
                *min_ys, required_height = get_lower_bounds(column)
                offsets = [preferred_y[node] - y for node, y in zip(nodes, min_ys, strict=True)]
                max_offset = second_row_y - required_height
                for node, min_y, offset in zip(nodes, min_ys, _fit_isotonic(offsets), strict=True):
                    self.y[node] = min_y + max(0.0, min(offset, max_offset))

    def _get_row_gap(self, row_nodes: dict[tuple[int, int], NodeKey], row: int) -> float:
        """The distance from a state's row to the next one above, with no values between them."""
        pinned = set(row_nodes.values())
        gap = BOX_HEIGHT + 14  # for the previous states' boxes
        for column in range(1, self.last_column + 1):
            nodes = [row_nodes.get((i, column), DummyNode(None, column)) for i in (row, row + 1)]
            if row == 1 and (row, column) not in row_nodes:  # a value may rise to this empty row
                values = [x for x, i in self.column.items() if i == column and x not in pinned]
                nodes[0] = max([nodes[0], *values], key=self.get_height)
            are_boxes = not any(isinstance(node, DummyNode) for node in nodes)
            gap = max(gap, sum(map(self.get_height, nodes)) / 2 + (34 if are_boxes else 20))
        return gap

    def _get_min_distance(self, lower: NodeKey | None, upper: NodeKey | None) -> float:
        if lower is None or upper is None:
            return 0.0
        return (self.get_height(lower) + self.get_height(upper)) / 2 + 14

    def _find_neighbors(self) -> tuple[dict[NodeKey, list[NodeKey]], dict[NodeKey, list[NodeKey]]]:
        """The nodes with which each node should align: on its left, and on its right."""
        left_neighbors: dict[NodeKey, list[NodeKey]] = {}
        right_neighbors: dict[NodeKey, list[NodeKey]] = {}
        for (source, target), waypoints in self.waypoints.items():
            for left, right in pairwise(waypoints):
                right_neighbors.setdefault(left, []).append(right)
                if source not in self.inputs or right != target:  # inputs constrain no y
                    left_neighbors.setdefault(right, []).append(left)
        return left_neighbors, right_neighbors


def _fit_isotonic(values: list[float]) -> list[float]:
    """Isotonic regression: the nearest nondecreasing sequence, by pooling adjacent violators."""
    groups: list[list[float]] = []
    for value in values:
        groups.append([value])
        while len(groups) > 1 and fmean(groups[-2]) > fmean(groups[-1]):
            groups[-2:] = [groups[-2] + groups[-1]]
    return [fmean(group) for group in groups for _ in group]
