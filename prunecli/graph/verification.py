"""Verifying a rewrite by running it, and finding the groups to blame when it fails.

The slimmed model must equal the original with the removed channels silenced at each layer that
reads them, and a reordered model the original itself. Every layer's output is compared, not only the
model's, since an error can fade on the way.
"""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from prunecli.errors import InputError, raise_if_exhausted
from prunecli.graph.flow import Site
from prunecli.graph.groups import Graph, Group
from prunecli.graph.labels import Labels, labels_in
from prunecli.graph.mirrors import Mirrors, attributes_for, find_mirrors
from prunecli.graph.probe import Run, Values, probe, silence_inputs
from prunecli.graph.reindex import Choice, Indices, indices_for, is_reordering, reindex, shape_after, survivors
from prunecli.graph.trace import run_shape_only
from prunecli.models.inputs import tensors_in
from prunecli.models.model import Model, stand_in
from prunecli.models.resize import assigned
from prunecli.models.streaming import streaming
from prunecli.models.structure import Structure, restructured
from prunecli.usercode import blame

_TOLERANCE = 2e-3  # of an output's norm


class Failure(NamedTuple):
    problem: str
    sites: Sequence[Site] = ()  # where it was raised, innermost first
    is_numerical: bool = False


@dataclass(frozen=True, eq=False)
class Verifier:
    model: Model
    graph: Graph
    config_for: Callable[[Choice], Mapping[str, Any]] = lambda choice: {}  # the model's code may read its config

    equal: Sequence[Sequence[Group]] = ()

    def structure(self, choice: Choice) -> Structure:
        attributes = attributes_for(self._mirrors, self.model.module, survivors(self.graph, choice))
        return Structure(attributes, self.config_for(choice))

    @cached_property
    def _mirrors(self) -> Mirrors:
        return find_mirrors(self.graph, self.model)

    def check(self, choice: Choice, sliced: Mapping[str, torch.Tensor] | None = None) -> Failure | None:
        """`sliced` holds the reindexed weights, if the caller has them already."""
        exact = exact_part(choice)
        indices, exact_indices = indices_for(self.graph, choice), indices_for(self.graph, exact)
        values, structure = self.slimmed(indices, sliced or {}), self.structure(choice)
        try:
            with restructured(self.model.module, structure):
                slimmed = self._run(values, applied=indices)
            failure = self._compare_shapes(slimmed.shapes)
            if failure is None and not all(output.isfinite().all() for output in slimmed.outputs):
                failure = self._check_finite(slimmed)
            failure = failure or self.check_training(values, structure)
            if failure or not exact_indices:
                return failure
            if len(exact) < len(choice):  # behind a norm over channels, shapes are all that can be checked
                del values
                with restructured(self.model.module, self.structure(exact)):
                    slimmed = self._run(self.slimmed(exact_indices, {}), applied=exact_indices)
        except Exception as error:
            return failure_of(error)
        return self._compare_values(slimmed, self._run_dense(exact_indices), exact_indices)

    def culprits(self, choice: Choice, failure: Failure) -> dict[Group, str]:
        """The groups whose cut breaks the model, each with the reason."""
        check = self.check if failure.is_numerical else self._check_shapes

        def fails(groups: Sequence[Group]) -> Failure | None:
            """Groups that must keep one count are tried together."""
            partners = [group for equal in self.equal if not set(groups).isdisjoint(equal) for group in equal]
            return check({group: choice[group] for group in (*groups, *partners) if group in choice})

        for site, suspects in self._suspects(failure):
            if (cut := [group for group in suspects if group in choice]) and fails(cut[:1]):
                return dict.fromkeys(cut, f"a size is fixed in the code ({_place(site)})")
        if not failure.is_numerical and not fails(list(choice)):
            check = self.check  # only real values reach the code that fails
            self._run_dense()  # if that fails too, no group is to blame
        return _bisect(list(choice), fails, failure)

    def _suspects(self, failure: Failure) -> Iterator[tuple[Site, list[Group]]]:
        """Where the failing functions spelt out a width, nearest the failing line first."""
        sized: dict[Site, list[Labels]] = {}
        for site, _, dim in self.graph.trace.recorder.sized:
            sized.setdefault(site, []).extend(labels_in(dim))
        for raised in failure.sites:
            earlier = [site for site in sized if site.code is raised.code and site.line <= raised.line]
            for site in sorted(earlier, key=lambda site: -site.line):
                yield site, self.graph.groups_with(sized[site])

    @cached_property
    def _perturbed(self) -> Values:
        """Fresh models hide errors behind zero scales, zero heads and equal statistics; vary those."""
        generator = torch.Generator().manual_seed(0)
        values = {}
        absent = self.model.absent
        for tensor in (tensor for name, tensor in self.graph.trace.tensors.items() if name not in absent):
            flat = tensor.detach().reshape(-1)
            if tensor.is_floating_point() and flat.numel() > 1 and flat[0] == flat[-1] and (flat == flat[0]).all():
                noise = torch.rand(tensor.shape, generator=generator).to(tensor)
                if flat.numel() > max(tensor.shape) and not flat[0]:
                    values[tensor] = (noise - 0.5) * (len(tensor) / flat.numel()) ** 0.5
                elif flat.numel() == max(tensor.shape):
                    values[tensor] = flat[0] * (0.75 + noise / 2) if flat[0].abs() > 1e-3 else 0.05 + noise / 5
        return values

    def slimmed(self, indices: Indices, sliced: Mapping[str, torch.Tensor]) -> Values:
        values, absent = dict(self._perturbed), self.model.absent
        for name, own in indices.items():
            tensor = self.graph.trace.tensors[name]
            if name in absent:
                values[tensor] = stand_in(shape_after(tensor.shape, own), tensor)
            else:
                is_ready = name in sliced and tensor not in values
                values[tensor] = sliced[name] if is_ready else reindex(values.get(tensor, tensor), own)
        return values

    def _run(self, values: Values, silenced: Indices | None = None, applied: Indices | None = None) -> Run:
        """Weights that stay on disk are not among the values, and get the `applied` indices as they are read."""

        def adapt(name: str, value: torch.Tensor) -> torch.Tensor:
            return reindex(silence_inputs(self.graph, name, value, silenced or {}), (applied or {}).get(name, {}))

        with streaming(self.model, {}, adapt):
            return probe(self.model, self.graph, values, silenced)

    def _run_dense(self, silenced: Indices | None = None) -> Run:
        with blame("Running the unchanged model for the proof (try --dtype float32)"):
            return self._run(self._perturbed, silenced)

    def _check_shapes(self, choice: Choice) -> Failure | None:
        values, structure = self.slimmed(indices_for(self.graph, choice), {}), self.structure(choice)
        try:
            with assigned(self.model.module, values), restructured(self.model.module, structure):
                outputs = run_shape_only(self.model.module.eval(), self.model.inputs(self.graph.trace.batch))
        except Exception as error:
            return failure_of(error)
        shapes = [output.shape for output in tensors_in(outputs)]
        return self._compare_shapes(shapes) or self.check_training(values, structure)

    def check_training(self, values: Values, structure: Structure) -> Failure | None:
        with restructured(self.model.module, structure):
            failure = self._train(values)
        return failure if failure and self._trains else None

    @cached_property
    def _trains(self) -> bool:
        """A detector, say, needs targets in train mode, and then fails slimmed or not."""
        return self._train({}) is None

    def _train(self, values: Values) -> Failure | None:
        try:
            with assigned(self.model.module, values):
                run_shape_only(self.model.module.train(), self.model.inputs(self.graph.trace.batch))
        except Exception as error:
            return failure_of(error)
        return None

    def _check_finite(self, slimmed: Run) -> Failure | None:
        dense = self._run_dense()
        if not any(output.isfinite().any() for output in dense.outputs):
            raise InputError("The model returns NaN or infinity as it is. Check the checkpoint and --dtype.")
        pairs = zip(slimmed.outputs, dense.outputs, strict=True)
        is_worse = any(before.isfinite().all() and not after.isfinite().all() for after, before in pairs)
        return Failure("the output is no longer finite", is_numerical=True) if is_worse else None

    def _compare_shapes(self, shapes: Sequence[torch.Size]) -> Failure | None:
        trace = self.graph.trace
        is_same = trace.recorder.is_discrete or shapes == trace.output_shapes
        return None if is_same else Failure("the output changes its shape")

    def _compare_values(self, slimmed: Run, silenced: Run, indices: Indices) -> Failure | None:
        is_discrete = self.graph.trace.recorder.is_discrete
        if len(slimmed.samples) != len(silenced.samples) and not is_discrete:
            return Failure("other layers run", is_numerical=True)
        for (axis, actual), (other, expected) in zip(slimmed.samples, silenced.samples, strict=False):
            if is_discrete and axis != other:
                break  # a near tie sent the two runs different ways
            kept = indices.get(axis.tensor, {}).get(axis.dim)
            if not is_close(actual, expected if kept is None else expected[..., kept]):
                return Failure(f"{axis.tensor} computes something else", is_numerical=True)
        pairs = () if is_discrete and slimmed.samples else zip(slimmed.outputs, silenced.outputs, strict=True)
        is_same = all(is_close(actual, expected) for actual, expected in pairs)
        return None if is_same else Failure("the output changes", is_numerical=True)


def exact_part(choice: Choice) -> Choice:
    """The groups whose change leaves all other values as they were. Removing a channel that a norm mixes does not."""
    return {group: kept for group, kept in choice.items() if not group.is_mixed or is_reordering(group, kept)}


def is_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if actual.shape != expected.shape or not torch.equal(actual.isfinite(), expected.isfinite()):
        return False
    if not expected.is_floating_point() or not expected.isfinite().all():
        actual, expected = (tensor.cpu().double().nan_to_num(0, 0, 0) for tensor in (actual, expected))
    return bool(torch.dist(actual, expected) <= _TOLERANCE * expected.norm())


def failure_of(error: Exception) -> Failure:
    raise_if_exhausted(error)
    if isinstance(error, InputError):
        raise error
    frames = traceback.walk_tb(error.__traceback__)
    sites = [Site(frame.f_code, line) for frame, line in frames][::-1]
    return Failure(f"{type(error).__name__}: {str(error).partition(chr(10))[0][:100]}", sites)


def _place(site: Site) -> str:
    return f"{Path(site.code.co_filename).name}, line {site.line}"


def _bisect(
    groups: Sequence[Group], fails: Callable[[Sequence[Group]], Failure | None], failure: Failure
) -> dict[Group, str]:
    if len(groups) == 1:
        return {groups[0]: f"changing them breaks the model ({failure.problem})"}
    halves = groups[: len(groups) // 2], groups[len(groups) // 2 :]
    found: dict[Group, str] = {}
    for half in halves:
        if own := fails(half):
            found |= _bisect(half, fails, own)
    # If each half works alone, the second breaks only together with the first.
    return found or _bisect(halves[1], lambda some: fails([*halves[0], *some]), failure)
