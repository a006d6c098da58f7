"""`uncordon`."""

from rollbook import watchers

from ..acting import lifting_command

uncordon = lifting_command(watchers.uncordon, "uncordoned", "Let a cordoned worker take requests again.")
