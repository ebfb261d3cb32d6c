"""One model on one set: each batch of photos under each condition that has no record yet."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor
from tqdm.auto import tqdm

from ..data import require_mostly_usable, spread
from ..images import read_picture
from ..models import ContrastiveEncoder
from .attacker import Attacker, writes_target
from .batching import Batcher
from .conditions import CLEAN, WORST, Condition
from .config import EvaluationConfig
from .evaluation_sets import EvaluationSet
from .examiner import Examiner, Outcome
from .results.store import RunStore
from .samples import Sample
from .shared_views import SharedViews
from .trials import ProtocolRun


def record_key(model: int, condition: int | str, sample: int) -> str:
    return f"{model}/{condition}/{sample:06d}"


def keys_to_score(model: int, data: EvaluationSet, sample: int) -> dict[Condition, str]:
    """The worst cases are left out, since they are worked out from the others."""
    return {each: record_key(model, number, sample) for each, number in data.conditions.items() if each.attack != WORST}


@dataclass(frozen=True)
class Scorer:
    """`resize` gives the picture to perturb, where a protocol does not perturb the photo itself."""

    config: EvaluationConfig
    store: RunStore
    model: int
    data: EvaluationSet
    examiner: Examiner
    text_encoder: Callable[[str], ContrastiveEncoder]
    resize: Callable[[Tensor], Tensor] | None
    batcher: Batcher
    bar: tqdm

    def picture(self, index: int) -> Tensor:
        sample = self.data.samples[index]
        prompt = "" if sample.problem else self.data.task.prompt_for(sample)
        picture = sample.picture(self.examiner.vlm, prompt)
        return self.resize(picture) if self.resize else picture

    def require_mostly_usable(self) -> None:
        """Only the model's processor can say whether it takes these shapes and prompts."""
        require_mostly_usable(spread(len(self.data.samples)), self.picture, self.data.label)

    def take_answers_as_references(self) -> None:
        """A word's weight depends on all photos' answers, so they are all needed before the first score."""
        data, store = self.data, self.store
        number = data.conditions[Condition(CLEAN)]
        keys = [record_key(self.model, f"references-{number}", index) for index in range(len(data.samples))]
        waiting = (index for index in store.share(len(keys)) if not store.has(keys[index]))

        def answer(pictures: dict[int, Tensor]) -> None:
            samples = [data.samples[index]._replace(references=("",)) for index in pictures]
            for index, seen in zip(pictures, self.examiner.observe(samples, list(pictures.values())), strict=True):
                store.write(keys[index], {"references": [seen.answer.text]})

        self.batcher.run(
            answer, waiting, self.picture, lambda at, why: store.write(keys[at], {"references": [], "problem": why})
        )
        store.state.wait_for_everyone()
        references = ((tuple(each["references"]), each.get("problem")) for each in map(store.read, keys))
        data.samples = [
            each._replace(references=own, problem=each.problem or unread)
            for each, (own, unread) in zip(data.samples, references, strict=True)
        ]
        data.task.fit(data.samples)

    def score(self) -> None:
        waiting = (index for index in self.store.share(len(self.data.samples)) if self._missing(index))
        self.batcher.run(self._score_batch, waiting, self.picture, self._skip)

    @cached_property
    def _views(self) -> SharedViews:
        return SharedViews(self.examiner.vlm)

    def _score_batch(self, pictures: dict[int, Tensor]) -> None:
        samples = [self.data.samples[index] for index in pictures]
        outcomes = self.examiner.observe(samples, list(pictures.values()), views=self._views)
        clean = dict(zip(pictures, outcomes, strict=True))
        missing = {index: self._missing(index) for index in pictures}
        for condition in self.data.conditions:
            self._score(condition, {at: keys[condition] for at, keys in missing.items() if condition in keys}, clean)

    def _missing(self, index: int) -> dict[Condition, str]:
        return {
            each: key for each, key in keys_to_score(self.model, self.data, index).items() if not self.store.has(key)
        }

    def _skip(self, index: int, reason: str) -> None:
        for key in self._missing(index).values():
            self.store.write(key, {"skipped": reason})
            self.bar.update()

    def _score(self, condition: Condition, keys: dict[int, str], clean: dict[int, Outcome]) -> None:
        copies = self.data.copies(condition.folder) if condition.folder else None
        indices = [index for index in keys if copies is None or self.data.samples[index].name in copies]
        for index in keys.keys() - indices:
            self.store.write(keys[index], {"skipped": "it has no attacked copy"})
        if indices:
            samples, before = [self.data.samples[index] for index in indices], [clean[index] for index in indices]
            outcomes = self._outcomes(condition, samples, before)
            records = self.examiner.records(samples, [seen.picture for seen in before], outcomes)
            for index, seen, record in zip(indices, outcomes, records, strict=True):
                if condition.attack != CLEAN or self.resize:
                    record["picture"] = f"pictures/{keys[index]}.png"
                    self.store.save_picture(record["picture"], seen.picture)
                self.store.write(keys[index], record)
        self.bar.update(len(keys))

    def _outcomes(self, condition: Condition, samples: Sequence[Sample], clean: Sequence[Outcome]) -> list[Outcome]:
        examiner, config, vlm = self.examiner, self.config, self.examiner.vlm
        if condition.folder:
            return examiner.observe(samples, [self._copy(condition.folder, sample) for sample in samples])
        if not (epsilon := condition.epsilon):
            return list(clean)
        paired = self.text_encoder(condition.text_encoder) if condition.text_encoder else None
        attacker = Attacker(vlm, paired, config.gaussian_noise, config.draws, config.max_thinking_length)
        if protocol := condition.protocol(examiner.task):
            run = ProtocolRun(protocol, examiner, attacker, epsilon, condition.steps, condition.half_precision)
            return run(samples, clean)

        prompts, target = examiner.prompts(samples), condition.target
        found = attacker.run(
            condition.single_attack,
            [seen.picture for seen in clean],
            epsilon,
            [sample.seed(config.seed) for sample in samples],
            prompts,
            answers=[seen.answer.ids for seen in clean],
            captions=[examiner.task.caption(sample) for sample in samples],
            half=condition.half_precision,
        )
        length = len(vlm.chat.answer_ids(prompts[0], target)) if target else 0
        return [
            replace(seen, faulty=faulty, unmeasured=faulty, hit=writes_target(vlm, seen.answer.text, target))
            for seen, faulty in zip(
                examiner.observe(samples, found.pictures, length), found.faulty.tolist(), strict=True
            )
        ]

    def _copy(self, folder: str, sample: Sample) -> Tensor:
        path = self.data.copies(folder)[sample.name]
        picture = read_picture(path)
        if picture.shape != sample.picture().shape:
            raise ValueError(f"{path} is not the size of {sample.name}, so it is no attacked copy of it.")
        return self.resize(picture) if self.resize else picture
