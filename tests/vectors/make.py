"""Write the golden vectors in clients/vectors: python -m tests.vectors.make

No answer comes from a client. Each module says where its own come from.
"""

from tests.vectors import (
    analytics,
    bundles,
    columns,
    compression,
    eligibility,
    examples,
    graphs,
    keys,
    metrics,
    plans,
    privacy,
    secure_sums,
    sequences,
    synthetic,
    tasks,
    transforms,
    wire,
)
from tests.vectors.notation import write


def make():
    write("links", wire.links())
    write("answers", wire.answers())
    write("safetensors", wire.tensor_files())
    write("bundles", bundles.make())
    write("keys", keys.make())
    write("graphs", graphs.make())
    write("synthetic", synthetic.make())
    write("plans", plans.make())
    write("examples", examples.make())
    write("columns", columns.make())
    write("transforms", transforms.make())
    write("mechanism", privacy.mechanism())
    write("accounting", privacy.accounting())
    write("secure_sums", secure_sums.make())
    write("compression", compression.make())
    write("metrics", metrics.make())
    write("eligibility", eligibility.make())
    write("sequences", sequences.make())
    write("analytics", analytics.make())
    write("tasks", tasks.make())


if __name__ == "__main__":
    make()
