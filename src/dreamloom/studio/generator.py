"""A session with an image generator."""

import copy
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from dreamloom.datasets.images.sets import ImageSample
from dreamloom.images.run import ImageRun
from dreamloom.studio.messages import Reply, Session, check_range, image_url

MAX_DENOISING = 100

Scale = Annotated[float, Field(ge=0, le=10)]
Count = Annotated[int, Field(ge=1, le=16)]
Seed = Annotated[int, Field(ge=0, le=2**31)]


class GeneratorSession(Session):
    """Samples with classifier-free guidance if training dropped conditions, and else with internal guidance."""

    def __init__(self, run: ImageRun) -> None:
        # A student has its steps and guidance built in, and the page has sliders for both.
        self.models, self.config = replace(run.sampling_models(), student=None), run.config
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

    def on_generate(self, prompt: str, guidance: Scale, denoising: int, count: Count, seed: Seed) -> Reply:
        check_range("denoising", denoising, 1, max(MAX_DENOISING, self.config.sampler.num_steps))
        prompt, config = " ".join(prompt.split()), copy.deepcopy(self.config)
        if self.guidance:
            getattr(config.guidance, self.guidance).scale = guidance
        self.models.flow.num_steps = denoising
        samples = [ImageSample(None, prompt or None, prompt or None)] * count
        pictures = replace(self.models, config=config).generate(samples, range(count), seed)
        self.asked = {"prompt": prompt, "seed": seed, "guidance": guidance, "denoising": denoising}
        return {"type": "pictures", "prompt": prompt, "pictures": list(map(image_url, pictures.numpy(force=True)))}
