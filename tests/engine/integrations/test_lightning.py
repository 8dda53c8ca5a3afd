"""Lightning with a TieredCheckpoint: what it saves, and that a resumed run is exact."""

import enum
import importlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import lightning
import pytest
import torch
from lightning.fabric.utilities.data import AttributeDict
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    LambdaCallback,
    ModelCheckpoint,
    WeightAveraging,
)
from lightning.pytorch.strategies import DDPStrategy
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import RandomSampler, StatefulDistributedSampler

import tierctl
from support import forking
from support.s3 import free_port
from support.torchrun import EXAMPLES, Launch
from tierctl.integrations.lightning import TieredCheckpoint, load_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::torchdata")

EXAMPLE = EXAMPLES / "lightning_trainer.py"
DATA = torch.linspace(-1, 1, 64).view(16, 4)  # Four steps an epoch.
SCORES = [5.0, 1.0, 3.0, 2.0, 4.0, 6.0]
BEST = {"metric": "val_loss", "mode": "min"}


class Size(enum.Enum):
    SMALL = 1


class Model(lightning.LightningModule):
    def __init__(self, config=None):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 1))

    def training_step(self, batch):
        loss = self.layers(batch).square().mean()
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", SCORES[self.current_epoch % len(SCORES)])

    def configure_optimizers(self):
        optim = torch.optim.AdamW(self.parameters(), 0.01)
        return [optim], [torch.optim.lr_scheduler.ExponentialLR(optim, 0.5)]


def make_trainer(*callbacks, epochs=3, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    options = {"accelerator": "cpu", "enable_checkpointing": saves, **quiet, **options}
    return lightning.Trainer(callbacks=list(callbacks), max_epochs=epochs, **options)


def fit(*callbacks, ckpt_path=None, model=None, loader=None, **options):
    torch.manual_seed(int(os.environ.get("LOCAL_RANK", 0)))
    trainer = make_trainer(*callbacks, **options)
    loader = loader or DataLoader(DATA, 4, shuffle=True)
    trainer.fit(model or Model(), loader, DataLoader(DATA, 16), ckpt_path=ckpt_path)
    return trainer


def weights(model):
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}


def at_step(step, act):
    return LambdaCallback(on_train_batch_start=lambda trainer, *_: trainer.global_step == step and act())


def crash():
    raise ZeroDivisionError


@pytest.fixture(autouse=True)
def _in_the_site(site, monkeypatch):
    monkeypatch.chdir(site.folder)


def test_last_starts_a_new_run_and_resumes_a_crashed_one_exactly(site):
    policy = site.policy(host={}, nvme={})
    with pytest.raises(ZeroDivisionError):
        fit(TieredCheckpoint(policy, save_last=True), at_step(10, crash), ckpt_path="last")
    site.wait_for_processes()
    assert site.steps("nvme") == [4, 8]

    resumed = fit(TieredCheckpoint(policy, save_last=True), ckpt_path="last")
    assert weights(resumed.model) == weights(fit().model)
    site.wait_for_processes()
    assert site.steps("nvme") == [4, 8, 12] and not site.steps("host")
    assert not list(site.folder.rglob("*.ckpt"))


def test_the_best_stays_loadable_across_a_restart(site):
    policy = site.policy(nvme={"keep": {"last": 1, "best": BEST}})
    fit(TieredCheckpoint(policy, monitor="val_loss"), ckpt_path="last")
    callback = TieredCheckpoint(policy, monitor="val_loss")
    trainer = fit(callback, epochs=5, ckpt_path="last")
    assert site.steps("nvme") == [8, 20]
    assert (callback.best_model_path, callback.best_model_score) == ("tierctl://run/8", 1)

    best = weights(fit(epochs=2).model)
    assert weights(Model.load_from_checkpoint(callback.best_model_path)) == best
    trainer.validate(dataloaders=DataLoader(DATA, 16), ckpt_path="best", verbose=False)
    assert weights(trainer.model) == best

    untrained = make_trainer(TieredCheckpoint(policy, monitor="val_loss"))
    untrained.validate(model := Model(), DataLoader(DATA, 16), ckpt_path="best", verbose=False)
    assert weights(model) == best


def test_a_step_gets_only_the_scores_of_its_own_weights(site):
    policy = site.policy(save={"every": "5 steps"}, nvme={})
    callback = TieredCheckpoint(policy, monitor="val_loss", every_n_train_steps=2, save_top_k=2)
    fit(callback)
    metrics = {entry["step"]: entry["metrics"] for entry in reversed(site.json("ls"))}
    scores = {step: m.get("val_loss") for step, m in metrics.items()}
    assert scores == {2: None, 4: 5, 5: None, 6: None, 8: 1, 10: None, 12: 3}
    assert all("loss" in m for m in metrics.values()) and metrics[10]["epoch"] == 2
    assert callback.best_k_models == {"tierctl://run/8": 1, "tierctl://run/12": 3}


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return len(DATA)

    def __getitem__(self, index):
        return DATA[index] + torch.rand(4)


class Stream(IterableDataset):
    """It has no length, so Lightning reads ahead."""

    def __iter__(self):
        return iter(DATA[torch.randperm(len(DATA))])


class Endless(IterableDataset):
    """Each epoch goes on where the last one stopped."""

    position = 0

    def __iter__(self):
        while True:
            self.position += 1
            yield DATA[self.position % 13]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Witness(Model):
    """Records every batch and hook. Its validation and its hooks draw random numbers too."""

    def __init__(self, loader, schedule=None, val_workers=0):
        super().__init__()
        self.hparams.clear()
        self.loader, self.schedule, self.val_workers, self.events = loader, schedule, val_workers, []

    def record(self, *what):
        rate = self.trainer.optimizers[0].param_groups[0]["lr"]
        self.events.append((self.global_step, *what, self.current_epoch, rate, torch.rand(()).item()))

    def train_dataloader(self):
        return self.loader()

    def val_dataloader(self):
        return DataLoader(DATA, 16, num_workers=self.val_workers, persistent_workers=bool(self.val_workers))

    def training_step(self, batch, index):
        self.record("batch", index, batch.sum().item())
        return super().training_step(batch)

    def validation_step(self, batch):
        self.record("validation")
        super().validation_step(batch)

    def on_train_epoch_start(self):
        self.record("start")

    def on_train_epoch_end(self):
        self.record("end")

    def configure_optimizers(self):
        [optim], decay = super().configure_optimizers()
        schedulers = torch.optim.lr_scheduler
        if self.schedule == "cycle":
            cycle = schedulers.OneCycleLR(optim, 0.1, self.trainer.estimated_stepping_batches)
            return [optim], [{"scheduler": cycle, "interval": "step"}]
        if self.schedule == "plateau":
            plateau = schedulers.ReduceLROnPlateau(optim, "max", patience=0, threshold=9)
            return [optim], [{"scheduler": plateau, "monitor": "val_loss", "strict": False}]
        return [optim], decay


def shuffled(kind=DataLoader, data=DATA, **options):
    return lambda: kind(data, 4, shuffle=True, **options)


def sampled(sampler):
    return lambda: StatefulDataLoader(DATA, 4, sampler=sampler(DATA, num_replicas=1, rank=0))


def witness(*callbacks, ckpt_path=None, loader=None, schedule=None, val_workers=0, more=list, **options):
    """Trains a Witness. A resumed job gets another seed, so only the checkpoint can make it match."""
    torch.manual_seed(bool(ckpt_path))
    model = Witness(loader or shuffled(), schedule, val_workers)
    make_trainer(*callbacks, *more(), **options).fit(model, ckpt_path=ckpt_path)
    return model


def assert_continues_like(resumed, control, step):
    """The resumed job repeats nothing that belongs to `step`, and does everything after it."""
    events = control.events
    later = (i for i, (at, what, *_) in enumerate(events) if at >= step and what in ("start", "batch"))
    assert resumed.events == events[next(later, len(events)) :], f"from step {step}"
    assert weights(resumed) == weights(control)


PERSISTENT = {"num_workers": 1, "persistent_workers": True}
SETTINGS = {
    "plain": {"loader": shuffled(data=Noisy()), "schedule": "plateau"},
    "max_steps": {"max_steps": 10, "epochs": -1},
    "one cycle": {"schedule": "cycle", "loader": shuffled(StatefulDataLoader)},
    "rare validation": {"check_val_every_n_epoch": 2, "schedule": "plateau", "epochs": 4},
    "frequent validation": {"val_check_interval": 0.5, "num_sanity_val_steps": 0},
    "accumulation": {"more": lambda: [GradientAccumulationScheduler({1: 2})], "epochs": 4},
    "own generator": {"loader": lambda: shuffled(generator=torch.Generator().manual_seed(1))()},
    "workers": {"loader": shuffled(data=Noisy(), num_workers=1)},
    "persistent workers": {"loader": shuffled(**PERSISTENT), "val_workers": 1},
    "reloading": {
        "loader": lambda: shuffled(data=DATA + torch.rand(()))(),
        "reload_dataloaders_every_n_epochs": 2,
    },
    "distributed sampler": {"loader": sampled(torch.utils.data.DistributedSampler), "max_steps": 12},
    "stateful sampler": {"loader": sampled(StatefulDistributedSampler)},
    "wrapped sampler": {
        "loader": sampled(lambda data, **ranks: DistributedSamplerWrapper(RandomSampler(data), **ranks))
    },
    "weighted sampler": {"loader": sampled(lambda *_, **__: WeightedRandomSampler([1] * 16, 16))},
    "stream": {"loader": lambda: DataLoader(Stream(), 4)},
    "stateful stream": {
        "loader": lambda: StatefulDataLoader(Endless(), 4),
        "max_steps": 10,
        "val_check_interval": 3,
    },
    "early stopping": {
        "more": lambda: [EarlyStopping("val_loss", patience=1), WeightAveraging()],
        "epochs": 9,
    },
}


@pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)
def test_resuming_in_an_epoch_after_it_and_after_the_end_is_exact(site, monkeypatch, setting):
    policy = site.policy(nvme={"path": str(site.memory / "nvme")})  # A sync costs nothing on tmpfs.
    control = witness(**setting)
    saving = witness(TieredCheckpoint(policy, every_n_train_steps=1), **setting)
    assert saving.events == control.events

    monkeypatch.setattr(
        lightning.Trainer, "save_checkpoint", lambda *_, **__: None
    )  # Keeps the run as it is.
    for step in (2, 6, 8, saving.global_step):
        callback = TieredCheckpoint(policy, every_n_train_steps=1, save_top_k=0)
        assert_continues_like(witness(callback, ckpt_path=f"tierctl://run/{step}", **setting), control, step)


def preempt_at(step):
    return at_step(step, lambda: signal.raise_signal(signal.SIGTERM))


def test_a_signal_in_the_last_batch_saves_before_validation_and_after_the_epoch(site):
    policy = site.policy(save={"on_signal": "SIGTERM"}, nvme={})
    setting = {"loader": shuffled(StatefulDataLoader), "schedule": "plateau"}
    control = witness(**setting)
    too_slow = LambdaCallback(on_validation_start=lambda trainer, _: trainer.global_step == 8 and crash())
    with pytest.raises(ZeroDivisionError):
        witness(TieredCheckpoint(policy), preempt_at(7), too_slow, **setting)

    jobs = []
    note_job = LambdaCallback(on_train_start=lambda _, model: jobs.append(model))
    with pytest.raises(SystemExit):
        witness(TieredCheckpoint(policy), preempt_at(11), note_job, ckpt_path="last", **setting)
    assert jobs[0].events[0][:2] == (8, "validation")
    assert jobs[0].events == control.events[-len(jobs[0].events) :]
    assert [e["metrics"]["val_loss"] for e in site.json("ls") if "val_loss" in e["metrics"]] == [3, 1, 5]
    assert_continues_like(witness(TieredCheckpoint(policy), ckpt_path="last", **setting), control, 12)


def test_a_second_restart_in_the_first_epoch_is_exact_too(site):
    policy = site.policy(save={"on_signal": "SIGTERM"}, nvme={})
    for step, ckpt_path in ((0, None), (1, "last")):
        with pytest.raises(SystemExit):
            witness(TieredCheckpoint(policy), preempt_at(step), ckpt_path=ckpt_path)
    assert_continues_like(witness(TieredCheckpoint(policy), ckpt_path="last"), witness(), 2)


def test_lightnings_own_sigterm_does_not_lose_the_save_that_is_due(site):
    with pytest.raises(SystemExit):
        fit(TieredCheckpoint(site.policy(nvme={})), preempt_at(3))
    assert site.steps("nvme") == [4]


def test_a_run_that_max_steps_ended_in_mid_epoch_goes_on_from_there(site):
    policy = site.policy(nvme={})
    fit(TieredCheckpoint(policy), max_steps=6)
    assert weights(fit(TieredCheckpoint(policy), ckpt_path="last").model) == weights(fit().model)


def test_a_save_from_a_hook_is_followed_by_an_exact_one(site, caplog):
    policy = site.policy(nvme={})
    callback = TieredCheckpoint(policy, save_top_k=0)
    pin = LambdaCallback(on_train_epoch_end=lambda t, _: t.global_step == 4 and callback.save(t, pin="v1"))
    with pytest.raises(ZeroDivisionError):
        witness(callback, pin, at_step(10, crash))
    assert_continues_like(witness(TieredCheckpoint(policy), ckpt_path="last"), witness(), 4)
    assert "exact" not in caplog.text
    assert witness(TieredCheckpoint(policy), ckpt_path="tierctl://run/v1").global_step == 12
    assert "step 4 may not be exact: it was saved in the middle" in caplog.text


class WithEpochMean(Model):
    def training_step(self, batch):
        self.log("mean", loss := super().training_step(batch), on_step=False, on_epoch=True)
        return loss


def test_resuming_says_what_cannot_be_exact_and_loses_no_step(site, caplog):
    def job(*callbacks):
        callbacks += (TieredCheckpoint(policy, save_on_exception=True), EarlyStopping("mean", patience=9))
        return fit(*callbacks, model=WithEpochMean(), loader=shuffled(**PERSISTENT)(), ckpt_path="last")

    policy = site.policy(nvme={})
    with pytest.raises(ZeroDivisionError):
        job(at_step(7, crash))
    assert job().global_step == 12
    assert all(caveat in caplog.text for caveat in ("middle of a step", "workers", '"mean" will cover only'))


@pytest.mark.parametrize(
    "options",
    [
        {"monitor": "val_loss", "every_n_train_steps": 5},
        {"monitor": "val_loss", "train_time_interval": timedelta(hours=1)},
        {"every_n_train_steps": 5},
    ],
    ids=["steps", "time", "rule alone"],
)
def test_a_new_best_is_saved_between_scheduled_saves(site, options):
    policy = site.policy(nvme={"keep": {"last": 1, "best": BEST}} if "every_n_train_steps" in options else {})
    callback = TieredCheckpoint(policy, **options)
    fit(callback, epochs=4)
    assert site.steps("nvme") == ([8, 16] if "every_n_train_steps" in options else [4, 8, 16])
    assert callback.best_model_path == f"tierctl://run/{8 if 'monitor' in options else 16}"


def test_a_best_amid_accumulated_gradients_is_saved_and_then_the_next_step(site):
    callback = TieredCheckpoint(site.policy(nvme={}), monitor="val_loss", every_n_train_steps=99)
    fit(callback, accumulate_grad_batches=2, val_check_interval=3)
    assert site.steps("nvme") == [1, 2, 3, 4, 6] and callback.best_model_path == "tierctl://run/3"


@pytest.mark.parametrize(
    ("save", "steps"),
    [
        ({}, [12]),
        ({"every": "auto", "mtbf": "1h", "min_interval": "1ms", "max_interval": "1ms"}, range(1, 13)),
    ],
    ids=["none", "auto"],
)
def test_save_top_k_0_leaves_saving_to_the_policy(site, save, steps):
    slow = LambdaCallback(on_train_batch_start=lambda *_: time.sleep(0.002))  # Longer than the interval.
    fit(TieredCheckpoint(site.policy(save=save, nvme={}), save_top_k=0), slow)
    assert site.steps("nvme") == list(steps)


def test_last_goes_on_from_a_file_while_the_run_is_new(site):
    policy = site.policy(nvme={})
    fit(ModelCheckpoint("files", save_last=True), epochs=1)
    for epochs, path in ((2, "files/last.ckpt"), (3, "tierctl://run/latest")):
        files = ModelCheckpoint("files", save_last=True)
        assert fit(TieredCheckpoint(policy), files, epochs=epochs, ckpt_path="last").ckpt_path.endswith(path)
    assert site.steps("nvme") == [8, 12]


def test_a_signal_saves_in_mid_epoch_and_ends_the_job(site):
    policy = site.policy(save={"on_signal": "SIGTERM"}, host={}, lustre={})
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit) as ended:
        fit(TieredCheckpoint(policy), preempt_at(5), loader=StatefulDataLoader(DATA, 4), ckpt_path="last")
    assert not ended.value.code and site.steps("lustre") == [4, 6]

    resumed = fit(TieredCheckpoint(policy), loader=StatefulDataLoader(DATA, 4), ckpt_path="last")
    assert weights(resumed.model) == weights(fit(loader=StatefulDataLoader(DATA, 4)).model)
    assert signal.getsignal(signal.SIGTERM) == handler


def test_files_still_work_and_a_run_can_move_over_from_one(site):
    policy = site.policy(nvme={})
    fit(epochs=1).save_checkpoint("old.ckpt")
    files = ModelCheckpoint("files", "{step}")
    trainer = fit(TieredCheckpoint(policy), files, ckpt_path="old.ckpt")
    assert site.steps("nvme") == [8, 12] and os.listdir("files") == ["step=12.ckpt"]

    trainer.save_checkpoint("x.ckpt")
    in_file, on_tiers = torch.load("x.ckpt"), load_checkpoint(policy)
    assert in_file.keys() == on_tiers.keys() and site.steps("nvme") == [8, 12]
    torch.testing.assert_close(on_tiers["state_dict"], in_file["state_dict"], rtol=0, atol=0)
    with pytest.raises(tierctl.UsageError, match=r"TieredCheckpoint\.save"):
        trainer.save_checkpoint("tierctl://run/13")


def test_a_run_goes_on_or_back_but_never_starts_over(site):
    policy = site.policy(nvme={})
    trainer = fit(TieredCheckpoint(policy), epochs=1)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(trainer.model, DataLoader(DATA, 4))
    assert site.steps("nvme") == [4, 8, 12]

    with pytest.raises(tierctl.Refused, match=r'already at step 12.*ckpt_path="last"'):
        fit(TieredCheckpoint(policy), at_step(0, crash))
    with pytest.raises(tierctl.NotFound, match="step 5"):
        fit(TieredCheckpoint(policy), ckpt_path="tierctl://run/5")
    fit(TieredCheckpoint(policy), fast_dev_run=True)

    fit(TieredCheckpoint(policy), epochs=2, ckpt_path="tierctl://run/4")
    assert load_checkpoint(policy)["global_step"] == 8


def test_hyperparameters_keep_their_types(site):
    policy = site.policy(nvme={})
    hydra = OmegaConf.create({"lr": 0.1, "model": {"lr": "${lr}", "sizes": [1, 2]}})
    config = AttributeDict(folder=Path("/data"), size=Size.SMALL, shape=(1, 2), hydra=hydra.model)
    fit(TieredCheckpoint(policy), model=Model(config), epochs=1)
    loaded = load_checkpoint(policy)["hyper_parameters"]["config"]
    assert loaded == config and loaded.size is Size.SMALL and loaded.hydra.lr == 0.1

    model = Model()
    model._hparams = hydra
    fit(TieredCheckpoint(policy), model=model, epochs=2, ckpt_path="last")
    loaded = load_checkpoint(policy)
    assert loaded["hyper_parameters"] == hydra and loaded["hparams_type"] is type(hydra)


@pytest.mark.parametrize("value", [nn.ReLU, nn.Linear(1, 1)])
def test_a_hyperparameter_that_needs_pickle_is_refused_before_training(site, value):
    with pytest.raises(tierctl.Unsupported, match=r"save_hyperparameters\(ignore=\['config'\]\)"):
        fit(TieredCheckpoint(site.policy(nvme={})), at_step(0, crash), model=Model(value))


def test_a_config_with_a_gap_is_refused_before_training(site):
    model = Model(OmegaConf.create({"lr": "???"}))
    with pytest.raises(tierctl.Unsupported, match="'config' of Model cannot be resolved; fill it in"):
        fit(TieredCheckpoint(site.policy(nvme={})), at_step(0, crash), model=model)


def test_what_cannot_work_is_refused_with_the_way_that_does(site):
    policy = site.policy(save={"on_signal": "SIGUSR1"}, nvme={"keep": {"best": BEST}})
    with pytest.raises(tierctl.PolicyError, match="metric: val_loss, mode: min, count: 2"):
        TieredCheckpoint(policy, monitor="val_loss", save_top_k=2)
    with pytest.raises(tierctl.PolicyError, match="save_top_k=-1"):
        TieredCheckpoint(policy, monitor="val_loss", save_top_k=-1)
    with pytest.raises(tierctl.UsageError, match=r"import lightning\.pytorch"):
        TieredCheckpoint(policy).setup(
            importlib.import_module("pytorch_lightning").Trainer(logger=False), None, "fit"
        )
    with pytest.raises(tierctl.UsageError, match="tierctl export"):
        TieredCheckpoint(policy, save_weights_only=True)
    with pytest.raises(tierctl.UsageError, match="one TieredCheckpoint"):
        fit(TieredCheckpoint(policy), TieredCheckpoint(policy, every_n_epochs=2))
    own_files = type("OwnFiles", (DDPStrategy,), {"save_checkpoint": lambda *_: None})
    strategies = {"save_dir": own_files(), "on_signal": DDPStrategy(start_method="spawn")}
    for way, strategy in strategies.items():
        with pytest.raises(tierctl.UsageError, match=way):
            TieredCheckpoint(policy).setup(make_trainer(strategy=strategy), Model(), "fit")


def run_rank(policy, rank):
    """One of two ranks, each on a node with a disk of its own. Only rank 1 gets the signal."""
    os.environ["LOCAL_RANK"] = str(rank)

    def train(*callbacks, **options):
        loader = StatefulDataLoader(DATA, 2, shuffle=True, generator=torch.Generator().manual_seed(0))
        return fit(*callbacks, loader=loader, strategy="ddp", devices=2, **options)

    def parameters(trainer):
        return [parameter.tolist() for parameter in trainer.lightning_module.parameters()]

    preempt = at_step(5, lambda: rank and signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        train(TieredCheckpoint(policy, monitor="val_loss"), preempt, ckpt_path="last")
    with pytest.raises(tierctl.NotFound):
        train(TieredCheckpoint(policy), ckpt_path="tierctl://run/5")
    resumed = train(TieredCheckpoint(policy, monitor="val_loss"), ckpt_path="last")
    assert parameters(resumed) == parameters(train())
    resumed.validate(dataloaders=DataLoader(DATA, 16), ckpt_path="best", verbose=False)
    assert parameters(resumed) == parameters(train(epochs=2))


def run_ranks(policy, policy_for_forks):
    """The program of a new interpreter, whose sockets a preloaded library keeps on loopback."""
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(policy, rank)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0, 0]

    # Lightning forks with the same launcher as it spawns with, and the ranks need not import anything.
    del os.environ["MASTER_PORT"]
    callback = pickle.loads(pickle.dumps(TieredCheckpoint(policy_for_forks)))
    trainer = fit(callback, strategy="ddp_fork", devices=2, ckpt_path="last")
    path = trainer.checkpoint_callback.best_model_path
    assert weights(Model.load_from_checkpoint(path)) == weights(trainer.lightning_module)


def test_ranks_without_a_shared_tier_stop_together_and_resume_exactly_and_forked_ranks_save_too(site):
    policy_for_forks = site.policy(lustre={}).rename(site.folder / "forks.yaml")
    policy = site.policy(save={"on_signal": "SIGTERM"}, nvme={"path": f"{site.root('nvme')}${{LOCAL_RANK}}"})
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    Launch(site, ([sys.executable, __file__, policy, policy_for_forks], job)).finish()
    assert site.steps("nvme0") == [4, 6, 8, 12] and not site.root("nvme1").exists()
    assert site.steps("lustre") == [2, 4, 6]


def run_example(site, *arguments, kill_after_step=None):
    lines, program = [], [sys.executable, EXAMPLE, "--epochs", "12", *arguments]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with forking.Popen(program, torch=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, **options) as job:
        for line in job.stdout:
            lines.append(line.strip())
            if line.startswith(f"step {kill_after_step} "):
                job.kill()
    assert job.returncode == (-signal.SIGKILL if kill_after_step else 0), "\n".join(lines)
    site.wait_for_processes()
    return [line for line in lines if line.startswith(("step ", "weights ", "tierctl: resuming"))]


def test_a_killed_example_resumes_from_s3_bit_equal_to_plain_lightning(site, s3):
    control = run_example(site)
    assert len({line.split()[-1] for line in control}) == 13

    last = {"keep": {"last": 1}}
    policy = site.policy(host={}, nvme=last, archive=s3.tier(**last))
    assert run_example(site, policy, kill_after_step=200)[:5] == control[:5]
    site.wipe("host", "nvme")
    [latest] = site.json("ls")

    resumed, *lines = run_example(site, policy)
    assert resumed == f'tierctl: resuming step {latest["step"]} from tier "archive"'
    assert len(lines) > 2 and lines == control[latest["step"] // 40 :]


if __name__ == "__main__":
    run_ranks(*sys.argv[1:])
