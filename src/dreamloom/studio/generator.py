"""A session with an image generator."""

import copy
import dataclasses

from dreamloom.core.errors import UserError
from dreamloom.datasets.images.sets import ImageSample
from dreamloom.images.run import ImageRun
from dreamloom.studio.messages import Message, Reply, image_url

MAX_IMAGES, MAX_DENOISING, MAX_GUIDANCE = 16, 100, 10


class GeneratorSession:
    """Samples with classifier-free guidance if training dropped conditions, and else with internal guidance."""

    def __init__(self, run: ImageRun) -> None:
        # A student has its steps and guidance built in, and the page has sliders for both.
        self.models, self.config = dataclasses.replace(run.sampling_models(), student=None), run.config
        conditional = self.models.info.condition != "none" and self.config.conditioning.cfg_dropout_prob
        internal = self.config.stage_2.params.get("base_model_depth") or self.config.guidance.ig.scale != 1
        self.guidance = "cfg" if conditional else "ig" if internal else None
        self.asked: Reply | None = None  # the last request that succeeded, for a reloaded page

    def greet(self) -> list[Reply]:
        dataset = self.models.info
        hello = {"type": "hello", "kind": "generator", "condition": dataset.condition}
        scale = getattr(self.config.guidance, self.guidance).scale if self.guidance else None
        defaults = {"examples": dataset.classes or dataset.examples, "denoising": self.config.sampler.num_steps}
        return [hello | defaults | {"guidance": scale, "asked": self.asked}]

    def answer(self, message: Message) -> Reply:
        if message.type != "generate":
            raise UserError(f"There is no message of the type {message.type!r:.40}.")
        prompt, guidance = " ".join((message.text("prompt") or "").split()) or None, copy.deepcopy(self.config.guidance)
        if self.guidance:
            getattr(guidance, self.guidance).scale = message.number("guidance", 0, MAX_GUIDANCE)
        count, seed = message.integer("count", 1, MAX_IMAGES), message.integer("seed", 0, 2**31)
        steps = message.integer("denoising", 1, max(MAX_DENOISING, self.config.sampler.num_steps))
        self.models.flow.num_steps = steps
        models = dataclasses.replace(self.models, config=dataclasses.replace(self.config, guidance=guidance))
        pictures = models.generate([ImageSample(None, prompt, prompt)] * count, range(count), seed).numpy(force=True)
        scale = getattr(guidance, self.guidance).scale if self.guidance else None
        self.asked = {"prompt": prompt or "", "seed": seed, "guidance": scale, "denoising": steps}
        return {"type": "pictures", "prompt": prompt or "", "pictures": list(map(image_url, pictures))}

    def close(self) -> None:
        """There is nothing to release."""
