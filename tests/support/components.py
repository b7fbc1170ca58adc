"""Components made from a function, as an app or a plugin might write them."""

from device_runtime import DXO, EventHandler, Executor, Filter, Transform


class Calls(Filter, Executor, Transform):
    """Gives its DXO or its batch to a function, and passes on what that returns."""

    def __init__(self, function):
        self.function = function

    def filter(self, data, ctx, abort_signal):
        return self.function(data)

    execute = transform = filter


class Recorder(EventHandler):
    """Keeps every event, and fires the abort signal at the first of type `abort_at`."""

    def __init__(self, abort_at=None):
        self.events, self.abort_at = [], abort_at

    def handle_event(self, event_type, event_data, ctx, abort_signal):
        self.events.append((event_type, event_data))
        self.ctx = ctx
        if event_type == self.abort_at:
            abort_signal.trigger()

    @property
    def steps(self):
        return [data for event_type, data in self.events if event_type == "loss_generated"]


def on_tensors(function):
    return Calls(lambda dxo: DXO(dxo.kind, {name: function(tensor) for name, tensor in dxo.data.items()}, dxo.meta))


def with_meta(**meta):
    return Calls(lambda dxo: DXO(dxo.kind, dxo.data, dxo.meta | meta))


def fail(_):
    raise RuntimeError("row 7 is secret")
