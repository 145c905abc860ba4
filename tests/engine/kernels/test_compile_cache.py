"""Where compiled kernels are kept."""

import os
import tempfile

import pytest

from baton_engine.kernels.compile_cache import place_triton_cache


@pytest.mark.parametrize("home_is_writable", [True, False])
def test_triton_gets_a_cache_that_it_can_write_to_unless_the_user_names_one(home_is_writable, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path / "home") if home_is_writable else os.devnull})
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    place_triton_cache()
    root = "home/.cache/baton/kernels" if home_is_writable else f"baton-kernels-{os.getuid()}"
    assert os.environ["TRITON_CACHE_DIR"] == str(tmp_path / root / "triton")
    os.environ["TRITON_CACHE_DIR"] = "chosen"
    place_triton_cache()
    assert os.environ["TRITON_CACHE_DIR"] == "chosen"
