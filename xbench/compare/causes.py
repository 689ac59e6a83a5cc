"""How likely each recipe difference is to move accuracy, and how to say so."""

from xbench.config.schema import SETTINGS
from xbench.config.settings import Impact

_WARM_UP = Impact(50, "too short a warm-up can unsettle a ViT", "warm-up")


def impact_of(key: str) -> Impact:
    """For a recipe key, or for the warm-up, which two keys can give. The title names the key."""
    if key == "warm-up":
        return _WARM_UP
    impact = SETTINGS[key].impact
    assert impact, f"neither {key} nor its section has an impact"
    return impact._replace(title=f"{impact.title} ({key})" if impact.title else key)
