"""What benchmarks/against_triton.py compares."""
