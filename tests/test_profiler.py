"""The profiler, on any graph."""

import json

import pytest
import torch
from PIL import Image
from studio import mentions
from torch import fx

from wansprint.graph.backend import ProfilingBackend
from wansprint.graph.green import sm_count
from wansprint.graph.profile.charts import save_charts
from wansprint.graph.profile.grid import Grid, parse_sms, parse_tokens
from wansprint.graph.profile.inputs import inputs_of
from wansprint.graph.profile.profiler import Profiler, Subject, Whole
from wansprint.graph.profile.results import read_profile
from wansprint.graph.program import Program
from wansprint.graph.run.execution import Execution
from wansprint.util.errors import WanSprintError

GRID = Grid((2, 50), warmup=1, runs=3, seconds=60)
CALLS = []


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.gate, self.down = torch.nn.Linear(8, 16), torch.nn.Linear(8, 16), torch.nn.Linear(16, 8)

    def forward(self, x):
        doubled = torch.cat([x, x]).view(-1, 8)
        return self.down(self.up(doubled) * self.gate(doubled)).t()


def counted(x):
    if type(x) is torch.Tensor:
        CALLS.append(len(x))
        if len(x) == 13:
            raise ValueError("unlucky\nand a second line")
    return x + 1


fx.wrap("counted")


def program_of(function, x=None):
    return Program.of(fx.symbolic_trace(function), [torch.randn(5, 8) if x is None else x], [(0, 0)])


def profile(program, folder, grid=GRID):
    return Profiler(Subject([program]), grid, folder).run()


@pytest.fixture(params=["traced", "exported"])
def model_program(request, device):
    model, x = Model().to(device), torch.randn(5, 8, device=device)
    if request.param == "traced":
        return model, program_of(model, x)
    return model, Program.of(torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("n")},)), [x])


def test_times_what_computes_once_for_each_shape_and_counts_its_work(model_program, tmp_path):
    found = profile(model_program[1], tmp_path)
    kinds = [(entry["op"].lower(), len(entry["nodes"])) for entry in found["operations"]]
    assert kinds == [("cat", 1), ("linear", 2), ("mul", 1), ("linear", 1)]
    group = found["operations"][1]
    assert group["name"].endswith(", in 2 parts") and group["nodes"][0]["name"].startswith("up: ")
    for tokens in GRID.token_counts:
        cells = [cell for cell in found["cells"] if cell["tokens"] == tokens]
        rows = 2 * tokens
        assert [cell["flops"] for cell in cells] == [0, 2 * rows * 8 * 16, 0, 2 * rows * 16 * 8]
        assert cells[1]["bytes"] == 4 * (rows * 8 + 16 * 8 + 16 + rows * 16)
        assert cells[1]["tflops"] == pytest.approx(cells[1]["flops"] / cells[1]["median_ms"] / 1e9)
        assert cells[1]["gbps"] == pytest.approx(cells[1]["bytes"] / cells[1]["median_ms"] / 1e6)
        assert sum(cell["share"] for cell in cells) == pytest.approx(1)
        assert sum(row["share"] for row in found["parts"] if row["tokens"] == tokens) == pytest.approx(1)
        assert all(cell["runs"] == 3 and cell["spread_ms"] >= 0 for cell in cells)
    [path] = tmp_path.glob("*/*")
    assert read_profile(path.read_text()) == json.loads(json.dumps(found))


def test_a_node_gets_the_real_parameters_and_activations_of_the_asked_size():
    model, x = Model(), torch.randn(5, 8)
    program = Program.of(torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("n")},)), [x])
    node = next(node for node in program.module.graph.nodes if node.name == "linear")
    activations, weight, bias = inputs_of(program, node, 1000).values()
    assert activations.shape == (2000, 8)
    assert (weight.data_ptr(), bias.data_ptr()) == (model.up.weight.data_ptr(), model.up.bias.data_ptr())


def test_warm_up_and_runs_are_as_asked_until_the_budget_cuts_them(tmp_path):
    program = program_of(lambda x: counted(x))
    CALLS.clear()
    [cell] = profile(program, tmp_path, Grid((7,), warmup=4, runs=9, seconds=600))["cells"]
    # One call counts the work, and one estimates the time.
    assert (CALLS, cell["runs"]) == ([7] * (2 + 4 + 9), 9)
    [cell] = profile(program, tmp_path, Grid((7,), warmup=10_000, runs=10_000, seconds=0.001))["cells"]
    assert cell["runs"] < 10_000


def test_a_cell_that_fails_or_does_not_fit_has_its_reason_and_the_rest_go_on(device, tmp_path):
    program = program_of(lambda x: counted(x @ x.t()).sum(), torch.randn(5, 8, device=device))
    found = profile(program, tmp_path, Grid((2, 13, 500_000), runs=3))
    failures = {
        (cell["name"].split(":")[0], cell["tokens"]): cell["failure"] for cell in found["cells"] if "failure" in cell
    }
    assert failures.pop(("counted", 13)) == "unlucky"
    assert {tokens for _, tokens in failures} == {500_000}
    assert all(reason.startswith("does not fit: it needs") for reason in failures.values())
    assert [(row["tokens"], row["missing"]) for row in found["totals"]] == [(2, 0), (13, 1)]
    assert {Image.open(path).size for path in save_charts(found, tmp_path)} == {(1400, 800)}


def test_what_runs_out_of_memory_is_tried_once_more_after_the_host_has_made_room(tmp_path):
    def prepare(tokens):
        if tokens == 50 or not asked:
            raise torch.OutOfMemoryError
        return lambda: None

    asked = []
    subject = Subject([program_of(Model())], [Whole("all", prepare, calls_a_step=40)], make_room=asked.append)
    fits, too_large = Profiler(subject, GRID, tmp_path).run()["wholes"]
    assert fits["step_s"] == pytest.approx(40 * fits["median_ms"] / 1000)
    assert (too_large["failure"], len(asked)) == ("does not fit: out of memory", 2)


def test_a_cancelled_run_keeps_its_cells_and_resumes_and_a_finished_one_is_never_touched(tmp_path):
    subject = Subject([program_of(Model())])

    def cancel(fraction, text):
        if fraction > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Profiler(subject, GRID, tmp_path, cancel).run()
    [path] = tmp_path.glob("*/profile.json")
    kept = read_profile(path.read_text())
    assert (kept["complete"], len(kept["cells"])) == (False, 5)
    assert Profiler(subject, Grid((2, 51)), tmp_path).run()["resumed"] == 0
    resumed = Profiler(subject, GRID, tmp_path).run()
    assert (resumed["complete"], resumed["resumed"], len(resumed["cells"])) == (True, 5, 8)
    assert [cell["median_ms"] for cell in resumed["cells"][:5]] == [cell["median_ms"] for cell in kept["cells"]]
    finished = path.read_text()
    assert Profiler(subject, GRID, tmp_path).run()["resumed"] == 0
    assert (path.read_text(), len(list(tmp_path.iterdir()))) == (finished, 3)


def test_a_damaged_file_is_left_alone_and_a_folder_that_cannot_be_made_is_an_error(tmp_path):
    program = program_of(Model())
    profile(program, tmp_path)
    [path] = tmp_path.glob("*/profile.json")
    path.write_text('{"format": "wansp')
    assert profile(program, tmp_path)["complete"]
    assert path.read_text() == '{"format": "wansp'
    with pytest.raises(WanSprintError, match="The profile cannot be written"):
        profile(program, path)


def test_each_rank_has_its_own_folder(tmp_path, monkeypatch):
    program = program_of(Model())
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        profile(program, tmp_path)
    finally:
        torch.distributed.destroy_process_group()
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    profile(program, tmp_path)
    assert sorted(path.parts[-3] for path in tmp_path.glob("*/*/profile.json")) == ["rank_0", "rank_3"]


def test_says_which_sm_counts_it_got(device, tmp_path):
    total = sm_count(device)
    grid = Grid((4096,), parse_sms("25%, 50%, all", total), runs=3)
    found = profile(program_of(Model().to(device), torch.randn(5, 8, device=device)), tmp_path, grid)
    granted = [row["granted"] for row in found["partitions"]]
    assert {cell["sms"] for cell in found["cells"] if "median_ms" in cell} == set(granted)
    if total is None:
        assert mentions(found["no_partitions"], "CPU", "NVIDIA")
    else:
        assert granted == pytest.approx([total / 4, total / 2, total], abs=5)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_compile_backend_profiles_the_first_call_and_changes_no_result(device, dynamic, tmp_path):
    model = Model().to(device)

    def function(x, total):
        total += 1
        return torch.nn.functional.dropout(model(x), 0.5) + total

    def three_calls(run):
        torch.manual_seed(0)
        total = torch.zeros((), device=device)
        return [*(run(torch.randn(40, 8, device=device), total) for _ in range(3)), total]

    torch.compiler.reset()
    backend = ProfilingBackend(tmp_path, GRID, Execution("streams"))
    with torch.no_grad():
        compiled = torch.compile(function, backend=backend, dynamic=dynamic)
        torch.testing.assert_close(three_calls(compiled), three_calls(function), rtol=0, atol=0)
    backend.release()
    [found] = backend.profiles
    assert [cell for cell in found["cells"] if "failure" in cell] == []
    assert {cell["tokens"] for cell in found["cells"]} == ({2, 50} if dynamic else {0})


@pytest.mark.parametrize(
    ("text", "counts"),
    [
        ("64, 1560, 32760", (64, 1560, 32760)),
        ("832x480x81; 1280 × 720 × 81\n832X480", (1560, 32760, 75600)),
        ("[2,2, '640*640*81',]", (2, 33600)),
        ("72x56x8", (5 * 4 * 2,)),
    ],
)
def test_token_counts_are_counts_or_video_sizes(text, counts):
    assert tuple(parse_tokens(text)) == counts


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1", "'1' is 1 tokens, not 2 to 500000"),
        ("8192x8192x81", "is 5505024 tokens"),
        ("75,060", "may be 75060 tokens"),
        ("__import__('os')", "neither a count nor a size"),
        ("-5", "neither"),
        (" , ", "is empty"),
        ("2 " * 17, "up to 16 entries"),
        pytest.param("9" * 100_000, "in 1000 characters", id="long"),
    ],
)
def test_bad_token_counts_are_refused(text, message):
    with pytest.raises(WanSprintError, match=message):
        parse_tokens(text)


def test_sm_counts_are_counts_or_shares():
    assert parse_sms("16, 25 %, 50%, all", 132) == (16, 33, 66, 132)
    for text, message in {"133": "this card's 132 SMs", "0": "neither", "120%": "neither", "half": "neither"}.items():
        with pytest.raises(WanSprintError, match=message):
            parse_sms(text, 132)
