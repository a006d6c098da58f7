"""Installs the real engines, and then runs their tests in a network namespace that has only loopback."""

import os
import sys

from tests.rig.programs import BIN

from .installs import install_all, isolated

install_all()
command = isolated(BIN / "pytest", "-m", "engines", "tests/engines", *sys.argv[1:])
os.execvp(command[0], command)
