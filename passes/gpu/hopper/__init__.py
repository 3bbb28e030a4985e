"""What only sm_90a has: tensor-memory copies (TMA), mbarriers, and products by whole warpgroups (wgmma)."""
