from device_runtime.errors import EdgeError


class JobError(EdgeError):
    """A mistake in a job, or in a file of code that it names."""
