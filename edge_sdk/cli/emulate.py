from device_runtime.console.session import working
from edge_sdk import api
from edge_sdk.cli.options import AsJson, JobFile, Overrides, Overwrite, RunFolder
from edge_sdk.cli.summary import conclude_run


def emulate(
    job: JobFile, out: RunFolder, overwrite: Overwrite = False, overrides: Overrides = None, as_json: AsJson = False
) -> None:
    """Train a job on emulated devices, on this machine."""
    with working():
        result = api.emulate(api.load(job, {}, overrides), out, overwrite=overwrite)
    conclude_run(result, overwrite=overwrite, as_json=as_json)
