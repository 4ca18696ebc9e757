"""The failing step is saved, and gives the same blame when it is run again."""

import pickle
import subprocess
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from debug import planted  # noqa: E402
from torch.utils.data import DataLoader  # noqa: E402

import gradwood as gw  # noqa: E402


def unchanged_loop(model, optimizer, batches):
    with gw.debug.guard(model, optimizer):
        for batch in batches:
            optimizer.zero_grad()
            model(**batch)["loss"].backward()
            optimizer.step()


def step_function(model, optimizer, batches):
    def step(batch):
        loss = model(**batch)["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    with gw.debug.guard(model, optimizer) as guard:
        for batch in batches:
            guard.run(step, batch)


def trainer(model, optimizer, batches):
    gw.Trainer(model, optimizer, gw.TrainConfig(gradient_accumulation_steps=7)).train(1, batches)


def failure_of(loop, first=0):
    model = planted.Planted()
    batches = DataLoader(planted.rows()[4 * first :], 4)
    with pytest.raises(gw.debug.NonFiniteError) as caught:
        loop(model, torch.optim.Adam(model.parameters()), batches)
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    return caught.value


def test_a_nan_at_step_300_is_saved_and_blamed_again_in_a_new_process():
    errors = [failure_of(loop) for loop in (unchanged_loop, step_function, trainer)]
    model = planted.Planted()
    for error in errors:
        planted.check(error, lambda batch: model(**batch))
        assert error.path.with_suffix(".html").is_file()
    assert len({error.path.name for error in errors}) == 3

    command = [sys.executable, planted.__file__, *(error.path for error in errors)]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert lines == [planted.summary(error.blame) for error in errors]


def test_the_optimizers_state_is_restored_and_nothing_is_pickled():
    error = failure_of(step_function, first=295)
    model = planted.Planted()
    optimizer = torch.optim.Adam(model.parameters())
    gw.debug.replay(error.path, lambda batch: model(**batch), optimizer=optimizer)
    assert {state["step"].item() for state in optimizer.state.values()} == {5}
    suffixes = {Path(name).suffix for name in zipfile.ZipFile(error.path).namelist()}
    assert suffixes == {".json", ".npy", ".safetensors"}
    assert pickle.loads(pickle.dumps(error)).path == error.path


def test_a_step_that_has_been_fixed_gives_no_blame():
    path, model = failure_of(step_function, first=299).path, planted.Planted()
    assert gw.debug.replay(path, lambda b: model(b["x"], b["width"].abs(), b["labels"])) is None
    with pytest.raises(KeyError, match="typo"):
        gw.debug.replay(path, lambda batch: model(batch["typo"]))
    with pytest.raises(gw.GradwoodError, match="pass it as model="):
        gw.debug.replay(path, torch.nn.Linear(3, 1))
    path.write_bytes(path.read_bytes()[:99])
    with pytest.raises(gw.GradwoodError, match="damaged"):
        gw.debug.replay(path, model)


def test_the_trainer_saves_beside_its_checkpoints_or_where_it_is_told(tmp_path):
    def path_of(*callbacks, **config):
        def loop(model, optimizer, batches):
            made = gw.Trainer(model, optimizer, gw.TrainConfig(**config))
            made.callbacks.extend(callbacks)
            made.train(1, batches)

        return failure_of(loop, first=299).path

    assert path_of(gw.loop.Checkpoint(tmp_path / "run")).parent == tmp_path / "run"
    assert path_of(save_failed_step=tmp_path / "other").parent == tmp_path / "other"
    (tmp_path / "file").touch()
    assert path_of(save_failed_step=tmp_path / "file") is None
    assert path_of(save_failed_step=False) is None and not list(Path().iterdir())


class Annealed(torch.nn.Linear):
    def __init__(self, epsilon=0.0):
        super().__init__(2, 1)
        self.calls, self.epsilon = 0, epsilon

    def forward(self, x):
        self.calls += 1
        outputs = super().forward(x) / (4 - self.calls + self.epsilon)  # culprit
        return {"loss": outputs.mean()}


@pytest.mark.parametrize("train", [unchanged_loop, step_function, trainer])
def test_a_modules_counter_is_put_back_and_its_settings_are_not(train):
    model = Annealed()
    with pytest.raises(gw.debug.NonFiniteError) as caught:
        train(model, torch.optim.SGD(model.parameters(), 0.1), [{"x": torch.ones(3, 2)}] * 6)
    fresh, fixed = Annealed(), Annealed(epsilon=0.5)
    for blame in caught.value.blame, gw.debug.replay(caught.value.path, lambda b: fresh(**b)):
        assert blame.source.endswith("# culprit") and blame.iteration == 3
    assert model.calls == 4
    assert gw.debug.replay(caught.value.path, lambda batch: fixed(**batch)) is None


def test_a_batch_of_other_objects_is_saved_as_far_as_it_can_be():
    @dataclass
    class Image:
        pixels: torch.Tensor
        source: Path

    model, seen = Annealed(), []
    batch = Image(torch.full((3, 2), torch.nan), Path("cat.png")), None, 3
    stepper = gw.Trainer(model, torch.optim.SGD(model.parameters(), 0.1))
    with pytest.raises(gw.debug.NonFiniteError) as caught:
        stepper.train_step(gw.Batch(*batch), lambda image: model(image.pixels))
    gw.debug.replay(caught.value.path, seen.append, model=model)
    assert seen[0][0]["pixels"].isnan().all() and seen[0][0]["source"].endswith("Path>")
