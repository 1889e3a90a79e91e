"""A spec in the words of the results."""

from math import prod

from stepmark.suite.records.results import LayerRow, Model
from stepmark.suite.spec import Spec
from stepmark.suite.spec.sources import Equation, FormulaData


def _data_summary(spec: Spec) -> str:
    data = spec.data
    if isinstance(data, Equation):
        inner = data.terms[0].points
        return f"{inner:,} points, and {data.training_rows - inner:,} for conditions"
    source = "formulas" if isinstance(data, FormulaData) else data.source
    return f"{source}, {data.training_rows:,} training rows"


def model_record(spec: Spec) -> Model:
    layers = [
        LayerRow(layer.position, layer.type, list(layer.out_shape), sum(map(prod, layer.parameters.values())))
        for layer in sorted(spec.network, key=lambda layer: [int(part) for part in layer.position.split(".")])
    ]
    facts = (spec.name, spec.description, _data_summary(spec), spec.full, spec.loss, spec.metric)
    return Model(*facts, dict(spec.target), spec.steps, list(spec.network.in_shape), layers)
