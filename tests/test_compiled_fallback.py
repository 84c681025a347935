"""A step that cannot be compiled gets the plain loop's result, and one warning with the reason."""

import argparse
import array
import collections
import contextlib
import dataclasses
import enum
import functools
import itertools
import linecache
import math
import operator
import random
import re
import sys
import threading
import warnings

import numpy as np
import pytest
from scan_comparison import assert_matches_plain_loop, create_scan_inputs
from test_compiled_scan import Written
from user_cells import Leaky

import tinygrad_rnn as tr
from tinygrad_rnn import nn
from tinygrad_rnn.core.graph import Elementwise
from tinygrad_rnn.ir.tracer import Tracer

call_count = 0
LOG = []


def counts_on_self(cell, x, h):
    cell.count += 1
    return h + x * (cell.count > 3)


def imports_random(cell, x, h):
    from random import random

    return h + x * random()


def counts_in_an_inner_function(cell, x, h):
    def increment():
        cell.count += 1

    increment()
    return h + x * cell.count


def counts_in_a_global(cell, x, h):
    global call_count
    call_count += 1
    return h + x * call_count


def create_closure_counter():
    count = 0

    def equation(cell, x, h):
        nonlocal count
        count += 1
        return h + x * count

    return equation


def appends_to_a_global(cell, x, h):
    LOG.append(None)
    return h + x * len(LOG)


def counts_in_a_default(cell, x, h, seen={}):  # noqa: B006
    seen[id(cell), len(seen)] = cell
    return h + x * sum(key[0] == id(cell) for key in seen)


def counts_in_a_dict(cell, x, h):
    cell.tally["steps"] += 1
    return h + x * cell.tally["steps"]


def counts_in_an_array(cell, x, h):
    clock = cell.clock
    clock += 1
    return h + x * clock


def counts_in_a_tensor(cell, x, h):
    return h + x * cell.tensor.assign(cell.tensor + 1).item()


def counts_through_a_ufunc(cell, x, h):
    return h + x * np.add(cell.clock, 1, cell.clock)


def suppresses_exception(cell, x, h):
    try:
        scale = h.numpy()[0, 0]
    except Exception:
        scale = 0
    return x * scale


def counts_with_setattr(cell, x, h):
    setattr(cell, "co" + "unt", cell.count + 1)
    return h + x * cell.count


def counts_in_its_dict(cell, x, h):
    vars(cell)["count"] += 1
    return h + x * cell.count


def counts_on_its_class(cell, x, h):
    Counter.count += 1
    return h + x * Counter.count


def counts_in_a_slot(cell, x, h):
    cell.counter.total += 1
    return h + x * cell.counter.total


def counts_in_a_module(cell, x, h):
    import user_cells

    user_cells.count += 1
    return h + x * user_cells.count


def counts_on_a_function(cell, x, h):
    imports_random.count += 1
    return h + x * imports_random.count


def increment_item(container, key):
    container[key] += 1
    return container[key]


def counts_in_a_thread_local(cell, x, h):
    cell.local.steps = getattr(cell.local, "steps", 0) + 1
    return h + x * cell.local.steps


def draws_in_a_class_body(cell, x, h):
    class Noise:
        value = np.random.rand()

    return h + x * Noise.value


def matches_on_requires_grad(cell, x, h):
    match h:
        case tr.Tensor(requires_grad=True):
            return h + x
    return h - x


def matches_on_a_property(cell, x, h):
    match cell.counter:
        case Counter(noise=noise):
            return h + x * noise


def iterates_over_an_outside_iterator(cell, x, h):
    for time_step in cell.ticks:
        return h + x * time_step


def suppresses_base_exception(cell, x, h):
    with contextlib.suppress(BaseException):
        x = x * np.random.rand()
    return h + x


def draws_in_a_context_manager(cell, x, h):
    with draw_in_a_context() as noise:
        return h + x * noise


def keeps_a_gate(cell, x, h):
    cell.gate = tr.sigmoid(h)
    return cell.gate * x


@contextlib.contextmanager
def draw_in_a_context():
    yield np.random.rand()


@functools.cache
def draw_mask_once(cell):
    return tr.rand(6, 6)


@tr.no_grad()
def draw_without_a_graph():
    return np.random.rand()


class Counter:
    __slots__ = ("total",)
    count = 0

    @property
    def noise(self):
        return np.random.rand()

    def __getitem__(self, index):
        return np.random.rand()

    def __rmul__(self, other):
        return other * np.random.rand()


class Noisy:
    def draw(self):
        return np.random.normal()


class NoisyTuple(Noisy, collections.namedtuple("Scale", "scale")):
    pass


class NoisyDict(Noisy, dict):
    pass


class NoisyParameter(Noisy, nn.Parameter):
    def __rmul__(self, other):
        return other * self.draw()


class CachedMask:
    @functools.cached_property
    def mask(self):
        return tr.rand(6, 6)


class DrawsWhenCreated:
    def __init__(self):
        self.value = np.random.rand()


def create_scaled_step(get_scale):
    return lambda cell, x, h: h + x * get_scale(cell)


def create_noisy_primitive(cell, x, h):
    return Elementwise("noisy", lambda x: x * np.random.rand(), lambda g, out, x: g)(x) + h


FALLBACK_CASES = [
    ("keeps Python state between steps, in `count`", counts_on_self),
    ("`call_count`", counts_in_a_global),
    ("`count`", None),
    ("`LOG`", appends_to_a_global),
    ("`count`", counts_in_an_inner_function),
    ("default argument", counts_in_a_default),
    ("`tally`", counts_in_a_dict),
    ("`clock`", counts_in_an_array),
    ("`clock`", counts_through_a_ufunc),
    ("`count`", counts_with_setattr),
    ("`count`", counts_in_its_dict),
    ("`count`", counts_on_its_class),
    ("`total`", counts_in_a_slot),
    ("`count`", counts_in_a_module),
    ("`count`", counts_on_a_function),
    ("`gate`", keeps_a_gate),
    ("`queue`", create_scaled_step(lambda cell: cell.queue.popleft())),
    ("`seen`", create_scaled_step(lambda cell: cell.seen.add(len(cell.seen)) or len(cell.seen))),
    ("`table`", create_scaled_step(lambda cell: cell.table[len(cell.table)] + len(cell.table))),
    ("`data`", create_scaled_step(lambda cell: increment_item(cell.user_dict, "steps"))),
    ("`maps`", create_scaled_step(lambda cell: increment_item(cell.chain_map, "steps"))),
    ("`buffer`", create_scaled_step(lambda cell: increment_item(cell.buffer, 0))),
    ("`view`", create_scaled_step(lambda cell: increment_item(cell.view, 0))),
    ("`objects`", create_scaled_step(lambda cell: increment_item(cell.objects[0], "steps"))),
    ("`entries`", create_scaled_step(lambda cell: increment_item([*cell.entries][0], 0))),  # noqa: RUF015
    ("`pop_rate`", create_scaled_step(lambda cell: cell.pop_rate())),
    ("iterator `get_tick`", create_scaled_step(lambda cell: cell.get_tick())),
    ("`local`", counts_in_a_thread_local),
    ("Tensor.assign", counts_in_a_tensor),
    ("Module.eval", lambda cell, x, h: h + x * (cell.training + 0 * cell.eval().training)),
    ("iterator `ticks`", create_scaled_step(lambda cell: next(cell.ticks))),
    ("iterator `ticks`", iterates_over_an_outside_iterator),
    ("iterator `ticks`", create_scaled_step(lambda cell: sum(itertools.islice(cell.ticks, 2)))),
    ("calls `Random.random`", imports_random),
    ("calls `Random.random`", create_scaled_step(lambda cell: random.gauss())),
    ("calls `.*rand`", create_scaled_step(lambda cell: np.random.rand())),
    ("calls `.*rand`", create_scaled_step(lambda cell: functools.partial(np.random.rand, 6)())),
    ("calls `.*normal`", create_scaled_step(lambda cell: sum(map(np.random.normal, [0, 1])))),
    ("calls `.*normal`", create_scaled_step(lambda cell: cell.rng.normal(size=6))),
    ("calls `.*normal`", create_scaled_step(lambda cell: getattr(cell, "rn" + "g").normal(size=6))),
    ("calls `.*normal`", create_scaled_step(lambda cell: cell.noisy_tuple.draw())),
    ("calls `.*normal`", create_scaled_step(lambda cell: cell.noisy_dict.draw())),
    ("calls `.*normal`", create_scaled_step(lambda cell: cell.noisy_parameter.draw())),
    ("calls `.*normal`", create_scaled_step(lambda cell: 2 * cell.noisy_parameter)),
    ("calls `.*rand`", create_scaled_step(lambda cell: cell.counter.noise)),
    ("calls `.*rand`", create_scaled_step(lambda cell: cell.counter[0])),
    ("calls `.*rand`", create_scaled_step(lambda cell: 2 * cell.counter)),
    ("calls `.*rand`", create_scaled_step(lambda cell: DrawsWhenCreated().value)),
    ("calls `.*rand`", create_scaled_step(lambda cell: draw_without_a_graph())),
    ("calls `.*rand`", draws_in_a_class_body),
    ("calls `.*rand`", draws_in_a_context_manager),
    ("calls `.*rand`", matches_on_a_property),
    ("calls `.*rand`", suppresses_base_exception),
    ("primitive noisy.*calls `.*rand`", create_noisy_primitive),
    ("caches a tensor", create_scaled_step(lambda cell: draw_mask_once(cell))),
    ("caches a tensor", create_scaled_step(lambda cell: cell.cached.mask)),
    (
        "calls `.*permutation`",
        create_scaled_step(
            lambda cell: np.apply_along_axis(np.random.permutation, 0, np.arange(6.0))
        ),
    ),
    ("calls `Linear`", lambda cell, x, h: nn.Linear(6, 6)(x) + h),
    ("calls `Cell.weight`", lambda cell, x, h: x @ cell.weight(6) + h),
    ("calls `manual_seed`", lambda cell, x, h: tr.manual_seed(0) or h + x * tr.rand(6, 6)),
    ("requires_grad", matches_on_requires_grad),
    ("calls type", lambda cell, x, h: h + x if type(h) is tr.Tensor else h),
    ("reads a tensor's elements", suppresses_exception),
    ("reads", lambda cell, x, h: h + x if x[:, 0].detach().numpy()[0] > 0 else h - x),
    ("reads", lambda cell, x, h: h + x.numpy().round()),
    ("argmax", lambda cell, x, h: x[x.argmax(0)[:1]] + h),
    ("reads|mixes", lambda cell, x, h: h + x if x.sum() > 0 else h - x),
    (
        "max of a row that it also slices or joins",
        lambda cell, x, h: h + tr.concat([h, x], 1).max(1, keepdims=True),
    ),
    ("mixes the samples of a batch, in concat", lambda cell, x, h: tr.concat([h, x], 0)[3:9]),
    ("mixes the samples of a batch, in max", lambda cell, x, h: h + x.max()),
    ("mixes the samples", lambda cell, x, h: h + x - x.mean(0)),
    ("mixes the samples", lambda cell, x, h: (cell.W @ h.T).T + x),
    ("mixes the samples", lambda cell, x, h: cell.W @ h + x),
    ("mixes the samples", lambda cell, x, h: h[::-1] + x),
    ("mixes the samples", lambda cell, x, h: h * x.sum(0)[:, None]),
    ("mixes the samples", lambda cell, x, h: h * x.sum(1)),
    ("mixes the samples", lambda cell, x, h: h @ (cell.W * tr.rand(6, 6)) + x),
    ("getitem on shapes", lambda cell, x, h: h[:, ::-1] + x),
    ("convert on shapes", lambda cell, x, h: h + (3 * x).to(dtype=np.int32)),
    ("indexes with an array", lambda cell, x, h: h[:, [1, 0, 2, 3, 4, 5]] + x),
    ("noise of shape", lambda cell, x, h: h + x * tr.rand(1, 6)),
    ("mixes float64", lambda cell, x, h: h + x * tr.ones(6, dtype=np.float64)),
    ("neither x nor a state", lambda cell, x, h: tr.ones(h.shape) * cell.v),
    ("add on shapes", lambda cell, x, h: h * ((x > 0) + (h > 0))),
]


@pytest.mark.parametrize(("reason", "equation"), FALLBACK_CASES)
def test_a_fallback_gives_the_plain_loops_result_and_one_warning(reason, equation, monkeypatch):
    def run_scan(compiled):
        global call_count
        call_count = Counter.count = imports_random.count = 0
        monkeypatch.setattr("user_cells.count", 0, raising=False)
        LOG.clear()
        for seed in (tr.manual_seed, np.random.seed, random.seed):
            seed(0)
        cell = Written(equation or create_closure_counter())
        cell.count, cell.rng = 0, np.random.default_rng(0)
        cell.ticks = itertools.count() if "ticks" in reason else None
        cell.clock, cell.tensor, cell.tally = np.zeros(6), tr.zeros(()), {"steps": 0}
        cell.queue, cell.table = collections.deque(range(9)), collections.defaultdict(int)
        cell.counter, cell.seen, cell.noisy_dict = Counter(), set(), NoisyDict()
        cell.noisy_tuple, cell.noisy_parameter = NoisyTuple(1), NoisyParameter(1.0)
        cell.counter.total, cell.local, cell.cached = 0, threading.local(), CachedMask()
        cell.user_dict = collections.UserDict(steps=0)
        cell.chain_map = collections.ChainMap({"steps": 0})
        cell.buffer, cell.view = array.array("d", [0]), memoryview(bytearray(1))
        cell.objects, cell.entries = np.array([{"steps": 0}]), {"steps": [0]}.values()
        cell.pop_rate = list(range(9)).pop
        cell.get_tick = itertools.count().__next__ if "get_tick" in reason else None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ys, _ = tr.scan(cell, *create_scan_inputs(cell, 5, 6), compiled=compiled)
        return ys.numpy(), caught

    (actual, caught), (expected, plain_warnings) = run_scan(True), run_scan(False)
    np.testing.assert_array_equal(actual, expected)
    assert not plain_warnings
    (warning,) = caught
    with pytest.raises(tr.PlainLoopWarning, match=f"({reason}).*compiled=False"):
        raise warning.message


@pytest.mark.parametrize(
    ("equation", "source"),
    [
        (draws_in_a_class_body, "value = np.random.rand()"),
        (suppresses_exception, "h.numpy()"),
        (counts_on_self, "cell.count += 1"),
        (counts_in_a_global, "call_count += 1"),
    ],
)
def test_the_warning_gives_the_users_file_and_line(equation, source):
    layer = nn.Recurrent(lambda *_: Written(equation), 6, 6)
    layer.cells[0].count = 0
    with pytest.warns(tr.PlainLoopWarning) as caught:
        layer(tr.ones(2, 1, 6))
    path, line = re.search(r"\((\S+), line (\d+)\)", str(caught[0].message)).groups()
    assert path == caught[0].filename == __file__
    assert source in linecache.getline(path, int(line))


def test_a_print_runs_at_every_step_and_warns_once(capsys):
    class Printing(Leaky):
        def step(self, x, h):
            print("step", h.shape)
            return super().step(x, h)

    layer = nn.Recurrent(Printing, 3, 4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(2):
            layer(np.zeros((5, 2, 3)))
    assert capsys.readouterr().out == "step (2, 4)\n" * 10
    assert len(caught) == 1
    assert "calls `print`" in tr.compiler_report(layer.cells[0])


def test_an_exception_in_the_step_propagates():
    cell = Written(lambda cell, x, h: h @ cell.wide + x)
    with pytest.raises(ValueError, match=r"add of shapes \(2, 12\) and \(2, 6\)"):
        tr.scan(cell, np.zeros((3, 2, 6)))


@dataclasses.dataclass
class Settings:
    leak: float = 0.25


class Ordinary(nn.Cell):
    """Common Python constructs that have no side effect, and so must compile."""

    GATES = ("a", "b")

    def __init__(self):
        super().__init__(6, 6)
        self.W_a, self.W_b, self.settings = self.weight(6), self.weight(6), Settings()
        self.layers = [nn.Linear(6, 6), nn.Linear(6, 6)]
        self.activation = functools.partial(tr.maximum, b=-0.5)

    @property
    def scale(self):
        return 1 / math.sqrt(self.hidden_size) / np.sqrt(2)

    @staticmethod
    def mix(a, b, fraction=0.5):
        return fraction * a + (1 - fraction) * b

    def step(self, x, h):
        if x.shape[1] != self.input_size or not isinstance(self, Ordinary):
            raise ValueError("wrong size")
        gates = []
        for name, layer in zip(self.GATES, self.layers, strict=True):
            gates.append(self.activation(layer(x) + h @ getattr(self, f"W_{name}") * self.scale))
        h = h * np.array([self.settings.leak])
        h += self.mix(*gates) - sum(gate.mean(-1, keepdims=True) for gate in gates)
        return h


def test_ordinary_python_compiles():
    cell = Ordinary()
    assert_matches_plain_loop(cell, *create_scan_inputs(cell, 4, 3))


def test_a_scan_inside_a_step_is_part_of_that_step():
    class NestedScan(nn.Cell):
        def __init__(self):
            super().__init__(3, 4)
            self.inner = nn.RNNCell(3, 4)

        def step(self, x, h):
            return tr.scan(self.inner, tr.stack([x, x]), h)[1]

    xs = tr.randn(3, 2, 3, requires_grad=True)
    with tr.record() as runs, pytest.warns(tr.PlainLoopWarning):
        tr.scan(NestedScan(), xs)[0].sum().backward()
    np.testing.assert_allclose(runs[-1].grad("x"), xs.grad.numpy(), rtol=1e-5)


class Activation(enum.Enum):
    TANH = 1
    RELU = 2


class Config:
    def __init__(self):
        self.leak, self.debug = 0.25, False

    def get_scale(self):
        return 1 - self.leak


@functools.cache
def get_triangle(size):
    return np.tril(np.ones((size, size))) / np.prod([size, 1])


def prints_if_debugging(cell, x, h):
    if cell.config.debug:
        print(h, file=sys.stderr)
    return h + x


def uses_local_state(cell, x, h):
    config, parts, total = Config(), {"x": [x]}, 0

    def accumulate(value):
        nonlocal total
        total = total + value * config.leak

    config.leak = 0.5
    parts["x"].append(h)
    for part in (part for part in parts["x"]):
        accumulate(part)
    return total


def matches_on_the_shape(cell, x, h):
    match h:
        case tr.Tensor(shape=(_, 6)):
            return h + x
    return h


def defines_a_class(cell, x, h):
    class Gates:
        update = tr.sigmoid(x)

    return Gates.update * h


def handles_an_exception(cell, x, h):
    try:
        return h + x * cell.scale
    except AttributeError:
        return h - x


softsign = Elementwise(
    "softsign", lambda x: x / (1 + np.abs(x)), lambda g, out, x: g / (1 + abs(x)) ** 2
)
spike = Elementwise(
    "spike",
    lambda x, threshold: (x > threshold).astype(x.dtype),
    lambda g, out, x, threshold: g * np.where(np.abs(x) < 1, 0.3, 0.1) * np.exp(-x * x),
)
clip = Elementwise(
    "clip", lambda x: np.clip(x, -0.25, 0.5), lambda g, out, x: np.where(out == x, g, 0)
)
PURE_STEPS = [
    lambda cell, x, h: clip(h + x),
    lambda cell, x, h: h * cell.get_option("leak") + x * cell.user_dict["leak"],
    lambda cell, x, h: tr.tanh(h + x) if cell.activation is Activation.TANH else h,
    lambda cell, x, h: (
        h * cell.activation.value + x * Activation(2).value * Activation["TANH"].value
    ),
    lambda cell, x, h: h * cell.config.get_scale() + x * cell.config.leak,
    lambda cell, x, h: h * cell.options.leak + x,
    lambda cell, x, h: functools.reduce(operator.mul, [h, x]) + operator.itemgetter(0)([h]),
    lambda cell, x, h: sum(a * b for a, b in itertools.pairwise(itertools.chain([x, h], [x]))),
    lambda cell, x, h: h @ get_triangle(6) + x,
    lambda cell, x, h: h @ np.tril(np.ones((6, 6))) / np.prod(h.shape[1:]) + x,
    lambda cell, x, h: (lambda backend: backend.tanh(h + x))(tr),
    lambda cell, x, h: nn.Dropout(0.5)(h) + np.tanh(x),
    lambda cell, x, h: softsign(h @ cell.W + x),
    lambda cell, x, h: spike(h + x, threshold=0.5) * cell.v + h / 2,
    lambda cell, x, h: h + x * bool(repr(h)),
    prints_if_debugging,
    uses_local_state,
    matches_on_the_shape,
    defines_a_class,
    handles_an_exception,
]


@pytest.mark.parametrize("equation", PURE_STEPS)
def test_a_pure_step_compiles(equation):
    cell = Written(equation)
    cell.activation, cell.config = Activation.TANH, Config()
    cell.options = argparse.Namespace(leak=0.25)
    cell.get_option, cell.user_dict = {"leak": 0.25}.get, collections.UserDict(leak=0.5)
    assert_matches_plain_loop(cell, *create_scan_inputs(cell, 4, 3))


def test_an_overridden_step_is_not_checked():
    class Verbose(Leaky):
        def step(self, x, h):
            print(h)
            return super().step(x, h)

    class Silent(Verbose):
        def step(self, x, h):
            return Leaky.step(self, x, h)

    cell = Silent(3, 4)
    assert_matches_plain_loop(cell, *create_scan_inputs(cell, 4, 3))


def test_a_built_in_step_is_checked_for_what_it_reads():
    class WeightNoise(nn.RNNCell):
        W_a = property(
            lambda self: self.clean * np.random.rand(), lambda self, W: setattr(self, "clean", W)
        )

    with pytest.warns(tr.PlainLoopWarning, match="rand"):
        tr.scan(WeightNoise(2, 3), tr.ones(2, 1, 2))


def test_a_users_primitive_is_never_stale():
    cell = Written(
        lambda cell, x, h: (
            h + Elementwise("scale", lambda x: x * 2, lambda g, *_: g * cell.slope)(x)
        )
    )
    for cell.slope in (0.5, -3.0):
        assert_matches_plain_loop(cell, *create_scan_inputs(cell, 4, 3))


def test_the_repr_of_a_traced_tensor_points_to_the_plain_loop():
    def fail(cell, x, h):
        if "traced" in repr(h):
            raise ValueError(repr(h))
        return h + x

    with pytest.warns(tr.PlainLoopWarning, match=r"shape=\(1, 6\).*pass compiled=False to see"):
        tr.scan(Written(fail), tr.ones(2, 1, 6))


def test_another_thread_may_run_the_same_step_during_tracing(capsys):
    is_tracing, has_printed = threading.Event(), threading.Event()

    def equation(cell, x, h):
        if cell is printing_cell:
            print("step")
        return h + x

    def call_printing_cell():
        is_tracing.wait(30)
        printing_cell(tr.ones(1, 6))
        has_printed.set()

    printing_cell = Written(equation)
    cell = Written(equation)
    thread = threading.Thread(target=call_printing_cell)
    thread.start()
    trace = Tracer.trace

    def trace_then_wait(self, *args):
        result = trace(self, *args)
        is_tracing.set()
        has_printed.wait(30)
        return result

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="error"):
        patch.setattr(Tracer, "trace", trace_then_wait)
        tr.scan(cell, tr.ones(2, 1, 6))
    thread.join()
    assert capsys.readouterr().out == "step\n"


def test_the_check_shares_sys_monitoring_with_other_tools():
    free = [i for i in range(6) if sys.monitoring.get_tool(i) is None]
    cell = Leaky(3, 4)
    try:
        for i in free[1:]:
            sys.monitoring.use_tool_id(i, "a debugger")
        assert_matches_plain_loop(cell, *create_scan_inputs(cell, 2, 2))
        sys.monitoring.use_tool_id(free[0], "a profiler")  # so the check has released it
        with pytest.warns(tr.PlainLoopWarning, match="tool id"):
            tr.scan(cell, tr.ones(2, 1, 3))
    finally:
        for i in free:
            sys.monitoring.free_tool_id(i)
