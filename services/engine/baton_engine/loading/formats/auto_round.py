"""Reads the config of Intel's AutoRound, whose integer weights are packed as GPTQ's or as AWQ's."""

from typing import Any

from msgspec import Struct

from baton_engine.loading.formats.awq import Awq
from baton_engine.loading.formats.gptq import Gptq, gptq_schemes
from baton_engine.loading.formats.interface import WeightFormat, unknown_method
from baton_engine.models.config import read_keys

# The packings that are GPTQ's, and whether each stores its zero points less one.
GPTQ_PACKINGS = {
    "auto_round:auto_gptq": True,
    "auto_round:gptq": True,
    "auto_round:gptqmodel": False,
    "auto_round": False,
}
AWQ_PACKINGS = ("auto_round:auto_awq", "auto_round:awq")


class AutoRoundKeys(Struct):
    packing_format: str | None = None
    backend: str | None = None  # the older name for it
    data_type: str = "int"
    extra_config: dict[str, dict[str, Any]] | None = None  # what differs in each module


def read_auto_round(section: dict[str, Any]) -> list[WeightFormat]:
    keys = read_keys(section, AutoRoundKeys)
    if keys.data_type not in ("int", "int_sym", "int_asym"):
        raise unknown_method(f"AutoRound's {keys.data_type}")
    # A module that was left unquantized is listed with 16 or 32 bits.
    overrides = [each for each in (keys.extra_config or {}).values() if each.get("bits") not in (16, 32)]
    schemes, packing = gptq_schemes(section, overrides), keys.packing_format or keys.backend or "auto_round:auto_gptq"
    if packing in GPTQ_PACKINGS:
        return [Gptq(schemes, zeros_are_one_less=GPTQ_PACKINGS[packing])]
    if packing in AWQ_PACKINGS and all(scheme.bits == 4 for scheme in schemes):
        return [Awq(schemes)]
    raise unknown_method(f"AutoRound in the format {packing}")
