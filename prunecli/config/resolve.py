"""From a call's keywords and the spec file to the one Config that travels with the call."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from prunecli.config.schema import (
    COMMANDS,
    GRAPH_OPTIONS,
    ONNX_OPTIONS,
    SLIM_TARGETS,
    DataSpec,
    ExportSpec,
    FinetuneSpec,
    ModelSpec,
    PageOptions,
    ReportSpec,
    Section,
    Selection,
    Settings,
    SlimSpec,
    SparsifySpec,
    Spec,
    TrainingOptions,
    flags_of,
    marks,
)
from prunecli.config.values import LIST, PathLike
from prunecli.errors import InputError, printable

DEFAULT_FILE = "prunecli.yaml"
S = TypeVar("S", bound=Settings)
C = TypeVar("C", bound=Section, covariant=True)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Config(TrainingOptions, PageOptions, Generic[C]):
    command: str
    source: Any  # the checkpoint's path, or a live module
    settings: C  # the command's own section
    model: ModelSpec
    data: DataSpec
    spec: Spec  # as its file has it
    spec_name: str | None
    given: frozenset[str]  # the keywords of the call, as opposed to what the spec sets


def configure(kind: type[C], arguments: Mapping[str, Any]) -> Config[C]:
    """`arguments` are a public function's `locals()` as it starts. Any that is not None replaces the spec's value."""
    command = next(name for name, groups in COMMANDS.items() if kind in groups)
    given = {name: value for name, value in {**arguments, **arguments["keywords"]}.items() if value is not None}
    require_known(arguments["keywords"], *COMMANDS[command])
    if command == "finetune" and os.environ.get("RANK", "0") != "0":  # under torchrun, the first process speaks
        given["quiet"] = True
    options = overridden(TrainingOptions(), given), overridden(PageOptions(), given)
    spec, spec_name = load_spec(options[0].config, options[0].no_config)
    if spec_name and not options[0].quiet:
        print(f"Using the spec {printable(spec_name)}", file=sys.stderr)
    settings = overridden(_section_of(spec, command, given), given)
    return Config(
        **vars(options[0]) | vars(options[1]),
        command=command,
        source=given.get("checkpoint", settings.checkpoint),
        settings=settings,
        model=model_settings(replace(spec.model, dtype=None) if command == "export" else spec.model, given),
        data=overridden(spec.data, given),
        spec=spec,
        spec_name=spec_name,
        given=frozenset(given),
    )


def require_known(keywords: Mapping[str, Any], *groups: type[Settings]) -> None:
    if unknown := keywords.keys() - {"example_inputs", *(name for group in groups for name in flags_of(group))}:
        raise TypeError(f"unexpected keyword argument '{min(unknown)}'")


def load_spec(config: PathLike | None, no_config: bool) -> tuple[Spec, str | None]:
    """The spec to use and the name of its file, if there is one."""
    if config is not None and no_config:
        raise InputError("--config and --no-config contradict each other. Give one of them.")
    if config is None and (no_config or not Path(DEFAULT_FILE).exists()):
        return Spec(), None
    from prunecli.config.file import read_spec

    path = Path(config or DEFAULT_FILE)
    return read_spec(path), str(path)


def _section_of(spec: Spec, command: str, given: Mapping[str, Any]) -> Any:
    """The command's section with what it inherits, less the values that the given keywords make moot."""
    section, prunes = getattr(spec, command), not spec.sections.isdisjoint(("sparsify", "slim"))
    # In a spec that also prunes, the top-level checkpoint is the dense original.
    if command == "export" and prunes and section.checkpoint is None and "checkpoint" not in given:
        raise InputError("The spec's checkpoint is the dense one. Name the pruned one, or set export.checkpoint.")
    is_own = command == "finetune" and (prunes or section.from_scratch)
    section = _inherit(section, replace(spec, checkpoint=None) if is_own else spec, Section)
    moot: list[str] = []
    match section:
        case ReportSpec():
            return with_selection(section, spec)
        case SparsifySpec(pattern="unstructured") if given.get("pattern", "unstructured") != "unstructured":
            moot += "density", "scope"
        case SlimSpec() if given.keys() & SLIM_TARGETS:
            moot += (*SLIM_TARGETS, *["cut"] * bool(given.keys() & {"keep", "cfg"}))
        case ExportSpec() if "output" in given:
            moot += "pack", "apex_masks"
            moot += () if os.fspath(given["output"]).lower().endswith(".onnx") else (*ONNX_OPTIONS, *GRAPH_OPTIONS)
        case FinetuneSpec():
            moot += ("epochs", "steps") if given.keys() & {"epochs", "steps"} else ()
            # The spec's checkpoint and teacher are what a run from scratch is a step towards.
            moot += ("checkpoint", "teacher") if given.get("from_scratch") else ()
    return replace(section, **{name: getattr(type(section), name) for name in moot})


def with_selection(settings: ReportSpec, spec: Spec) -> ReportSpec:
    """What the spec leaves out of pruning is left out of the checks too."""
    return _inherit(settings, replace(spec.sparsify, checkpoint=None, key=None), Selection)


def _inherit(section: S, parent: Settings, shared: type[Settings]) -> S:
    """Take from `parent` each setting of the class `shared` that `section` leaves unset."""
    unset = shared()
    names = [item.name for item in fields(shared) if getattr(section, item.name) == getattr(unset, item.name)]
    return replace(section, **{name: getattr(parent, name) for name in names})


def model_settings(from_spec: ModelSpec, given: Mapping[str, Any]) -> ModelSpec:
    reference, arguments = given.get("model"), given.get("model_arg") or {}
    if not isinstance(arguments, Mapping):
        from prunecli.config.file import parse_assignment

        arguments = dict(map(parse_assignment, [arguments] if isinstance(arguments, str) else arguments))
    # The spec's arguments belong to the spec's model.
    inherited = from_spec.args if reference is None or from_spec.ref in (None, reference) else {}
    if given.get("example_inputs") is not None:  # a keyword with no flag
        from_spec = replace(from_spec, example_inputs=given["example_inputs"])
    return overridden(from_spec, {**given, "model_arg": {**inherited, **arguments}})


def overridden(section: S, given: Mapping[str, Any]) -> S:
    """With the values of those keywords that are its flags."""
    changes: dict[str, Any] = {}
    for keyword, setting in flags_of(type(section)).items():
        if (value := given.get(keyword)) is not None and LIST in marks(setting):
            changes[setting.name] = (value,) if isinstance(value, str) else tuple(value)
        elif value is not None:
            changes[setting.name] = os.fspath(value) if isinstance(value, os.PathLike) else value
    section = replace(section, **changes)
    section.validate()
    return section
