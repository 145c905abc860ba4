"""The measuring half of `make gpu-check` runs through without a GPU."""

import re

import pytest

from bench import gpu_check

pytest.importorskip("triton")


@pytest.mark.full
def test_it_prints_every_figure_and_says_that_they_mean_nothing(capsys):
    gpu_check.main()  # The suite's BATON_DEVICE is cpu.
    printed = capsys.readouterr().out
    assert "figures mean nothing" in printed
    assert re.findall(r"^(\w+)[,:]", printed, re.MULTILINE) == [
        "bandwidth",
        *["attention"] * 3,
        *["decode"] * 2,
        "prefill",
    ]
