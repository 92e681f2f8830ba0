from benchmarks import cuda
from benchmarks.worker import Worker
from benchmarks.workloads import Case


def test_worker_reports_a_failure_and_a_timeout():
    failing, slow = Worker(Case("infer", "hdarts", depth=0)), Worker(Case("search", "stock"))
    failing.compile_case(timeout=300)
    slow.compile_case(timeout=0.01)
    assert "InputError: depth" in failing.measure_step(timeout=300)["error"]
    assert slow.measure_step(timeout=300) == {"error": "unfinished after 0 s"}


def test_target_applies_to_the_fastest_baseline(monkeypatch, capsys):
    seconds = {"hdarts": 1.0, "stock": 9.0, "replayed": 3.0, "compiled": 1.5, "compiled whole": 2.5}
    monkeypatch.setattr(Worker, "measure_step", lambda worker, timeout: {"seconds": seconds[worker.case.setting]})
    assert not cuda.print_timings(cuda.create_workers(["Inference, ImageNet, batch 1"], "cuda", tiny=True))
    assert "bf16 | 1.00 s | compiled: 1.50 s | 1.50x | 2x (not met) |" in capsys.readouterr().out
