"""A registrar beside an unmodified engine: the card and the availability follow the engine."""

from .running import run_sidecar
from .spec import WorkerSpec, read_card_file, read_config_file

__all__ = ["WorkerSpec", "read_card_file", "read_config_file", "run_sidecar"]
