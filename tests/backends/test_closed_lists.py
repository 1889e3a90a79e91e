"""Every table of every backend covers the closed list that it stands for, and means the same by it."""

from pathlib import Path

import backend_tables
import numpy as np
import pytest

from stepmark.backends.process.calls import ByName
from stepmark.suite.adapter import Setup
from stepmark.suite.graph.nodes import Graph
from stepmark.suite.graph.ops import OPS
from stepmark.suite.graph.taylor import Taylor
from stepmark.suite.spec.formula import FUNCTIONS
from stepmark.suite.spec.layers import LAYERS
from stepmark.suite.spec.network import LOSSES
from stepmark.suite.spec.optimizers import OPTIMIZERS, SCHEDULES
from stepmark.suite.training.quasi_newton import HESSIANS

FIRST_ORDER = [name for name, kind in OPTIMIZERS.items() if not kind.searches_line]
TABLES = {
    "pytorch.ops:RULES": OPS,
    "pytorch.layers:LAYERS": LAYERS,
    "pytorch.layers:LOSSES": LOSSES,
    "pytorch.eager:OPTIMIZERS": FIRST_ORDER,
    "pytorch.updates:UPDATES": FIRST_ORDER,
    "mindspore.ops:RULES": OPS,
    "mindspore.layers:LAYERS": LAYERS,
    "mindspore.layers:LOSSES": LOSSES,
    "mindspore.updates:UPDATES": FIRST_ORDER,
    "reference.optimizer:OPTIMIZERS": FIRST_ORDER,
    "reference.optimizer:SCHEDULERS": SCHEDULES,
}
ELEMENTWISE = [name for name, op in OPS.items() if callable(op.derivative)]
# The constant operands and the attributes of those that take any.
SETTINGS = {"pow": ((1.5,), ()), "leaky_relu": ((), (0.2,)), "elu": ((), (0.7,))}
X = np.random.default_rng(0).uniform(-1.4, 1.4, (50, 1))


def case(op):
    """Its settings, and points where it is defined."""
    constants, attrs = SETTINGS.get(op, ((), ()))
    with np.errstate(invalid="ignore"):
        return constants, attrs, X[np.isfinite(OPS[op].meaning(X, *constants, *attrs))][:, None]


@pytest.fixture(scope="module")
def workers(pool):
    setups = [Setup(name, "eager", "cpu", 1) for name in ("pytorch", "mindspore")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(backend_tables.__file__).parent))
        started = {setup.backend: (pool.start(setup), setup) for setup in setups}
    yield started
    for worker, _ in started.values():
        worker.close()


@pytest.mark.parametrize("table", TABLES)
def test_a_table_covers_its_list(workers, table):
    worker, _ = workers["mindspore" if table.startswith("mindspore") else "pytorch"]
    held, listed = set(worker.call(ByName("backend_tables:keys"), table)), set(TABLES[table])
    assert held == listed, f"{table} lacks {sorted(listed - held)}, and has {sorted(held - listed)} too many"


def test_every_line_search_has_its_hessian():
    assert set(HESSIANS) == set(OPTIMIZERS) - set(FIRST_ORDER)


def test_a_formulas_functions_are_ops_under_numpys_names():
    assert all(OPS[name].meaning is getattr(np, name) for name in FUNCTIONS)


@pytest.mark.parametrize("op", ELEMENTWISE)
def test_an_elementwise_op_means_the_same_in_every_backend(workers, op):
    constants, attrs, x = case(op)
    for worker, setup in workers.values():
        found = worker.call(ByName("backend_tables:apply"), setup, op, constants, attrs, x.astype(np.float32))
        assert found == pytest.approx(OPS[op].meaning(x, *constants, *attrs), rel=2e-5, abs=1e-6), (
            setup.backend
        )


@pytest.mark.parametrize("op", ELEMENTWISE)
def test_an_elementwise_ops_slope_is_the_derivative_of_its_meaning(op):
    constants, attrs, x = case(op)
    z = Graph().input("x", (1,), batched=True)
    slope = Taylor().derivative(z.apply(op, *constants, attrs=attrs), (0,))

    def value(node):
        if node is z or isinstance(node, float):
            return x if node is z else node
        return OPS[node.op].meaning(*map(value, node.args), *node.attrs)

    above, below = (OPS[op].meaning(x + step, *constants, *attrs) for step in (1e-6, -1e-6))
    assert value(slope) + 0 * x == pytest.approx((above - below) / 2e-6, rel=1e-6, abs=1e-8)
