import enum
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import torch
from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from omegaconf import OmegaConf
from torch import nn
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import tierctl
from support.s3 import free_port
from support.torchrun import EXAMPLES, Launch, torchrun_environment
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


def test_a_step_gets_only_the_scores_that_it_earned(site):
    policy = site.policy(save={"every": "5 steps"}, nvme={})
    callback = TieredCheckpoint(policy, monitor="val_loss", every_n_train_steps=2, save_top_k=2)
    fit(callback)
    metrics = {entry["step"]: entry["metrics"] for entry in reversed(site.json("ls"))}
    scores = {step: m.get("val_loss") for step, m in metrics.items()}
    assert scores == {5: None, 6: None, 8: 1, 10: None, 12: 3}
    assert all("loss" in m for m in metrics.values()) and metrics[10]["epoch"] == 2
    assert callback.best_k_models == {"tierctl://run/8": 1, "tierctl://run/12": 3}


def test_a_signal_saves_in_mid_epoch_and_ends_the_job(site):
    policy = site.policy(save={"on_signal": "SIGTERM"}, host={}, lustre={})
    handler = signal.getsignal(signal.SIGTERM)
    preempt = at_step(5, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit) as ended:
        fit(TieredCheckpoint(policy), preempt, loader=StatefulDataLoader(DATA, 4), ckpt_path="last")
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


def test_what_cannot_work_is_refused_with_the_way_that_does(site):
    policy = site.policy(save={"on_signal": "SIGUSR1"}, nvme={"keep": {"best": BEST}})
    with pytest.raises(tierctl.PolicyError, match="metric: val_loss, mode: min, count: 2"):
        TieredCheckpoint(policy, monitor="val_loss", save_top_k=2)
    with pytest.raises(tierctl.UsageError, match="tierctl export"):
        TieredCheckpoint(policy, save_weights_only=True)
    with pytest.raises(tierctl.UsageError, match="one TieredCheckpoint"):
        fit(TieredCheckpoint(policy), TieredCheckpoint(policy, every_n_epochs=2))
    strategies = {"save_dir": ModelParallelStrategy(), "on_signal": DDPStrategy(start_method="spawn")}
    for way, strategy in strategies.items():
        with pytest.raises(tierctl.UsageError, match=way):
            TieredCheckpoint(policy).setup(make_trainer(strategy=strategy), Model(), "fit")


def run_rank(policy):
    """One of two, each on a node with a disk of its own. Only rank 1 gets the signal."""
    rank = int(os.environ["LOCAL_RANK"])

    def train(*callbacks, **options):
        loader = StatefulDataLoader(DATA[rank::2], 2)
        options |= {"strategy": "ddp", "devices": 2, "use_distributed_sampler": False}
        return fit(*callbacks, loader=loader, **options)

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


def run_forked(policy):
    """Forking takes the same launcher as spawning, and spares each rank the imports."""
    callback = pickle.loads(pickle.dumps(TieredCheckpoint(policy)))
    trainer = fit(callback, strategy="ddp_fork", devices=2, ckpt_path="last")
    path = trainer.checkpoint_callback.best_model_path
    assert weights(Model.load_from_checkpoint(path)) == weights(trainer.lightning_module)


def command(function, policy):
    return [sys.executable, __file__, function.__name__, policy]


@pytest.mark.slow
def test_ranks_that_share_no_tier_stop_together_and_resume_exactly(site):
    policy = site.policy(save={"on_signal": "SIGTERM"}, nvme={"path": f"{site.root('nvme')}${{LOCAL_RANK}}"})
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ranks = [(command(run_rank, policy), job | {"LOCAL_RANK": str(rank)}) for rank in range(2)]
    Launch(site, *ranks).finish()
    assert site.steps("nvme0") == [4, 6, 8, 12] and not site.root("nvme1").exists()


@pytest.mark.slow
def test_ranks_that_lightning_forks_save_too(site):
    Launch(site, (command(run_forked, site.policy(nvme={})), {})).finish()
    assert site.steps("nvme") == [2, 4, 6]


def run_example(site, *arguments, kill_after_step=None):
    lines, program = [], [sys.executable, EXAMPLE, "--epochs", "12", *arguments]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(program, env=torchrun_environment(site), **options) as job:
        for line in job.stdout:
            lines.append(line.strip())
            if line.startswith(f"step {kill_after_step} "):
                job.kill()
    assert job.returncode == (-signal.SIGKILL if kill_after_step else 0), "\n".join(lines)
    site.wait_for_processes()
    return [line for line in lines if line.startswith(("step ", "weights ", "tierctl: resuming"))]


@pytest.mark.slow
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
    globals()[sys.argv[1]](sys.argv[2])
