"""Models that write text: an encoder-decoder, or a CTC speech model. What they write is scored."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from prunecli.checkpoint.hub import quietly
from prunecli.config.schema import FinetuneSpec
from prunecli.data.padding import IGNORED
from prunecli.models.adapters import huggingface
from prunecli.models.calling import call
from prunecli.models.info import ModelInfo
from prunecli.training.batches import named_outputs, split
from prunecli.training.tasks.task import Losses, Metrics, Task, Teacher, divergence
from prunecli.usercode import require_package

_SPARE_TOKENS = 16  # beyond twice the longest target, for a model that does not stop


@dataclass(frozen=True)
class Transcripts(Task):
    name: str  # generation or ctc
    info: ModelInfo
    tokenizer: Any

    def losses(self, module: nn.Module, teacher: Teacher | None, batch: Any, settings: FinetuneSpec) -> Losses:
        inputs, target = split(batch)
        tokens = target["tokens"]
        if self.name == "ctc":  # only the model knows how many frames each clip has
            output = module(**inputs, labels=tokens)
            loss, rows = output.loss, torch.ones(output.logits.shape[:2], dtype=torch.bool)
        else:
            output, rows = call(module, inputs, self.info.options), tokens != IGNORED
            if "logits" not in output:
                raise ValueError("the model has no head that writes text")
            loss = F.cross_entropy(
                output.logits[rows].float(), tokens[rows], label_smoothing=settings.label_smoothing or 0
            )
        if teacher is None:
            return loss, None
        with torch.no_grad():
            taught = named_outputs(call(teacher.module, inputs, self.info.options))["logits"]
        return loss, divergence(output.logits[rows].float(), taught[rows].float(), settings.temperature or 1.0)

    def observe(self, module: nn.Module, batch: Any) -> tuple[list[str], list[str]]:
        inputs, target = split(batch)
        if self.name == "ctc":  # its blank is a special token too, and parts double letters
            return self.tokenizer.batch_decode(module(**inputs).logits.argmax(-1)), target["texts"]
        steps = 2 * target["tokens"].shape[1] + _SPARE_TOKENS
        given = {key: value for key, value in inputs.items() if not key.startswith("decoder_")}
        written = huggingface.generate(module, given, min(steps, (self.info.positions or 2 * steps) - 4))
        with quietly():
            return self.tokenizer.batch_decode(written, skip_special_tokens=True), target["texts"]

    def scores(self, tallies: Sequence[Any]) -> Metrics:
        written, wanted = ([text for tally in tallies for text in tally[side]] for side in (0, 1))
        library = require_package("torchmetrics.functional.text", "data")
        if self.info.takes_tokens:
            return {"chrf": 100 * float(library.chrf_score(written, [[text] for text in wanted], n_word_order=0))}
        return {"wer": 100 * float(library.word_error_rate(list(map(_words, written)), list(map(_words, wanted))))}


def _words(text: str) -> str:
    """Speech has no letter case or punctuation."""
    text = re.sub("['’]", "", unicodedata.normalize("NFKC", text).casefold())
    return "".join(" " if unicodedata.category(char)[0] in "PS" else char for char in text)
