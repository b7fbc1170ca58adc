"""An evaluation that gives, in place of every class's score, the few numbers that the metrics would take from them.

This is `device_runtime.metrics.metric.summarise`, in operations that `slicing.py` can take in slices.
"""

from device_runtime.metrics.metric import RANK, judged
from device_runtime.specs import Label
from exporters import ir
from exporters.ir import Graph, Value
from exporters.ir.batch import named_shape
from exporters.tracing.arrays import TracedArray
from exporters.tracing.step import Trace


def prediction_of(evaluation: Trace) -> Value | None:
    outputs = zip(evaluation.outputs, evaluation.graph.outputs, strict=True)
    return next((value for slot, value in outputs if slot.role == "prediction"), None)


def summarised(evaluation: Trace, label: Label, columns: int) -> Trace | None:
    """Return the evaluation with a summary of so many `columns`, if it scores the classes of each target."""
    predictions, inputs = prediction_of(evaluation), zip(evaluation.inputs, evaluation.graph.inputs, strict=True)
    targets = next(value for slot, value in inputs if slot.role == "label")
    if not predictions or predictions.rank <= label.class_axis:
        return None
    scores, last = ir.move_axis(predictions, label.class_axis, -1), predictions.rank - 1
    if scores.shape != (*targets.shape, label.class_count):
        return None
    classes = scores.shape[last]
    truth = ir.unsqueeze(judged(label, TracedArray(targets))[0].value, last)  # type: ignore[arg-type, attr-defined]
    log_p = ir.elementwise("maximum", ir.gather(ir.scan("log_softmax", scores, last), truth, last), -3e38)
    parts = [(ir.argmax(scores, last) + 0.5) / classes, log_p]
    if columns > RANK:
        own, is_later = ir.gather(scores, truth, last), truth <= ir.along(ir.arange(classes), last, scores.rank)
        beaten = ir.elementwise(
            "or", scores < own, ir.elementwise("and", ir.elementwise("equal", scores, own), is_later)
        )
        parts.append((classes + 0.5 - ir.total(ir.cast(beaten, "float32"), [last])) / classes)
    summary, shape = ir.concat(parts, last), (*named_shape(targets.shape), columns)
    values = tuple(summary if value is predictions else value for value in evaluation.graph.outputs)
    slots = tuple(slot.replace(shape=shape) if slot.role == "prediction" else slot for slot in evaluation.outputs)
    return Trace(Graph(evaluation.graph.inputs, values), evaluation.inputs, slots)
