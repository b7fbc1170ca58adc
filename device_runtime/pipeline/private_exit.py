"""The way out for an update under differential privacy.

Whether training fails can depend on the data. So whatever goes wrong, a noised update leaves, in an ordinary reply.
"""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from device_runtime.pipeline.gate import Gate, describe
from device_runtime.pipeline.interfaces import DXO, Context, DataKind, Filter, Signal
from device_runtime.pipeline.steps import Aborted, apply_filter
from device_runtime.privacy import DPFilter
from device_runtime.privacy.ledger import Ledger

_log = logging.getLogger(__name__)


class PrivateExit:
    """The out filters, of which at least one is a DPFilter."""

    def __init__(self, gate: Gate, config_filters: Sequence[Filter], app_filters: Sequence[Filter]) -> None:
        self._gate, self._config_filters, self._app_filters = gate, config_filters, app_filters
        self._mechanisms = [each for each in (*config_filters, *app_filters) if isinstance(each, DPFilter)]
        # An update that passes through the config's and the app's is at least as private as the noisier makes it.
        self.terms = min((each.terms for each in self._mechanisms), key=lambda terms: terms.cost)
        self._warned: set[str] = set()

    def charge(self, ledger: Ledger) -> Ledger | None:
        """The ledger after one more release, or None if that would overspend."""
        charged = ledger.charge(self.terms.cost)
        return charged if all(each.terms.allows(charged) for each in self._mechanisms) else None

    def release(self, train: Callable[[], DXO], ctx: Context, abort_signal: Signal) -> DXO:
        """Run `train` and the filters. The result has passed the gate's check of its tensors."""
        output = self._or_zeros(train, {})
        is_sealed = False
        for component in self._config_filters:
            if is_sealed:
                output = self._show_sealed(component, output, ctx, abort_signal)
            else:
                output = self._filter(component, output, ctx, abort_signal)
                is_sealed = isinstance(component, DPFilter)
        try:
            for component in self._app_filters:
                if isinstance(component, DPFilter):
                    output = self._filter(component, output, ctx, abort_signal)
                else:
                    output = apply_filter(component, output, ctx, abort_signal)
            return DXO(output.kind, self._gate.tensors(output), output.meta)
        except Exception as error:
            # The app's filter may be there to hold something back, so what it was given must not leave either.
            output = self._zeros_after(error, {})
            for mechanism in self._mechanisms:
                output = mechanism.filter(output, ctx, abort_signal)
            return output

    def _filter(self, component: Filter, output: DXO, ctx: Context, abort_signal: Signal) -> DXO:
        if not isinstance(component, DPFilter):
            return self._or_zeros(lambda: apply_filter(component, output, ctx, abort_signal), output.meta)
        # The gate goes first too: a stray or missing tensor would change the clipping, or the shape of the reply.
        update = self._or_zeros(lambda: DXO(output.kind, self._gate.tensors(output), output.meta), output.meta)
        return component.filter(update, ctx, abort_signal)

    def _show_sealed(self, component: Filter, sealed: DXO, ctx: Context, abort_signal: Signal) -> DXO:
        """A config's filter after the noise works on a copy, and only what it does to `meta` is kept."""
        name = type(component).__name__
        copy = DXO(sealed.kind, {key: tensor.copy() for key, tensor in sealed.data.items()}, sealed.meta)
        try:
            shown = apply_filter(component, copy, ctx, abort_signal)
            if not all(np.array_equal(shown.data.get(key, ()), tensor) for key, tensor in sealed.data.items()):
                self._warn_once(name, f"{name} cannot change an update that Filter.DP has sealed; list it before that")
        except Aborted:
            return sealed
        except Exception as error:
            self._warn_once(name, f"{name} failed after Filter.DP, and was passed over: {describe(error)}")
            return sealed
        return DXO(sealed.kind, sealed.data, shown.meta)

    def _or_zeros(self, step: Callable[[], DXO], meta: dict[str, object]) -> DXO:
        try:
            return step()
        except Exception as error:
            return self._zeros_after(error, meta)

    def _zeros_after(self, error: Exception, meta: dict[str, object]) -> DXO:
        # The host will never hear of it, so this log is the only place to learn that a job is training on nothing.
        if not isinstance(error, Aborted):
            self._warn_once("failure", f"a task failed, so Filter.DP sent noised zeros: {describe(error)}")
        return DXO(DataKind.WEIGHT_DIFF, self._gate.zeros(), meta)

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            _log.warning("%s", message)
