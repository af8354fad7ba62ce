"""Type aliases that every layer uses."""

import os
from typing import Any

PathLike = str | os.PathLike[str]
Json = dict[str, Any]
