"""The transforms that run between a record's decoder and its slot.

Importing this package imports every file in it, so an op is known as soon as its file exists.
"""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
