"""A cut, repaired and applied. Nothing is written yet, so a search can make several."""

from dataclasses import dataclass

from prunecli.calibrate.calibration import Context
from prunecli.calibrate.repair import repair_slimmed
from prunecli.config.schema import SlimSpec
from prunecli.graph.groups import Graph
from prunecli.job import Job
from prunecli.models.model import Model
from prunecli.models.on_demand import without_strays
from prunecli.results import Calibration
from prunecli.slimming.apply import Edited, apply_edits, store_for
from prunecli.slimming.cut import Cut
from prunecli.slimming.edits import edits_for


@dataclass(frozen=True)
class Slimmed:
    cut: Cut
    edited: Edited
    calibration: Calibration | None
    notes: tuple[str, ...]


def slimmed(job: Job[SlimSpec], model: Model, graph: Graph, cut: Cut, context: Context | None) -> Slimmed:
    repair = repair_slimmed(job, model, graph, cut.choice, cut.structure, context)
    edits, notes = edits_for(job.checkpoint, model, graph, cut, is_repaired=context is not None)
    kept = without_strays(job.checkpoint, model, rivals_too=True) if cut else job.checkpoint
    edited = apply_edits(kept, model, edits, cut.sliced, repair.tensors, store_for(job, model))
    return Slimmed(cut, edited, repair.calibration, (*notes, *repair.notes))
