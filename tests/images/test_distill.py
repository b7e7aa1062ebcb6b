"""Distilling a generator's sampler into a student of few steps."""

import shutil

import numpy as np
import pytest
import torch
from helpers import Crash, last_state
from pictures import train_images

import dreamloom
from dreamloom import UserError
from dreamloom.cli.export import export
from dreamloom.config.layers import flatten
from dreamloom.config.schema import GuidanceConfig, GuidanceRange, InternalGuidanceRange, RepaConfig
from dreamloom.images.objectives import StudentStage
from dreamloom.models.rae.ddt import DecoupledTransformer
from dreamloom.models.rae.generator import Condition, ConditionSpec
from dreamloom.models.rae.student import Student
from dreamloom.models.rae.transformer import FlowTransformer
from dreamloom.nn.flow import Flow

TEACHER = {"gan.loss": {"disc_weight": 0}, "sampler.num_steps": 4, "training.scheduler.base_lr": 0.03}
# Six updates, in blocks of four.
DISTILL = TEACHER | {"distill": {"steps": 2, "trajectories": 8, "passes": 2}, "training.checkpoint_seconds": 1e-9}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny):
    """A run without a student, and a copy that was then resumed with one."""
    folder = tmp_path_factory.mktemp("distill")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dreamloom.images.run.ImageRun.conclude", lambda *_: ({}, []))
        teacher = train_images(folder / "teacher", tiny, TEACHER)
        yield teacher, train_images(shutil.copytree(teacher.path, folder / "student"), tiny, DISTILL)


def entry(run, name):
    return dict(flatten(last_state(run.path)[name]))


@pytest.mark.parametrize(("model", "prediction"), [(FlowTransformer, "x"), (DecoupledTransformer, "velocity")])
def test_the_targets_lead_from_each_of_the_teachers_states_to_the_next(model, prediction):
    flow, repa = Flow(prediction, shift=3, num_steps=3), RepaConfig(True, 1)
    teacher = model((1, 2), (2, 4), flow, ConditionSpec("label", 2), repa, (8, 8), (1, 1), (1, 1), base_model_depth=1)
    for parameter in teacher.requires_grad_(False).parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    guidance = GuidanceConfig(GuidanceRange(2), InternalGuidanceRange(1.5))
    student, noise, condition = Student(teacher, 2), torch.randn(2, 2, 4), Condition(torch.ones(2) > 0, torch.arange(2))
    states = student.trace(teacher, noise, condition, guidance)
    flow.num_steps = 4  # rounded up to a multiple of the student's
    torch.testing.assert_close(states[:, -1], teacher.sample(noise, condition, guidance))

    steps = iter(range(2))

    def target(x_t, t):
        step = next(steps)
        batch = student.flow_batch(states[:, step], states[:, step + 1], torch.full((2,), step), condition)
        torch.testing.assert_close((batch.latents.lerp(batch.noise, batch.t), batch.t), (x_t, t))
        return batch.latents if prediction == "x" else batch.noise - batch.latents

    torch.testing.assert_close(student.network.flow.sample(target, noise), states[:, -1])
    batch = student.flow_batch(*states.unbind(1)[:2], torch.zeros(2).long(), condition)
    student.requires_grad_().network.loss(batch)[0].backward()
    assert all(each.grad is not None for each in student.parameters())  # DDP refuses unused weights.


def test_the_student_samples_in_its_steps_unless_other_settings_are_asked_for(runs, tmp_path, caplog):
    teacher, run = runs
    torch.testing.assert_close(entry(run, "generator"), entry(teacher, "generator"), rtol=0, atol=0)
    calls = []
    with run.sampling_models().student.network.register_forward_hook(lambda *_: calls.append(1)):
        pictures = run.sample(4)
    assert len(calls) == 2 and not np.array_equal(pictures, teacher.sample(4))
    export(run.path, tmp_path / "export")
    np.testing.assert_equal(dreamloom.load(tmp_path / "export").sample(4), pictures)
    np.testing.assert_equal(dreamloom.load(run.path, ["distill.steps=null"]).sample(4), teacher.sample(4))
    assert "has no student" not in caplog.text
    other = ["guidance.cfg.scale=3"]
    np.testing.assert_equal(*(dreamloom.load(each.path, other).sample(4) for each in runs))
    assert "has no student for distill.steps=2" in caplog.text


def test_it_resumes_exactly_and_starts_over_when_its_settings_change(runs, tiny, tmp_path, monkeypatch):
    path, after_update = shutil.copytree(runs[0].path, tmp_path / "run"), StudentStage.after_update

    def dying(self):
        if self.learner.updates == 6:  # The last checkpoint is inside the second block.
            raise Crash
        after_update(self)

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(StudentStage, "after_update", dying)
        train_images(path, tiny, DISTILL)
    run = train_images(path, tiny, DISTILL)
    torch.testing.assert_close(entry(run, "student"), entry(runs[1], "student"), rtol=0, atol=0)
    run = train_images(path, tiny, DISTILL | {"guidance.cfg.scale": 3, "distill.training.epochs": 1})
    assert entry(run, "student")["updates"] == 3 and run.sampling_models().student.imitates(run.config)


def test_more_steps_than_the_teachers_are_refused(tiny, tmp_path):
    with pytest.raises(UserError, match=r"distill\.steps \(3\) exceeds the 2 of sampler\.num_steps"):
        train_images(tmp_path, tiny, {"distill.steps": 3})
