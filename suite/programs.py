"""A spec as straight-line programs: its loss, its exported model, and the probes that parity reads."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial

from stepmark.suite.aliases import Array, Formula
from stepmark.suite.graph.nodes import FUNCTIONS, Constant, Graph, Node, Value, ancestors
from stepmark.suite.graph.taylor import Taylor
from stepmark.suite.spec import Spec
from stepmark.suite.spec.formula import derivatives, evaluate, solution
from stepmark.suite.spec.layers import Purpose
from stepmark.suite.spec.network import INPUT
from stepmark.suite.spec.problem import Problem
from stepmark.suite.spec.sources import Equation, Term


@dataclass(frozen=True, eq=False)
class Program:
    """Inputs are named "x", "y", a weight's name, "<layer>.mask" or "native_dropout".

    Dropout is `native(x) * native_dropout + x * mask`, so that one graph serves for parity and for training.
    """

    outputs: Mapping[str, Node]

    @cached_property
    def nodes(self) -> list[Node]:
        return ancestors(self.outputs.values())

    @cached_property
    def inputs(self) -> list[str]:
        return [node.attrs[0] for node in self.nodes if node.op == "input"]


def _take(matrix: Node, rows: slice | None) -> Node:
    return matrix.apply("rows", attrs=(rows.start, rows.stop)) if rows else matrix


class _Builder:
    def __init__(self, spec: Spec, training: bool) -> None:
        self.spec, self.graph = spec, Graph()
        self._purpose: Purpose = "taylor" if spec.equation else "training" if training else "evaluation"
        self.x = self.graph.input(INPUT, spec.network.in_shape, batched=True)
        self.layer_outputs: dict[str, Node] = {}

    def forward(self, h: Node) -> Node:
        network = self.spec.network.in_mode(self._purpose == "training")
        layers = {layer.name: partial(layer.ops, self.graph, self._purpose) for layer in network}
        return network.forward(h, layers, self.layer_outputs)

    def whole(self, value: Value, rows: slice | None = None) -> Node:
        """A value with a row for each input row. Adding to x * 0 leaves the batch size free in an export."""
        if isinstance(value, Node) and value.batched:
            return value
        return _take(self.x, rows).apply("column", attrs=(0,)).apply("mul", 0.0).apply("add", value)


class _EquationBuilder(_Builder):
    """All points go through the network together; each term then takes its own rows."""

    def __init__(self, spec: Spec, equation: Equation) -> None:
        super().__init__(spec, training=False)
        self.equation = equation
        self._taylor = Taylor()
        self._outputs = self.forward(self.x)

    def value(self, formula: Formula, rows: slice | None = None) -> Value:
        def columns(matrix: Node, count: int) -> list[Node]:
            part = _take(matrix, rows)
            return [part] if count == 1 else [part.apply("column", attrs=(i,)) for i in range(count)]

        variables, unknowns = self.equation.variables, self.equation.unknowns
        point, outputs = columns(self.x, len(variables)), columns(self._outputs, len(unknowns))
        return evaluate(
            formula,
            solution(self.equation, point, outputs, FUNCTIONS),
            FUNCTIONS,
            lambda value, by: self._taylor.derivative(value, tuple(map(variables.index, by))),
        )

    def residuals(self, term: Term, rows: slice) -> list[Value]:
        if not term.periodic:
            return [
                self.value(formula, rows if len(self.equation.terms) > 1 else None)
                for formula in term.residuals
            ]
        middle = (rows.start + rows.stop) // 2
        low, high = slice(rows.start, middle), slice(middle, rows.stop)
        return [self.value(formula, low) - self.value(formula, high) for formula in term.residuals]

    def loss(self, first_term: int = 0) -> Node:
        total: Value = 0.0
        for term, rows in self.equation.spans[first_term:]:
            for weight, residual in zip(term.weights, self.residuals(term, rows), strict=True):
                total = total + self.whole(residual).apply("mean_square") * weight
        assert isinstance(total, Node)
        return total


def loss_program(spec: Spec) -> Program:
    if spec.equation:
        return Program({"loss": _EquationBuilder(spec, spec.equation).loss()})
    builder = _Builder(spec, training=True)
    output = builder.forward(builder.x)
    y = builder.graph.input("y", () if spec.loss == "cross_entropy" else output.shape, batched=True)
    if spec.loss == "cross_entropy" and len(output.shape) > 1:
        output, y = _by_position(output, y, spec.class_axis)
    return Program({"loss": output.apply(spec.loss, y)})


def _by_position(logits: Node, labels: Node, class_axis: int) -> tuple[Node, Node]:
    """Each position that has a label becomes a row."""
    graph, classes, rank = logits.graph, logits.shape[class_axis - 1], len(logits.shape) + 1
    if class_axis != rank - 1:
        logits = graph.shaped("permute", (logits,), ((0, *range(2, rank), 1),), ())
    rows = graph.shaped("reshape", (logits,), ((-1, classes),), (classes,))
    return rows, graph.shaped("reshape", (labels,), ((-1,),), ())


def conditions_program(spec: Spec) -> Program:
    """The part of an equation's loss that comes from its conditions."""
    assert spec.equation
    return Program({"loss": _EquationBuilder(spec, spec.equation).loss(first_term=1)})


def layers_program(spec: Spec, training: bool) -> Program:
    """Every layer's output, as "<layer>.output"."""
    builder = _Builder(spec, training)
    builder.forward(builder.x)
    return Program(builder.layer_outputs)


def probed_formulas(equation: Equation) -> list[tuple[str, Formula, slice]]:
    """Each term's derivatives and residuals, with a label and the rows that they are read on."""
    return [
        (f"{name} in {term.label}", formula, rows)
        for term, rows in equation.spans
        for name, formula in (
            *derivatives(term.residuals).items(),
            *((f"residual {number}", formula) for number, formula in enumerate(term.residuals, 1)),
        )
    ]


def probe_program(spec: Spec) -> Program:
    """Everything on the way to the loss that parity looks at."""
    if not spec.equation:
        return layers_program(spec, training=True)
    builder = _EquationBuilder(spec, spec.equation)
    probes = probed_formulas(spec.equation)
    columns = {label: builder.whole(builder.value(formula, rows), rows) for label, formula, rows in probes}
    return Program(builder.layer_outputs | columns)


def network_program(spec: Spec) -> Program:
    """The bare network in evaluation mode."""
    builder = _Builder(spec, training=False)
    return Program({"y": builder.forward(builder.x)})


def formulas_program(spec: Spec, formulas: Mapping[str, Formula]) -> Program:
    """A column for each formula of an equation's variables, unknowns and derivatives."""
    assert spec.equation
    builder = _EquationBuilder(spec, spec.equation)
    return Program({name: builder.whole(builder.value(formula)) for name, formula in formulas.items()})


def unknown_formulas(equation: Equation) -> dict[str, Formula]:
    return {name: ("name", name) for name in equation.unknowns}


def model_program(problem: Problem) -> Program:
    """The model as users deploy it: "x" to "y" in their units, with scaling and transforms inside.

    Programs are float32, so a float64 scaling is left out, and goes around the program.
    """
    spec = problem.spec
    if spec.equation:
        first, *others = formulas_program(spec, unknown_formulas(spec.equation)).outputs.values()
        for column in others:
            first = first.apply("beside", column)
        return Program({"y": first})
    builder = _Builder(spec, training=False)
    h = builder.x
    if (scaling := problem.input_scaling) and not scaling.is_float64:
        h = _by_column("div", _by_column("sub", h, scaling.mean), scaling.deviation)
    h = builder.forward(h)
    if (scaling := problem.output_scaling) and not scaling.is_float64:
        h = _by_column("add", _by_column("mul", h, scaling.deviation), scaling.mean)
    return Program({"y": h})


def _by_column(op: str, h: Node, numbers: Array) -> Node:
    """`numbers` has the rank of `h`, and a number for each column or channel."""
    if numbers.ndim == 2:
        return h.apply(op, h.graph.row(numbers.flat))
    return h.graph.shaped(op, (h, h.graph.constant(Constant(numbers.astype(float)))), (), h.shape)
