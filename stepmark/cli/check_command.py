"""stepmark check"""

from collections.abc import Sequence

from stepmark.suite.spec import Spec
from stepmark.suite.spec.sources import Equation, FormulaData, RandomData
from stepmark.suite.storage.model_record import model_record


def _columns(spec: Spec) -> tuple[Sequence[str], Sequence[str]]:
    data = spec.data
    if isinstance(data, Equation):
        return data.variables, data.unknowns
    if isinstance(data, FormulaData):
        return list(data.inputs), list(data.outputs)
    if isinstance(data, RandomData):
        return (), ()
    return data.input_names, data.output_names


def check(specs: Sequence[Spec]) -> None:
    for spec in specs:
        model = model_record(spec)
        print(f"{spec.name}: {spec.description}" if spec.description else spec.name)
        print(f"  data     {model.data}")
        for label, names in zip(("inputs", "outputs"), _columns(spec), strict=True):
            if names:
                more = f", ... ({len(names):,})" if len(names) > 20 else ""
                print(f"  {label:<8} {', '.join(names[:20])}{more}")
        stages = (f"{stage.steps:,} steps of {stage.optimizer}" for stage in spec.stages)
        print(f"  training {', then '.join(stages)}")
        for metric, bound in spec.target.items():
            print(f"  target   {metric} {'>=' if metric == 'accuracy' else '<='} {bound:g}")
        rows = [("layer", "type", "output shape", "parameters"), ("", "input", str(model.input_shape), "")]
        rows += [(row.position, row.type, str(row.shape), f"{row.parameters:,}") for row in model.layers]
        rows.append(("", "total", "", f"{spec.network.size:,}"))
        first, second = (
            max(least, *(len(row[column]) for row in rows)) for column, least in enumerate((8, 18))
        )
        for position, kind, shape, parameters in rows:
            print(f"  {position:<{first}} {kind:<{second}} {shape:<18} {parameters:>11}".rstrip())
        print(f"  ok (hash {spec.hash})\n")
