"""A spec in the words of the results."""

from math import prod

from stepmark.suite.loading.stages import VIEWS
from stepmark.suite.records.results import LayerRow, Model
from stepmark.suite.spec import Spec
from stepmark.suite.spec.sources import Equation, FormulaData, RandomData


def _data_summary(spec: Spec) -> str:
    data = spec.data
    if isinstance(data, Equation):
        inner = data.terms[0].points
        return f"{inner:,} points, and {data.training_rows - inner:,} for conditions"
    if isinstance(data, RandomData):
        return f"random, {data.rows:,} training rows"
    source = "formulas" if isinstance(data, FormulaData) else data.source
    return f"{source}, {data.training_rows:,} training rows"


def _layer_rows(spec: Spec) -> list[LayerRow]:
    """A parameter counts at the first layer that uses it."""
    layers = list(spec.network)
    if not spec.module:
        layers.sort(key=lambda layer: [int(part) for part in layer.position.split(".")])
    rows, uncounted = [], spec.network.parameters
    for layer in layers:
        count = sum(prod(uncounted.pop(name)) for name in layer.parameters if name in uncounted)
        if count or layer.type not in VIEWS or layer is layers[-1]:
            rows.append(LayerRow(layer.position, layer.type, list(layer.out_shape), count))
    return rows


def model_record(spec: Spec) -> Model:
    facts = (spec.name, spec.description, _data_summary(spec), spec.full, spec.loss, spec.metric)
    return Model(
        *facts,
        dict(spec.target),
        spec.steps,
        list(spec.network.in_shape),
        _layer_rows(spec),
        random_data=isinstance(spec.data, RandomData),
    )
