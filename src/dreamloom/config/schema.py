"""Every config key with its type, default and meaning. `make docs` writes docs/config.md from them."""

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
    """The optimiser.

    Args:
        type: `gmuon` updates matrices by Muon, and the other parameters by AdamW.
        lr: The learning rate. Under a scheduler, setting it sets the peak `base_lr`, and scales `final_lr` and
            `adamw_lr` alike unless you set them too.
        betas: AdamW's decay rates for its two moments.
        weight_decay: The decoupled weight decay.
        eps: AdamW's ε.
        momentum: Muon's momentum.
        nesterov: Whether Muon uses Nesterov momentum.
        adamw_lr: With `gmuon`, the rate of the parameters that AdamW updates. By default it is `lr`.
        ns_use_kernels: Has no effect. It exists so that RAEv2's files load.
        ns_coefficients_preset: The coefficients of Muon's Newton-Schulz iteration. `THREE_STEPS` is the cheapest.
    """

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
    """The learning rate's schedule: a warm-up, and then a decay.

    Args:
        type: The shape of the decay.
        warmup_epochs: The length of the warm-up.
        warmup_steps: The length of the warm-up in updates, which overrides `warmup_epochs`.
        warmup_from_zero: Whether the warm-up rises from 0. Otherwise it holds `base_lr`.
        decay_end_epoch: The epoch at which the decay ends. With null, it ends with the last epoch.
        decay_end_steps: The update at which the decay ends, which overrides `decay_end_epoch`.
        base_lr: The peak rate.
        final_lr: The rate after the decay.
    """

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
    """The `training` keys that each model may set for itself.

    Args:
        epochs: For images, the length of a stage. For an offline agent, the number of rounds.
        batch_size: The micro-batch of each rank: images, frame pairs, sequences, rollouts or text problems.
        global_batch_size: If set, the micro-batch is this divided by `grad_accum_steps` × ranks.
        grad_accum_steps: The micro-batches in one update.
        ema_decay: The decay of the weights' exponential moving average (EMA), which is evaluated and exported.
        ema_warmup: Whether the decay at update n is min(`ema_decay`, n / (n + 9)).
        clip_grad: The largest gradient norm. 0 or null turns clipping off.
        virtual_epoch_steps: The micro-batches in an epoch. By default an epoch is one pass over the images, the
            weighted mean of a mix's sets, or for an agent's scheduler the model's updates in one round.
        lr_halving_steps: Without a scheduler, the rate at update n is `lr` / (1 + n / `lr_halving_steps`).
    """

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
    """The device, the checkpoints and the updates of every model.

    Args:
        global_seed: The run's random seed.
        device: `auto` takes the first that is available of `cuda`, `mps` and `cpu`.
        precision: `auto` is bf16 on CUDA devices that support it, and `fastest` also on CPUs with AVX-512 BF16.
            Training on CUDA uses TF32, unless you have set `torch.backends.cuda.matmul.fp32_precision`.
        compile: Applies `torch.compile` to the losses of stage 2 and of an agent's autoencoder, and to the imagined
            step. `auto` compiles on CUDA only.
        cuda_graphs: Records each whole update as one CUDA graph. `auto` does so for the models that declare it safe.
            `true` also compiles, and includes the other models.
        fsdp: Shards the weights, gradients and optimiser state across ranks, for an agent only those of the world
            model. The EMA, frozen networks and checkpoints stay whole.
        log_interval: The updates averaged into each logged value. 0 logs once, at the end of a stage.
        checkpoint_seconds: The time between checkpoints.
        keep_checkpoints: How many of the newest checkpoints are kept.
        image_size: The longer side at which images are modelled, rendered, or taken from Atari.
        num_workers: For images, the threads that load the next batch.
        checkpoint_interval: For images, the epochs between additional checkpoints. 0 means never.
        keep_interval_checkpoints: Whether those additional checkpoints are kept beyond `keep_checkpoints`.
        sample_every: For images, the updates between grids of samples or reconstructions. 0 means never.
    """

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
    """A class and its arguments.

    Args:
        target: The short name of a built-in class, or a class path such as `my_package.MyClass`.
        params: The arguments of that class, which are checked against its signature.
    """

    target: str = ""
    params: dict[str, Any] = field(default_factory=dict)


@dataclass
class ModelConfig(TargetConfig):
    """A model with its initial weights and its own training settings.

    Args:
        ckpt: The initial weights: a run, one of its checkpoint files, or a safetensors or torch file with a state dict,
            alone or under `ema`. A run also supplies `target` and `params`.
        training: This model's own values for the per-model keys of `training`.
    """

    ckpt: str | None = None
    training: dict[str, Any] = field(default_factory=dict)


@dataclass
class MiscConfig(Section):
    """Sizes that RAEv2's configs state.

    Args:
        latent_size: The latent's [C, H, W]. It is derived from `stage_1`, and another value is an error.
        num_classes: The size of the generator's label embedding. With null, it is the data's number of classes.
        time_dist_shift_dim: The dim of the time shift √(dim / base). By default it is the latent's size.
        time_dist_shift_base: The base of that time shift.
    """

    latent_size: tuple[Count, Count, Count] | None = None
    num_classes: Count | None = 1000
    time_dist_shift_dim: LargeCount | None = None
    time_dist_shift_base: LargeCount = 4096


@dataclass
class TransportConfig(Section):
    """The flow-matching loss, in which t = 1 is pure noise.

    Args:
        prediction: Whether the network predicts the clean sample or the velocity.
        time_dist_type: The mean and the standard deviation of logit(t) in training.
        t_eps: The loss on x is divided by max(t, `t_eps`)², so 1 gives the plain squared error.
        pure_noise_share: The fraction of training samples at t = 1.
    """

    prediction: Literal["x", "velocity"] = "x"
    time_dist_type: str = "logit-normal_0_1"
    t_eps: Share = 0.05
    pure_noise_share: Fraction = 0.0


@dataclass
class SamplerConfig(Section):
    """The sampler of flow and diffusion models.

    Args:
        num_steps: The denoising steps. A single step predicts the mean, which is blurred where the model is unsure.
        method: The solver. `heun` is of second order.
    """

    num_steps: Count = 50
    method: Literal["euler", "heun"] = "euler"


@dataclass
class DistillConfig(Section):
    """The distillation of an image generator into a student that samples in fewer steps.

    Args:
        steps: The student's sampling steps. With null there is no student, and the generator samples.
        trajectories: The teacher's trajectories that are in memory at a time.
        passes: How often each of their steps is drawn, on average, before they are replaced.
        training: The student's own values for the per-model keys of `training`.
    """

    steps: Length | None = None
    trajectories: Count = 512
    passes: Count = 4
    training: dict[str, Any] = field(default_factory=dict)


@dataclass
class GuidanceRange(Section):
    """Classifier-free guidance.

    Args:
        scale: The strength of the guidance. 1 turns it off.
        t_min: The lowest time at which it applies.
        t_max: The highest time at which it applies.
    """

    scale: Weight = 1.0
    t_min: Fraction = 0.0
    t_max: Fraction = 1.0


@dataclass
class InternalGuidanceRange(GuidanceRange):
    """Internal guidance, which extrapolates from the prediction of an early block.

    Args:
        unconditional_scale: The scale in the unconditional pass of classifier-free guidance. By default `scale`.
    """

    unconditional_scale: Weight | None = None


@dataclass
class GuidanceConfig(Section):
    """The guidance of an image generator's sampler."""

    cfg: GuidanceRange = field(default_factory=GuidanceRange)
    ig: InternalGuidanceRange = field(default_factory=InternalGuidanceRange)


@dataclass
class TextEncoderConfig(Section):
    """The frozen encoder of captions and instructions.

    Args:
        model_name: Its Hugging Face name, or a folder.
        max_length: The most tokens of a text.
    """

    model_name: str = "sentence-transformers/all-MiniLM-L6-v2"
    max_length: Count = 64


@dataclass
class ConditionTokensConfig(Section):
    """The tokens through which a generator reads its conditions.

    Args:
        num_t_tokens: The tokens for the time.
        num_c_tokens: The tokens for a label, or for the move of `ddt`. A text has as many as its tokenizer gives.
    """

    num_t_tokens: Length = 4
    num_c_tokens: Length = 8


@dataclass
class ConditioningConfig(Section):
    """What a generator or a model of recordings is conditioned on.

    Args:
        type: By default text if the data has any, else labels, else none. `nwm` means the moves of navigation.
        cfg_dropout_prob: The probability of dropping the condition in training.
        prompt_template: The text of an image that has only a class, such as `a photo of a {class_name}`.
        class_names: A file that names numbered classes, one a line, as in `tench` or `n01440764 tench`.
    """

    type: Literal["none", "label", "text", "nwm"] | None = None
    cfg_dropout_prob: Decay = 0.1
    text_encoder: TextEncoderConfig = field(default_factory=TextEncoderConfig)
    arch: ConditionTokensConfig = field(default_factory=ConditionTokensConfig)
    prompt_template: str | None = None
    class_names: str | None = None


@dataclass
class RepaConfig(Section):
    """Representation alignment (REPA), an auxiliary loss of the image generator.

    Args:
        use_repa: Also predicts the clean latents from a block of the trunk.
        repa_layer_depth: The number of that block.
        repa_coeff: The weight of the loss.
        target_encoder: An encoder, named as in stage 1, whose last block's tokens are predicted instead.
        z_dim: The width of that encoder. By default it is derived.
    """

    use_repa: bool = False
    repa_layer_depth: Count = 8
    repa_coeff: Weight = 0.5
    target_encoder: str | None = None
    z_dim: Count | None = None


@dataclass
class FeaturesConfig(Section):
    """The frozen networks behind the perceptual loss, the discriminator and the distances.

    Args:
        encoder_name: The feature network. By default it is stage 1's encoder.
        blocks: How many of its first blocks are used.
        inception_weights: The file for FID, torch-fidelity's `weights-inception-2015-12-05-6726825d.pth`. With other
            weights, the score is named `fd_inception`.
        lpips_weights: The files for LPIPS and the perceptual loss: torchvision's `vgg16-397923af.pth`, then the lpips
            package's `v0.1/vgg.pth`. Navigation takes `alexnet-owt-7be5be79.pth` and `v0.1/alex.pth`. The other
            standard pair scores as `lpips_vgg` or `lpips_alex`, and any other as `perceptual_vgg` or `perceptual_alex`.
    """

    encoder_name: str | None = None
    blocks: Count = 4
    inception_weights: str | None = None
    lpips_weights: tuple[str, str] | None = None


@dataclass
class DiscriminatorConfig(Section):
    """The discriminator's heads on the feature network.

    Args:
        width: The width of each head.
        heads: The number of heads, spread evenly over the encoder's depth. With null, each of the first
            `features.blocks` has one. The GAN term has shown a gain only with 4, at 2.5 times the cost of an update.
    """

    width: Length = 64
    heads: Length | None = None


@dataclass
class AugmentConfig(Section):
    """The augmentation of the discriminator's input.

    Args:
        prob: The probability of each of shift, colour and cutout.
        cutout: The cutout's side, as a fraction of the image's.
    """

    prob: Fraction = 1.0
    cutout: Fraction = 0.0


@dataclass
class GanLossConfig(Section):
    """The terms that are added to the decoder's L1 loss. Their starts are in epochs of stage 1.

    Args:
        disc_loss: The discriminator's loss. `vanilla` is the logistic one.
        gen_loss: The decoder's GAN term, −mean(logits).
        disc_weight: The weight of the GAN term. 0 means no discriminator.
        perceptual_weight: The weight of the perceptual term.
        disc_start: The start of the GAN term.
        disc_upd_start: The start of the discriminator's training.
        lpips_start: The start of the perceptual term.
        max_d_weight: The upper bound of the adaptive factor on the GAN term, a ratio of two gradient norms.
        disc_updates: The discriminator's updates for each one of the decoder.
    """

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
    """The discriminator and the decoder's loss in stage 1 of the recipes `rae` and `generate`."""

    arch: DiscriminatorConfig = field(default_factory=DiscriminatorConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    scheduler: SchedulerConfig | None = None
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    loss: GanLossConfig = field(default_factory=GanLossConfig)


@dataclass
class DatasetParams(Section):
    """How the files are read. What is null is detected.

    Args:
        image_column: The column of a table that holds or names the images.
        label_column: The column or JSON key of the labels. Detected names are `label`, `fine_label`, `cls`, `labels`,
            `class`, `category`, `class_name` and `class_id`.
        text_column: The column or JSON key of the captions. Detected names are `text`, `caption`, `txt`, `prompt`,
            `captions`, `description` and `alt_text`.
        episodes: Whether each plain video is an episode, or each folder is one with a video for each camera.
        cameras: The cameras to read, by default all. With `[]`, only states and actions are read.
        action_keys: The columns or arrays that make up the action.
        action_rate: The rows per second of a table or an array without times.
        done: What a bare `done` flag means. By default it is a termination with `success` or in an episode shorter than
            the longest, and in array files also if it lasts two rows or comes with the only reward.
        fill_missing_chunks: Reads absent zarr chunks and unwritten HDF5 rows as fill values, and keeps their episodes.
        fps: The frame rate to resample to. By default it is that of an episode's slowest camera.
        context_size: In navigation, the frames that the model reads.
        len_traj_pred: In navigation, the most steps that it predicts at once.
        waypoint_spacing: In navigation, distances are divided by this times `len_traj_pred`. By default it is the 90th
            percentile of the step length.
    """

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
    """The data: recordings, an episode store, images, or a text task's problems.

    Args:
        target: Only `nwm`, RAEv2's navigation data, has an effect. It exists so that RAEv2's files load.
        type: The format of images, by default detected. With `hf`, `data_dir` may be a Hub name, downloaded whole.
        data_dir: A folder, a file or a Hub name. An agent then trains offline.
        demonstrations: Recordings or an episode store from which an online run starts.
        split: The split to train on. For images it matches folders such as `train/` or `test2017/`, the names of shards
            and tables, or a column `split`. `all` reads everything, and takes such folders as classes.
        condition_type: The kind of condition, if `conditioning.type` is not set.
        shared_tmpdir: The folder of the images' latent cache, by default in `$XDG_CACHE_HOME` or `~/.cache`.
        shuffle_buffer: Tar shards and Parquet sets over 512 MB are shuffled by shard or row group, and then within
            blocks of this size. Other image sets are shuffled whole. 0 keeps the order of the files.
        seed: The seed of the shuffle and of the held-out split.
        splits: The subfolders to read, where `root` is `data_dir` itself. On the Hub, a list of splits.
        subsets: The subfolders to read, likewise. On the Hub, a list of configurations.
        mix: A list of `dataset` sections, in place of `data_dir`. Each inherits `params`, `strict`, `heldout`,
            `shuffle_buffer` and `seed` unless it sets them.
        weight: This set's share of a mix's samples, relative to the others and whatever its size.
        heldout: The fraction that is held out for evaluation, if the data has no such split.
        strict: Stops at a corrupt image, shard, episode or list, or at a missing camera, instead of skipping it.
        cache_gb: The largest latent cache of a run. Nothing is cached if it would exceed this or half of the free disk,
            or if the run makes less than one pass over the data.
    """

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
    """An image set to evaluate on.

    Args:
        metrics: The scores to compute, by default all.
        reference_npz: The reference of Fréchet distances, as images (`arr_0`) or statistics (`mu`, `sigma`). By
            default, or if its statistics are another network's, the data set is the reference.
        num_samples: The most images to score, in place of `eval.num_samples`.
    """

    metrics: list[Literal["psnr", "ssim", "perceptual", "lpips", "rfd", "rfid", "fd", "fid"]] = field(
        default_factory=list
    )
    reference_npz: str | None = None
    num_samples: Samples | None = None


@dataclass
class EvalConfig(Section):
    """The evaluation during and after training.

    Args:
        kind: `dynamic` plays episodes, and `static` scores predictions of held-out data. With `none`, `train` evaluates
            nothing and the command `eval` everything.
        checkpoint: The checkpoint to open: `best`, a number, or another name in `checkpoints/`. By default the newest.
        actor: Whether the policy acts, or the planner.
        episodes: The episodes that the agent plays.
        max_seconds: Episodes run in waves of 16, or of 1 with `env.num_envs=1`. No further wave begins if it would
            likely end after this time.
        random_episodes: The episodes of the random baseline, by default as many as the agent's.
        noop_episodes: The most episodes of the baseline that does nothing.
        max_episode_steps: Truncates a longer episode, with a warning.
        deterministic: Whether the policy acts greedily.
        temperature: The sampling temperature of discrete actions. Training always collects at 1.
        seed: The seed of the evaluation's episodes and samples.
        heldout_steps: The new environment steps that are collected to score predictions.
        horizon: The steps of an open-loop prediction.
        long_horizon: Further horizons double up to this one, from a quarter as many starts.
        windows: The most sequences, evenly spaced, on which predictions are scored.
        perceptual: Scores frames by SSIM and the distance in `features`, in place of the shares of changed pixels.
        goals: In navigation, the number of goal images.
        split: The episodes on which predictions are scored.
        eval_interval: The environment steps between evaluations during training, whose returns select the best
            checkpoint. Offline and for images, it counts updates. 0 or null means never, as in the agents' recipes.
        eval_model: Also evaluates the weights without EMA.
        eval_dir: The folder for `scores.json` and the CSV files, whose names then include the run's. By default `train`
            writes to the run's `eval/`, and the command `eval` writes no scores of an agent or an image model.
        start: Where the simulator's episodes begin: a picture, an `.npz` file or `real`. By default, stored frames.
        num_samples: For images and text problems, the most that are evaluated of each data set.
        batch_size: For images and text problems, the batch size of evaluation and sampling.
        datasets: Image sets to evaluate on, by name. Each takes the keys of `dataset`, and the following ones.
    """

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
    """The real environment.

    Args:
        id: A Gymnasium id, `module:Id`, or an Atari game such as `Pong`, `ms_pacman` or `ALE/Pong-v5`.
        steps: The agent steps in the real environment, rounded down to a multiple of `num_envs`.
        num_envs: The copies of the environment that step together.
        action_repeat: The simulator steps for each action. On Atari, this is the frame skip.
        atari_protocol: Follows Atari 100k: max-pooling, no sticky actions, minimal actions, up to 30 no-ops, no fire at
            reset, and no termination on a lost life. Frames are resized to a square if `image_size` is below 210.
        kwargs: The arguments of the environment's constructor or factory.
        required_kwargs: Names that `kwargs` must have. An export lists those whose values it left out.
        keys: The parts of a Dict or Tuple observation to use, by default all.
        read_as: How to read a part of the observation, by its name: `vector`, `image`, `codes`, `window` or `discrete`.
            A plain observation is named `observation`. `action_mask: discrete` keeps a mask and stops obeying it.
        pixels: Observes `render()` in place of the state.
        parallel: Runs each copy in a process of its own. A script then needs `if __name__ == "__main__":`.
        hardware: The environment is a real robot: one copy, no random actions, no baselines and no replay on resuming.
        autoreset: How a vector environment resets its copies, if it does not state that itself.
    """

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
    """The rounds and the replay, which all algorithms share. Any other key is a parameter of the algorithm.

    Args:
        algorithm: The learning rule, by its short name or class path. By default `imagination`, or `model_free`.
        model_free: Uses no world model. The default algorithm then updates the policy every `horizon` real steps.
        warmup_steps: The steps of round 0, which are random unless `policy.ckpt` gives a policy.
        warmup_hold: The mean number of steps for which a random action is repeated.
        longest_hold: Replaces `warmup_hold` with heavy-tailed durations, P(duration ≥ k) = 1/k, up to this many steps.
        reward_ends_hold: Draws a new random action whenever the reward changes, until an episode has terminated.
        round_steps: The environment steps of each later round.
        autoencoder_updates: The autoencoder's updates in round 0.
        refit_rounds: The rounds in which the autoencoder is fitted again.
        refit_updates: The updates of each refit, if the autoencoder trains by gradient.
        world_model_updates: The world model's updates in each round.
        policy_updates: The policy's updates in each round.
        catch_up: Multiplies the world model's updates in round 0 and after a refit, and the policy's for `off_policy`.
        recency: A step at the fraction u of the replay buffer is sampled with the weight u^`recency`.
        early_share: The fraction of samples that are taken from the first 25 steps of episodes.
        clip_rewards: Clips the rewards of training to their sign.
        life_ends: Treats a drop in `info["lives"]` as a termination, so that an imagined episode is one life.
        horizon: The steps of an imagined rollout. `off_policy` uses it only for the logged imagined return.
        gamma: The discount γ.
        uncertainty_penalty: The weight of the ensemble's uncertainty, which is subtracted from imagined rewards.
        imitation_weight: The first weight of imitating `dataset.demonstrations`. It falls with their share of the
            steps.
        params: The algorithm's parameters as a run stores them. Set each one directly, as `agent.NAME`.
    """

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
    """The planner, which uses the cross-entropy method (CEM).

    Args:
        horizon: The steps of a plan.
        samples: The candidate plans of each iteration.
        elites: The best candidates, to which the next distribution is fitted.
        iterations: The iterations for each real step.
    """

    horizon: Count = 20
    samples: Count = 128
    elites: Count = 16
    iterations: Count = 3


@dataclass
class ReasonerConfig(Section):
    """The frozen language model of the recipe `memory`.

    Args:
        model_name: A causal language model's Hugging Face name, or a folder. Without a chat template, it gets plain
            `User:` and `Assistant:` lines. A template that asks for today's date gets a fixed one.
        system_prompt: The system turn, by default the template's.
        max_new_tokens: The most tokens of a reply.
        temperature: The sampling temperature of `eval` and `sample`. 0 is greedy.
    """

    model_name: str = ""
    system_prompt: str | None = None
    max_new_tokens: Count = 48
    temperature: Weight = 0.0


@dataclass
class TaskConfig(TargetConfig):
    """The language agent's task.

    Args:
        max_turns: The most turns of a dialogue. A reply that is no legal action uses up its turn, and gets a hint.
        history: The earlier turns that stay in the context, by default as many as fit.
        drop_overlap: Removes held-out questions from the training set, instead of raising an error. Letter case,
            spacing, final punctuation and the order of the options do not count in that comparison.
    """

    max_turns: Count = 8
    history: Natural | None = None
    drop_overlap: bool = False


@dataclass
class MemoryConfig(Section):
    """The language agent's three stages. Each is one epoch for its scheduler, and is skipped at 0 updates.

    Args:
        supervised_updates: The weaver's updates on reference replies.
        grpo_updates: The weaver's updates by GRPO.
        trigger_updates: The trigger's updates by GRPO. Without any, latents are inserted at every candidate point.
        max_insertions: The most insertions within a reply, after the one at the end of the prompt.
        mid_reply_rate: The probability of inserting at each point within a reply while the weaver trains, so that it
            does not rely on insertions that the trigger later skips.
        attempts: A task without reference replies trains on the best of this many episodes. They take random legal
            actions if the task lists them, and are otherwise sampled from the model.
        sparsity: The trigger's penalty λ for an insertion.
    """

    supervised_updates: Updates = 0
    grpo_updates: Updates = 0
    trigger_updates: Updates = 0
    max_insertions: Natural = 5
    mid_reply_rate: Fraction = 0.1
    attempts: Count = 8
    sparsity: Weight = 0.2


@dataclass
class GrpoConfig(Section):
    """Group relative policy optimisation (GRPO) of the weaver's tokens and of the trigger's decisions.

    An action's loss is −min(ρA, clip(ρ, 1 − ε, 1 + ε)A) + β(q − ln q − 1), with ρ = π / π_old, q = π_ref / π and the
    advantage A within its group. Both stages share these keys. To give the trigger other values, train with
    `memory.trigger_updates=0`, and then resume with them.

    Args:
        group_size: The episodes that are played on each problem.
        temperature: Their sampling temperature.
        clip: The ε of the loss.
        passes: The updates on the same episodes.
        kl_weight: The β of the loss. π_ref is the policy at the stage's first update with a KL term. Above 0, each
            batch takes one more forward pass, and episodes with an advantage of 0 are trained on too.
        loss_type: What divides an episode's summed loss, among the N of a micro-batch. `grpo`: N × its own actions.
            `bnpo`: the actions of all N. `dr_grpo`: N × `reasoner.max_new_tokens`, × `task.max_turns` in a dialogue.
        training: The values of the per-model keys of `training` for the weaver's GRPO stage.
    """

    group_size: Annotated[int, Bounds("at least 2, since rollouts are compared with each other", 2), Limit(2**16)] = 8
    temperature: Positive = 1.0
    clip: Fraction = 0.2
    passes: Count = 1
    kl_weight: Weight = 0.0
    loss_type: Literal["grpo", "bnpo", "dr_grpo"] = "grpo"
    training: dict[str, Any] = field(default_factory=dict)


@dataclass
class WandbConfig(Section):
    """Logging to Weights & Biases.

    Args:
        enabled: Whether to log.
        project: The project to log to.
        entity: The team or user, by default your own.
        name: The run's name there, by default that of its folder.
        with_data: Also sends the pictures and videos that show private data.
        mode: `offline` writes only to the run's `wandb/`. By default it is taken from `WANDB_MODE`.
    """

    enabled: bool = False
    project: str = "dreamloom"
    entity: str | None = None
    name: str | None = None
    with_data: bool = False
    mode: Literal["online", "offline"] | None = None


@dataclass
class Config(Section):
    """A whole config.

    Args:
        format_version: The version of the stored config.
        recipe: The recipe that a file extends.
        smoke: Records `--smoke`.
        inherit: With false, a file starts from the schema's defaults, and takes only the models' targets from its
            recipe.
        stage_1: The autoencoder.
        stage_2: The world model, or the image generator.
        policy: The policy. For recordings, `"policy.target=''"` trains none.
        weaver: The language agent's weaver, which must be a built-in one.
        trigger: The language agent's trigger, which must be the built-in one.
    """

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
