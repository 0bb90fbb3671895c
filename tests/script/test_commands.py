"""Real scripts under `run`, `train`, `tune`, `profile` and `gate --against`."""

import json
import shutil
import subprocess
import sys
import tomllib

import pytest
import torch

import trainsweep
from tests.support.commands import ENVIRONMENT, leftovers, spawn, start, words
from trainsweep import suite

PYTHON = sys.executable
CPU = {"CUDA_VISIBLE_DEVICES": ""}
AUGMENTED = """
import sys, torch
from PIL import Image
from torchvision import transforms as T
class Images(torch.utils.data.Dataset):
    transform = None
    def __len__(self): return 32
    def __getitem__(self, n): return self.transform(Image.new("RGB", (8, 8), (n, 9, 99))), n
torch.manual_seed(0)
images = Images()
images.transform = T.Compose([T.RandomCrop(8, padding=2), T.ToTensor()])
loader = torch.utils.data.DataLoader(images, 8, True, num_workers=1, multiprocessing_context="fork",
                                     persistent_workers="kept" in sys.argv)
model = torch.nn.Conv2d(3, 1, 3)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for epoch in range(3):
    for x, keys in loader:
        model(x).sum().backward()
        optimizer.step()
        print(keys.tolist(), list(x.shape), float(torch.rand(())))
    if "changes" in sys.argv: images.transform = T.Compose([T.CenterCrop(4), T.ToTensor()])
sys.exit(7)
"""


@pytest.fixture
def folder(tmp_path):
    shutil.copy(suite.ROOT / "tests" / "support" / "script.py", tmp_path / "train.py")
    return tmp_path


def run(folder, scenario, *command, **variables):
    (folder / "s.toml").write_text(f"min_time = 0.3\nrepeats = 1\n{scenario}")
    done = spawn(
        "run",
        "s.toml",
        "--out=r.json",
        *(["--", *command] if command else []),
        cwd=folder,
        **variables,
    )
    assert (folder / "r.json").exists(), done.stderr
    return trainsweep.load(folder / "r.json").set_index("case"), done


def test_a_script_gives_an_ordinary_result_and_keeps_its_checkpoint(folder):
    (folder / "best.pt").write_text("mine")
    saves = "--each-epoch", "torch.save(model.state_dict(), 'best.pt')  # a-private-word"
    grid = "[grid]\nparallel = 'dp'"
    table, done = run(folder, grid, PYTHON, "train.py", "--accumulate=2", *saves, **CPU)
    assert list(table.index) == [
        "train[batch_size=8,accumulation_steps=2]",
        "train[batch_size=8,accumulation_steps=2,parallel=dp]",
    ]
    baseline, copied = (row for _, row in table.iterrows())
    assert (baseline.unit, baseline.epoch_samples, baseline.epoch_share) == ("sample", 64, 1)
    assert 0 < baseline.samples_per_second < 8 / 0.002  # each batch sleeps
    assert baseline.between_share > 0
    assert baseline.flops_per_step == 2 * 8 * 2 * (2 * 36 * 4 * 27 + 3 * 144 * 2)
    assert "whole epochs, with their start, validation" in baseline.notes
    assert (copied.status, "{NAME}" in copied.reason) == ("skipped", True)
    assert "a-private-word" not in (folder / "r.json").read_text()
    assert (done.returncode, (folder / "best.pt").read_text(), leftovers(folder)) == (0, "mine", [])


@pytest.mark.slow
def test_each_setting_is_applied_and_checked(folder, device):
    cells = ["num_workers = 2", "data_on = 'device'", "batch_size = 16", "amp = 'bf16'"]
    cells += ["channels_last = true\nfused_optimizer = true", "transform_on = 'device'"]
    if device == "cuda":
        cells += ["tf32 = true\ncudnn_benchmark = true\npin_memory = true", "compile = true"]
    grids = "".join(f"[[grid]]\n{cell}\n" for cell in cells)
    table, _ = run(folder, grids, PYTHON, "train.py", **(CPU if device == "cpu" else {}))
    refused = table[table.status != "ok"]
    assert [
        ("transform_on" in case, "no transform" in r) for case, r in refused.reason.items()
    ] == [(True, True)]
    ran = table[table.status == "ok"]
    assert ran.checked.tolist() == [None, True, True, None, *[True] * (len(ran) - 4)], ran.check
    assert ran.changes.tolist()[:6] == ["speed"] * 3 + ["learning", "precision", "speed"]
    assert ran.batch_size_used.tolist()[:4] == [8, 8, 8, 16]
    assert ran.peak_memory_bytes.notna().all() == (device == "cuda")
    if device == "cuda":
        assert ran.waits_per_step.iloc[0] == 2  # its two copies


@pytest.mark.slow
def test_a_scripts_own_flag_is_an_axis_whose_effect_is_seen(folder):
    (folder / "go.sh").write_text(f'{PYTHON} -m train --batch "$1"')
    table, done = run(folder, 'command = ["sh", "go.sh", "{n}"]\n[grid]\nargs.n = [4, 16]', **CPU)
    assert list(table.index) == ["go[batch_size=4,args.n=4]", "go[batch_size=16,args.n=16]"]
    assert table.changes.tolist() == ["speed", "learning"]
    assert table.speedup.iloc[1] == pytest.approx(table.seconds.iloc[0] / table.seconds.iloc[1])
    assert "batch_size=16, args.n=16" in words(done.stdout)


@pytest.mark.slow
def test_workers_that_repeat_a_stream_are_found_out(folder):
    text = (folder / "train.py").read_text().replace("    shuffle=True,\n", "")
    stream = "class Images(torch.utils.data.IterableDataset):\n    def __iter__(self):\n"
    stream += "        return zip(self.images, range(len(self.images)))\n\n"
    (folder / "train.py").write_text(text.replace("class Images(Dataset):\n", stream))
    table, _ = run(folder, "[grid]\nnum_workers = 2", PYTHON, "train.py", **CPU)
    assert (table.checked.iloc[1], table.changes.iloc[1]) == (False, "learning")
    assert "gives it 128 samples, and the baseline 64" in table.check.iloc[1]


@pytest.mark.slow
def test_ranks_under_torchrun_count_together(folder):
    (folder / "ranks.py").write_text("""
import time, torch
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(9, 2))
optimizer = torch.optim.SGD(model.parameters(), 1e-9)
while True:
    model(torch.ones(4, 5, dtype=torch.long)).sum().backward()
    optimizer.step()
    time.sleep(0.01)
""")
    launcher = PYTHON, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    table, _ = run(folder, "", *launcher, "--nproc-per-node=2", "ranks.py", **CPU)
    ((case, row),) = table.iterrows()
    assert (case, row.unit, row.batch_size) == ("ranks[parallel=ddp,devices=2]", "token", None)
    readings = json.loads((folder / "r.json").read_text())["benchmarks"][0]["extra_info"]
    assert readings["timed_samples"] == 2 * 20 * readings["updates"]
    assert leftovers(folder) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "arguments", "said"),
    [
        ("data_on=device transform_on=device", [], 'applied data_on = "device", transform_on'),
        ("data_on=device transform_on=device", ["kept"], "applied data_on"),
        ("transform_on=device persistent_workers=true", [], "applied transform_on"),
        ("persistent_workers=true", ["changes"], "persistent_workers is off from here on"),
        ("num_workers=2 persistent_workers=true", [], "applied num_workers = 2, persistent"),
        ("data_on=device", [], 'warning: data_on = "device" did not take effect. It would'),
        ("data_on=device transform_on=device", ["changes"], "changes in each epoch"),
    ],
)
def test_train_keeps_the_scripts_order_draws_output_and_status(folder, settings, arguments, said):
    (folder / "train.py").write_text(AUGMENTED)
    command = PYTHON, "train.py", *arguments
    plain = subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
    done = spawn("train", *(f"--set={s}" for s in settings.split()), "--", *command, cwd=folder)
    assert (done.returncode, done.stdout, said in done.stderr) == (7, plain.stdout, True), (
        done.stderr
    )


@pytest.mark.slow
def test_tune_gives_edits_and_a_file_that_train_applies(folder):
    command = PYTHON, "train.py", "--read-seconds=0.01", "--samples=800", "--epochs={n}"
    options = "--budget=240", "--out=tuned", "--set=args.n=1000000"
    done = spawn("tune", *options, "--", *command, cwd=folder, **CPU)
    best = tomllib.loads((folder / "tuned" / "best.toml").read_text())
    assert (best["command"], best["baseline"]["data_on"]) == (list(command), "device"), done.stdout
    assert "# train.py:39: in place of this loader" in done.stdout
    assert "time.sleep(0.002)" in done.stdout.partition("What is left")[2]
    done = spawn("train", "--settings=tuned/best.toml", "--set=args.n=2", cwd=folder, **CPU)
    assert (len(done.stdout.splitlines()), 'data_on = "device"' in done.stderr) == (2, True)


@pytest.mark.slow
def test_tune_resumes_the_latest_tuning_unless_the_script_has_changed(folder):
    command = "--", PYTHON, "train.py", "--read-seconds=0.01", "--samples=800"
    done = spawn("tune", "--budget=1", *command, cwd=folder, **CPU)
    assert (done.returncode, "neither measured nor checked" in words(done.stdout)) == (0, True)
    with start("tune", "--resume", *command, cwd=folder, env=CPU) as killed:
        assert any(line.startswith("[search]") for line in killed.stderr)
        killed.kill()
    assert leftovers(folder) == []
    done = spawn("tune", "--resume", "--budget=1", *command, cwd=folder, **CPU)
    assert "[earlier] train[batch_size=8]" in done.stderr
    assert "Unconfirmed" in done.stdout
    with (folder / "train.py").open("a") as file:
        file.write("print()")
    done = spawn("tune", "--resume", *command, cwd=folder, **CPU)
    assert (done.returncode, "code changed" in words(done.stderr)) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["py-spy", "a thread in each process"])
def test_profile_names_a_line_in_a_worker(folder, sampler):
    variables = dict(CPU)
    if sampler != "py-spy":  # as where a container forbids reading another process
        (folder / "sitecustomize.py").write_text(
            "import shutil; own = shutil.which\n"
            "shutil.which = lambda name, **k: '/bin/false' if name == 'py-spy' else own(name, **k)"
        )
        variables["PYTHONPATH"] = f"{ENVIRONMENT['PYTHONPATH']}:{folder}"
    command = PYTHON, "train.py", "--read-seconds=0.01", "--samples=8000", "--workers=2"
    done = spawn("profile", "--format=json", "--out=p", "--", *command, cwd=folder, **variables)
    found = json.loads(done.stdout)
    first = found["lines"][0]
    assert (first["file"], first["code"]) == ("train.py", "time.sleep(options.read_seconds)")
    assert (first["in_worker"], first["phase"], found["waits"]) == (True, "data", None)
    assert first["share"] == pytest.approx(found["phases"]["data"], abs=0.15)
    assert sum(found["phases"].values()) == pytest.approx(1)
    assert "aten::convolution_backward" in [row["name"] for row in found["operators"]]
    assert "0 (Conv2d)" in [row["name"] for row in found["modules"]]
    assert found["sampler"] == sampler
    assert "in a worker" in (folder / "p" / "index.html").read_text()
    assert json.loads((folder / "p" / "trace.json").read_text())["traceEvents"]


@pytest.mark.cuda
def test_profile_counts_each_line_that_waits_for_the_gpu(folder):
    text = (
        (folder / "train.py")
        .read_text()
        .replace("seen += keys.tolist()", "loss.item(), loss.cpu()")
    )
    (folder / "train.py").write_text(text)
    done = spawn(
        "profile", "--format=json", "--", PYTHON, "train.py", "--samples=99999", cwd=folder
    )
    found = json.loads(done.stdout)
    waits = {wait["code"][:12]: round(wait["per_step"]) for wait in found["waits"]}
    assert waits == {"loss.item(),": 2, "loss = nn.fu": 2}
    assert (found["gpu"], found["phases"]["copy"] > 0) == (torch.cuda.get_device_name(0), True)


@pytest.mark.cuda
def test_profile_runs_the_profiler_last_and_knows_the_scalers_wait(folder):
    (folder / "train.py").write_text("""
import time, torch
model, scaler, attached = torch.nn.Linear(8, 2).cuda(), torch.amp.GradScaler(init_scale=1.0), False
first, second = torch.optim.AdamW([model.weight]), torch.optim.RMSprop([model.bias])
while True:
    scaler.scale(model(torch.ones(4, 8, device="cuda")).mean()).backward()
    scaler.step(first)
    scaler.step(second)
    scaler.update()
    if attached := attached or torch.autograd._profiler_enabled():
        model.bias[0].item()
""")
    done = spawn("profile", "--format=json", "--", PYTHON, "train.py", cwd=folder)
    found = json.loads(done.stdout)
    remedies = {wait["code"]: wait["remedy"][:28] for wait in found["waits"]}
    assert remedies == {
        "scaler.step(first)": "build the optimizer with fus",
        "scaler.step(second)": "use an optimizer that has fu",
    }
    assert [wait["per_step"] for wait in found["waits"]] == [1, 1]
    assert "aten::addmm" in [row["name"] for row in found["operators"]]


@pytest.mark.slow
def test_profile_has_the_operators_of_a_script_that_ends_while_it_is_timed(folder):
    ends = "import sys; t = globals().setdefault('t', time.time()); time.time() > t + 3 and exit()"
    command = PYTHON, "train.py", "--each-epoch", ends
    done = spawn("profile", "--format=json", "--out=p", "--", *command, cwd=folder, **CPU)
    assert "0 (Conv2d)" in [row["name"] for row in json.loads(done.stdout)["modules"]]
    assert json.loads((folder / "p" / "trace.json").read_text())["traceEvents"]


@pytest.mark.slow
def test_batches_without_steps_do_not_put_off_the_timeout(folder):
    (folder / "s.toml").write_text("timeout = 1")
    idles = "while True: [model(images) for images, _ in train]"
    command = PYTHON, "train.py", "--each-epoch", idles
    done = spawn("run", "s.toml", "--", *command, cwd=folder, **CPU)
    assert "No progress for 1 s after 8 steps" in words(done.stderr)


@pytest.mark.slow
def test_profile_takes_a_workload(folder):
    (folder / "mine.py").write_text("""
import time, torch, trainsweep
def loss(model, x):
    time.sleep(0.02)
    return model(x).sum()
def workload():
    return trainsweep.Workload(model=torch.nn.Linear(2, 1), dataset=[torch.ones(2)] * 9999,
                               optimizer=torch.optim.SGD, loss=loss)
""")
    done = spawn("profile", "mine.py", "--set=data_on=device", cwd=folder, **CPU)
    first = words(done.stdout.partition("Your costliest lines")[2].split("\n- ")[1])
    assert "at mine.py:4 `time.sleep(0.02)` (forward)" in first, done.stderr


@pytest.mark.slow
def test_the_gate_names_the_line_that_got_slower_and_leaves_the_tree_alone(folder):
    identity = ["-c", "user.name=test", "-c", "user.email="]
    (folder / "best.pt").write_text("mine")
    (folder / "s.toml").write_text("min_time = 0.3")
    for step in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Start"]):
        subprocess.run(["git", *step], cwd=folder, check=True)
    lines = (folder / "train.py").read_text().splitlines()
    place = lines.index("        loss.backward()")
    lines[place:place] = ["        loss.exp()", "        time.sleep(0.02)"]
    (folder / "train.py").write_text("\n".join(lines))
    saves = "--each-epoch", f"torch.save(1, '{folder}/best.pt')"
    options = "--against=HEAD", "s.toml", "--format=json", "--junit=j.xml", "--budget=120"
    done = spawn("gate", *options, "--", PYTHON, "train.py", *saves, cwd=folder, **CPU)
    (case,) = json.loads(done.stdout)["cases"]
    assert (done.returncode, case["verdict"]) == (1, "regressed"), done.stderr
    assert "Measuring that again, with fresh starts." in done.stderr
    assert [case["causes"][0][key] for key in ("file", "line")] == ["train.py", place + 2]
    counts = case["counts"]["operators_per_step"]
    assert counts["after"] > counts["before"]
    assert f"train.py:{place + 2}" in (folder / "j.xml").read_text()
    assert (folder / "best.pt").read_text() == "mine"
