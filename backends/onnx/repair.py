"""Brings an exporter's file to the form that stepmark promises, and lists what had to be changed."""

from collections.abc import Mapping

import onnx
from onnx import TensorProto, helper, numpy_helper

from stepmark.suite.aliases import Array, Shape
from stepmark.suite.measure.exports import Float64Ends
from stepmark.suite.spec.scaling import Scaling


def _free_batch(value: onnx.ValueInfoProto, row_shape: Shape, data_type: int = TensorProto.FLOAT) -> bool:
    """Returns whether the declared shape had to change."""
    wanted = helper.make_tensor_value_info(value.name, data_type, ["batch", *row_shape]).type
    changed = value.type != wanted
    value.type.CopyFrom(wanted)
    return changed


def _rename_inside(graph: onnx.GraphProto, name: str, inner: str) -> None:
    """Cuts an input or an output off the graph."""
    for node in graph.node:
        for tensors in (node.input, node.output):
            tensors[:] = [inner if each == name else each for each in tensors]
    for value in graph.value_info:
        if value.name == name:
            value.name = inner


def repair(
    model: onnx.ModelProto, x: Array, row_shapes: Mapping[str, Shape], stand_ins: Mapping[str, str]
) -> list[str]:
    """`row_shapes` has each output's shape without the batch axis, by name and in order."""
    graph, repairs = model.graph, []
    for node in graph.node:
        if node.op_type in stand_ins:
            node.op_type = stand_ins[node.op_type]
            repairs.append(f"wrote {node.op_type}, which the exporter lacks")
        # These hold stack traces, with the paths of the machine that exported.
        del node.metadata_props[:]
        node.doc_string = ""
    if [output.name for output in graph.output] != list(row_shapes):
        repairs.append("named the outputs")
        for output, name in zip(graph.output, row_shapes, strict=True):
            if output.name != name:
                graph.node.append(helper.make_node("Identity", [output.name], [name]))
                output.name = name
    x_type = TensorProto.INT64 if x.dtype.kind == "i" else TensorProto.FLOAT
    if x_type == TensorProto.INT64 and (written := graph.input[0].type.tensor_type).elem_type != x_type:
        repairs.append("made x int64")
        _rename_inside(graph, "x", "x.narrow")
        graph.node.insert(0, helper.make_node("Cast", ["x"], ["x.narrow"], to=written.elem_type))
        written.elem_type = x_type
    changed = [
        _free_batch(graph.input[0], x.shape[1:], x_type),
        *(_free_batch(y, row_shapes[y.name]) for y in graph.output),
    ]
    if any(changed):
        repairs.append("freed the batch axis")
        del graph.value_info[:]
    del graph.metadata_props[:]
    return list(dict.fromkeys(repairs))


def add_float64_ends(graph: onnx.GraphProto, ends: Float64Ends) -> list[str]:
    """Done here, since not every framework computes in float64, or exports it."""
    node, before, after = helper.make_node, [], []
    if ends.before:
        mean, deviation, inner = _make_float64(graph, graph.input[0], ends.before)
        before = [
            node("Sub", ["x", mean], ["x.centred"]),
            node("Div", ["x.centred", deviation], ["x.scaled"]),
            node("Cast", ["x.scaled"], [inner], to=TensorProto.FLOAT),
        ]
    if ends.after:
        mean, deviation, inner = _make_float64(graph, graph.output[0], ends.after)
        after = [
            node("Cast", [inner], ["y.scaled"], to=TensorProto.DOUBLE),
            node("Mul", ["y.scaled", deviation], ["y.centred"]),
            node("Add", ["y.centred", mean], ["y"]),
        ]
    for place, first in enumerate(before):
        graph.node.insert(place, first)
    graph.node.extend(after)
    return [f"scaled {name} in float64" for name, nodes in (("x", before), ("y", after)) if nodes]


def _make_float64(graph: onnx.GraphProto, end: onnx.ValueInfoProto, scaling: Scaling) -> list[str]:
    """Cuts an end off the graph. Returns the names of its mean, its deviation and the tensor that it was."""
    mean, deviation, inner = names = [f"{end.name}.{part}" for part in ("mean", "deviation", "float32")]
    graph.initializer.extend(
        map(numpy_helper.from_array, (scaling.mean, scaling.deviation), (mean, deviation))
    )
    _rename_inside(graph, end.name, inner)
    end.type.tensor_type.elem_type = TensorProto.DOUBLE
    return names
