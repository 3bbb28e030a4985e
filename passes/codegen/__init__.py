"""What every target shares in turning a loop nest into the MLIR of a kernel."""
