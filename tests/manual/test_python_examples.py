"""Every Python example of the manual, run with the names that it takes for granted."""

import dataclasses
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp

import tierctl
from support import components
from support.changed_models import by_name, expected_after, fresh, moved, trained
from support.commands import listed, restored_step, save_steps
from support.manual import examples, without_framework_examples
from support.sources import save_dcp
from support.training import assert_same, frozen, new_state, train

pytestmark = pytest.mark.slow


def loop(site, run):
    def job(steps, seed):
        state = new_state(seed)
        run(**state, steps=steps, train_step=lambda: train(state)[0])
        return frozen(state)

    control = new_state()
    train(control, 5)
    control = frozen(control)
    job(3, seed=0)
    assert_same(job(5, seed=1), control)


def source(site, run):
    pretrained, state = new_state(1), new_state(2)
    site.policy(run="pretrain", lustre={})
    with tierctl.Checkpointer(site.policy_file.rename(site.folder / "pretrain.yaml")) as ckpt:
        ckpt.save(900, pretrained, pin="v1.0")
    with tierctl.Checkpointer(site.policy(lustre={})) as ckpt:
        assert run(ckpt=ckpt, state=state)["first"] == 1
    assert_same(frozen(state)["model"], frozen(pretrained)["model"])


def moving_in(site, run):
    control = new_state()
    train(control, 2)
    save_dcp({key: control[key] for key in ("model", "optim", "sched")}, site.folder / "old/step-6000")
    state = new_state(seed=1)
    torch.manual_seed(2)
    run(**state, steps=6003, train_step=lambda: train(state))
    torch.manual_seed(2)
    train(control, 3)
    assert_same(frozen(state)["model"], frozen(control)["model"])
    assert list(listed(site)) == [6003]


def changing(site, run):
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.save(2, old := trained(embed=6, fc=3))
    expected = expected_after(moved(by_name(old), fc="head"), by_name(state := fresh(embed=9, head=3)))
    assert run(state=state, steps=3, train_step=lambda: None)["restored"].resized == ["model.embed.weight"]
    assert_same(by_name(state), expected)


def register(site, run):
    config = dataclasses.make_dataclass("Config", ["width"])
    run(Config=config, dataclasses=dataclasses)
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.save(1, {"config": config(8)})
    assert tierctl.load(site.policy_file) == {"config": config(8)}


def through_dcp(site, run):
    for step in (1, 2):
        state = {"weight": torch.full((4,), float(step))}
        names = run(dcp=dcp, state=state, step=step, loss=0.5)
        names["saving"].result()
        assert names["first"] == step and state["weight"].eq(1).all()


def through_a_folder(site, run):
    from accelerate import Accelerator

    accelerator, firsts = Accelerator(cpu=True), []
    model = accelerator.prepare(torch.nn.Linear(2, 2))
    for step in (1, 2):
        torch.nn.init.constant_(model.weight, step)
        firsts.append(run(accelerator=accelerator, step=step, loss=0.5)["first"])
    assert firsts == [1, 2] and model.weight.eq(1).all()


def trainer(site, run):
    from support.huggingface import new_trainer

    plain = new_trainer(site.folder / "out", max_steps=2)
    run(model=plain.model, args=plain.args, data=plain.train_dataset)
    assert list(listed(site)) == [2]


def lightning(site, run):
    import lightning
    from lightning.pytorch.demos.boring_classes import BoringModel

    class Model(BoringModel):
        def validation_step(self, batch, index):
            self.log("val_loss", self.step(batch))

    def new_trainer(**options):
        return lightning.Trainer(max_epochs=1, accelerator="cpu", logger=False, **options)

    data = torch.utils.data.DataLoader(torch.ones(4, 32), 2)
    run(Trainer=new_trainer, model=Model(), train=data, valid=data)
    assert list(listed(site)) == [2]


def managing(site, run):
    site.policy(lustre={}, archive={"promote": "manual"})
    save_steps(site, [4000, 5000])
    assert run()["steps"] == [5000, 4000] and restored_step(site) == 4000
    shown = site.json("show", "v1")
    assert (shown["metrics"], shown["tiers"]) == ({"eval/acc": 0.8, "mmlu": 0.61}, ["lustre", "archive"])


def watching(site, run):
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.save(1, state := new_state())
    assert_same(run()["weights"], frozen(state)["model"])


def aged(site, run):
    site.policy(lustre={"keep": {"last": 1}, "keep_weights": {"last": 2}})
    saved = components.train(site.policy_file, [5000, 6000])[5000]
    assert site.steps("lustre") == [6000]
    assert torch.equal(run()["weights"]["model"]["head.weight"], saved["model.head.weight"])


def driver_suite(site, run):
    names = (
        "from tierctl.tiers.drivers.per_node import LocalDriver as MyDriver\n"
        "MyOptions = MyDriver.options_type\n"
    )
    (site.folder / "test_mine.py").write_text(names + run.text)
    done = subprocess.run([sys.executable, "-m", "pytest", "-k", "absent"], capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout


SETTINGS = {
    "README#tierctl": loop,
    "tasks#fine-tune-from-another-run": source,
    "move-in#move-a-run-in": moving_in,
    "change-model#change-the-model": changing,
    "python#what-can-be-saved": register,
    "dcp#torchdistributedcheckpoint": through_dcp,
    "folders#code-that-writes-a-folder": through_a_folder,
    "trainer#hugging-face-trainer": trainer,
    "lightning#lightning": lightning,
    "managing#managing-a-run-from-python": managing,
    "managing#watching-a-tier": watching,
    "storing-less#old-checkpoints-as-weights": aged,
    "drivers#writing-a-plug-in": driver_suite,
}
EXAMPLES = [e for e in without_framework_examples(examples("python")) if e.page != "quickstart"]


@pytest.mark.parametrize("example", EXAMPLES, ids=str)
def test_each_example_does_what_its_page_says(site, example, monkeypatch):
    def run(**names):
        exec(example.text, names := {"tierctl": tierctl} | names)
        return names

    run.text = example.text
    monkeypatch.chdir(site.folder)
    site.policy(host={}, lustre={})
    SETTINGS[str(example)](site, run)
