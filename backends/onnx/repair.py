"""Brings an exporter's file to the form that stepmark promises, and lists what had to be changed."""

from collections.abc import Mapping, Sequence

import onnx
from onnx import helper


def _free_batch(value: onnx.ValueInfoProto, widths: Sequence[int]) -> bool:
    """Returns whether the declared shape had to change."""
    wanted = helper.make_tensor_value_info(value.name, onnx.TensorProto.FLOAT, ["batch", *widths]).type
    changed = value.type != wanted
    value.type.CopyFrom(wanted)
    return changed


def repair(
    model: onnx.ModelProto, in_shape: Sequence[int], widths: Mapping[str, int], stand_ins: Mapping[str, str]
) -> list[str]:
    """`widths` has the columns of each output, by name and in order."""
    graph, repairs = model.graph, []
    for node in graph.node:
        if node.op_type in stand_ins:
            node.op_type = stand_ins[node.op_type]
            repairs.append(f"wrote {node.op_type}, which the exporter lacks")
        # These hold stack traces, with the paths of the machine that exported.
        del node.metadata_props[:]
        node.doc_string = ""
    if [output.name for output in graph.output] != list(widths):
        repairs.append("named the outputs")
        for output, name in zip(graph.output, widths, strict=True):
            if output.name != name:
                graph.node.append(helper.make_node("Identity", [output.name], [name]))
                output.name = name
    changed = [
        _free_batch(graph.input[0], in_shape),
        *(_free_batch(y, [widths[y.name]]) for y in graph.output),
    ]
    if any(changed):
        repairs.append("freed the batch axis")
        del graph.value_info[:]
    del graph.metadata_props[:]
    return list(dict.fromkeys(repairs))
