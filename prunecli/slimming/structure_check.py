"""Verifying what a cut does beyond its tensors: the blocks that it removes, its config, and generation from a cache."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from prunecli.checkpoint.hub import quietly
from prunecli.errors import trying
from prunecli.graph.groups import Group
from prunecli.graph.probe import in_full_precision
from prunecli.graph.reindex import Choice, indices_for, reindex
from prunecli.graph.verification import Verifier, failure_of, is_close
from prunecli.models.adapters import huggingface_config as configs
from prunecli.models.inputs import tensors_in
from prunecli.models.resize import assigned
from prunecli.models.streaming import streaming
from prunecli.models.structure import Structure, restructured, silenced
from prunecli.slimming.config_keys import depth_changes
from prunecli.slimming.constraints import Limits
from prunecli.slimming.removable import is_deleted

_GENERATED_TOKENS = 3


def structure_of(verifier: Verifier, limits: Limits, choice: Choice, removed: Sequence[str]) -> Structure:
    structure, removals = verifier.structure(choice), {path: limits.removable[path] for path in removed}
    deleted = frozenset(path for path in removed if is_deleted(path, removals[path].kind, limits.depth_keys))
    config = {**structure.config, **depth_changes(verifier.model, limits.depth_keys, deleted)}
    return Structure(structure.attributes, config, removals, deleted)


def culprits_in(
    verifier: Verifier, limits: Limits, choice: Choice, sliced: Mapping[str, torch.Tensor], structure: Structure
) -> tuple[dict[Group, str], dict[str, str]]:
    """The groups or else the modules that must stay, with the reason. The choice itself has been verified."""
    special = [group for group in choice if group.kind != "channels"]
    if not (special or structure.removed):
        return {}, {}

    def problem(removed: Sequence[str]) -> str | None:
        return _problem(verifier, choice, sliced, structure_of(verifier, limits, choice, removed), limits.must_load)

    if (found := problem(list(structure.removed))) is None:
        return {}, {}
    if special and (own := problem([]) if structure.removed else found):
        kind = next(kind for kind in ("hidden", "experts", "heads") if any(group.kind == kind for group in special))
        return {group: f"changing them breaks the model ({own})" for group in special if group.kind == kind}, {}
    alone = {path: own for path in structure.removed if (own := problem([path]))}
    reasons = alone or dict.fromkeys(list(structure.removed)[-1:], found)
    return {}, {path: f"removing it breaks the model ({reason})" for path, reason in reasons.items()}


def _problem(
    verifier: Verifier, choice: Choice, sliced: Mapping[str, torch.Tensor], structure: Structure, must_load: bool
) -> str | None:
    model, indices = verifier.model, indices_for(verifier.graph, choice)
    values = verifier.slimmed(indices, sliced)
    built = configs.rebuilt(model.module, structure.config) if structure.config else None
    if structure.config and built is None:
        return "config.json cannot hold these values together"

    @contextmanager
    def running(own: Structure) -> Iterator[None]:
        reading = streaming(model, {}, lambda name, value: reindex(value, indices.get(name, {})))
        with reading, assigned(model.module, values), restructured(model.module.eval(), own):
            yield

    def outputs() -> list[torch.Tensor]:
        with in_full_precision(model):
            examples = model.all_inputs(verifier.graph.trace.batch)
            return [tensor for inputs in examples for tensor in tensors_in(inputs.run(model.module))]

    try:
        with running(structure):
            if built and (name := configs.other_constant(model.module, built)):
                return f"{name} depends on it"
            if built and must_load and configs.shapes_in(built).keys() != configs.shapes_in(model.module).keys():
                return "config.json would describe other layers"
            actual, caches = outputs() if structure.removed else [], _generates_alike(verifier)
        if structure.removed:
            with running(verifier.structure(choice)), silenced(model.module, structure.removed):
                expected = outputs()
            pairs = zip(actual, expected, strict=False)
            if not verifier.graph.trace.recorder.is_discrete and not all(is_close(*pair) for pair in pairs):
                return "the output changes"
    except Exception as error:
        return failure_of(error).problem
    if not caches:
        with assigned(model.module, {}), streaming(model, {}):
            if _generates_alike(verifier):
                return "`generate` fails with a cache"
    failure = verifier.check_training(values, structure) if structure.removed else None
    return failure and failure.problem


def _generates_alike(verifier: Verifier) -> bool:
    """With a cache and without. Code for the cache runs nowhere else."""
    model = verifier.model
    module: Any = model.module
    if model.info.library != "transformers" or model.info.task not in ("language", "generation"):
        return True
    with trying(), quietly(), in_full_precision(model):
        name = str(model.info.input_name)
        prompt = model.inputs().kwargs[name]
        given = {name: prompt[:1, :4] if model.info.takes_tokens else prompt[:1]}
        options = {"do_sample": False, "num_beams": 1, "return_dict_in_generate": True, "output_logits": True}
        length = {"max_new_tokens": _GENERATED_TOKENS, "min_new_tokens": _GENERATED_TOKENS}
        cached, plain = (module.generate(**given, **options, **length, use_cache=use).logits for use in (True, False))
        return is_close(torch.stack(cached), torch.stack(plain))
    return False
