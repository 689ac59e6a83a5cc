"""Settings: the schema, loading, and everything that follows from a config by arithmetic."""

from xbench.config.load import dump_config, load_config, override
from xbench.config.preprocessing import resolve
from xbench.config.schema import Config, ResolvedConfig

__all__ = ["Config", "ResolvedConfig", "dump_config", "load_config", "override", "resolve"]
