"""A registrar beside an unmodified engine: the card and the availability follow the engine."""

from .config import WorkerSpec
from .config_files import read_card_file, read_config_file
from .run import run_sidecar

__all__ = ["WorkerSpec", "read_card_file", "read_config_file", "run_sidecar"]
