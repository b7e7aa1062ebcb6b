"""Every config key with its type and default. docs/config.md says what each one means."""

import contextlib
import importlib.util
from collections.abc import Iterator, Mapping
from dataclasses import FrozenInstanceError, dataclass, field, fields
from typing import Annotated, Any, Literal

import pydantic

from dreamloom.config.typed import (
    MAX_LENGTH,
    Bounds,
    Count,
    Decay,
    Fraction,
    LargeCount,
    LargeNatural,
    Length,
    Limit,
    Natural,
    Positive,
    Samples,
    Share,
    Steps,
    Updates,
    Weight,
    check_section,
)
from dreamloom.core.errors import UserError

Seed = Annotated[int, Bounds("between 0 and 4294967295", 0, 2**32 - 1)]

FORMAT_VERSION = 2
MODEL_SECTIONS = ("stage_1", "stage_2", "policy", "weaver", "trigger")
TRAINED_SECTIONS = (*MODEL_SECTIONS, "grpo", "distill")  # Each has `training` keys of its own.
BUILT_SECTIONS = (*MODEL_SECTIONS, "task")  # Each has a `target` and its `params`.
LANGUAGE_SECTIONS = ("reasoner", "task", "memory", "weaver", "trigger", "grpo")
# The section of each model, by the model's name in checkpoints and logs.
SECTIONS = {"autoencoder": "stage_1", "world_model": "stage_2", "generator": "stage_2", "student": "distill"} | {
    name: name for name in ("policy", "weaver", "trigger")
}


class Section:
    """A part of the config. A resolved config is frozen, so that building the models cannot change it."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check(cls, values: object) -> Mapping[str, Any]:
        return check_section(cls, cls._prepare(values) if isinstance(values, dict) else values)

    @classmethod
    def _prepare(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Return the keys that were stated, as the section's fields."""
        return values

    def __setattr__(self, name: str, value: object) -> None:
        if "_frozen" in vars(self):
            raise FrozenInstanceError(f"{name} cannot be set on a resolved config")
        super().__setattr__(name, value)


def freeze(value: object) -> None:
    """Make every section in `value` read-only."""
    if isinstance(value, Section):
        vars(value)["_frozen"] = True
        value = vars(value)
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        freeze(child)


@dataclass
class OptimizerConfig(Section):
    type: Literal["adamw", "gmuon"] = "adamw"
    lr: Positive = 2e-4
    betas: tuple[Decay, Decay] = (0.9, 0.95)
    weight_decay: Weight = 0.0
    eps: Positive = 1e-8
    momentum: Decay = 0.95
    nesterov: bool = True
    adamw_lr: Positive | None = None
    ns_use_kernels: bool = False
    ns_coefficients_preset: Literal["POLAR_EXPRESS_COEFFICIENTS", "YOU_COEFFICIENTS", "THREE_STEPS"] = (
        "POLAR_EXPRESS_COEFFICIENTS"
    )


@dataclass
class SchedulerConfig(Section):
    type: Literal["cosine", "linear"] = "cosine"
    warmup_epochs: Weight = 1.0
    warmup_steps: LargeNatural | None = None
    warmup_from_zero: bool = True
    decay_end_epoch: Weight | None = 16.0
    decay_end_steps: LargeNatural | None = None
    base_lr: Positive = 2e-4
    final_lr: Weight = 2e-5


@dataclass
class UpdateConfig(Section):
    """The `training` keys that each model may set for itself."""

    epochs: Steps = 16
    batch_size: Count = 32
    global_batch_size: Count | None = None
    grad_accum_steps: Count = 1
    ema_decay: Decay = 0.9995
    ema_warmup: bool = True
    clip_grad: Weight | None = None
    virtual_epoch_steps: LargeCount | None = None
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    scheduler: SchedulerConfig | None = None
    lr_halving_steps: LargeCount | None = None


@dataclass
class TrainingConfig(UpdateConfig):
    global_seed: Seed = 0
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    precision: Literal["auto", "fastest", "fp32", "bf16"] = "auto"
    compile: bool | Literal["auto"] = False
    cuda_graphs: bool | Literal["auto"] = False
    fsdp: bool = False
    log_interval: LargeNatural = 100
    checkpoint_seconds: Positive = 45.0
    keep_checkpoints: Annotated[LargeNatural, Bounds("at least 2, so that one damaged file loses no run", 2)] = 2
    image_size: Annotated[int, Bounds("at least 16", 16), MAX_LENGTH] = 256
    num_workers: Annotated[Natural, Limit(1024)] = 4
    checkpoint_interval: LargeNatural = 4
    keep_interval_checkpoints: bool = False
    sample_every: LargeNatural = 2500

    def compiles(self, device: str) -> bool:
        """Whether losses are compiled on this type of device. Asking for CUDA graphs implies it."""
        automatic = self.compile == "auto" and device == "cuda" and importlib.util.find_spec("triton") is not None
        return True in (self.compile, self.cuda_graphs) or automatic


@dataclass
class TargetConfig(Section):
    target: str = ""
    params: dict[str, Any] = field(default_factory=dict)


@dataclass
class ModelConfig(TargetConfig):
    ckpt: str | None = None
    training: dict[str, Any] = field(default_factory=dict)


@dataclass
class MiscConfig(Section):
    latent_size: tuple[Count, Count, Count] | None = None
    num_classes: Count | None = 1000
    time_dist_shift_dim: LargeCount | None = None
    time_dist_shift_base: LargeCount = 4096


@dataclass
class TransportConfig(Section):
    prediction: Literal["x", "velocity"] = "x"
    time_dist_type: str = "logit-normal_0_1"
    t_eps: Share = 0.05
    pure_noise_share: Fraction = 0.0


@dataclass
class SamplerConfig(Section):
    num_steps: Count = 50
    method: Literal["euler", "heun"] = "euler"


@dataclass
class DistillConfig(Section):
    steps: Length | None = None
    trajectories: Count = 512
    passes: Count = 4
    training: dict[str, Any] = field(default_factory=dict)


@dataclass
class GuidanceRange(Section):
    scale: Weight = 1.0
    t_min: Fraction = 0.0
    t_max: Fraction = 1.0


@dataclass
class InternalGuidanceRange(GuidanceRange):
    unconditional_scale: Weight | None = None


@dataclass
class GuidanceConfig(Section):
    cfg: GuidanceRange = field(default_factory=GuidanceRange)
    ig: InternalGuidanceRange = field(default_factory=InternalGuidanceRange)


@dataclass
class TextEncoderConfig(Section):
    model_name: str = "sentence-transformers/all-MiniLM-L6-v2"
    max_length: Count = 64


@dataclass
class ConditionTokensConfig(Section):
    num_t_tokens: Length = 4
    num_c_tokens: Length = 8


@dataclass
class ConditioningConfig(Section):
    type: Literal["none", "label", "text", "nwm"] | None = None
    cfg_dropout_prob: Decay = 0.1
    text_encoder: TextEncoderConfig = field(default_factory=TextEncoderConfig)
    arch: ConditionTokensConfig = field(default_factory=ConditionTokensConfig)
    prompt_template: str | None = None
    class_names: str | None = None


@dataclass
class RepaConfig(Section):
    use_repa: bool = False
    repa_layer_depth: Count = 8
    repa_coeff: Weight = 0.5
    target_encoder: str | None = None
    z_dim: Count | None = None


@dataclass
class FeaturesConfig(Section):
    """The frozen networks behind the perceptual loss, the discriminator and the distances."""

    encoder_name: str | None = None
    blocks: Count = 4
    inception_weights: str | None = None
    lpips_weights: tuple[str, str] | None = None


@dataclass
class DiscriminatorConfig(Section):
    width: Length = 64
    heads: Length | None = None


@dataclass
class AugmentConfig(Section):
    prob: Fraction = 1.0
    cutout: Fraction = 0.0


@dataclass
class GanLossConfig(Section):
    disc_loss: Literal["hinge", "vanilla"] = "hinge"
    gen_loss: Literal["vanilla"] = "vanilla"
    disc_weight: Weight = 0.75
    perceptual_weight: Weight = 1.0
    disc_start: Weight = 8.0
    disc_upd_start: Weight = 6.0
    lpips_start: Weight = 0.0
    max_d_weight: Positive = 1e4
    disc_updates: Count = 1


@dataclass
class GanConfig(Section):
    arch: DiscriminatorConfig = field(default_factory=DiscriminatorConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    scheduler: SchedulerConfig | None = None
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    loss: GanLossConfig = field(default_factory=GanLossConfig)


@dataclass
class DatasetParams(Section):
    image_column: str | None = None
    label_column: str | None = None
    text_column: str | None = None
    episodes: Literal["files", "folders"] | None = None
    cameras: list[str] | None = None
    action_keys: list[str] | None = None
    action_rate: Positive | None = None
    done: Literal["terminated", "truncated"] | None = None
    fill_missing_chunks: bool = False
    fps: Annotated[float, Bounds("between 0.001 and 1000", 0.001, 1000)] | None = None
    context_size: Length = 4
    len_traj_pred: Count = 8
    waypoint_spacing: Positive | None = None


@dataclass
class DatasetConfig(Section):
    target: str | None = None
    type: Literal["folder", "hf", "wds"] | None = None
    data_dir: str | None = None
    demonstrations: str | None = None
    split: str = "train"
    condition_type: Literal["label", "text", "nwm"] | None = None
    shared_tmpdir: str | None = None
    shuffle_buffer: LargeNatural = 10000
    seed: Seed = 42
    params: DatasetParams = field(default_factory=DatasetParams)
    splits: list[str] | None = None
    subsets: list[str] | None = None
    mix: list["DatasetConfig"] | None = None
    weight: Positive = 1.0
    heldout: Decay = 0.1
    strict: bool = False
    cache_gb: Weight = 20.0

    @classmethod
    def _prepare(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Give each set of a mix the mix's settings that it does not state."""
        shared = {key: values[key] for key in ("strict", "heldout", "shuffle_buffer", "seed") if key in values}

        def inherit(child: Any) -> Any:
            with contextlib.suppress(TypeError, AttributeError):  # Validation names what is no section.
                return shared | child | {"params": (values.get("params") or {}) | (child.get("params") or {})}
            return child

        return values | {"mix": list(map(inherit, values["mix"]))} if isinstance(values.get("mix"), list) else values

    @property
    def is_set(self) -> bool:
        return bool(self.data_dir or self.mix)

    @property
    def source(self) -> str:
        """What messages call the data: its folder, or the key of a mix, which has none."""
        return self.data_dir or "dataset.mix"


def leaves(config: DatasetConfig, key: str, share: float = 1.0) -> Iterator[tuple[DatasetConfig, str, float]]:
    """Yield each set of a mix with its config key and share of draws."""
    if config.mix is None:
        yield config, key, share
        return
    if config.data_dir or not config.mix:
        raise UserError(f"{key} must have either a data_dir, or a mix of at least one set.")
    total = sum(child.weight for child in config.mix)
    for index, child in enumerate(config.mix):
        yield from leaves(child, f"{key}.mix[{index}]", share * child.weight / total)


@dataclass
class EvalDatasetConfig(DatasetConfig):
    metrics: list[Literal["psnr", "ssim", "perceptual", "lpips", "rfd", "rfid", "fd", "fid"]] = field(
        default_factory=list
    )
    reference_npz: str | None = None
    num_samples: Samples | None = None


@dataclass
class EvalConfig(Section):
    kind: Literal["all", "dynamic", "static", "none"] = "all"
    checkpoint: str | None = None
    actor: Literal["policy", "planner"] = "policy"
    episodes: Count = 32
    max_seconds: Positive | None = None
    random_episodes: LargeCount | None = None
    noop_episodes: LargeCount = 8
    max_episode_steps: LargeCount = 27000
    deterministic: bool = False
    temperature: Annotated[float, Bounds("at least 0.001", 0.001)] = 1.0
    seed: Seed = 0
    heldout_steps: Samples = 2000
    horizon: Count = 15
    long_horizon: Count | None = None
    windows: Samples = 256
    perceptual: bool = False
    goals: Samples = 32
    split: Literal["heldout", "training"] = "heldout"
    eval_interval: LargeNatural | None = 5000
    eval_model: bool = False
    eval_dir: str | None = None
    start: str | None = None
    num_samples: Samples = 1000
    batch_size: Count = 64
    datasets: dict[str, EvalDatasetConfig] = field(default_factory=dict)


@dataclass
class EnvConfig(Section):
    id: str = ""
    steps: Steps = 100_000
    num_envs: Annotated[Count, Limit(2**16)] = 1
    action_repeat: Count = 1
    atari_protocol: bool = False
    kwargs: dict[str, Any] = field(default_factory=dict)
    required_kwargs: list[str] = field(default_factory=list)
    keys: list[str] | None = None
    read_as: dict[str, Any] = field(default_factory=dict)
    pixels: bool = False
    parallel: bool = False
    hardware: bool = False
    autoreset: Literal["next_step", "same_step", "disabled"] | None = None


@dataclass
class AgentConfig(Section):
    """The rounds and the replay, which all algorithms share. Any other key is a parameter of the algorithm."""

    algorithm: str | None = None
    model_free: bool = False
    warmup_steps: LargeCount = 1000
    warmup_hold: Annotated[float, Bounds("at least 1", 1)] = 1.0
    longest_hold: LargeCount | None = None
    reward_ends_hold: bool = False
    round_steps: LargeCount = 1000
    autoencoder_updates: Updates = 1000
    refit_rounds: list[LargeCount] = field(default_factory=list)
    refit_updates: Updates = 500
    world_model_updates: Updates = 500
    policy_updates: Updates = 100
    catch_up: Count = 3
    recency: Weight = 0.0
    early_share: Fraction = 0.0
    clip_rewards: bool = False
    life_ends: bool = False
    horizon: Length = 15
    gamma: Fraction = 0.985
    uncertainty_penalty: Weight = 0.0
    imitation_weight: Weight = 1.0
    params: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def _prepare(cls, values: dict[str, Any]) -> dict[str, Any]:
        shared = {each.name: values[each.name] for each in fields(cls) if each.name in values}
        params = shared["params"] if isinstance(shared.get("params"), dict) else {}
        return shared | {"params": params | {key: value for key, value in values.items() if key not in shared}}

    @property
    def target(self) -> str:
        return self.algorithm or ("model_free" if self.model_free else "imagination")

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("params", ()):
            raise AttributeError(f"agent.{name} is no key of this run's algorithm")
        return self.params[name]


@dataclass
class PlannerConfig(Section):
    horizon: Count = 20
    samples: Count = 128
    elites: Count = 16
    iterations: Count = 3


@dataclass
class ReasonerConfig(Section):
    model_name: str = ""
    system_prompt: str | None = None
    max_new_tokens: Count = 48
    temperature: Weight = 0.0


@dataclass
class TaskConfig(TargetConfig):
    max_turns: Count = 8
    history: Natural | None = None
    drop_overlap: bool = False


@dataclass
class MemoryConfig(Section):
    supervised_updates: Updates = 0
    grpo_updates: Updates = 0
    trigger_updates: Updates = 0
    max_insertions: Natural = 5
    mid_reply_rate: Fraction = 0.1
    attempts: Count = 8
    sparsity: Weight = 0.2


@dataclass
class GrpoConfig(Section):
    group_size: Annotated[int, Bounds("at least 2, since rollouts are compared with each other", 2), Limit(2**16)] = 8
    temperature: Positive = 1.0
    clip: Fraction = 0.2
    passes: Count = 1
    kl_weight: Weight = 0.0
    loss_type: Literal["grpo", "bnpo", "dr_grpo"] = "grpo"
    training: dict[str, Any] = field(default_factory=dict)


@dataclass
class WandbConfig(Section):
    enabled: bool = False
    project: str = "dreamloom"
    entity: str | None = None
    name: str | None = None
    with_data: bool = False
    mode: Literal["online", "offline"] | None = None


@dataclass
class Config(Section):
    format_version: int = FORMAT_VERSION
    recipe: str = ""
    smoke: bool = False
    inherit: bool = True
    env: EnvConfig = field(default_factory=EnvConfig)
    agent: AgentConfig = field(default_factory=AgentConfig)
    stage_1: ModelConfig = field(default_factory=ModelConfig)
    stage_2: ModelConfig = field(default_factory=ModelConfig)
    policy: ModelConfig = field(default_factory=ModelConfig)
    planner: PlannerConfig = field(default_factory=PlannerConfig)
    reasoner: ReasonerConfig = field(default_factory=ReasonerConfig)
    task: TaskConfig = field(default_factory=TaskConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    weaver: ModelConfig = field(default_factory=ModelConfig)
    trigger: ModelConfig = field(default_factory=ModelConfig)
    grpo: GrpoConfig = field(default_factory=GrpoConfig)
    transport: TransportConfig = field(default_factory=TransportConfig)
    sampler: SamplerConfig = field(default_factory=SamplerConfig)
    distill: DistillConfig = field(default_factory=DistillConfig)
    conditioning: ConditioningConfig = field(default_factory=ConditioningConfig)
    guidance: GuidanceConfig = field(default_factory=GuidanceConfig)
    repa: RepaConfig = field(default_factory=RepaConfig)
    gan: GanConfig = field(default_factory=GanConfig)
    features: FeaturesConfig = field(default_factory=FeaturesConfig)
    misc: MiscConfig = field(default_factory=MiscConfig)
    training: TrainingConfig = field(default_factory=TrainingConfig)
    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)


def navigates(config: Config) -> bool:
    """Whether actions are displacements between poses, as in Navigation World Models."""
    return "nwm" in (config.conditioning.type, config.dataset.condition_type)
