"""The process of one trial: `python -m benchmarks.trial MODULE FUNCTION ARGUMENTS RESULT`."""

import importlib
import json
import sys
from pathlib import Path

if __name__ == "__main__":
    module, function, arguments, result = sys.argv[1:]
    measures = getattr(importlib.import_module(module), function)(**json.loads(arguments))
    Path(result).write_text(json.dumps(measures))
