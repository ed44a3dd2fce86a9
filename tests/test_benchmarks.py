from experiments.benchmarks import accelerator


def test_the_accelerator_benchmark_runs_on_tiny_shapes(capsys, monkeypatch):
    monkeypatch.setattr(accelerator, "matmul_peak", lambda _: 1e12)
    accelerator.main(["--tiny", "--models", "Gemma-2-9B"])
    printed = capsys.readouterr().out
    assert printed.count("differs from the CPU") == 2 and "x the peer" in printed
