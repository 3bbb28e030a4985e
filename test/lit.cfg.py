"""Configures lit: `.mlir`, `.loops` and `.test` files hold RUN lines. FileCheck is `filecheck`."""

import os
import sys
import tempfile

import lit.formats

config = globals()["config"]
parameters = globals()["lit_config"].params

config.name = "fxkiln"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".loops", ".test"]
config.excludes = ["Inputs", "fixtures"]
config.test_source_root = os.path.dirname(os.path.abspath(__file__))
root = os.path.dirname(config.test_source_root)
config.test_exec_root = parameters.get("output", os.path.join(root, "build", "lit"))

config.environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), config.environment["PATH"]])
config.environment["FXKILN_CACHE_DIR"] = os.path.join(config.test_exec_root, "cache")
config.environment["FXKILN_VERIFY"] = "1"
config.environment["HOME"] = os.environ.get("HOME", tempfile.gettempdir())
if "PYTHONPATH" in os.environ:
    config.environment["PYTHONPATH"] = os.environ["PYTHONPATH"]
config.substitutions += [(r"\bFileCheck\b", "filecheck"), ("%examples", os.path.join(root, "examples"))]
