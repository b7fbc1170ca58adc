"""Running the user's own code, to build the job's model and to load its objective and its plugins.

A file is run afresh each time, and what it imports from beside it is forgotten afterwards, so that two jobs never share
a module. Whatever the code raises becomes one message that names the user's line.
"""

from __future__ import annotations

import copy
import hashlib
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from device_runtime.config.plugins import PluginFailed
from device_runtime.errors import fault_in, is_library, suggest
from device_runtime.files import open_file
from edge_sdk.job.conflicts import check_own_parts
from edge_sdk.job.documents import read_document
from edge_sdk.job.settings import Job, JobError, Plugin, is_described, naming

if TYPE_CHECKING:
    from torch import nn


def build_model(job: Job) -> nn.Module:
    """Run the job's `model` under its seed, leaving the caller's random numbers as they were."""
    with _UserFiles(job) as files:
        return _build(job, files)


def build_with_objective(job: Job) -> tuple[nn.Module, Any]:
    """Return the job's model and its objective. A file that holds both is run once, so that they share its globals."""
    with _UserFiles(job) as files:
        model = _build(job, files)
        return model, job.objective if job.objective == "model" else files.find("objective", job.objective)


def check_model_args(job: Job) -> None:
    """Refuse `model.args` that the build does not take, without building the model."""
    if is_described(job.model.build):
        return
    with _UserFiles(job) as files:
        build = files.find("model", job.model.build)
    try:
        signature = inspect.signature(build)
    except (TypeError, ValueError):  # Only a call can tell.
        return
    if not any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values()):
        for name in sorted(job.model.args.keys() - signature.parameters.keys()):
            fix = suggest(name, signature.parameters) if signature.parameters else "it takes none"
            raise JobError(f"{job.origin}: model.args: {_definition(build)} has no argument {name!r}; {fix}")


class _UserFiles(ExitStack):
    """The files of code that a job names, which can import their siblings until the block ends."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job, self._modules = job, dict[str, ModuleType]()

    def find(self, key: str, value: Any) -> Any:
        """Return what the job's `key` names as `file.py:name`, or else its value as it is."""
        from exporters.models.isolation import seeded

        if not isinstance(value, str):
            return value
        source, _, name = value.rpartition(":")
        with blamed(f"{self._job.origin}: {key}", source), seeded(self._job.seed):
            if source not in self._modules:
                self._modules[source] = self.enter_context(imported(source))
            return _attribute(self._modules[source], name, source)


def _build(job: Job, files: _UserFiles) -> nn.Module:
    from exporters.models.isolation import seeded

    context = f"{job.origin}: model"
    if is_described(job.model.build):
        return _rebuild(job, context)
    build = files.find("model", job.model.build)
    # The seed is set again, since a module draws numbers only the first time that it is imported.
    with blamed(context, _definition(build)), seeded(job.seed):
        return _with_plugins(_call(build, job.model.args), job)


def _rebuild(job: Job, context: str) -> nn.Module:
    """Build the model from its description."""
    from exporters.descriptions.catalog import DescriptionError
    from exporters.descriptions.rebuilding import rebuild_model
    from exporters.models.isolation import seeded

    source, components = job.model.build, load_plugins(job.plugins)
    origin = source if isinstance(source, str) else "the description"
    with blamed(context, origin), seeded(job.seed):
        if job.model.args:
            raise JobError("args cannot be given to a description, which holds its own; remove them")
        try:
            return rebuild_model(read_document(Path(source)).value if isinstance(source, str) else source, components)
        except DescriptionError as error:
            raise JobError(f"{origin}: {error}") from None


def _with_plugins(model: nn.Module, job: Job) -> nn.Module:
    """Return the model or, if it has any CustModel, a copy in which each has found its class."""
    from exporters.descriptions.layers import CustModel

    if not any(isinstance(layer, CustModel) for layer in model.modules()):
        return model
    model, components = copy.deepcopy(model), load_plugins(job.plugins)
    for layer in list(model.modules()):
        if isinstance(layer, CustModel):
            layer.init_model(components)
    return model


def _attribute(owner: Any, dotted_name: str, source: str) -> Any:
    for name in dotted_name.split("."):
        if not hasattr(owner, name):
            known = [key for key in dir(owner) if not key.startswith("_") and callable(getattr(owner, key, None))]
            raise JobError(f"{source} defines no {name!r}; {suggest(name, known) if known else 'define it'}")
        owner = getattr(owner, name)
    return owner


def _call(build: Any, args: dict[str, Any]) -> nn.Module:
    from torch import nn

    if isinstance(build, nn.Module):
        if args:
            raise JobError("args cannot be given to a model that is already built; remove them, or name a function")
        return build
    model = build(**args)
    if not isinstance(model, nn.Module):
        returned = "nothing" if model is None else f"a {type(model).__name__}"
        raise JobError(f"{_definition(build)}: the build returned {returned}; return a torch.nn.Module")
    return model


def _definition(build: Any) -> str:
    """Return where a function or class is defined, for a message."""
    code = getattr(build.__init__ if inspect.isclass(build) else build, "__code__", None)
    return f"{code.co_filename}, line {code.co_firstlineno}" if code else f"{build!r:.60}"


def load_plugins(plugins: Sequence[Plugin]) -> dict[str, type]:
    """Return every plugin's COMPONENTS in one dict of type name to class. Each process runs the files for itself."""
    components: dict[str, type] = {}
    owners: dict[str, str] = {}
    for index, plugin in enumerate(plugins):
        origin = plugin if isinstance(plugin, str) else f"plugins[{index}]"
        for name, component in _components_of(plugin, origin).items():
            if not isinstance(name, str) or not isinstance(component, type):
                raise JobError(
                    f"{origin}: COMPONENTS has {name!r}: {component!r:.60}; "
                    'map each type name to a class, as in {"Transform.blur": Blur}'
                )
            if owners.setdefault(name, origin) != origin:
                raise JobError(f"{origin}: the type {name!r} is also in {owners[name]}; rename one")
            components[name] = component
    return components


def components_for(job: Job) -> dict[str, type]:
    """Load the job's plugins, and check that they hold the server optimizer and the aggregator that it names."""
    components = load_plugins(job.plugins)
    with naming(job.origin):
        check_own_parts(job.federation, components)
    return components


def _components_of(plugin: Plugin, origin: str) -> Mapping[Any, Any]:
    if not isinstance(plugin, str):
        return plugin
    with blamed("plugins", origin), imported(plugin) as module:
        components = getattr(module, "COMPONENTS", None)
    if not isinstance(components, Mapping):
        raise JobError(f"{origin} has no COMPONENTS; add a dict of type name to class")
    return components


@contextmanager
def blamed(context: str, fallback: str) -> Iterator[None]:
    """Turn whatever the user's code raises into one message, at its own line or else at `fallback`."""
    try:
        yield
    except PluginFailed:  # Its message already names the user's line.
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, JobError):
            raise JobError(f"{context}: {error}") from error.__cause__
        raise JobError(f"{context}: {fault_in(error, fallback)}") from error


@contextmanager
def imported(source: str) -> Iterator[ModuleType]:
    """Yield an installed module, or a `.py` file run afresh, which can import its siblings until the block ends."""
    if not source.endswith(".py"):
        yield importlib.import_module(source)
        return
    path = Path(source)
    with open_file(path, JobError) as file:
        code = compile(file.read(), source, "exec", dont_inherit=True)
    root = import_root(path)
    # Dataclasses look their module up by name. The hash keeps two files of one name apart.
    module = ModuleType(f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}")
    module.__file__, module.__package__ = source, ".".join(path.parent.relative_to(root).parts)
    sys.modules[module.__name__] = module
    with _private_imports([str(path.parent), str(root)]):
        exec(code, vars(module))
        yield module


def import_root(script: Path) -> Path:
    """Return the folder above the outermost package that holds `script`, or else the script's own folder."""
    return next((folder for folder in script.parents if not (folder / "__init__.py").exists()), script.parent)


@contextmanager
def _private_imports(folders: list[str]) -> Iterator[None]:
    """Let `folders` supply modules for a while, unmixed with namesakes that another job or the caller imported."""
    importlib.invalidate_caches()
    names = {module.name for module in pkgutil.iter_modules(folders)}
    names |= {entry.name for folder in folders for entry in Path(folder).glob("*/") if entry.name.isidentifier()}
    hidden = _forget(names)
    # Bytecode is trusted by size and by the second, so it would hide a quick edit.
    wrote_no_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    sys.path[:0] = folders
    try:
        yield
    finally:
        _forget(names)
        sys.modules.update(hidden)
        sys.dont_write_bytecode = wrote_no_bytecode
        for folder in folders:
            if folder in sys.path:
                sys.path.remove(folder)


def _forget(names: set[str]) -> dict[str, ModuleType]:
    """Take the user's modules of these names, and their submodules, out of `sys.modules`."""
    theirs = {name for name in names - {"__main__"} if name in sys.modules and _is_users(sys.modules[name])}
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in theirs}


def _is_users(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
    return file is not None and not is_library(file)
