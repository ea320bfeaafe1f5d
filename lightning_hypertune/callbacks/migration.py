"""Brings the tuning loop's stored state up to the present format."""

from collections.abc import Mapping
from typing import Any

from ..knobs.panel import Panel


def upgraded(state: Mapping[str, Any], panel: Panel) -> Mapping[str, Any]:
    """Format 1 has a response for each family. Each branch gets its family's, so D(e) is the same."""
    if "branches" in state:
        return state
    family_of = {group[0].branch: group[0].family for group in panel.groups}
    families = list(dict.fromkeys(family_of.values()))
    source = [families.index(family) for family in family_of.values()]
    response = {
        name: layer | {key: layer[key][source] for key in ("directions", "means")}
        for name, layer in state["estimator"]["response"].items()
    }
    return {**state, "estimator": state["estimator"] | {"response": response}}
