from pathlib import Path

from device_runtime.console.session import tell, working
from edge_sdk import api
from edge_sdk.cli.options import AsJson, Overrides, Overwrite, RunFolder
from edge_sdk.cli.summary import conclude_run
from edge_sdk.extras import require_host


def demo(
    out: RunFolder = Path("runs/demo"),
    overwrite: Overwrite = False,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Train a digit reader across emulated phones, with no set-up."""
    with working():
        require_host()
        from edge_sdk.starters import digits

        tell("Training on scikit-learn's handwritten digits. The images are real; the split into devices is synthetic.")
        result = api.emulate(api.load(digits.JOB, {"data": digits.data()}, overrides), out, overwrite=overwrite)
    conclude_run(result, overwrite=overwrite, as_json=as_json)
