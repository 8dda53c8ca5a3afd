"""Training on a real GPU, with the features of CUDA and torch that the mock driver cannot imitate."""

import signal
import threading

import pytest
import torch

import tierctl
from support.ranks import node_policy, outcomes_of, results_of
from support.training import assert_same, frozen

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.slow,
]

DEVICE = "cuda"
eager_and_lazy = pytest.mark.parametrize("snapshot", ["eager", "lazy"])


def new_state(seed, width=2048, **options):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(width, width), torch.nn.Dropout(), torch.nn.Linear(width, width)
    model = torch.nn.Sequential(*layers).to(DEVICE)
    optim = torch.optim.AdamW(model.parameters(), fused=True, **options)
    return {"model": model, "optim": optim, "rng": tierctl.RNG()}


def train(state):
    batch = torch.randn(8, state["model"][0].in_features, device=DEVICE)
    state["optim"].zero_grad()
    state["model"](batch).square().mean().backward()
    state["optim"].step()


@eager_and_lazy
def test_fp16_training_with_a_loss_scaler_resumes_exactly(site, snapshot, caplog):
    def scaled_state(seed):  # The scale is so high that the first steps overflow.
        return new_state(seed) | {"scaler": torch.amp.GradScaler(DEVICE, 2.0**32, growth_interval=3)}

    def train_scaled(state, steps):
        for _ in range(steps):
            state["optim"].zero_grad()
            with torch.autocast(DEVICE, torch.float16):
                loss = state["model"](torch.randn(8, 2048, device=DEVICE)).float().square().mean()
            state["scaler"].scale(loss).backward()
            state["scaler"].step(state["optim"])
            state["scaler"].update()
        return frozen(state)

    with tierctl.Checkpointer(site.policy({"snapshot": snapshot}, host={}, nvme={})) as ckpt:
        train_scaled(state := scaled_state(1), 20)
        assert state["scaler"].get_scale() < 2.0**32
        ckpt.save(20, state)
        expected = train_scaled(state, 5)
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.restore(state := scaled_state(2))
        assert_same(train_scaled(state, 5), expected)
    assert not caplog.messages


def test_a_lazy_snapshot_holds_the_state_as_of_the_call_while_the_gpu_lags_behind(site):
    state = new_state(1, width=4096)
    with tierctl.Checkpointer(site.policy({"snapshot": "lazy"}, host={})) as ckpt:
        for step in range(4):
            torch.cuda._sleep(1 << 28)
            train(state)
            expected = frozen({"model": state["model"], "optim": state["optim"]})
            ckpt.save(step, state)
            train(state)
            ckpt.wait()
            saved = tierctl.load(site.policy_file, keys=["model", "optim"])
            assert_same(saved["model"], expected["model"])
            assert_same(saved["optim"]["state"], expected["optim"]["state"])


def test_a_cuda_graph_can_be_captured_while_a_lazy_snapshot_is_copied_and_committed(site):
    state, counter = new_state(1), torch.zeros(1, device=DEVICE)
    train(state)
    expected = frozen(state)["model"]
    graph, committed = torch.cuda.CUDAGraph(), threading.Event()
    with tierctl.Checkpointer(site.policy({"snapshot": "lazy"}, host={})) as ckpt:
        handle = ckpt.save(1, state)
        with torch.cuda.graph(graph):
            counter.add_(1)
            threading.Thread(target=lambda: (handle.wait(), committed.set())).start()
            assert committed.wait(20)
        graph.replay()
    assert counter.item() == 1
    assert_same(tierctl.load(site.policy_file)["model"], expected)


def test_an_optimizer_step_can_be_captured_while_a_lazy_snapshot_is_open(site):
    state = new_state(1, capturable=True)
    train(state)
    expected = frozen(state)["model"]
    with tierctl.Checkpointer(site.policy({"snapshot": "lazy"}, host={})) as ckpt:
        handle = ckpt.save(1, state)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            state["optim"].step()
        graph.replay()
        handle.wait()
    assert not torch.equal(state["model"][0].weight, expected["0.weight"])
    assert_same(tierctl.load(site.policy_file)["model"], expected)


def test_a_replayed_graph_that_steps_without_a_fence_never_gives_a_wrong_checkpoint(site):
    state = new_state(1, capturable=True)
    train(state)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        state["optim"].step()
    with tierctl.Checkpointer(site.policy({"snapshot": "lazy"}, host={})) as ckpt:
        expected = frozen(state)["model"]
        ckpt.save(1, state)
        ckpt.fence()
        graph.replay()
        ckpt.wait()
        handle = ckpt.save(2, state)
        graph.replay()
        with pytest.raises(tierctl.SaveFailed, match="was written to"):
            handle.wait()
    assert site.steps("host") == [1]
    assert_same(tierctl.load(site.policy_file)["model"], expected)


@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_other_allocators_and_forked_workers(site, allocator, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", allocator)
    site.policy(host={})
    program = """
        import logging, sys, torch, tierctl
        from support.training import assert_same

        logging.basicConfig(stream=sys.stdout)

        def new_state():
            sizes = [100, 15_000, 1 << 23, 3] * 20 + [15_000] * 500
            tensors = [torch.randn(size, device="cuda") for size in sizes]
            return {"tensors": [tensor for index, tensor in enumerate(tensors) if index % 7]}

        saved, restored = new_state(), new_state()
        torch.cuda.empty_cache()
        with tierctl.Checkpointer(sys.argv[1]) as ckpt:
            ckpt.save(1, saved)
            loader = torch.utils.data.DataLoader(range(8), num_workers=2, pin_memory=True)
            assert sum(loader).item() == 28
            ckpt.save(2, saved).wait()
            ckpt.restore(restored)
        assert_same(restored, saved)
    """
    assert site.run(program) == ""


@eager_and_lazy
def test_ddp_ranks_compare_their_replicas_on_the_gpu_and_resume_on_fewer(site, snapshot):
    node_policy(site, {"snapshot": snapshot}, host={}, lustre={})
    program = """
        torch.manual_seed(size)
        model = DistributedDataParallel(nn.Sequential(nn.Linear(2048, 2048), nn.Linear(2048, 7)).to(device))
        state = {"model": model, "optim": torch.optim.AdamW(model.parameters())}

        def train():
            model(torch.randn(4, 2048, device=device) + rank).square().mean().backward()
            state["optim"].step()

        with tierctl.Checkpointer(policy) as ckpt:
            if not ckpt.restore(state):
                train()
                result = gathered(state)
                ckpt.save(1, state)
                train()
            else:
                result = gathered(state)
    """
    saved = results_of(site, "aa", program, device=DEVICE)[0]
    assert_same(results_of(site, "a", program, device=DEVICE)[0], saved)
    stored = sum(part.stat().st_size for part in site.copies("lustre")[0].glob("*.safetensors"))
    assert stored < 1.1 * 3 * 4 * 2048**2


def test_a_killed_trainers_pinned_checkpoint_is_restored_from_memory(site):
    site.policy(host={})
    program = """
        state = {"weights": torch.zeros(100 << 20, dtype=torch.uint8, device=device)}
        with tierctl.Checkpointer(policy) as ckpt:
            if restored := ckpt.restore(state):
                result = restored.tier, state["weights"].unique().tolist()
            else:
                ckpt.save(1, {"weights": state["weights"] + 7}).wait()
                os.kill(os.getpid(), signal.SIGKILL)
    """
    assert outcomes_of(site, "a", program, device=DEVICE)[0].status == -signal.SIGKILL
    assert results_of(site, "a", program, device=DEVICE) == [("host", [7])]
