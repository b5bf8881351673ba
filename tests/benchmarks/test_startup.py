import json
from pathlib import Path

import pytest

from benchmarks import startup, tables, throughput


@pytest.mark.parametrize("warm", [False, True])
def test_the_three_runs_differ_only_in_the_compile_cache(tmp_path, monkeypatch, warm):
    rates = tmp_path / "horizon/rates.json"
    rates.parent.mkdir()
    if warm:
        rates.touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    jobs = []

    def run_job(job, timeout_seconds, variables):
        """Takes 20 s, 100 more to fill Horizon's cache, and 2 to compile, with 5 more for each empty cache."""
        jobs.append(job)
        seconds = 20
        if not rates.exists():
            rates.touch()
            seconds += 100
        if job.overrides.get("torch_compile") is not False:
            caches = [Path(variables[name]) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")]
            seconds += 2 + sum(5 for cache in caches if not cache.exists())
            for cache in caches:
                cache.mkdir(parents=True, exist_ok=True)
        row = {"first_step_seconds": seconds, "construction_seconds": 1, "step_seconds": [1], "compile_seconds": {}}
        return dict.fromkeys(startup._SHARED_COLUMNS) | row | {"compilations": [{"frames": 0, "graphs": 0}]}, None

    monkeypatch.setattr(throughput, "run_job", run_job)
    startup.main(["--from-files", "--out", str(tmp_path / "startup.json")])

    assert len(jobs) == (3 if warm else 4)
    assert len({job.model_files for job in jobs} - {None}) == 1
    assert {(job.workload, job.rows_per_step, job.total_steps) for job in jobs} == {("mixed", 54, 1)}
    monkeypatch.setattr(tables, "results", lambda name: json.loads((tmp_path / f"{name}.json").read_text()))
    assert list(tables.startup())[1:] == [
        ["Off", "20.0", "0.0"],
        ["Empty cache", "32.0", "12.0"],
        ["Full cache", "22.0", "2.0"],
    ]
