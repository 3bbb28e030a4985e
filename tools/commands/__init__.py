"""One module for each command of `fxkiln`. They import torch and the compiler only when they run."""
