"""Planted bugs that the simulator must catch, and correct programs that it must pass.

simcard --cards 2 --memory 1 python selfcheck.py
"""

import copy
import os
import re
import sys
import traceback
from collections.abc import Callable

import torch
from torch import Tensor, nn

Check = Callable[[], object]
CHECKS: list[tuple[str, Check, str | None]] = []


def passes(check: Check) -> None:
    CHECKS.append((check.__name__, check, None))


def fails(message: str, **checks: Check) -> None:
    CHECKS.extend((name, check, message) for name, check in checks.items())


def ones(size: int = 4, card: int = 0) -> Tensor:
    return torch.ones(size, device=card)


def captured(work: Check, mode: str = "global") -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode=mode):
        work()
    return graph


def in_child(work: Check) -> str:
    """What it raised, or nothing."""
    read, write = os.pipe()
    if (child := os.fork()) == 0:
        try:
            work()
        except BaseException:
            os.write(write, traceback.format_exc().encode())
        os._exit(0)
    os.close(write)
    with os.fdopen(read) as pipe:
        return pipe.read() + ("It crashed." if os.waitpid(child, 0)[1] else "")


def rebound() -> None:
    held, total = [ones()], ones()
    graph = captured(lambda: total.copy_(held[0]))
    held[0] = ones() * 5
    graph.replay()
    assert total[0] == 5, "stale"


def fork_after(start: Check) -> None:
    start()
    assert not (error := in_child(ones)), error


def pin_in_a_thread(mode: str) -> None:
    import concurrent.futures

    with concurrent.futures.ThreadPoolExecutor() as pool:
        x, event = ones(), torch.cuda.Event()
        event.record()
        captured(lambda: (x.add_(1), pool.submit(event.query).result()), mode)


def time_unfinished() -> None:
    first, second = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    first.record(), second.record(), first.elapsed_time(second)


def rnn_after_setting_the_generator() -> None:
    rnn, x = nn.GRU(2, 2, 2, dropout=0.5).cuda(), ones().view(2, 2)
    rnn(x)
    torch.cuda.set_rng_state(torch.cuda.get_rng_state())
    forbid_waits()
    rnn(x)


def forbid_waits() -> None:
    torch.cuda.set_sync_debug_mode("error")


fails(
    "same device",
    mixed_devices=lambda: ones() + torch.ones(4),
    mixed_cards=lambda: ones() + ones(card=1),
    mixed_convolution=lambda: nn.Conv1d(1, 1, 1)(ones().view(1, 1, 4)),
)
fails(
    "stream is capturing",
    item_in_capture=lambda: captured(lambda: ones().sum().item()),
    mask_in_capture=lambda: captured(lambda: ones()[ones() > 0]),
    other_thread_in_global_capture=lambda: pin_in_a_thread("global"),
)
fails("pinned|capturing", pageable_copy_in_capture=lambda: captured(torch.ones(4).cuda))
fails("CUBLAS_STATUS", capture_without_warm_up=lambda: captured(lambda: ones() @ ones()))
fails("stale", graph_reads_rebound_tensor=rebound)
fails("forked subprocess", fork_after_init=lambda: fork_after(ones))
fails("forked subprocess", fork_after_asking=lambda: fork_after(torch.cuda.is_available))
fails("OutOfMemoryError", out_of_memory=lambda: ones(2**28))
fails("synchronizing", sync_debug_mode=lambda: (forbid_waits(), ones().nonzero()))
fails("synchronizing", rnn_after_setting_the_generator=rnn_after_setting_the_generator)
fails("must be completed", unfinished_events=time_unfinished)
fails("not implemented", no_such_kernel=lambda: ones().long()[None] @ ones().long()[:, None])
fails("not supported", unsimulated_kernel=lambda: torch.batch_norm_stats(ones().view(2, 2), 0.1))


@passes
def host_scalars_and_indexes() -> None:
    assert (ones() * torch.tensor(2.0))[torch.tensor([0, 1])].tolist() == [2, 2]
    assert torch.ones(4).pin_memory().is_pinned()


@passes
def other_thread_in_local_capture() -> None:
    pin_in_a_thread("thread_local")


@passes
def capture_runs_nothing_and_replay_does() -> None:
    x = ones()
    graph = captured(lambda: x.add_(1))
    assert x[0] == 1
    graph.replay(), graph.replay()
    assert x[0] == 3


@passes
def random_numbers_follow_the_cards_generator() -> None:
    torch.manual_seed(0)
    host, x = torch.get_rng_state(), ones(64)
    eager = [nn.functional.dropout(ones(64)) for _ in range(2)]
    assert torch.equal(host, torch.get_rng_state())
    assert not torch.equal(*eager)
    graph = captured(lambda: x.copy_(nn.functional.dropout(ones(64))))
    torch.cuda.manual_seed(0)
    assert all(graph.replay() or torch.equal(x, wanted) for wanted in eager)


@passes
def training_matches_the_cpu() -> None:
    def train(model: nn.Module, x: Tensor) -> Tensor:
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, fused=True)
        for _ in range(3):
            optimizer.zero_grad()
            model(x)[0].square().mean().backward()
            optimizer.step()
        return torch.cat([value.flatten().cpu() for value in model.state_dict().values()])

    attention = nn.TransformerEncoderLayer(6, 2, 8, 0.0)
    model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), attention, nn.LSTM(6, 3))
    x = torch.randn(5, 2, 8)
    torch.testing.assert_close(train(copy.deepcopy(model).cuda(), x.cuda()), train(model, x))


@passes
def data_parallel_with_autocast() -> None:
    model = nn.Linear(4, 2).cuda()
    with torch.autocast("cuda"):
        result = nn.DataParallel(model)(ones(24).view(6, 4))
    result.sum().backward()
    assert result.dtype == torch.float16
    assert model.bias.grad.tolist() == [6, 6]


if __name__ == "__main__":
    wrong = 0
    for name, check, message in CHECKS:
        error = in_child(check)
        right = bool(re.search(message, error)) if message else not error
        wrong += not right
        print(name, ("caught" if message else "passed") if right else f"WRONG\n{error}", flush=True)
    print(f"{len(CHECKS) - wrong} of {len(CHECKS)} as expected")
    sys.exit(bool(wrong))
